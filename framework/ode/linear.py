"""The Jacobian of f, and solves with the matrices that are made of it."""

import functools
from collections.abc import Callable

import numpy as np

from flatgrad.ad import jacobian
from flatgrad.ad.extension import Array, lu_factor, lu_solve
from flatgrad.ode.mass import Mass

Field = Callable[[Array, Array], Array]  # (float64 time, real vector) -> real vector
Solve = Callable[[Array], Array]


class DenseJacobian:
    """df/dt and J = df/du. If f has more components than u, J is the square part, and ``below`` applies the rest."""

    def __init__(self, f: Field, t: Array, u: Array, mass: Mass | None) -> None:
        self.by_time, matrix = jacobian(f, (0, 1))(t, u)
        self._square, self._below, self._mass = matrix[: u.size], matrix[u.size :], mass

    def below(self, x: Array) -> Array:
        return self._below @ x

    def shifted(self, gamma: float, h: Array) -> Solve:
        """With M / gamma - h J."""
        mass = np.eye(len(self._square), dtype=h.dtype) if self._mass is None else self._mass.dense()
        return functools.partial(lu_solve, lu_factor(mass / gamma - h * self._square))

    def constrained(self) -> Solve:
        """With M plus the algebraic part of J, which is regular just where the index is at most 1."""
        assert self._mass
        return functools.partial(lu_solve, lu_factor(self._mass.dense() + self._mass.algebraic(self._square)))


def linearize(f: Field, t: Array, u: Array, mass: Mass | None) -> DenseJacobian:
    return DenseJacobian(f, t, u, mass)
