"""destructure: flattening a tree into one vector, and rebuilding it."""

from typing import Any, Literal

import numpy as np

from flatgrad.ad.core import tree as trees
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Array, ArrayLike, Tree
from flatgrad.ad.numpy.boundary import fresh, is_differentiable, is_weak_leaf
from flatgrad.ad.numpy.handle import identity
from flatgrad.ad.numpy.sharing import require_no_views
from flatgrad.parameters.axes import Slot
from flatgrad.parameters.packing import as_array, joined, list_shape, slots_for, with_own_arrays


class Restructure:
    """Turns a flat vector into a tree like the one given to ``destructure``. It is differentiable."""

    def __init__(self, leaves: list[object], structure: trees.Structure, order: Literal["C", "F"]) -> None:
        taken = [is_differentiable(leaf) and not is_weak_leaf(leaf) for leaf in leaves]
        self._structure, self._order, self._slots = structure, order, slots_for(leaves, taken)
        self._kept = [None if flag else fresh(leaf) for leaf, flag in zip(leaves, taken, strict=True)]
        self._dtypes = [
            np.result_type(as_array(x).dtype) if flag else None for x, flag in zip(leaves, taken, strict=True)
        ]
        dtypes = {dtype for dtype in self._dtypes if dtype is not None}
        self.dtype = np.result_type(*dtypes) if dtypes else np.dtype(float)
        self.size = max((slot.stop for slot in self._slots if slot), default=0)

    def __call__(self, flat: ArrayLike) -> Any:
        flat = as_array(flat)
        if flat.shape != (self.size,):
            raise ValueError(f"restructure: expected a vector of shape ({self.size},), found {flat.shape}")
        if dtype_kind(flat.dtype) not in "biuf" + self.dtype.kind:
            raise TypeError(f"restructure: expected a vector of {self.dtype}, found {flat.dtype}")
        made: dict[tuple[Slot | None, np.dtype | None], Array] = {}
        leaves = []
        for slot, dtype, kept in zip(self._slots, self._dtypes, self._kept, strict=True):
            if slot is not None and dtype is not None and (slot, dtype) not in made:
                part = (
                    flat[slot.start : slot.stop].reshape(slot.shape, order=self._order)
                    if slot.shape
                    else flat[slot.start]
                )
                made[slot, dtype] = (part if dtype.kind == "c" else part.real).astype(dtype)
            leaves.append(fresh(kept) if slot is None else made[slot, dtype])
        return self._structure.unflatten(leaves)

    def flatten(self, gradients: Tree) -> Array:
        """Flatten a tree of the same layout, such as a gradient. None counts as zero.

        Where the original tree had a tied array and this one has two different arrays, they are summed.
        """
        leaves = self._structure.match(gradients, spread=lambda node: node is None)
        terms: dict[Slot, dict[int, Array]] = {slot: {} for slot in self._slots if slot}
        for position, (slot, leaf) in enumerate(zip(self._slots, leaves, strict=True)):
            if slot is not None and leaf is not None:
                array = as_array(leaf)
                if array.shape != slot.shape:
                    path = self._structure.paths()[position] or "the tree"
                    raise ValueError(f"{path}: expected shape {slot.shape}, found {array.shape}")
                terms[slot][id(identity(leaf))] = array
        groups = [[*found.values()] or [np.zeros(slot.shape, self.dtype)] for slot, found in terms.items()]
        parts = [sum(others, first) for first, *others in groups]
        return joined(parts, np.result_type(self.dtype, *{part.dtype for part in parts}), self._order)


def destructure(tree: Tree, order: Literal["C", "F"] = "C") -> tuple[Array, Restructure]:
    """Flatten the floating-point and complex arrays of a tree into one new vector.

    Python numbers, integer arrays and other leaves are not part of the vector; ``restructure`` keeps them. An array
    that appears twice is stored once.

    Args:
        tree: A tree of arrays.
        order: ``"C"`` reads each array by rows, and ``"F"`` by columns.

    Returns:
        ``(flat, restructure)``. ``flat`` has the widest dtype of the arrays. ``restructure(vector)`` is differentiable,
        and rebuilds a tree with the original shapes and dtypes. ``restructure.flatten(grads)`` flattens a gradient tree
        in the same order.

    Raises:
        ValueError: If two different arrays share memory.

    Examples:
        >>> flat, restructure = fg.destructure({"w": np.array([[1.0, 2.0], [3.0, 4.0]]), "depth": 2})
        >>> flat
        array([1., 2., 3., 4.])
        >>> restructure(10 * flat)
        {'w': array([[10., 20.],
               [30., 40.]]), 'depth': 2}
    """
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    tree = with_own_arrays(tree)
    require_no_views(tree)
    leaves, structure = trees.flatten(tree)
    restructure = Restructure(leaves, structure, order)
    if not restructure.size and any(map(list_shape, trees.leaves(tree, lambda node: bool(list_shape(node))))):
        raise TypeError(
            "destructure found no floating-point array: a list is a tree, and its Python numbers stay inside "
            "restructure. Convert it with np.array(..., dtype=float), or use ComponentArray"
        )
    return restructure.flatten(tree), restructure
