"""The plan of a sparse LU factorisation by the multifrontal method (Duff and Reid, 1983).

The pivots lie on the diagonal, in an order of minimum degree, so the plan depends only on the pattern. A *front* is a
small dense matrix over some pivots and the later rows that they touch. It gathers entries of the matrix and the
updates of its children, eliminates its pivots, and leaves an update for its parent.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

_SMALL = 8  # fronts merge up to this many rows whatever zeros that stores, since each has a fixed cost
_ZEROS = 0.1  # the part of a larger front's factors that may be such zeros


@dataclass(eq=False)
class Front:
    pivots: list[int]
    below: set[int]
    children: list["Front"] = field(default_factory=list)
    zeros: int = 0

    def absorb(self, child: "Front") -> None:
        """Take the child's pivots as its own, if that stores few zeros. Otherwise it stays a child."""
        width = len(self.pivots) + len(child.pivots)
        size = width + len(self.below)
        zeros = self.zeros + child.zeros + len(child.pivots) * (len(self.pivots) + len(self.below) - len(child.below))
        if size <= _SMALL or zeros <= _ZEROS * width * size:
            self.pivots, self.zeros = child.pivots + self.pivots, zeros
            self.children += child.children
        else:
            self.children.append(child)


def _minimum_degree(rows: np.ndarray, columns: np.ndarray, n: int) -> np.ndarray:
    """The position of each pivot. SciPy gives its ordering only with the factors of some matrix."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    links = sparse.csc_array((np.ones(len(rows)), (rows, columns)), shape=(n, n))
    dominant = links + links.T + (2.0 * len(rows) + 1) * sparse.eye_array(n)
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.asarray(splu(dominant.tocsc(), **options).perm_c, np.int64)


def _fronts(rows: np.ndarray, columns: np.ndarray, n: int) -> list[Front]:
    """For pivots in their natural order. Each front comes after its children, and a subtree lies together."""
    fronts = [Front([j], set()) for j in range(n)]
    for first, second in zip(np.minimum(rows, columns).tolist(), np.maximum(rows, columns).tolist(), strict=True):
        fronts[first].below.add(second)
    waiting: list[list[Front]] = [[] for _ in range(n + 1)]
    for j, front in enumerate(fronts):
        front.below = front.below.union(*(child.below for child in waiting[j])) - {j}
        for child in sorted(waiting[j], key=lambda child: -len(child.below)):
            front.absorb(child)
        waiting[min(front.below, default=n)].append(front)
    order, stack = [], waiting[n]
    while stack:
        order.append(stack.pop())
        stack += order[-1].children
    return order[::-1]


class FrontalPlan:
    """For an n by n matrix with entries at ``(rows, columns)``; those at one place add up.

    The two streams are read by frontal.h. ``assembly`` has, for each front: its numbers of pivots, rows, entries and
    children, and where its update goes; each entry's number and place; and for each child the size and address of its
    update, and its rows' places. ``sweep`` has each front's rows, with its numbers of pivots and rows on both sides.
    The factors of a front are its pivots' rows of U and then their columns of L, each as long as the front.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, n: int) -> None:
        self.rows, self.columns, self.n = rows, columns, n
        position = _minimum_degree(rows, columns, n)
        rows, columns, original = position[rows], position[columns], np.argsort(position)
        fronts = _fronts(rows, columns, n)
        owner, place = np.empty(n, np.int64), np.empty(n, np.int64)
        for number, front in enumerate(fronts):
            owner[front.pivots] = number
        owners = owner[np.minimum(rows, columns)]
        entries = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=len(fronts))))
        assembly, sweep, addresses = [], [], dict[Front, int]()
        self.count, self.size, self.widest, self.stack, top = len(fronts), 0, 0, 0, 0
        for front, own in zip(fronts, entries, strict=False):
            members = np.array(front.pivots + sorted(front.below))
            w, m = len(front.pivots), len(members)
            place[members] = np.arange(m)
            addresses[front] = top = min((addresses[child] for child in front.children), default=top)
            assembly.append(np.array([w, m, len(own), len(front.children), top]))
            assembly.append(np.stack([own, place[rows[own]] * m + place[columns[own]]], -1).ravel())
            assembly += [np.r_[len(c.below), addresses[c], place[sorted(c.below)]] for c in front.children]
            sweep.append(np.r_[w, m, original[members], w, m])
            top += (m - w) ** 2
            self.size, self.widest, self.stack = self.size + 2 * w * m, max(self.widest, m), max(self.stack, top)
        self.assembly, self.sweep = (np.concatenate(stream).astype(np.int32) for stream in (assembly, sweep))


@functools.lru_cache(8)
def _planned(coordinates: bytes, n: int) -> FrontalPlan:
    rows, columns = np.frombuffer(coordinates, np.int64).reshape(2, -1).copy()
    return FrontalPlan(rows, columns, n)


def frontal_plan(rows: np.ndarray, columns: np.ndarray, n: int) -> FrontalPlan:
    return _planned(np.array([rows, columns], np.int64).tobytes(), n)
