"""The effects table: the side effects of each library function. A function without a row may change anything.

``numerical`` and ``standard`` hold the rows, ``rules`` applies a row to a call, and ``table`` finds a function's row.
"""

from flatgrad.ad.python.effects.rules import Effects, World
from flatgrad.ad.python.effects.table import effects_of, with_out_by_name

__all__ = ["Effects", "World", "effects_of", "with_out_by_name"]
