"""Finds whether a call involves a traced value: in its arguments, or in the results of a callback among them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Tracer, heap, tree
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.history import count_decisions
from flatgrad.ad.core.libraries import is_inlined
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.promotion import is_traced_array
from flatgrad.ad.scipy.sparse.array import SparseArray


class Reached(TraceError):
    """A traced value was found in a call that SciPy itself was to run."""


class Opaque:
    """An object that is not a tree, and converts itself for SciPy."""

    def as_scipy(self) -> object:
        """SciPy's own object. It raises Reached if there is none."""
        raise NotImplementedError


def holds_traced_data(objects: Sequence[object]) -> bool:
    return any(map(is_traced_array, heap.reach(objects, heap.is_code)))


def plain(x: Any, function: Callable[[Any], object] = lambda f: f) -> Any:
    """``x`` with NumPy's arrays for those that hold constants, and ``function`` applied to each of the user's
    callables. It raises Reached at a traced value."""
    kind = type(x)
    if kind is TracedArray:
        if not x.size:
            return np.zeros(x.shape, x.dtype)
        if isinstance(value := x.value, Tracer):
            raise Reached
        return value[()] if x.scalar else np.array(value)
    if kind is np.ndarray and x.dtype == object:
        plain(x.ravel().tolist())
    elif kind is list or kind is tuple:
        return kind(plain(item, function) for item in x)
    elif kind is dict:
        return {key: plain(item, function) for key, item in x.items()}
    elif isinstance(x, Opaque):
        return x.as_scipy()
    elif isinstance(x, SparseArray):
        return x.pattern.to_scipy(plain(x.data), x.legacy)
    elif any(is_inlined(base.__module__) for base in kind.__mro__) and not tree.kind_of(kind):
        if holds_traced_data([x]):
            raise Reached
    elif callable(x):
        return x if isinstance(x, type | np.ufunc) else function(x)
    elif tree.kind_of(kind) and any(type(leaf) is TracedArray for leaf in tree.leaves(x)):
        return tree.map(plain, x)
    return x


def write_back(arguments: Sequence[object], copies: Sequence[Any]) -> None:
    """Copy back what SciPy wrote into its copies of constant traced arrays."""
    for x, copy in zip(arguments, copies, strict=True):
        if type(x) is TracedArray and x.size and not x.scalar and np.asarray(x.value).tobytes() != copy.tobytes():
            x[...] = copy


class Watched:
    """A user's callback, as passed to SciPy. It raises ``Reached`` if it returns a traced value or branches on one."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: object, **kwargs: object) -> object:
        before = count_decisions()
        result = plain(self.__wrapped__(*args, **kwargs))
        if count_decisions() != before:
            raise Reached
        return result

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)
