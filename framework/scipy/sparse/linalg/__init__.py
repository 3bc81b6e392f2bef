"""``scipy.sparse.linalg`` for plain and traced values."""

from flatgrad.scipy.mirrors import mirror
from flatgrad.scipy.sparse.linalg import solvers, spectra  # noqa: F401

__getattr__, __dir__, __all__ = mirror(__name__)
