"""Rewrite the list of supported functions in numpy.md from the registry: ``python docs/list_functions.py``."""

import textwrap
from pathlib import Path

import numpy as np
import scipy.special

from flatgrad.ad.core.dispatch import REGISTRY
from flatgrad.ad.numpy.handle import TracedArray

PAGE = Path(__file__).with_name("numpy.md")
MARK = "<!-- The rest of this page is written by list_functions.py. -->\n"
REFUSED = ("item", "tolist", "tobytes")


def groups() -> dict[str, list[str]]:
    names = sorted({entry.name for entry in REGISTRY.values()})
    own = [name for name in names if hasattr(np, name) or name in ("matvec", "vecmat")]
    return {
        "`np`": own,
        **{
            f"`np.{module}`": [name.removeprefix(f"{module}.") for name in names if name.startswith(f"{module}.")]
            for module in ("linalg", "fft", "lib.stride_tricks")
        },
        "`np.emath`": [name.removeprefix("lib.scimath.") for name in names if name.startswith("lib.scimath.")],
        "`scipy.special`": [name for name in names if name not in own and hasattr(scipy.special, name)],
        "Methods of those ufuncs": [name.removeprefix("ufunc.") for name in names if name.startswith("ufunc.")],
        "Methods and attributes of arrays": [
            name for name in dir(np.ndarray) if name[0] != "_" and name not in REFUSED and hasattr(TracedArray, name)
        ],
    }


def current_page() -> str:
    lists = [
        f"\n### {title} ({len(names)})\n\n{textwrap.fill(', '.join(f'`{name}`' for name in names), 120)}\n"
        for title, names in groups().items()
    ]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "".join(lists)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
