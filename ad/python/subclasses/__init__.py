"""Subclasses of ``ndarray`` that hold traced values.

Such an array is a real instance whose memory is promoted, so it keeps its type, attributes and Python methods. What
NumPy does in C is reimplemented here: it computes on the base view, and calls the subclass protocols with hooks.
"""

from flatgrad.ad.python.subclasses.functions import as_floats, function_call, on_numbers
from flatgrad.ad.python.subclasses.instances import has_traced, holds_traced, needs_tracing, view, viewed_as
from flatgrad.ad.python.subclasses.methods import attribute, method, set_shape
from flatgrad.ad.python.subclasses.ufuncs import operate

__all__ = [
    "as_floats",
    "attribute",
    "function_call",
    "has_traced",
    "holds_traced",
    "method",
    "needs_tracing",
    "on_numbers",
    "operate",
    "set_shape",
    "view",
    "viewed_as",
]
