"""Moving the leaves of a tree into a flat vector, and reading and writing them there."""

import traceback
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.core import concrete, is_concrete, state, tree
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import user_frame
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.core.types import Array, ArrayLike, Shape, Tree, TreeT
from flatgrad.ad.numpy.boundary import as_data, is_array, is_differentiable, is_numeric, is_weak_leaf
from flatgrad.ad.numpy.handle import TracedArray, identity
from flatgrad.ad.numpy.sharing import require_no_views
from flatgrad.parameters.axes import Axes, Constant, Place, Slot, allocate_slots, mark_real


def is_flat(node: object) -> bool:
    """Whether this is a ComponentArray."""
    return hasattr(type(node), "_names_last_axis")


def with_own_arrays(whole: TreeT) -> TreeT:
    """Convert another library's arrays in a tree, such as PyTorch's, to NumPy arrays. Ties are kept."""
    made: dict[int, object] = {}
    return tree.map(lambda leaf: made.setdefault(id(leaf), as_data(leaf)), whole)


def as_array(x: Any) -> Array:
    """Convert to an array, without moving one off its device. A ComponentArray gives its data."""
    x = x.data if is_flat(x) else x
    if isinstance(x, np.ndarray) and type(x) is not np.ndarray:
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("a MaskedArray's mask would be lost; pass its filled(), and give a loss the mask as where=")
        x = np.asarray(x)
    return x if is_array(x) and x.dtype != object else asarray(x)


def list_shape(node: object) -> Shape | None:
    """The shape of a scalar or of nested lists of scalars; None for anything else."""
    if type(node) is not list:
        return () if is_numeric(node) and type(node) is not bool and not getattr(node, "shape", ()) else None
    shapes = set(map(list_shape, node))
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else (len(node), *shape)


def named_tree(whole: Tree) -> Tree:
    """Replace each ComponentArray in a tree by its ``to_tree()``. One that appears twice gives tied arrays."""
    opened: dict[int, Tree] = {}

    def open_up(node: Any) -> Tree:
        return opened.setdefault(id(node), node.to_tree()) if is_flat(node) else node

    return tree.map(open_up, whole, is_leaf=is_flat)


def slots_for(leaves: Sequence[object], taken: Sequence[bool]) -> list[Slot | None]:
    """Assign a slot to each leaf flagged in ``taken``. Tied arrays share one; scalars never do."""

    def request(position: int, leaf: object) -> tuple[Hashable, Shape]:
        shape = getattr(leaf, "shape", ())
        return (id(identity(leaf)) if shape else (position,)), shape

    return allocate_slots(
        request(i, leaf) if flag else None for i, (leaf, flag) in enumerate(zip(leaves, taken, strict=True))
    )


def joined(parts: Iterable[Array], dtype: np.dtype, order: Literal["C", "F"] = "C") -> Array:
    """Concatenate the arrays' elements into a new vector. During a trace, traced values can be written into it."""
    vectors = [np.ravel(asarray(part) if getattr(part, "dtype", None) == "O" else part, order) for part in parts]
    foreign = next((v for v in vectors if not isinstance(v, np.ndarray)), None)
    if foreign is not None:  # a device array concatenates only with its own kind
        vectors = [np.asarray(v, like=foreign) if isinstance(v, np.ndarray) else v for v in vectors]
    flat = np.concatenate(vectors, dtype=dtype) if vectors else np.zeros(0, dtype)
    return asarray(flat) if state.traces else flat


def _is_called_back() -> bool:
    """Whether a solver or a transform is running the user's code.

    There a ComponentArray is a result, such as an ODE's ``ComponentArray(x=u.v, distance=u.v)``, and not a set of
    parameters. Copying arrays that share memory then breaks no tie, so it is allowed.
    """
    callers = traceback.walk_stack(user_frame())
    return any(author(frame.f_globals.get("__name__")) is Author.FLATGRAD for frame, _ in callers)


