"""The effects table: the side effects of each library function. A function without a row may change anything.

``numerical`` and ``standard`` hold the rows of functions, and ``packages`` those of whole packages. ``rules`` applies a
row to a call, and ``table`` finds a function's row.
"""

from flatgrad.ad.python.effects.packages import is_labelled, package_named
from flatgrad.ad.python.effects.rules import Effects, World
from flatgrad.ad.python.effects.table import effects_of, with_out_by_name

__all__ = ["Effects", "World", "effects_of", "is_labelled", "package_named", "with_out_by_name"]
