"""Converting between users' trees and the engine's values, on entry to a transform and on exit."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from flatgrad.ad.core import (
    ArrayType,
    Trace,
    Tracer,
    escaped,
    heap,
    is_inexact,
    is_weak,
    layout,
    state,
    tree,
    type_of,
    with_weak,
)
from flatgrad.ad.core.device import is_cupy, placed_like
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.core.types import Array, Shape, Tangents, Tree, UserArray, Value, Values
from flatgrad.ad.numpy.handle import Tie, TracedArray, unwrap, wrap
from flatgrad.ad.numpy.values import NUMBERS, asvalue, is_foreign, snapshot, without_labels

P = ParamSpec("P")
T = TypeVar("T")


def is_array(leaf: object) -> bool:
    """Whether a leaf is a numeric array or NumPy scalar, plain or traced."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "O":
        return any(isinstance(item, TracedArray) for item in leaf.flat)
    if isinstance(leaf, (np.ndarray, np.generic)):
        return dtype_kind(leaf.dtype) in "biufc" and type(leaf).__name__ != "MaskedConstant"
    return type(leaf) is TracedArray or is_cupy(leaf)


def is_numeric(leaf: object) -> bool:
    """Whether a leaf is an array, or a Python number that fits in one."""
    return -(2**63) <= leaf < 2**63 if type(leaf) is int else type(leaf) in NUMBERS or is_array(leaf)


def is_differentiable(leaf: Any) -> bool:
    return type(leaf) in (float, complex) or (is_array(leaf) and dtype_kind(leaf.dtype) in "fcO")


def is_weak_leaf(leaf: object) -> bool:
    return leaf.scalar and is_weak(leaf.value) if type(leaf) is TracedArray else type(leaf) in NUMBERS


def as_data(leaf: object) -> Any:
    """Convert another library's array to a NumPy array, so that it can be traced. Other leaves pass through."""
    if type(leaf) is np.ndarray or type(leaf) in NUMBERS or not is_foreign(leaf):
        return leaf
    if (numbers := without_labels(leaf)) is not leaf:
        return numbers
    if getattr(type(leaf), "__array_ufunc__", None):
        raise TraceError(
            f"{user_line()} passes a {type(leaf).__name__}, whose labels or units flatgrad does not follow; "
            "convert it with .to_numpy() or np.asarray"
        )
    return np.asarray(leaf)


def require_no_labels(whole: Tree, what: str) -> None:
    """Raise if the tree holds a traced pandas or xarray object, which would lose its labels as a bare array."""
    for leaf in tree.leaves(whole):
        if without_labels(leaf) is not leaf and leaf.ndim:
            raise TraceError(
                f"{user_line()}: {what} has a {type(leaf).__name__} in it, which would lose its labels; convert it "
                "with .to_numpy(). Python's own loops and branches keep them"
            )


def arrays_in(thing: object) -> list[Any]:
    """The arrays in an object's attributes, at any depth. What a function closes over does not count."""

    def is_end(x: object) -> bool:
        is_ours = is_library(type(x).__module__) and callable(x) and not isinstance(x, MethodType | functools.partial)
        return heap.is_code(x) or is_ours or is_array(x) or is_foreign(x)

    holders = [x for x in heap.reach([thing], is_end) if not is_end(x)]
    found = [thing, *(part for x in holders for part in heap.parts(x))]
    return [x for x in found if not heap.is_code(x) and (is_array(x) or is_foreign(x))]


def require_unbatched(leaf: object, axis: int, size: int, path: str, remedy: str) -> None:
    """Raise if an opaque object looks batched.

    An object that is not a tree is shared by all batch elements or iterations. If each of its arrays has ``size`` rows,
    the user probably meant it to be mapped.
    """
    shapes = [tuple(np.shape(x)) for x in arrays_in(leaf) if np.ndim(x)]
    if shapes and all(-len(shape) <= axis < len(shape) and shape[axis] == size for shape in shapes):
        raise TraceError(
            f"{user_line()}: {path} is a {type(leaf).__name__} whose arrays have {size} rows, but it is no tree, "
            f"so they cannot be split; make it a dataclass or use flatgrad.tree.register, or {remedy}"
        )


