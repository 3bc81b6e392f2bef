"""``scipy.stats`` for plain and traced values."""

from flatgrad.scipy.mirrors import mirror
from flatgrad.scipy.stats import kernels, methods, multivariate, results  # noqa: F401

__getattr__, __dir__, __all__ = mirror(__name__)
