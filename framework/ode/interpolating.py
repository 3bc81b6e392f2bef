"""The continuous adjoint, one forward step at a time.

The pullback of a step solves λ' = -(df/du)ᵀ λ backwards across it, reading the state from the step's dense output, and
integrates the gradient of everything that f captures. The engine's reverse mode does the rest: the loop stores or
recomputes the steps, and effects and event times are differentiated like any other code.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatgrad.ad import fori_loop, stop_gradient
from flatgrad.ad.extension import Array, Recorded, is_tracing, with_pullback
from flatgrad.ode.control import ControllerState
from flatgrad.ode.dense import TRUE, TimeStep
from flatgrad.ode.errors import NOT_FINITE, RUNNING
from flatgrad.ode.layout import from_reals, to_reals
from flatgrad.ode.stepping import Progress, Stepper
from flatgrad.ode.system import System

_TIGHTER = 0.1  # times the forward tolerance, so that the forward solve limits the gradient's accuracy
_FLOOR = 1e-3  # λ has no natural scale, so its atol is this times rtol times its largest component

Report = Callable[[Array, Array], None]  # takes a status and the user's time
_Outcome = tuple[Progress, TimeStep]


class _Operands(NamedTuple):
    """Everything that the pullback of a step reads or returns a cotangent for."""

    t: Array
    u: Array
    rows: Array
    stop: Array
    save_times: Array
    filled: Array
    rtol: Array
    dtmax: Array
    max_steps: Array
    direction: Array
    closed: list[Array]


def iteration(direction: Array, report: Report, stepper: Stepper, now: Progress, stop: Array) -> Progress:
    """One step, whose pullback solves the adjoint equation. For a DAE it is the adjoint of the underlying ODE."""
    if not is_tracing():
        return stepper.try_step(now, stop)[0]
    assert now.saved
    field, control = Recorded(stepper.system_for(now).rate, now.t, now.u), stepper.controller
    rtol = _TIGHTER * np.max(np.where(control.rtol > 0, control.rtol, control.atol))
    settings = (rtol, control.dtmax, stepper.max_steps, direction)
    saved = now.saved
    operands = _Operands(now.t, now.u, saved.rows, stop, stepper.save_times, saved.filled, *settings, field.closed)

    def pull(own: _Operands, active: _Operands, outcome: _Outcome, g: _Outcome) -> _Operands:
        return _Backward(stepper, field, own, active, report).pull(outcome[1], outcome[0], g[0])

    return with_pullback(functools.partial(stepper.try_step, now, stop), operands, pull)[0]


class _Backward:
    """The adjoint problem of one step. Its time is -t, and its state is λ followed by the gradient so far."""

    def __init__(self, forward: Stepper, field: Recorded, own: _Operands, active: _Operands, report: Report) -> None:
        self.forward, self.field, self.own, self.active, self.report = forward, field, own, active, report
        self.moving = [own.u, *itertools.compress(own.closed, active.closed)]
        self.dtype = np.finfo(np.result_type(*(x.dtype for x in self.moving))).dtype
        self.edges = list(itertools.accumulate((x.size * (1 + (x.dtype.kind == "c")) for x in self.moving), initial=0))

    def slope(self, step: TimeStep, s: Array, adjoint: Array) -> Array:
        wanted, g = [*map(bool, self.active.closed), False, True], adjoint.astype(step.u.dtype)
        *by_closed, by_state = self.field.pull(self.own.closed, [-s, step.at(-s)], wanted, g)
        return np.concatenate([to_reals(part).astype(self.dtype) for part in (by_state, *by_closed)])

    def stepper(self, step: TimeStep, y: Array) -> Stepper:
        rtol, n = self.own.rtol.astype(self.dtype), step.u.size
        atol = _FLOOR * rtol * stop_gradient(np.max(np.abs(y[:n])))
        controller = dataclasses.replace(self.forward.controller, rtol=rtol, atol=atol, dtmax=self.own.dtmax)
        system = System(functools.partial(self.slope, step), n, may_be_sparse=self.forward.system.may_be_sparse)
        return Stepper(system, self.forward.solver, controller, self.own.max_steps, self.own.save_times)

    def solve(self, step: TimeStep, after: Progress, g: Progress, accepted: Array) -> Array:
        """Integrate from the end of the step back to its start, adding the cotangent of each saved row at its time."""
        assert after.saved and g.saved
        own, n, filled, g_rows = self.own, step.u.size, after.saved.filled, g.saved.rows
        y = np.concatenate([g.u.astype(self.dtype), np.zeros(self.edges[-1] - n, self.dtype)])

        def piece(k: int, now: Progress) -> Progress:
            i = filled - 1 - k
            is_row, row = i >= own.filled, np.maximum(i, 0)
            # A NaN cotangent comes from the loss: propagate it, but report no failure.
            finite = np.isfinite(now.u).all()
            now = now._replace(stale=TRUE, status=np.where(finite, now.status, NOT_FINITE))
            new = self.stepper(step, now.u).advance(now, -np.where(is_row, own.save_times[row], step.t))
            self.report(np.where(finite, new.status, RUNNING), -own.direction * new.t)
            y = np.where(new.status == RUNNING, new.u, np.nan)
            y[:n] += np.where(is_row, g_rows[row], 0)
            return new._replace(u=y)

        controller_state = ControllerState(np.maximum(stop_gradient(step.h), 0.0))
        pieces = np.where(accepted, filled - own.filled + 1, 0)
        return fori_loop(0, pieces, piece, Progress(-after.t, y, controller_state, np.zeros_like(y))).u

    def pull(self, step: TimeStep, after: Progress, g: Progress) -> _Operands:
        """The cotangents of the operands. Step times inside a segment are constants, but moving either end of the
        segment moves the state along f."""
        assert after.saved and g.saved
        own, active, g_rows = self.own, self.active, g.saved.rows
        accepted = after.arrived | (after.t != own.t)
        y = self.solve(step, after, g, accepted)
        parts = zip(self.moving, itertools.pairwise(self.edges), strict=True)
        found = iter([from_reals(y[start:end], x.shape, x.dtype) for x, (start, end) in parts])
        g_u = next(found)

        def by_save_time(i: int, total: Array) -> Array:
            total[i] = g_rows[i] @ step.rate(step.fraction(own.save_times[i]))
            return total

        cotangents = {
            "t": np.where(accepted, -(g_u @ step.rate(0.0)), g.t),
            "u": g_u,
            "rows": g_rows,
            "stop": np.where(after.is_at_stop, g.t + g.u @ step.rate(1.0), 0.0),
            "closed": [next(found) if flag else None for flag in active.closed],
        }
        if active.save_times:
            times = np.zeros_like(own.save_times)
            cotangents["save_times"] = fori_loop(own.filled, after.saved.filled, by_save_time, times)
        return _Operands._make(map(cotangents.get, _Operands._fields))
