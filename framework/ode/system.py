"""The equations M du/dt = f(t, u) as a solver sees them, and consistent initialisation for DAEs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from flatgrad.ad import fori_loop, stop_gradient, while_loop
from flatgrad.ad.extension import Array, detach_probe, is_tracing
from flatgrad.ode.dense import ZERO, scalar
from flatgrad.ode.errors import HIGHER_INDEX, INCONSISTENT, NOT_FINITE, RUNNING
from flatgrad.ode.linear import LARGE, DenseJacobian, SparseJacobian, linearize
from flatgrad.ode.linear import Field as Field
from flatgrad.ode.mass import Mass

T = TypeVar("T")
_NEWTON_STEPS, _HALVINGS = 100, 30
_CONVERGED = 0.01  # Newton's method stops at this fraction of the tolerance
_REFINEMENTS = 4  # Newton steps from the root, each of which makes one more order of derivative exact


class _Newton(NamedTuple):
    u: Array
    size: Array  # of the last full step, relative to the tolerance
    iterations: Array = ZERO


@dataclass(frozen=True)
class System:
    """The equations. ``f`` reads only the first ``driving`` components of the state; the others are quadratures."""

    f: Field
    driving: int
    mass: Mass | None = None
    may_be_sparse: bool = True
    is_probed: bool = False

    def probed(self) -> "System":
        """The system for a probed solve. The mass gets no probe, since a random change would make it nonsingular."""
        return replace(self, is_probed=True, mass=self.mass and self.mass.unprobed())

    @property
    def may_have_sparse_factors(self) -> bool:
        return self.may_be_sparse and self.driving >= LARGE

    def detach_probe(self, x: T) -> T:
        """``x``, with its probe detached if there is one. Loop carries go through here."""
        return detach_probe(x) if self.is_probed else x

    def linearized(self, t: Array, u: Array) -> DenseJacobian | SparseJacobian:
        return linearize(self.f, t, u[: self.driving], self.mass, self.may_be_sparse)

    def times_mass(self, x: Array) -> Array:
        return x if self.mass is None else self.mass.times(x)

    def rough_rate(self, t: Array, u: Array) -> Array:
        """f without its algebraic part: an estimate of du/dt that is good enough to size the first step."""
        f = self.f(t, u)
        return f if self.mass is None else f - self.mass.algebraic(f)

    def rate(self, t: Array, u: Array) -> Array:
        """du/dt. The algebraic part of f stays zero, so its derivative along the solution is zero too."""
        f = self.f(t, u)
        if self.mass is None:
            return f
        linear = self.linearized(t, u)
        return linear.constrained()(f - self.mass.algebraic(f + linear.by_time.astype(u.dtype)))

    def consistent(self, t: Array, u: Array, rtol: Array, atol: Array) -> tuple[Array, Array]:
        """The state that has the same M u and satisfies the algebraic equations, and a status code."""
        if (mass := self.mass) is None:
            return u, RUNNING

        def residual(t: Array, start: Array, x: Array) -> Array:
            return mass.times(x - start) + mass.algebraic(self.f(t, x))

        time, start = stop_gradient((t, u))

        def damped(old: _Newton) -> _Newton:
            solve = self.linearized(time, old.u).constrained(stop_gradient)
            limits = np.finfo(u.dtype)
            scale = atol + (rtol + 1e3 * limits.eps) * np.abs(old.u) + limits.tiny
            return _damped_step(old, lambda x: stop_gradient(solve(residual(time, start, x))), scale)

        def goes_on(now: _Newton) -> Array:
            return (now.size > _CONVERGED) & (now.iterations < _NEWTON_STEPS)

        found = while_loop(goes_on, damped, _Newton(start, scalar(np.inf)))
        is_finite = np.isfinite(self.f(time, start)).all()
        at_once = np.where(is_finite, HIGHER_INDEX, NOT_FINITE)
        status = np.where(found.size <= _CONVERGED, RUNNING, np.where(found.iterations == 1, at_once, INCONSISTENT))
        root = np.where(status == RUNNING, found.u, start)
        solve = self.linearized(time, root).constrained(stop_gradient)
        iterations = np.where(status == RUNNING, _REFINEMENTS if is_tracing() else 1, 0)
        return fori_loop(0, iterations, lambda _, x: x - solve(residual(t, u, x)), root), status


def _damped_step(old: _Newton, correction: Callable[[Array], Array], scale: Array) -> _Newton:
    """A Newton step, halved until the next correction is smaller than this one. The result's ``size`` is NaN if the
    step is not finite."""

    def size(change: Array) -> Array:
        return np.max(np.abs(change) / scale + 0 * change).astype(np.float64)

    full = correction(old.u)
    length = size(full)

    def too_long(part: Array) -> Array:
        return ~(size(correction(old.u - part * full)) < length) & (length > _CONVERGED) & (part > 2.0**-_HALVINGS)

    part = while_loop(too_long, lambda part: part / 2, np.ones((), full.dtype)[()])
    return _Newton(old.u - part * full, length, old.iterations + 1)
