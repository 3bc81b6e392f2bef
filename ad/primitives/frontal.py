"""Sparse L D U factorisation of a real matrix, and solves with it, following a plan from fronts.py.

There is no pivoting, which suits a diagonally dominant matrix. A zero pivot gives infinities or NaN.
"""

import functools
from collections.abc import Iterator

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine, type_of, zeros
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Tangents, Value, Values, VjpResult
from flatgrad.ad.primitives.fronts import FrontalPlan
from flatgrad.ad.primitives.indexing import gather, scatter


class FrontalFactors(Primitive):
    """``(entries, plan.assembly)``. The factors only feed FrontalSolve, which has the derivative."""

    name = "frontal_factors"
    total = True
    differentiable = False

    def evaluate(self, entries: np.ndarray, stream: np.ndarray, plan: FrontalPlan) -> np.ndarray:
        panels, updates, at = [], dict[int, np.ndarray](), 0
        for _ in range(plan.count):
            w, m, count, children, address = stream[at : at + 5].tolist()
            sources, places = stream[at + 5 : at + 5 + 2 * count].reshape(-1, 2).T
            front = np.bincount(places, entries[sources], m * m).astype(entries.dtype).reshape(m, m)
            at += 5 + 2 * count
            for _ in range(children):
                places = stream[at + 2 : at + 2 + stream[at]]
                front[places[:, None], places] += updates.pop(int(stream[at + 1]))
                at += 2 + len(places)
            panels += _eliminate(front, w)
            updates[address] = front[w:, w:]
        return np.concatenate(panels, axis=None)

    def infer(self, entries: ArrayType, stream: ArrayType, plan: FrontalPlan) -> ArrayType:
        return ArrayType((plan.size,), entries.dtype)

    def routine(self, entries: ArrayType, stream: ArrayType, plan: FrontalPlan) -> Routine:
        scratch = (plan.stack + plan.widest**2) * entries.dtype.itemsize
        return Routine("frontal.h", self.name, entries.dtype, (plan.count, plan.stack, 0), scratch)


def _eliminate(front: np.ndarray, w: int) -> list[np.ndarray]:
    """The rows of U and the columns of L for the first w pivots. The diagonal of U holds 1 / D."""
    with np.errstate(all="ignore"):
        for k in range(w):
            front[k:, k] -= front[k:, :k] @ front[:k, k]
            front[k, k + 1 :] -= front[k, :k] @ front[:k, k + 1 :]
            front[k + 1 :, k] /= front[k, k]
        front[w:, w:] -= front[w:, :w] @ front[:w, w:]
        inverses = 1 / front.diagonal()[:w]
        upper = front[:w] * inverses[:, None]
    np.fill_diagonal(upper, inverses)
    return [upper, front[:, :w].T]


def _front_rows(plan: FrontalPlan) -> Iterator[tuple[int, np.ndarray]]:
    at = 0
    while at < len(plan.sweep):
        w, m = plan.sweep[at : at + 2].tolist()
        yield w, plan.sweep[at + 2 : at + 2 + m]
        at += m + 4


@functools.lru_cache(4)
def _triangles(plan: FrontalPlan) -> tuple[np.ndarray, ...]:
    """The pivot order, the CSR indices and row pointers of U in that order, and the positions of U and Lᵀ in the
    factors."""
    order = np.concatenate([front[:w] for w, front in _front_rows(plan)])
    position, start, parts = np.argsort(order), 0, []
    for w, front in _front_rows(plan):
        k, j = np.triu_indices(w, 0, len(front))
        place = start + k * len(front) + j
        parts.append([position[front[k]], position[front[j]], place, place + w * len(front)])
        start += 2 * w * len(front)
    rows, columns, upper, lower = np.concatenate(parts, axis=1)
    by_row = np.lexsort((columns, rows))
    starts = np.searchsorted(rows, np.arange(plan.n + 1))
    return order, columns[by_row].astype(np.int32), starts.astype(np.int32), upper[by_row], lower[by_row]


class FrontalSolve(Primitive):
    """``(entries, b, factors, plan.sweep)``: the vector x with ``a @ x = b``, or ``aᵀ @ x = b`` if ``adjoint``."""

    name = "frontal_solve"
    total = True

    def evaluate(
        self, _: np.ndarray, b: np.ndarray, factors: np.ndarray, __: np.ndarray, plan: FrontalPlan, adjoint: bool
    ) -> Value:
        from scipy.sparse import csc_array, csr_array
        from scipy.sparse.linalg import spsolve_triangular

        order, indices, starts, upper, lower = _triangles(plan)
        forwards, backwards = (upper, lower) if adjoint else (lower, upper)
        x, shape = np.empty_like(b), (plan.n, plan.n)
        with np.errstate(all="ignore"):
            y = spsolve_triangular(csc_array((factors[forwards], indices, starts), shape), b[order], unit_diagonal=True)
            y *= factors[upper[starts[:-1]]]
            second = csr_array((factors[backwards], indices, starts), shape)
            x[order] = spsolve_triangular(second, y, lower=False, unit_diagonal=True)
        return x

    def infer(self, entries: ArrayType, b: ArrayType, *rest: ArrayType, **params: object) -> ArrayType:
        return b

    def jvp(self, args: Values, tangents: Tangents, plan: FrontalPlan, adjoint: bool) -> JvpResult:
        (entries, b, *factors), (d_entries, db, *_) = args, tangents
        x = self(*args, plan=plan, adjoint=adjoint)
        if d_entries is not None:
            rows, columns = (plan.columns, plan.rows) if adjoint else (plan.rows, plan.columns)
            products = -d_entries * gather(x, columns, axes=(0,))
            db = add_values(db, scatter(zeros(type_of(b)), products, rows, axes=(0,), add=True))
        return x, None if db is None else self(entries, db, *factors, plan=plan, adjoint=adjoint)

    def vjp(self, args: Values, active: Flags, plan: FrontalPlan, adjoint: bool) -> VjpResult:
        entries, _, *factors = args
        x = self(*args, plan=plan, adjoint=adjoint)
        rows, columns = (plan.columns, plan.rows) if adjoint else (plan.rows, plan.columns)

        def pullback(g: Value) -> Cotangents:
            gb = self(entries, g, *factors, plan=plan, adjoint=not adjoint)
            g_entries = -gather(gb, rows, axes=(0,)) * gather(x, columns, axes=(0,)) if active[0] else None
            return [g_entries, gb, None, None]

        return x, pullback

    def routine(self, entries: ArrayType, *rest: ArrayType, plan: FrontalPlan, adjoint: bool) -> Routine:
        scratch = plan.widest * entries.dtype.itemsize
        return Routine("frontal.h", self.name, entries.dtype, (plan.n, plan.count, int(adjoint), 0), scratch)


frontal_factors, frontal_solve = FrontalFactors(), FrontalSolve()
