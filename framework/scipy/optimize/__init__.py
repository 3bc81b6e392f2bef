"""``scipy.optimize`` for plain and traced values.

SciPy's own solver runs on the recorded function, so the same solution is found among several. The implicit function
theorem then gives it its derivatives.
"""

from flatgrad.scipy.mirrors import mirror
from flatgrad.scipy.optimize import fits, minima, results, scalars, separable, systems  # noqa: F401

__getattr__, __dir__, __all__ = mirror(__name__)
