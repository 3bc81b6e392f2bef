"""``scipy.interpolate`` for plain and traced values."""

from flatgrad.scipy.interpolate import bsplines, grids, lines, polynomials, scattered  # noqa: F401
from flatgrad.scipy.mirrors import mirror

__getattr__, __dir__, __all__ = mirror(__name__)
