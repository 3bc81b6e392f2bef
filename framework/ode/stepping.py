"""The inner loop of a solve: adaptive steps up to the next stop or event."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import cond, stop_gradient, while_loop
from flatgrad.ad.extension import Array, Policy, attempt
from flatgrad.ode.control import Controller, ControllerState, smallest_step
from flatgrad.ode.crossings import Crossing, CrossingFinder, mean_rate
from flatgrad.ode.dense import FALSE, TRUE, ZERO, KeptSteps, Saved, TimeStep, some
from flatgrad.ode.errors import DENSE_FULL, ENDLESS, JUMP_DETECTED, NOT_FINITE, RUNNING, TOO_MANY_STEPS, UNDERFLOW
from flatgrad.ode.solvers import Proposal, Solver
from flatgrad.ode.switching import Flip, JumpMonitor, Locks
from flatgrad.ode.system import System

_OVERSHOOT = 1 + 1e-9  # a step that would miss a stop only by rounding is extended to it
_END_OF_TIME = 1e300  # beyond it, the next step could overflow
_INSTANT = 1e3  # a step of at most this many times the smallest one counts as having zero length


class Progress(NamedTuple):
    """The carry of the loop over steps. The last six fields are None in a solve that does not need them."""

    t: Array
    u: Array
    controller_state: ControllerState
    first: Array  # the first stage of the next step, unless that is stale
    stale: Array = TRUE
    arrived: Array = FALSE  # at the stop, or at a crossing or a flip before it
    status: Array = RUNNING
    accepted: Array = ZERO
    rejected: Array = ZERO
    saved: Saved | None = None
    pieces: KeptSteps | None = None
    crossing: Crossing | None = None
    flip: Flip | None = None
    is_unlocked: Array | None = None  # whether the next step runs with the switches unlocked
    missed: Array | None = None  # the switches at which f jumped in the last step without an event

    @property
    def has_crossed(self) -> Array:
        return some(self.crossing.fired) if self.crossing else FALSE

    @property
    def has_flipped(self) -> Array:
        return self.flip.is_due & ~self.has_crossed if self.flip else FALSE

    @property
    def is_at_stop(self) -> Array:
        return self.arrived & ~self.has_crossed & ~self.has_flipped


Iteration = Callable[["Stepper", Progress, Array], Progress]


@dataclass(frozen=True)
class Stepper:
    """The loop over steps, and everything that stays the same between them."""

    system: System
    solver: Solver
    controller: Controller
    max_steps: Array
    save_times: Array
    finder: CrossingFinder | None = None
    locks: Locks | None = None
    monitor: JumpMonitor | None = None
    has_fixed_times: bool = False  # true if no stop or save time can have a derivative

    def advance(
        self, start: Progress, stop: Array, iteration: Iteration | None = None, policy: Policy | None = None
    ) -> Progress:
        """Step until ``stop``, an event or a failure. Even a segment of zero length takes one step, which carries the
        derivative with respect to its two ends."""
        return while_loop(
            lambda now: ~now.arrived & (now.status == RUNNING),
            lambda now: self._detach_probe(
                self._checked(iteration(self, now, stop) if iteration else self.try_step(now, stop)[0])
            ),
            self._detach_probe(start._replace(arrived=FALSE)),
            policy,
        )

    def _checked(self, now: Progress) -> Progress:
        if self.monitor is None or now.missed is None:
            return now
        return now._replace(u=self.monitor.guard_derivative(now.t, now.u, now.missed))

    def _detach_probe(self, now: Progress) -> Progress:
        t, u = self.system.detach_probe((now.t, now.u))
        return now._replace(t=t, u=u)

    def system_for(self, now: Progress) -> System:
        if self.locks is None:
            return self.system
        assert now.is_unlocked is not None
        return dataclasses.replace(self.system, f=functools.partial(self.locks.field, is_unlocked=now.is_unlocked))

    def try_step(self, now: Progress, stop: Array) -> tuple[Progress, TimeStep]:
        """Attempt one step. A rejected step leaves the time, the state and the output unchanged."""
        dt = np.maximum(now.controller_state.dt, smallest_step(now.t))
        last = stop - now.t <= dt * _OVERSHOOT
        end = np.where(last, stop, stop_gradient(now.t) + dt)
        h = end - now.t
        ok, (step, u, first, error) = attempt(functools.partial(self._trial, now, h, last))
        crossing, flip, is_unlocked, missed, must_retry = None, None, None, None, None
        if self.locks:
            flip, end, u = self.locks.cut(step, end, u, ok)
            last, is_unlocked = last | flip.is_due, ~ok & (np.isnan(error) | now.is_unlocked)
        if self.finder:
            crossing, end, u = self.finder.cut(step, end, u, ok)
            last = last | crossing.fired.any()
        if self.monitor:
            missed, must_retry = self.monitor.inspect(step, end, ok)
            ok = ok if must_retry is None else ok & ~must_retry
        after = Progress(
            t=np.where(ok, end, now.t),
            u=np.where(ok, u, now.u),
            controller_state=self.controller.after(now.controller_state, h, error),
            first=np.where(ok, first, now.first),
            stale=~ok & now.stale,
            arrived=ok & last,
            accepted=now.accepted + (ok & (h > 0)),
            rejected=now.rejected + ~ok,
            saved=now.saved and now.saved.extended(self.save_times, step, end, ok),
            pieces=now.pieces and now.pieces.extended(step, end, crossing.fired if crossing else None, ok),
            crossing=crossing,
            flip=flip,
            is_unlocked=is_unlocked,
            missed=missed,
        )
        status = self._status(now, after, ok, h, error)
        return after._replace(
            status=status if must_retry is None else np.where(must_retry, JUMP_DETECTED, status)
        ), step

    def _trial(self, now: Progress, h: Array, last: Array) -> tuple[Array, tuple[TimeStep, Array, Array, Array]]:
        system, length = self.system_for(now), h.astype(now.u.dtype)
        is_instant = h <= _INSTANT * smallest_step(now.t)
        step, estimates, first = self._propose(system, now, h, last & is_instant)
        u, errors = now.u + length * step.slope, [length * estimate for estimate in estimates]
        error = self.controller.norm(errors, now.u, u, system.driving)
        if system.is_probed:
            error = np.maximum(error, np.where(is_instant, 0.0, self.controller.probe_norm(errors, now.u, u)))
        if self.locks and self.solver.error is not None:
            error = np.maximum(error, np.where(is_instant, 0.0, self.locks.roughness(step)))
        return error <= 1, (step, system.detach_probe(u), first, error)

    def _propose(self, system: System, now: Progress, h: Array, is_instant: Array) -> Proposal:
        def regular() -> Proposal:
            return self.solver.step(system, now.t, now.u, h, now.first, now.stale)

        def instant() -> Proposal:
            """A DAE's step of zero length. The usual step would factor M alone, which may be singular."""
            zeros = np.zeros_like(now.u)
            slope = zeros if self.has_fixed_times else mean_rate(system.rate, now.t, now.u, h)
            return Proposal(
                TimeStep(now.t, h, now.u, slope, (zeros,) * len(self.solver.interpolation)), (zeros, zeros), zeros
            )

        return regular() if system.mass is None else cond(is_instant, instant, regular)

    def _status(self, now: Progress, after: Progress, ok: Array, h: Array, error: Array) -> Array:
        stuck = ~ok if self.solver.error is None else ~ok & (h <= 2 * smallest_step(after.t))
        if now.is_unlocked is not None:
            stuck = stuck & (now.is_unlocked | ~np.isnan(error))
        spent = after.accepted + after.rejected + ~after.arrived > self.max_steps
        status = np.where(spent, TOO_MANY_STEPS, np.where(after.t > _END_OF_TIME, ENDLESS, RUNNING))
        if after.pieces:
            status = np.where(after.pieces.taken > len(after.pieces.ends), DENSE_FULL, status)
        return np.where(stuck, np.where(np.isnan(error), NOT_FINITE, UNDERFLOW), status)
