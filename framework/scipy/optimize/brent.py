"""Brent's method as compiled code. It takes the steps that SciPy's ``brentq`` takes, so it finds the same root."""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.types import Params, Value
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.solving.vectors import count, iterate


class _Bracket(NamedTuple):
    """Brent's state. The root lies between ``best`` and ``far``; ``last`` is the previous ``best``."""

    best: Value
    f_best: Value
    last: Value
    f_last: Value
    far: Value
    f_far: Value
    step: Value
    step_before: Value
    iterations: Value
    converged: Value


def brent(function: Closure, a: Value, b: Value, xtol: Value, rtol: Value, maxiter: Value) -> Params:
    """The fields of SciPy's RootResults, for a function of a vector of one element."""
    line = user_line()

    def f(x: Value) -> Value:
        value = function(x.reshape(1))[0][0]
        require(
            value == value,
            lambda batch_index, at: ValueError(f"{line}: The function value at x={at} is NaN{in_batch(batch_index)}"),
            x,
        )
        return value

    def tidied(s: _Bracket) -> _Bracket:
        """Restore the invariants: the sign changes between ``best`` and ``far``, and ``best`` has the smaller
        residual."""
        crossed = (s.f_last < 0) != (s.f_best < 0)
        far, f_far = np.where(crossed, s.last, s.far), np.where(crossed, s.f_last, s.f_far)
        step, before = (np.where(crossed, s.best - s.last, old) for old in (s.step, s.step_before))
        swap = np.abs(f_far) < np.abs(s.f_best)
        swapped, kept = (far, f_far, s.best, s.f_best, s.best, s.f_best), (*s[:4], far, f_far)
        best, f_best, last, f_last, far, f_far = (np.where(swap, x, y) for x, y in zip(swapped, kept, strict=True))
        done = (f_best == 0) | (np.abs(far - best) < xtol + rtol * np.abs(best))
        return _Bracket(best, f_best, last, f_last, far, f_far, step, before, s.iterations + 1, done)

    def advance(s: _Bracket) -> tuple[Value, _Bracket]:
        least, half = (xtol + rtol * np.abs(s.best)) / 2, (s.far - s.best) / 2
        near_slope, far_slope = (s.f_last - s.f_best) / (s.last - s.best), (s.f_far - s.f_best) / (s.far - s.best)
        secant = -s.f_best * (s.best - s.last) / (s.f_best - s.f_last)
        below = np.where(s.last == s.far, 1, far_slope * near_slope * (s.f_far - s.f_last))
        quadratic = (s.f_far * far_slope - s.f_last * near_slope) / below
        guess = np.where(s.last == s.far, secant, -s.f_best * quadratic)
        progressing = (np.abs(s.step_before) > least) & (np.abs(s.f_best) < np.abs(s.f_last))
        trusted = progressing & (2 * np.abs(guess) < np.minimum(np.abs(s.step_before), 3 * np.abs(half) - least))
        step, before = np.where(trusted, guess, half), np.where(trusted, s.step, half)
        x = s.best + np.where(np.abs(step) > least, step, np.copysign(least, half))
        new = tidied(s._replace(best=x, f_best=f(x), last=s.best, f_last=s.f_best, step=step, step_before=before))
        return ~new.converged & (new.iterations < maxiter), new

    f_a, f_b = f(a), f(b)
    require(
        np.sign(f_a) * np.sign(f_b) <= 0,
        lambda batch_index: ValueError(f"{line}: f(a) and f(b) must have different signs{in_batch(batch_index)}"),
    )
    with np.errstate(all="ignore"):
        first = tidied(_Bracket(b, f_b, a, f_a, a, f_a, b - a, b - a, count(0), f_a == 0))
        end = iterate(advance, first, ~first.converged & (maxiter > 1))
    return {
        "root": end.best,
        "iterations": end.iterations,
        "function_calls": end.iterations + 1,
        "converged": end.converged,
    }
