"""Cutting a data set into batches along axis 0."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NoReturn, TypeAlias

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Array, Shape, Tree
from flatgrad.ad.numpy.boundary import is_array, require_unbatched
from flatgrad.ad.numpy.values import is_foreign
from flatgrad.parameters.packing import list_shape

Data: TypeAlias = Tree | Callable[[int], Iterable[Tree]]


def _has_rows(node: object) -> bool:
    return bool(getattr(node, "shape", ()))


def _shapes(whole: Tree) -> list[Shape]:
    return [leaf.shape for leaf in tree.leaves(whole, _has_rows) if _has_rows(leaf)]


def as_arrays(data: Tree) -> Tree:
    """The tree with its lists of numbers, and its arrays and tables from other libraries, converted to NumPy arrays."""

    if type(data) is tuple and all(type(item) is np.ndarray for item in data):
        return data  # a fast path for the usual batch, since the walk is slow next to a small training step

    def convert(leaf: object) -> object:
        return np.asarray(leaf) if is_foreign(leaf) or type(leaf) is list else leaf

    return tree.map(convert, data, is_leaf=lambda node: bool(list_shape(node)))


def batch_size(batch: Tree) -> int:
    """The length of the first array, or 1 if there is none."""
    return next((leaf.shape[0] for leaf in tree.leaves(batch, _has_rows) if _has_rows(leaf)), 1)


def source(data: Data, name: str) -> Callable[[int], Iterable[tuple[Tree, int]]]:
    """Normalise ``data`` to a function from the epoch to ``(batch, size)`` pairs, without the empty batches."""
    if callable(data):
        return lambda epoch: ((batch, size) for batch in map(as_arrays, data(epoch)) if (size := batch_size(batch)))
    if isinstance(data, Iterable) and tree.kind_of(type(data)) is None and not hasattr(data, "shape"):
        raise TypeError(
            f"{name} must be one batch or a function from the epoch to its batches, not a {type(data).__name__}; "
            "use flatgrad.batches, or lambda epoch: ..."
        )
    if type(data) is list and data and all(isinstance(item, tuple | dict) for item in data):
        raise TypeError(
            f"{name} looks like a list of batches, but would be one batch; pass lambda epoch: {name} to go through "
            f"them, or tuple({name}) to give the loss all of them at once"
        )
    whole = as_arrays(data)
    only = [(whole, batch_size(whole))] if batch_size(whole) else []
    return lambda epoch: only


class _Examples:
    """A list with one item per example, such as a string, that cannot be stacked. Indexing it gives a list."""

    def __init__(self, items: Sequence[Tree]) -> None:
        self.items, self.shape = items, (len(items),)

    def __getitem__(self, index: Array | slice) -> list[Tree]:
        return list(self.items[index]) if isinstance(index, slice) else [self.items[i] for i in index]


def _are_alike(items: Sequence[Tree]) -> bool:
    """Whether the items are trees of numbers with one structure and equal shapes, so that they can be stacked."""
    layouts = {(structure, *map(np.shape, leaves)) for leaves, structure in map(tree.flatten, items)}
    return len(layouts) == 1 and bool(tree.leaves(items)) and all(map(_is_numbers, tree.leaves(items)))


def _is_numbers(leaf: object) -> bool:
    return is_array(leaf) or type(leaf) in (bool, int, float, complex)


def _read_list(items: list[Tree], count: int | None, path: str) -> Tree:
    """Decide whether a list has one item per example, or holds arrays that each have one row per example. ``count`` is
    the number of examples, if that is known."""
    rows = {shape[0] for shape in _shapes(items)}
    alike = _are_alike(items)
    if count is None:
        by_example, by_array = not rows or (alike and len(items) > 1), bool(rows)
    else:
        by_example, by_array = len(items) == count, rows == {count}
    if by_example and by_array and alike:
        raise ValueError(
            f"{path} is a list of {len(items)} items of one shape; pass np.stack(...) if each is an example, "
            "or tuple(...) if each holds a row for every example"
        )
    if by_example and not by_array:
        return tree.map(lambda *leaves: np.stack(leaves), *items) if alike else _Examples(items)
    if not rows:
        raise ValueError(f"{path}: expected {count} items, found {len(items)}; make it a tuple if the batches share it")
    return [_read_lists(item, count, f"{path}[{i}]") for i, item in enumerate(items)]


def _read_lists(data: Tree, count: int | None, prefix: str) -> Tree:
    def is_list(node: object) -> bool:
        return type(node) is list and bool(node)

    leaves, structure = tree.flatten(data, lambda node: is_list(node) or _has_rows(node))
    lengths = [leaf.shape[0] for leaf in leaves if _has_rows(leaf)]
    lengths += [len(leaf) for leaf in leaves if is_list(leaf) and not _shapes(leaf) and len(leaves) > 1]
    count = next(iter(lengths), None) if count is None else count
    pairs = zip(leaves, structure.paths(prefix), strict=True)
    return structure.unflatten([_read_list(leaf, count, path) if is_list(leaf) else leaf for leaf, path in pairs])


class Dataset:
    """A validated data set. Indexing it gives a tree with those rows of each array."""

    def __init__(self, data: Tree) -> None:
        data = tree.map(lambda leaf: np.array(leaf) if type(leaf) is range else leaf, as_arrays(data))
        self.data = _read_lists(data, None, "data")
        if not _shapes(self.data):
            raise ValueError("data holds no array with an axis to cut")
        self.count = batch_size(self.data)
        leaves, structure = tree.flatten(self.data, self._stays_whole)
        for leaf, path in zip(leaves, structure.paths("data"), strict=True):
            self._check(leaf, path)
        self._leaves, self._structure = tree.flatten(self.data, _has_rows)

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Tree]]:
        return Dataset, (self.data,)

    def _stays_whole(self, node: object) -> bool:
        return _has_rows(node) or (type(node) is tuple and not _shapes(node))

    def _check(self, leaf: Any, path: str) -> None:
        if _has_rows(leaf):
            if leaf.shape[0] != self.count:
                raise ValueError(f"{path}: expected {self.count} rows, as in the first array, found shape {leaf.shape}")
        elif isinstance(leaf, Sized) and not isinstance(leaf, str | bytes | np.ndarray) and len(leaf) == self.count > 1:
            kind = type(leaf).__name__
            raise ValueError(f"{path} is a {kind} with an item per example, which would not be cut; make it a list")
        else:
            require_unbatched(leaf, 0, self.count, path, "close over it if the batches share it")

    def __getitem__(self, index: Array | slice) -> Tree:
        return self._structure.unflatten([leaf[index] if _has_rows(leaf) else leaf for leaf in self._leaves])


class _Batches:
    def __init__(self, rows: Dataset, size: int, seed: int | None) -> None:
        self.rows, self.size, self.seed = rows, size, seed

    def __call__(self, epoch: int) -> Iterator[Tree]:
        count, size, seed = self.rows.count, self.size, self.seed
        order = np.arange(count) if seed is None else np.random.default_rng([seed, epoch]).permutation(count)
        return (self.rows[order[start : start + size]] for start in range(0, count, size))

    def __iter__(self) -> NoReturn:
        raise TypeError("the order depends on the epoch; write for batch in batches(data, size)(epoch)")


def batches(data: Tree, size: int, shuffle: bool = True, seed: int = 0) -> Callable[[int], Iterator[Any]]:
    """Cut a data set into batches along axis 0.

    The order depends only on the seed and the epoch, so a resumed run sees the same batches.

    Args:
        data: A tree of arrays that all have the same length on axis 0. A list with one item per example is cut too, and
            its items are stacked if they can be.
        size: The number of rows in a batch. The last batch may have fewer.
        shuffle: Whether each epoch has its own random order.
        seed: The seed of those orders, which must not be negative.

    Returns:
        A function from the epoch to an iterator of trees like ``data``. Pass it to ``fit`` as ``data``.

    Examples:
        >>> list(fg.batches({"x": np.arange(5)}, 3, shuffle=False)(0))
        [{'x': array([0, 1, 2])}, {'x': array([3, 4])}]
    """
    if np.ndim(size):
        raise TypeError("size must be an integer; several arrays go in one tuple, as in batches((x, y), 32)")
    rows = Dataset(data)
    if operator.index(size) < 1:
        raise ValueError(f"size must be positive, not {size}")
    if operator.index(seed) < 0:
        raise ValueError(f"seed must not be negative, not {seed}")
    return _Batches(rows, size, seed if shuffle else None)
