"""The loop of steps that takes a state to the next stop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import while_loop
from flatgrad.ad.numpy.flow import attempt
from flatgrad.ad.primitives.control.policies import Policy
from flatgrad.ode.audit import Audit
from flatgrad.ode.control import Controller, Pace, smallest_step
from flatgrad.ode.crossings import Crossing, Watch
from flatgrad.ode.dense import Array, Saved, TimeStep
from flatgrad.ode.errors import ENDLESS, NOT_FINITE, RUNNING, TOO_MANY_STEPS, UNDERFLOW
from flatgrad.ode.solvers import Field, Solver

_STRETCH = 1 + 1e-9  # a step that misses a stop by rounding goes all the way
_END_OF_TIME = 1e300  # beyond it, the next step could overflow


class Progress(NamedTuple):
    """All that one step hands to the next. The last three parts are None in a solve that has no use for them."""

    t: Array
    u: Array
    pace: Pace
    first: Array  # the first stage of the next step, unless that is stale
    stale: Array = np.True_
    arrived: Array = np.False_  # at the stop, or at a crossing before it
    status: Array = RUNNING
    accepted: Array = np.int64(0)
    rejected: Array = np.int64(0)
    saved: Saved | None = None
    crossing: Crossing | None = None
    audit: Audit | None = None


Trip = Callable[["Stepper", Progress, Array], Progress]


@dataclass(frozen=True)
class Stepper:
    """What stays the same from step to step. ``f`` gets only the first ``driving`` components of the state."""

    f: Field
    solver: Solver
    controller: Controller
    max_steps: Array
    driving: int
    save_times: Array | None = None
    watch: Watch | None = None

    def advance(self, start: Progress, stop: Array, trip: Trip | None = None, policy: Policy | None = None) -> Progress:
        """Step to ``stop``, a crossing or a failure. Even a stretch of no length gets one step, which carries the
        derivative with respect to its two ends."""
        return while_loop(
            lambda now: ~now.arrived & (now.status == RUNNING),
            lambda now: trip(self, now, stop) if trip else self.try_step(now, stop)[0],
            start._replace(arrived=np.False_),
            policy,
        )

    def try_step(self, now: Progress, stop: Array) -> tuple[Progress, TimeStep]:
        """One step, which changes only the pace and the counts if it is rejected."""
        dt = np.maximum(now.pace.dt, smallest_step(now.t))
        last = stop - now.t <= dt * _STRETCH
        end = np.where(last, stop, now.t + dt)
        h = end - now.t

        def trial() -> tuple[Array, tuple[TimeStep, Array, Array, Array, Audit | None]]:
            step, estimate, first = self.solver.step(self.f, now.t, now.u, h, now.first, now.stale, self.driving)
            step, audit = now.audit.observe(step, estimate) if now.audit else (step, None)
            length = h.astype(now.u.dtype)
            u = now.u + length * step.slope
            error = self.controller.norm(length * estimate, now.u, u, self.driving)
            return error <= 1, (step, u, first, error, audit)

        ok, (step, u, first, error, audit) = attempt(trial)
        crossing = None
        if self.watch:
            crossing, end, u = self.watch.cut(step, end, u, ok)
            last = last | crossing.fired.any()
        after = Progress(
            t=np.where(ok, end, now.t),
            u=np.where(ok, u, now.u),
            pace=self.controller.after(now.pace, h, error),
            first=np.where(ok, first, now.first),
            stale=np.where(ok, audit.doubtful if audit else False, now.stale),  # the probe has moved u from under it
            arrived=ok & last,
            accepted=now.accepted + (ok & (h > 0)),
            rejected=now.rejected + ~ok,
            saved=now.saved and now.saved.extended(self.save_times, step, end, ok),
            crossing=crossing,
            audit=now.audit and now.audit.followed_by(audit, ok),
        )
        return after._replace(status=self._status(after, ok, h, error)), step

    def _status(self, after: Progress, ok: Array, h: Array, error: Array) -> Array:
        stuck = ~ok if self.solver.error is None else ~ok & (h <= 2 * smallest_step(after.t))
        spent = after.accepted + after.rejected + ~after.arrived > self.max_steps
        status = np.where(spent, TOO_MANY_STEPS, np.where(after.t > _END_OF_TIME, ENDLESS, RUNNING))
        return np.where(stuck, np.where(np.isnan(error), NOT_FINITE, UNDERFLOW), status)
