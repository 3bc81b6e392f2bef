"""What a driver is, and the table of them all."""

from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    make: Callable  # gives (f, x0), where no element of x0 is zero
    step: float  # of the central differences, relative to x
    tolerance: float


CASES: dict[str, Case] = {}


def driver(name, step=1e-6, tolerance=1e-4):
    """Register a case under its package's name on PyPI; a further use of a package is named `package/use`."""

    def register(make):
        CASES[name] = Case(make, step, tolerance)
        return make

    return register
