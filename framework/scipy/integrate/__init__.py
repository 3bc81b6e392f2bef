"""``scipy.integrate`` for plain and traced values."""

from flatgrad.scipy.integrate import boundary_values, initial_values, quadrature  # noqa: F401
from flatgrad.scipy.wrappers import wrap_module

__getattr__, __dir__, __all__ = wrap_module(__name__)
