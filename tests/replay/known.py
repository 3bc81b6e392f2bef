"""The calls whose replay may differ, and why."""

import re

# Results that the libraries leave unspecified, or that are no numbers.
UNSPECIFIED = re.compile(r"^numpy\.(empty|ndarray$|random\.|ma\.|.*(string|repr|_str|print|format|save|dump|tofile))")

# The function's name, the kinds of difference, the test's file and line, and the reason. The first three are patterns.
NUMPY = []
SCIPY = []


def reason(record, outcome) -> str | None:
    for name, kind, place, why in NUMPY + SCIPY:
        if re.fullmatch(name, record.name) and re.fullmatch(kind, outcome.kind) and re.match(place, record.place):
            return why
    return None
