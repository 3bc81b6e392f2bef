"""Arrays whose lengths are run-time values, such as ``x[:i]`` and ``x[mask]``.

The shapes in a graph stay static. Such an array is represented lazily, by its lengths and a function from an index to
an element, and each operation that consumes it becomes a loop. So its cost follows its true length, and differentiation
and batching need no special rules.
"""

from flatgrad.ad.numpy.extents import functions, searching  # noqa: F401
from flatgrad.ad.numpy.extents.array import RunTimeArray
from flatgrad.ad.numpy.extents.subscripts import assign, is_run_time, subscript

__all__ = ["RunTimeArray", "assign", "is_run_time", "subscript"]
