"""Converts between the user's state, an array or a tree of arrays, and one real vector."""

import itertools
import math

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.extension import Array, Shape, Tree, tree
from flatgrad.parameters.components import ComponentArray


def to_reals(x: Array) -> Array:
    """A real vector: the elements of ``x``, or their real parts followed by their imaginary parts."""
    x = x.reshape(-1)
    return np.concatenate([x.real, x.imag]) if x.dtype.kind == "c" else x


def from_reals(reals: Array, shape: Shape, dtype: np.dtype) -> Array:
    """The inverse of ``to_reals`` along the last axis, as a new array."""
    if dtype.kind == "c":
        half = reals.shape[-1] // 2
        reals = reals[..., :half] + 1j * reals[..., half:]
    return reals.astype(dtype).reshape(reals.shape[:-1] + shape)[()]


def _stacked_shape(node: Tree) -> Shape | None:
    """The shape of a node that counts as one array, or None. Such a node is a number, an array, a list of those with
    equal shapes, or a tuple of numbers."""
    if not isinstance(node, list | tuple) or type(node) not in (list, tuple):
        return None if tree.kind_of(type(node)) else getattr(node, "shape", ())
    if isinstance(node, tuple) and any(getattr(item, "shape", ()) for item in node):
        return None
    shapes = set(map(_stacked_shape, node))
    shape = shapes.pop() if shapes else ()
    return None if shapes or shape is None else (len(node), *shape)


def _is_part(node: Tree) -> bool:
    return isinstance(node, ComponentArray) or hasattr(node, "nnz") or _stacked_shape(node) is not None


class _StatePart:
    """One array or ComponentArray of the state."""

    def __init__(self, start: Tree, name: str) -> None:
        self.names = start if isinstance(start, ComponentArray) else None
        array = self.array(start, name)
        self.shape = array.shape
        self.dtype = np.dtype(array.dtype.type if array.dtype.kind in "fc" else np.float64)
        self.size = math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1)
        if self.dtype == np.float16:
            raise TypeError(f"{name}: float16 is too coarse for error control; use float32 or float64")

    def array(self, x: Tree, name: str) -> Array:
        if isinstance(x, ComponentArray):
            if self.names is not None and x.axes != self.names.axes:
                raise ValueError(f"{name}: expected the components {self.names.axes}, found {x.axes}")
            return asarray(x.data)
        if isinstance(x, dict) and self.names is not None and x.keys() == self.names.keys():
            return self.array(ComponentArray({key: x[key] for key in self.names.keys()}), name)  # noqa: SIM118
        if isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], dict):
            raise TypeError(f"{name} looks like a layer's (y, state); take y, as in model(u, params, state)[0]")
        if x is None or isinstance(x, dict) or (array := unmasked(x, name)).dtype.kind not in "biufc":
            raise TypeError(f"{name}: expected an array or a ComponentArray, found {type(x).__name__}")
        return array

    def flatten(self, x: Tree, name: str, may_broadcast: bool) -> Array:
        array = self.array(x, name)
        if may_broadcast and not array.shape:
            array = np.broadcast_to(array, self.shape)
        if array.shape != self.shape:
            expected = "a scalar or the state's shape" if may_broadcast else "the state's shape"
            raise ValueError(f"{name}: expected {expected} {self.shape}, found {array.shape}")
        if array.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError(f"{name} is complex, but the state is {self.dtype}; make u0 complex")
        return to_reals(array.astype(self.dtype))

    def columns(self, x: Tree, name: str) -> Array:
        array = self.array(x.data if isinstance(x, ComponentArray) else x, name)
        if not array.ndim or array.shape[:-1] != self.shape or not array.shape[-1]:
            raise ValueError(f"{name}: expected the state's shape {self.shape} and one more axis, found {array.shape}")
        if array.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError(f"{name} is complex, but the state is {self.dtype}; make u0 complex")
        return to_reals(array.astype(self.dtype)).reshape(-1, array.shape[-1])

    def restore(self, reals: Array) -> Array | ComponentArray:
        array = from_reals(reals, self.shape, self.dtype)
        return array if self.names is None else self.names.like(array)


def unmasked(x: Tree, name: str) -> Array:
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask a solve would ignore; pass its .filled(value)")
    return asarray(x)


class StateLayout:
    """Where each part of a state lies in the vector. The vector has the widest of the parts' precisions."""

    def __init__(self, start: Tree, name: str = "u0") -> None:
        leaves, self.structure = tree.flatten(start, _is_part)
        self.parts = list(map(_StatePart, leaves, self.structure.paths(name)))
        self.edges = list(itertools.accumulate((part.size for part in self.parts), initial=0))
        self.size = self.edges[-1]
        if not self.size:
            raise ValueError(f"{name}: expected at least one component, found {start!r}")
        self.dtype: np.dtype = np.finfo(np.result_type(*(part.dtype for part in self.parts))).dtype
        self.is_complex = any(part.dtype.kind == "c" for part in self.parts)

    def flatten(self, state: Tree, name: str, may_broadcast: bool = False) -> Array:
        """The state as a vector. With ``may_broadcast``, a scalar may stand for a whole array or subtree."""
        leaves = self.structure.match(state, name, lambda node: may_broadcast and _stacked_shape(node) == ())
        named = zip(self.parts, leaves, self.structure.paths(name), strict=True)
        pieces = [part.flatten(leaf, path, may_broadcast) for part, leaf, path in named]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces).astype(self.dtype)

    def columns(self, states: Tree, name: str) -> Array:
        """A matrix with one column for each state, from a state whose arrays all have one extra last axis."""
        named = zip(self.parts, self.structure.match(states, name), self.structure.paths(name), strict=True)
        blocks = [part.columns(leaf, path) for part, leaf, path in named]
        if len({block.shape[1] for block in blocks}) > 1:
            raise ValueError(f"{name}: expected last axes of one length, found {[block.shape[1] for block in blocks]}")
        return np.concatenate(blocks).astype(self.dtype)

    def restore(self, u: Array) -> Tree:
        """The user's form of a state, or of a stack of them."""
        if len(self.parts) == 1:
            return self.structure.unflatten([self.parts[0].restore(u)])
        spans = zip(self.parts, itertools.pairwise(self.edges), strict=True)
        return self.structure.unflatten([part.restore(u[..., start:end]) for part, (start, end) in spans])

    def owners(self) -> Array:
        """For each index of the vector, the index of the real part of the same element."""
        places = [
            start + np.arange(part.size) % max(math.prod(part.shape), 1)
            for part, start in zip(self.parts, self.edges, strict=False)
        ]
        return np.concatenate(places)

    def weights(self, given: Tree, name: str) -> Array:
        """A real number for each element of the state, repeated for its imaginary part."""
        flat = self.flatten(given, name, may_broadcast=True)
        return asarray(flat)[self.owners()] if self.is_complex else flat
