"""``scipy.spatial`` for plain and traced values."""

from flatgrad.scipy.mirrors import mirror
from flatgrad.scipy.spatial import distance, neighbours, rotations  # noqa: F401

__getattr__, __dir__, __all__ = mirror(__name__)
