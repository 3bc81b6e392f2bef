"""Maps a tree of parameters to the flat vector of a minimiser or a sampler, and caches the code compiled for it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.device import is_cupy, to_cpu
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import is_differentiable, is_weak_leaf, to_user, to_value
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.walks import keeping_real
from flatgrad.parameters.axes import Constant, Slot
from flatgrad.parameters.flattening import destructure
from flatgrad.parameters.packing import list_shape, named_tree, slots_for, with_own_arrays
from flatgrad.parameters.support import Support

T = TypeVar("T")
_CACHE_SIZE = 8  # the number of compiled functions that each solver keeps


def _fixed(leaf: object) -> Hashable:
    try:
        return Constant(leaf)
    except TypeError:
        return id(leaf)


def _slots(leaves: list[object]) -> list[Slot | None]:
    return slots_for(leaves, list(map(is_differentiable, leaves)))


def as_parameters(params: Tree) -> Tree:
    """Convert other libraries' arrays to NumPy's, and likewise a bare list of numbers, which is SciPy's usual start."""
    return with_own_arrays(1.0 * np.array(params) if list_shape(params) else params)


class Coordinates:
    """The unconstrained numbers of a tree as a real float64 vector: the real parts, then the imaginary parts of the
    complex leaves. Two instances are equal if they map every vector to the same tree."""

    _is_fixed = True

    def __init__(self, params: Tree, support: Tree = None) -> None:
        self.support = Support(params, support)
        self.free_start = self.support.free(self.support.params)
        arrays = tree.map(lambda x: to_user(to_value(x)) if _is_python_float(x) else x, self.free_start)
        self._like, self._restructure = destructure(arrays)
        flat, self.complex = to_cpu(self._like), np.zeros(0, int)
        if flat.dtype.kind == "c":
            probe = keeping_real(self._restructure(np.full(flat.size, 1j)))
            self.complex = np.flatnonzero(to_cpu(destructure(probe)[0]).imag)
        self.start = np.concatenate([flat.real, flat.imag[self.complex]], dtype=np.float64)

    def on_device(self, x: np.ndarray) -> Array:
        return np.array(x, like=self._like)

    def free(self, x: Array) -> Tree:
        flat = x[: self._like.size]
        if self.complex.size:
            flat = flat.astype(np.complex128)
            flat[self.complex] += 1j * x[self._like.size :]
        numbers = self._restructure(flat)
        return tree.map(lambda old, new: weak(new) if _is_python_float(old) else new, self.free_start, numbers)

    def tree(self, x: Array) -> Tree:
        return self.support.constrained(self.free(x))

    def limit(self, bound: Tree, default: float, name: str) -> np.ndarray:
        """A bound for each coordinate, from a tree in which a number or None may stand for a whole subtree."""
        if self.complex.size:
            raise TypeError("complex parameters cannot have bounds")
        leaves, structure = tree.flatten(named_tree(self.free_start))
        limits, slots = np.full(self.start.size, default), _slots(leaves)
        for slot, value, path in zip(slots, self.support.limits(bound, name), structure.paths(name), strict=True):
            if slot and value is not None:
                if np.isnan(value).any():
                    raise ValueError(f"{path} is NaN; None or an infinity stands for no bound")
                own = limits[slot.start : slot.stop]  # a tied array must satisfy the bounds of each of its names
                own[:] = (np.maximum if default < 0 else np.minimum)(own, np.broadcast_to(value, slot.shape).ravel())
        return limits

    def labels(self) -> list[str]:
        """The name of the leaf of each coordinate."""
        leaves, structure = tree.flatten(named_tree(self.free_start))
        slots = _slots(leaves)
        names = {slot: path for slot, path in reversed([*zip(slots, structure.paths("params"), strict=True)]) if slot}
        real = [names[slot] for slot in sorted(names) for _ in range(slot.start, slot.stop)]
        return real + [real[k] for k in self.complex]

    @functools.cached_property
    def _key(self) -> Hashable:
        leaves, structure = tree.flatten(self.free_start)
        slots = _slots(leaves)
        kinds: list[Any] = [
            (slot, type(leaf), getattr(leaf, "dtype", None), is_cupy(leaf) and leaf.device.id) if slot else _fixed(leaf)
            for slot, leaf in zip(slots, leaves, strict=True)
        ]
        return structure, *kinds, self.support.constraints

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Coordinates) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _is_python_float(leaf: object) -> bool:
    return is_weak_leaf(leaf) and is_differentiable(leaf)


def cached_per_function(compile_for: Callable[..., T]) -> Callable[..., T]:
    """Cache ``compile_for(*keys)`` for the last few user functions. The wrapper is called as ``(function, *keys)``.

    The compiled result takes the function as an argument, so jit's guards decide what can be reused. The cache is keyed
    on the code object, so a ``lambda`` that is created for each call counts as one function.
    """
    cached: Callable[..., T] = functools.lru_cache(_CACHE_SIZE)(lambda _, *keys: compile_for(*keys))
    return lambda function, *keys: cached(getattr(function, "__code__", type(function)), *keys)
