"""``scipy.optimize`` for plain and traced values.

SciPy's own solver runs on the recorded function, so the same solution is found among several. The implicit function
theorem then gives it its derivatives.
"""

from flatgrad.scipy.optimize import fits, minima, results, scalars, separable, systems  # noqa: F401
from flatgrad.scipy.wrappers import wrap_module

__getattr__, __dir__, __all__ = wrap_module(__name__)