def to_value(leaf: object) -> Value:
    if type(leaf) is np.ndarray and dtype_kind(leaf.dtype) in "fc":
        return snapshot(leaf)
    value = asvalue(unwrap(leaf))
    if isinstance(value, Tracer) and not value.owner.alive:
        raise escaped(value.owner)
    return value


def to_user(value: Value | np.generic, weak: bool = False, writable: bool = False) -> UserArray:
    """Wrap a value as a new array for the user. With ``writable``, even an integer array accepts traced writes."""
    if state.nans and not state.traces:
        state.nans.release([value])
    return wrap(value, writable) if value.shape else wrap(with_weak(value, weak))


class _ToPublic(Protocol):
    def __call__(self, value: Value | np.generic, weak: bool = False, writable: bool = False) -> Array: ...


to_public = cast(_ToPublic, to_user)  # the same function, for code whose signatures call a handle an Array


def order_of(leaf: Any) -> Shape | None:
    """The strides of a copy of an array that keeps the order of its axes in memory. None for C order."""
    if type(leaf) not in (np.ndarray, TracedArray) or leaf.ndim < 2 or leaf.flags.c_contiguous or 0 in leaf.strides:
        return None
    strides = layout.dense_like(leaf.shape, leaf.strides)
    return None if layout.is_contiguous(leaf.shape, strides) else strides


def fresh(leaf: Any) -> Any:
    """A copy of a leaf, so that writes to one do not affect the other."""
    if type(leaf) is TracedArray:
        return TracedArray(leaf.value, order_of(leaf))
    if is_cupy(leaf):
        return to_user(to_value(leaf))
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def by_value(argument: Any) -> Any:
    """An untraced argument with its arrays copied, so that the function cannot modify the caller's."""
    if type(argument) is np.ndarray and argument.dtype.kind != "O":
        return argument.copy(order="K")
    flat = Flat(argument, lambda leaf: False)
    return flat.rebuild([]) if any(map(is_array, flat.leaves)) else argument


