"""Arrays whose lengths are run-time values, such as ``x[:i]`` and ``x[mask]``.

A graph's shapes stay static. Such an array is its lengths and a function from an index to an element, and whatever
consumes it becomes a loop. So it costs its true length, and derivatives and batching need no rules for it.
"""

from flatgrad.ad.numpy.extents import functions, searching  # noqa: F401
from flatgrad.ad.numpy.extents.array import RunTimeArray
from flatgrad.ad.numpy.extents.subscripts import assign, is_run_time, subscript

__all__ = ["RunTimeArray", "assign", "is_run_time", "subscript"]