def pack(whole: Tree) -> tuple[Axes, Array]:
    """The layout and the data of the ComponentArray of a tree."""
    whole = with_own_arrays(named_tree(whole))
    try:
        require_no_views(whole)
    except ValueError:
        if not _is_called_back():
            raise
    given, structure = tree.flatten(whole, lambda node: bool(list_shape(node)))
    weak = [all(map(is_weak_leaf, tree.leaves(leaf))) and list_shape(leaf) is not None for leaf in given]
    leaves = [
        as_array(x) if flag or type(x) is list or is_differentiable(x) else x
        for x, flag in zip(given, weak, strict=True)
    ]
    taken = [flag or is_differentiable(leaf) for leaf, flag in zip(leaves, weak, strict=True)]
    # Python numbers adapt to the arrays beside them, as they do in arithmetic.
    kinds = [
        (1j if x.dtype.kind == "c" else 1.0) if w else x.dtype for x, w, t in zip(leaves, weak, taken, strict=True) if t
    ]
    dtype = np.result_type(*set(kinds), 1.0)
    real = [flag and leaf.dtype.kind != "c" for leaf, flag in zip(leaves, taken, strict=True)]
    slots = mark_real(slots_for(leaves, taken), real)
    places, parts = [], {}
    for position, (leaf, slot) in enumerate(zip(leaves, slots, strict=True)):
        try:
            places.append(slot or _constant(leaf))
            if slot:
                parts[slot] = _exactly(leaf, dtype)
        except TypeError as error:
            raise TypeError(f"{structure.paths()[position]}: {error}") from None
    return Axes(structure, tuple(places)), joined(parts.values(), dtype)


def _constant(leaf: object) -> Constant:
    if type(leaf) is TracedArray and not is_concrete(leaf.value):
        raise TypeError(f"a traced {leaf.dtype} array cannot be a constant of a ComponentArray; convert it to float")
    return Constant(concrete(leaf.value) if type(leaf) is TracedArray else leaf)


def _exactly(leaf: Array, dtype: np.dtype) -> Array:
    """Return ``leaf`` after checking that ``dtype`` holds its integers exactly and its floats within range."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and np.any(leaf.astype(dtype) != leaf):
        raise TypeError(f"{dtype} cannot hold {leaf} exactly; pass a float, or an integer array to keep it aside")
    if isinstance(leaf, np.ndarray) and dtype_kind(leaf.dtype) in "fc" and not np.can_cast(leaf.dtype, dtype):
        with np.errstate(over="ignore", under="ignore"):
            held = leaf.astype(dtype)
        if np.any(np.isinf(held) & ~np.isinf(leaf)) or np.any((held == 0) & (leaf != 0)):
            raise TypeError(
                f"{leaf} is outside the range of {dtype}, which the arrays have; pass it as np.{leaf.dtype}"
            )
    return leaf


def checked(axes: Axes, data: Array) -> Array:
    """Check that the last axis of ``data`` has the size of the layout."""
    if getattr(data, "shape", ())[-1:] != (axes.size,):
        found = f"shape {data.shape}" if hasattr(data, "shape") else type(data).__name__
        raise ValueError(f"ComponentArray: expected data of shape (..., {axes.size}), found {found}")
    return data


def read(data: Array, place: Place) -> Any:
    """A view of one leaf, after the batch axes of ``data``. An unbatched scalar is a copy, as ``data[i]`` is."""
    if isinstance(place, Constant):
        return place.value
    start, stop, shape, real = place
    if shape:
        part = data[..., start:stop]
        part = part if len(shape) == 1 else part.reshape(data.shape[:-1] + shape)
    else:
        part = data[start] if data.ndim == 1 else data[..., start]
    return part.real if real else part


def write(data: Array, place: Place, value: ArrayLike, path: str) -> None:
    """Assign to one leaf, with NumPy's broadcasting."""
    if isinstance(place, Constant):
        raise TypeError(f"{path} is a constant, not a part of the flat vector; build a new ComponentArray")
    shape, found = data.shape[:-1] + place.shape, as_array(value).shape
    if len(found) > len(shape) or any(n not in (1, m) for n, m in zip(found[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{path}: expected shape {shape}, found {found}")
    if (place.real or data.dtype.kind != "c") and as_array(value).dtype.kind == "c":
        raise TypeError(f"{path} is real, so it cannot take a complex value; build it from a complex one")
    if place.shape:
        read(data, place)[...] = value
    else:
        data[..., place.start] = value
