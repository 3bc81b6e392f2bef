"""``scipy.integrate`` for plain and traced values."""

from flatgrad.scipy.integrate import boundary_values, initial_values, quadrature  # noqa: F401
from flatgrad.scipy.mirrors import mirror

__getattr__, __dir__, __all__ = mirror(__name__)