def on_any_device(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate NumPy code that combines its arguments with NumPy constants, so that it accepts CuPy arrays.

    CuPy refuses to mix with NumPy arrays but a traced array does not, so the function runs under a trace.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if state.traces or not any(map(is_cupy, tree.leaves((args, kwargs)))):
            return function(*args, **kwargs)
        with Trace():
            results = Flat(function(*by_value(args), **by_value(kwargs)))
        return results.rebuild(results.values)

    return call


class Flat:
    """A user's tree flattened to a list of values, with the means to rebuild it.

    Leaves that ``traced`` rejects stay static.
    """

    def __init__(self, whole: Tree, traced: Callable[[object], bool] = is_numeric) -> None:
        leaves, structure = tree.flatten(whole)
        leaves = list(map(without_labels, leaves))
        self._fill(leaves, structure, [traced(leaf) for leaf in leaves])

    @classmethod
    def of(cls, leaves: list[Any], structure: tree.Structure, traced: list[bool]) -> "Flat":
        (made := cls.__new__(cls))._fill(leaves, structure, traced)
        return made

    def _fill(self, leaves: list[Any], structure: tree.Structure, traced: list[bool]) -> None:
        self.leaves, self.structure, self.traced = leaves, structure, traced
        chosen = [leaf for leaf, flag in zip(self.leaves, self.traced, strict=True) if flag]
        self.values = [to_value(leaf) for leaf in chosen]
        self.weak = [is_weak_leaf(leaf) for leaf in chosen]
        self.ties: dict[Hashable, Tie] = {}

    @property
    def types(self) -> list[ArrayType]:
        return [type_of(value) for value in self.values]

    def paths(self, prefix: str = "") -> list[str]:
        """The path of each value in the tree."""
        return [path for path, flag in zip(self.structure.paths(prefix), self.traced, strict=True) if flag]

    def rebuild(self, values: Values, writable: bool = False, share: bool = True) -> Any:
        """The tree with these values as its traced leaves.

        With ``share``, leaves that were the same array are so again.
        """
        remaining, made = zip(values, self.weak, strict=True), {}
        leaves = []
        for leaf, flag in zip(self.leaves, self.traced, strict=True):
            value, weak = next(remaining) if flag else (leaf, False)
            if not share or id(leaf) not in made or not getattr(leaf, "shape", ()):
                made[id(leaf)] = to_user(value, weak and not value.shape, writable) if flag else fresh(leaf)
            leaves.append(made[id(leaf)])
        return self.structure.unflatten(leaves)

    def arguments(self, values: Values, groups: Sequence[Hashable] | None = None, lift: bool = False) -> Any:
        """Rebuild the tree as the arguments of a transformed function.

        Each value gets its own array, and so its own derivative. Leaves that were the same array share a Tie if they
        are in the same group. With ``lift``, the untraced arrays accept traced indices and writes too.
        """
        return self.structure.unflatten(self.argument_leaves(values, groups, lift))

    def argument_leaves(
        self, values: Values, groups: Sequence[Hashable] | None = None, lift: bool = False
    ) -> list[Any]:
        remaining = zip(values, self.weak, groups or [None] * len(values), strict=True)
        leaves, copies = [], {}
        for leaf, flag in zip(self.leaves, self.traced, strict=True):
            if not flag:
                if id(leaf) not in copies:
                    lifted = lift and is_array(leaf) and leaf.shape
                    copies[id(leaf)] = to_user(to_value(leaf), writable=True) if lifted else fresh(leaf)
                leaves.append(copies[id(leaf)])
                continue
            value, weak, group = next(remaining)
            leaves.append(array := to_user(value, weak))
            if type(array) is TracedArray:
                array.storage.tie = self._tie(leaf, group)
                array.stride = order_of(leaf) if array.ndim > 1 and array.shape == leaf.shape else None
        return leaves

    def _tie(self, leaf: object, group: Hashable) -> Tie:
        if type(leaf) is TracedArray and not leaf.steps:
            outer = leaf.storage.tie = leaf.storage.tie or Tie()
            return self.ties.setdefault((id(outer), group), Tie(outer))
        return self.ties.setdefault((id(leaf), group), Tie())

    def derivative(self, values: Tangents) -> Any:
        """A tree of this layout with a new array per floating-point value, and None for every other leaf."""
        remaining = zip(values, self.values, self.weak, strict=True)
        leaves: list[UserArray | None] = []
        for flag in self.traced:
            value, own, weak = next(remaining) if flag else (None, None, False)
            if own is None or not is_inexact(own.dtype):
                leaves.append(None)
                continue
            value = np.zeros(own.shape, own.dtype)[()] if value is None else value
            leaves.append(to_user(placed_like(value, own), weak and bool(state.traces) and not value.shape))
        return self.structure.unflatten(leaves)

    def conform(self, other: Tree, what: str, cotangent: bool = False) -> list[Value | None]:
        """Flatten the tangents or cotangents in ``other`` to one per value, checked against this tree.

        None means zero.
        """
        found = self.structure.match(other, what, spread=lambda node: node is None, project=cotangent)
        leaves = [leaf for leaf, flag in zip(found, self.traced, strict=True) if flag]
        results: list[Value | None] = []
        for position, (leaf, own) in enumerate(zip(leaves, self.values, strict=True)):
            value = None if leaf is None or not is_inexact(own.dtype) else to_value(leaf)
            if value is not None and value.shape != own.shape:
                raise ValueError(f"{self.paths(what)[position]}: expected shape {own.shape}, found {value.shape}")
            if value is not None and value.dtype.kind == "c" and own.dtype.kind != "c":
                raise TypeError(f"{self.paths(what)[position]}: expected a real dtype, found {value.dtype}")
            results.append(value if value is None or value.dtype == own.dtype else value.astype(own.dtype))
        return results
