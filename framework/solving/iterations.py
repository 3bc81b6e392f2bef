"""Newton's method with a line search, and Anderson acceleration, on flat vectors."""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.control.implicit import LinearSolver
from flatgrad.ad.primitives.solves import lu, lu_solve
from flatgrad.solving.failures import nan_on_failure
from flatgrad.solving.linear import quiet
from flatgrad.solving.vectors import count, iterate, largest, length

_SHORTEST = 2.0**-60  # the smallest fraction of a Newton step that the line search tries
_MEMORY = 6  # the number of earlier steps that Anderson acceleration mixes


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    epsilon: float
    max_steps: int

    def allows(self, change: Value, x: Value, start: Value) -> Value:
        """Whether each element of ``change`` is within the tolerance, or within the rounding error of the largest x."""
        noise = 4 * self.epsilon * np.maximum(largest(x), self.epsilon**0.5 * largest(start))
        return np.all(np.abs(change) <= self.rtol * np.abs(x) + (self.atol + noise), axis=0)


class Iterate(NamedTuple):
    steps: Value
    x: Value
    residual: Value
    converged: Value


class _NewtonState(NamedTuple):
    """The carry of Newton's method. A failed step is undone only after the loop, so that the next Jacobian does not
    depend on the residual and need not wait for it."""

    steps: Value
    x: Value
    residual: Value
    converged: Value
    decreased: Value
    last_x: Value
    last_residual: Value


class _Candidate(NamedTuple):
    fraction: Value
    x: Value
    residual: Value


def newton(function: Closure, start: Value, solver: LinearSolver, tolerance: Tolerance) -> Iterate:
    """Find a root by Newton's method with a backtracking line search.

    A small step means convergence only if the residual also halves, or is at rounding level and cannot decrease. Near a
    singularity the steps are small too, but the residual decreases slowly.
    """
    one = start.dtype.type(1)

    def step(s: _NewtonState) -> tuple[Value, _NewtonState]:
        direction, before = solver(quiet(function), s.x, -s.residual, False), length(s.residual)
        small = tolerance.allows(direction, s.x, start)
        scale = np.maximum(largest(s.x), largest(start))
        slight = largest(direction) <= tolerance.rtol * np.where(scale > tolerance.rtol, scale, 1) + tolerance.atol

        def shorten(trial: _Candidate) -> tuple[Value, _Candidate]:
            fraction = trial.fraction / 2
            x = s.x + fraction * direction
            (residual,) = nan_on_failure(function)(x)
            enough = length(residual) < (1 - 1e-4 * fraction) * before
            hopeless = small | (fraction < _SHORTEST) | ~np.isfinite(largest(direction))
            return ~(enough | hopeless), _Candidate(fraction, x, residual)

        trial = iterate(shorten, _Candidate(2 * one, s.x, s.residual))
        after = length(trial.residual)
        decreased = after < before
        stalled = ~decreased & slight & np.isfinite(after) & (largest(direction) > 0)
        converged = (after == 0) | (small & (after <= before / 2)) | stalled
        new = _NewtonState(s.steps + 1, trial.x, trial.residual, converged, decreased, s.x, s.residual)
        return decreased & ~converged & (new.steps < tolerance.max_steps), new

    (residual,) = function(start)
    solved = largest(residual) == 0
    first = _NewtonState(count(0), start, residual, solved, solved, start, residual)
    end = iterate(step, first, ~solved & (tolerance.max_steps > 0))
    x, residual = np.where(end.decreased, end.x, end.last_x), np.where(end.decreased, end.residual, end.last_residual)
    return Iterate(end.steps, x, residual, end.converged)


class _AndersonState(NamedTuple):
    steps: Value
    x: Value
    residual: Value
    converged: Value
    moves: Value  # the latest changes of x + residual, by rows
    changes: Value  # the latest changes of the residual, scaled to unit length


def anderson(function: Closure, start: Value, tolerance: Tolerance) -> Iterate:
    """Find a fixed point of g, given the function ``g(x) - x``. If a mixed step more than doubles the residual, it is
    rejected and the history is cleared, so that the next step is a plain ``g(x)``."""
    memory, dtype = min(_MEMORY, len(start)), start.dtype
    ridge = tolerance.epsilon**0.5 * np.eye(memory, dtype=dtype)

    def step(s: _AndersonState) -> tuple[Value, _AndersonState]:
        gram = s.changes @ s.changes.T + ridge
        weights = lu_solve(gram, s.changes @ s.residual[:, None], *lu(gram), adjoint=False)[:, 0]
        x = s.x + s.residual - weights @ s.moves
        (residual,) = nan_on_failure(function)(x)
        plain = largest(weights) == 0
        kept = plain | (length(residual) <= 2 * length(s.residual))
        size = length(residual - s.residual)
        useful = kept & (size > 0)

        def remembered(rows: Value, latest: Value) -> Value:
            return np.where(useful, np.concatenate([(latest / size)[None], rows[:-1]]), 0)

        moves = remembered(s.moves, (x - s.x) + (residual - s.residual))
        changes = remembered(s.changes, residual - s.residual)
        x, residual = np.where(kept, x, s.x), np.where(kept, residual, s.residual)
        finite = np.isfinite(largest(residual)) & np.isfinite(largest(x))
        converged = finite & tolerance.allows(residual, x, start)
        go = finite & ~converged & (s.steps + 1 < tolerance.max_steps)
        return go, _AndersonState(s.steps + 1, x, residual, converged, moves, changes)

    (residual,) = function(start)
    solved, blank = largest(residual) == 0, np.zeros((memory, len(start)), dtype)
    first = _AndersonState(count(0), start, residual, solved, blank, blank)
    return Iterate(*iterate(step, first, ~solved & (tolerance.max_steps > 0))[:4])
