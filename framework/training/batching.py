"""Cutting a data set into batches along axis 0."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.tree import Tree
from flatgrad.ad.numpy.boundary import is_array
from flatgrad.parameters.packing import list_shape


def _has_rows(node: Any) -> bool:
    return bool(getattr(node, "shape", ()))


def as_arrays(data: Tree) -> Tree:
    """The tree with its lists of numbers, and its tables from other libraries, as arrays."""

    if type(data) is tuple and all(type(item) is np.ndarray for item in data):
        return data  # the usual batch, which a small training step would wait on

    def convert(leaf: Any) -> Any:
        foreign = hasattr(leaf, "__array__") and not is_array(leaf)
        return np.asarray(leaf) if foreign or type(leaf) is list else leaf

    return tree.map(convert, data, is_leaf=lambda node: bool(list_shape(node)))


def batch_size(batch: Tree) -> int:
    """The length of the first array, or 1 if there is none."""
    return next((leaf.shape[0] for leaf in tree.leaves(batch, _has_rows) if _has_rows(leaf)), 1)


def row_count(data: Tree) -> int:
    """The length that all the arrays share."""
    leaves, structure = tree.flatten(data, _has_rows)
    if not any(map(_has_rows, leaves)):
        raise ValueError("data holds no array with an axis to cut")
    count = batch_size(data)
    for path, leaf in zip(structure.paths("data"), leaves, strict=True):
        if _has_rows(leaf) and leaf.shape[0] != count:
            raise ValueError(f"{path}: expected {count} rows, as in the first array, found shape {leaf.shape}")
    return count


def rows_of(data: Tree) -> Callable[[Any], Tree]:
    """A function from an index to those rows of each array."""
    leaves, structure = tree.flatten(data, _has_rows)
    return lambda index: structure.unflatten([leaf[index] if _has_rows(leaf) else leaf for leaf in leaves])


class _Batches:
    def __init__(self, rows: Callable[[Any], Tree], count: int, size: int, seed: int | None) -> None:
        self.rows, self.count, self.size, self.seed = rows, count, size, seed

    def __call__(self, epoch: int) -> Iterator[Tree]:
        count, size, seed = self.count, self.size, self.seed
        order = np.arange(count) if seed is None else np.random.default_rng([seed, epoch]).permutation(count)
        return (self.rows(order[start : start + size]) for start in range(0, count, size))

    def __iter__(self) -> NoReturn:
        raise TypeError("the order depends on the epoch; write for batch in batches(data, size)(epoch)")


def batches(data: Tree, size: int, shuffle: bool = True, seed: int = 0) -> Callable[[int], Iterator[Tree]]:
    """A function from the epoch to its batches: trees like ``data`` with ``size`` rows, or fewer in the last.

    The order depends only on the seed and the epoch, so a resumed run sees the same batches.

    >>> list(batches({"x": np.arange(5)}, 3, shuffle=False)(0))
    [{'x': array([0, 1, 2])}, {'x': array([3, 4])}]
    """
    if np.ndim(size):
        raise TypeError("size must be an integer; several arrays go in one tuple, as in batches((x, y), 32)")
    data = as_arrays(data)
    count, rows = row_count(data), rows_of(data)
    if operator.index(size) < 1:
        raise ValueError(f"size must be positive, not {size}")
    if operator.index(seed) < 0:
        raise ValueError(f"seed must not be negative, not {seed}")

    return _Batches(rows, count, size, seed if shuffle else None)
