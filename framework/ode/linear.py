"""The Jacobian of f, dense or sparse, and the linear solves that implicit methods build from it."""

import functools
from collections.abc import Callable

import numpy as np

from flatgrad.ad import asarray, jacobian, jvp
from flatgrad.ad.extension import Array, Entries, lu_factor, lu_solve, sparse_jacobian, sparse_solver
from flatgrad.ode.mass import DenseMass, Mass, SparseMass

Field = Callable[[Array, Array], Array]  # (float64 time, real vector) -> real vector
Solve = Callable[[Array], Array]
Preprocess = Callable[[Array], Array]  # applied to a matrix's entries before it is factored
LARGE = 48  # the smallest state for which sparse factors can pay
_SPARSE = 0.15  # the greatest density of a Jacobian that is treated as sparse


class DenseJacobian:
    """df/dt and J = df/du. If f has more components than u, J is the square top block, and ``below`` multiplies a
    vector by the remaining rows."""

    def __init__(self, f: Field, t: Array, u: Array, mass: Mass | None) -> None:
        self.by_time, matrix = jacobian(f, (0, 1))(t, u)
        self._square, self._below, self._mass = matrix[: u.size], matrix[u.size :], mass

    def below(self, x: Array) -> Array:
        return self._below @ x

    def shifted(self, gamma: float, h: Array) -> Solve:
        """A solver for the matrix M / gamma - h J."""
        mass = np.eye(len(self._square), dtype=h.dtype) if self._mass is None else self._mass.dense()
        return functools.partial(lu_solve, lu_factor(mass / gamma - h * self._square))

    def constrained(self, preprocess: Preprocess = asarray) -> Solve:
        """A solver for M plus the algebraic part of J, which is nonsingular exactly if the index is at most 1."""
        assert self._mass
        return functools.partial(
            lu_solve, lu_factor(preprocess(self._mass.dense() + self._mass.algebraic(self._square)))
        )


class SparseJacobian:
    """The interface of DenseJacobian for a sparse J."""

    def __init__(self, f: Field, t: Array, u: Array, mass: SparseMass, entries: Entries) -> None:
        self.by_time = jacobian(f)(t, u)
        self._f, self._u, self._mass, self._entries = functools.partial(f, t), u, mass, entries

    def below(self, x: Array) -> Array:
        return jvp(self._f, (self._u,), (x.astype(self._u.dtype),))[1][x.size :]

    def shifted(self, gamma: float, h: Array) -> Solve:
        return self._solver(self._mass.values / gamma, -h * self._entries.values)

    def constrained(self, preprocess: Preprocess = asarray) -> Solve:
        algebraic = asarray(self._mass.empty)[self._entries.rows] * self._entries.values
        return self._solver(preprocess(self._mass.values), preprocess(algebraic))

    def _solver(self, of_mass: Array, of_jacobian: Array) -> Solve:
        rows = np.concatenate([self._mass.rows, self._entries.rows])
        columns = np.concatenate([self._mass.columns, self._entries.columns])
        return sparse_solver(Entries(rows, columns, np.concatenate([of_mass, of_jacobian])), self._u.size)


def linearize(f: Field, t: Array, u: Array, mass: Mass | None, may_be_sparse: bool) -> DenseJacobian | SparseJacobian:
    n = u.size
    if may_be_sparse and n >= LARGE and not isinstance(mass, DenseMass):
        entries = sparse_jacobian(lambda x: f(t, x)[:n], u, _SPARSE * n * n)
        own = mass or SparseMass.diagonal(np.ones(n, u.dtype))
        if entries and _has_pivots(own, entries):
            return SparseJacobian(f, t, u, own, entries)
    return DenseJacobian(f, t, u, mass)


def _has_pivots(mass: SparseMass, entries: Entries) -> bool:
    """Whether M or J has an entry at each diagonal position, which the sparse LU needs because it does not pivot."""
    return bool(np.isin(mass.unpivoted, entries.rows[entries.rows == entries.columns]).all())
