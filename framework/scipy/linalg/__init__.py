"""``scipy.linalg`` for plain and traced values."""

from flatgrad.scipy.linalg import decompositions, equations, solves, structured  # noqa: F401
from flatgrad.scipy.mirrors import mirror

__getattr__, __dir__, __all__ = mirror(__name__)
