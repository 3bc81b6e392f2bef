"""``scipy.stats`` for plain and traced values."""

from flatgrad.scipy.stats import distances, kernels, methods, multivariate, results  # noqa: F401
from flatgrad.scipy.wrappers import wrap_module

__getattr__, __dir__, __all__ = wrap_module(__name__)
