"""Finding the arrays of a tree that share memory, such as ``w`` and ``w.T``."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Tree


def overlapping(leaves: Sequence[object]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs of distinct NumPy arrays that have an element in common."""
    arrays = {k: x for k, x in enumerate(leaves) if isinstance(x, np.ndarray) and x.size}
    if all(x.base is None for x in arrays.values()):
        return
    reaching: list[tuple[int, int]] = []  # (end, index) of the earlier arrays that end after this one begins
    for (start, end), k in sorted((byte_bounds(x), k) for k, x in arrays.items()):
        reaching = [(stop, other) for stop, other in reaching if stop > start]
        for _, other in reaching:
            if arrays[k] is not arrays[other] and np.shares_memory(arrays[k], arrays[other]):
                yield min(k, other), max(k, other)
        reaching.append((end, k))


def overlapping_groups(leaves: Sequence[object]) -> list[list[int]]:
    """The positions of the arrays that overlap, grouped into connected components."""
    groups: dict[int, list[int]] = {}
    for pair in overlapping(leaves):
        first, second = (groups.setdefault(k, [k]) for k in pair)
        if first is not second:
            first += second
            groups |= dict.fromkeys(second, first)
    return [group for k, group in groups.items() if group[0] == k]


def require_no_views(params: Tree, prefix: str = "") -> None:
    """Raise if two parameters overlap in memory, since copying them would silently untie them."""
    leaves, structure = tree.flatten(params)
    floats = [x if isinstance(x, np.ndarray) and dtype_kind(x.dtype) in "fc" else None for x in leaves]
    for pair in overlapping(floats):
        first, second = (structure.paths(prefix)[k] for k in pair)
        raise ValueError(
            f"{first} and {second} share memory, but would become separate parameters. To tie them, keep one array "
            "and take its view (such as w.T) where it is used; to separate them, copy one"
        )
