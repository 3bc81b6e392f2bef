"""Loops, branches and maps: the primitives that hold graphs, and the tapes that loops save."""

from flatgrad.ad.primitives.control import sums  # noqa: F401
