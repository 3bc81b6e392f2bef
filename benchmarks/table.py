"""Markdown tables, printed a line at a time."""

WIDTH = 17


def line(*cells):
    print("|", " | ".join(f"{cell!s:{WIDTH}}" for cell in cells), "|", flush=True)


def header(*titles):
    print()
    line(*titles)
    line(*["-" * WIDTH] * len(titles))


def rounded(number):
    """Two significant figures, or the whole number if it has more."""
    return f"{number:,.0f}" if number >= 9.95 else f"{number:#.2g}"


def duration(seconds):
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{rounded(seconds * factor)} {unit}"


def size(count):
    return f"{count / 1e6:,.{int(abs(count) < 1e8)}f} MB"
