"""The symbolic phase of a sparse LU factorisation by the multifrontal method (Duff and Reid, 1983).

The pivots lie on the diagonal, in minimum-degree order, so the plan depends only on the sparsity pattern. A *front* is
a small dense matrix over some pivots and the later rows that they touch. It gathers entries of the matrix and the
update matrices of its children, eliminates its pivots, and leaves an update matrix for its parent.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

from flatgrad.ad.core import garbage

_SMALL = 8  # fronts always merge up to this many rows, since each has a fixed cost
_ZEROS = 0.1  # the fraction of explicit zeros that merging may add to a larger front's factors


@dataclass(eq=False, slots=True)
class Front:
    pivots: list[int]
    below: set[int]
    children: list["Front"] = field(default_factory=list)
    zeros: int = 0

    def absorb(self, child: "Front") -> None:
        """Merge a child into this front if that stores few explicit zeros, and otherwise keep it as a child."""
        width = len(self.pivots) + len(child.pivots)
        size = width + len(self.below)
        zeros = self.zeros + child.zeros + len(child.pivots) * (len(self.pivots) + len(self.below) - len(child.below))
        if size <= _SMALL or zeros <= _ZEROS * width * size:
            self.pivots, self.zeros = child.pivots + self.pivots, zeros
            self.children += child.children
        else:
            self.children.append(child)


def _minimum_degree(rows: np.ndarray, columns: np.ndarray, n: int) -> np.ndarray:
    """The position of each pivot in minimum-degree order.

    SciPy exposes the ordering only through a factorisation, so this runs the cheapest incomplete one.
    """
    from scipy import sparse
    from scipy.sparse.linalg import spilu

    links = sparse.csc_array((np.ones(len(rows)), (rows, columns)), shape=(n, n))
    dominant = links + links.T + (2.0 * len(rows) + 1) * sparse.eye_array(n)
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.asarray(spilu(dominant.tocsc(), drop_tol=1, fill_factor=1, **options).perm_c, np.int64)


def _fronts(rows: np.ndarray, columns: np.ndarray, n: int) -> list[Front]:
    """The fronts for pivots in their natural order, in a postorder of the assembly tree."""
    first, second = np.minimum(rows, columns), np.maximum(rows, columns)
    by_pivot = np.argsort(first, kind="stable")
    later, starts = second[by_pivot].tolist(), np.searchsorted(first[by_pivot], np.arange(n + 1)).tolist()
    waiting: list[list[Front]] = [[] for _ in range(n + 1)]
    for j in range(n):
        front = Front([j], set(later[starts[j] : starts[j + 1]]))
        children, waiting[j] = sorted(waiting[j], key=lambda child: -len(child.below)), []
        front.below.update(*(child.below for child in children))
        front.below.discard(j)
        for child in children:
            front.absorb(child)
        waiting[min(front.below, default=n)].append(front)
    order, stack = [], waiting[n]
    while stack:
        order.append(stack.pop())
        stack += order[-1].children
    return order[::-1]


def _stacked(fronts: list[Front]) -> tuple[np.ndarray, np.ndarray, int]:
    """The stack address of each front's update matrix, the index of each front's parent, and the size of the stack."""
    numbers = {front: number for number, front in enumerate(fronts)}
    addresses, parents, top, size = list[int](), [0] * len(fronts), 0, 0
    for number, front in enumerate(fronts):
        for child in front.children:
            parents[numbers[child]], top = number, min(top, addresses[numbers[child]])
        addresses.append(top)
        top += len(front.below) ** 2
        size = max(size, top)
    return np.array(addresses), np.array(parents), size


def _stream(*tables: tuple[np.ndarray, list[np.ndarray]]) -> np.ndarray:
    """Interleave the rows of several tables, each given as ``(keys, columns)``, into one int32 array, stably sorted by
    key."""
    keys = np.concatenate([np.repeat(key, len(columns)) for key, columns in tables])
    words = np.concatenate([np.stack(columns, -1) for _, columns in tables], axis=None)
    return words[np.argsort(keys, kind="stable")].astype(np.int32)


class FrontalPlan:
    """The plan for an n by n matrix with entries at ``(rows, columns)``. Duplicate entries are summed.

    frontal.h reads two integer arrays. ``assembly`` holds, for each front:

    - its numbers of pivots, rows, entries and children, and the address of its update matrix;
    - the index of each entry and its position in the front;
    - for each child, the size and address of its update matrix and the positions of its rows.

    ``sweep`` holds each front's row indices, preceded and followed by its numbers of pivots and rows. A front's factors
    are stored as its pivots' rows of U and then their columns of L, each as long as the front.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, n: int) -> None:
        self.rows, self.columns, self.n = rows, columns, n
        position = _minimum_degree(rows, columns, n)
        with garbage.collected_rarely():
            fronts = _fronts(position[rows], position[columns], n)
            addresses, parents, self.stack = _stacked(fronts)
        w, below, children = np.array([(len(f.pivots), len(f.below), len(f.children)) for f in fronts]).T
        m, each, pivots = w + below, np.arange(len(fronts)), [j for front in fronts for j in front.pivots]
        self.count, self.size, self.widest = len(fronts), int(2 * w @ m), int(m.max())
        if max(self.stack, self.widest**2, len(rows)) >= 2**31:
            raise MemoryError(f"the factors of this sparse matrix need a dense block of {self.widest} rows")
        turn = np.argsort(pivots)  # merging fronts has reordered the pivots
        front_of_row, starts = np.repeat(each, m), np.cumsum(m) - m
        front_rows = np.sort(front_of_row * n + turn[[j for front in fronts for j in (*front.pivots, *front.below)]])

        def place(front: np.ndarray, row: np.ndarray) -> np.ndarray:
            return np.searchsorted(front_rows, front * n + row) - starts[front]

        rows, columns = turn[position[rows]], turn[position[columns]]
        owners = np.repeat(each, w)[np.minimum(rows, columns)]
        entries = [np.arange(len(rows)), place(owners, rows) * m[owners] + place(owners, columns)]
        is_below, is_child = np.arange(len(front_rows)) - starts[front_of_row] >= w[front_of_row], below > 0
        child_of_row = front_of_row[is_below]
        self.assembly = _stream(
            (each * self.count, [w, m, np.bincount(owners, minlength=self.count), children, addresses]),
            (owners * self.count, entries),
            ((parents * self.count + each)[is_child], [below[is_child], addresses[is_child]]),
            (
                parents[child_of_row] * self.count + child_of_row,
                [place(parents[child_of_row], front_rows[is_below] % n)],
            ),
        )
        self.sweep = _stream(
            (each, [w, m]), (front_of_row, [np.argsort(position)[pivots][front_rows % n]]), (each, [w, m])
        )


@functools.lru_cache(8)
def _planned(coordinates: bytes, n: int) -> FrontalPlan:
    rows, columns = np.frombuffer(coordinates, np.int64).reshape(2, -1).copy()
    return FrontalPlan(rows, columns, n)


def frontal_plan(rows: np.ndarray, columns: np.ndarray, n: int) -> FrontalPlan:
    return _planned(np.array([rows, columns], np.int64).tobytes(), n)
