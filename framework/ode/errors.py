"""The status codes of a solve, and its errors and warnings."""

import warnings

import numpy as np

from flatgrad.ad import cond
from flatgrad.ad.extension import Array, ConvergenceError, Shape, in_batch, notify, user_frame
from flatgrad.ode.dense import scalar

RUNNING, TOO_MANY_STEPS, UNDERFLOW, NOT_FINITE, ACCUMULATION, ENDLESS = map(scalar, range(6))
INCONSISTENT, HIGHER_INDEX, SINGULAR, DENSE_FULL = map(scalar, range(6, 10))
JUMP_DETECTED = scalar(10)  # not a failure: the step is retried with more switches as events

_EXPLANATIONS: dict[Array, str] = {
    TOO_MANY_STEPS: "it has taken max_steps steps. If the problem is stiff, use solver=ode.Rodas4(); "
    "otherwise loosen rtol and atol, or raise max_steps",
    UNDERFLOW: "the step size has fallen to the rounding error of the time. The solution probably blows up here, "
    "so end the span sooner; if f jumps here, list the time in tstops",
    NOT_FINITE: "the state or its derivative is NaN or infinite. Check u0, the parameters and the domain of f; "
    "a fixed-step solver may need a smaller dt0",
    ACCUMULATION: "the events of a ContinuousCallback come ever closer together, as the bounces of a ball do before "
    "it rests. End the span sooner, or let affect bring the state to rest",
    ENDLESS: "the span is infinite, and no callback has terminated the solve. Check its condition, or give a finite t1",
    INCONSISTENT: "the state does not meet the algebraic equations, and Newton's method found none near it that does. "
    "Give the algebraic variables a closer guess, and check that the equations have a solution",
    HIGHER_INDEX: "the algebraic equations do not determine the algebraic variables, since their Jacobian is "
    "singular. Either the DAE has an index above 1, and its constraints must be differentiated by hand, or the guess "
    "for those variables lies at a singular point",
    SINGULAR: "the matrix of a step is singular, or nearly so, however short the step. The algebraic equations "
    "probably stop determining their variables here, or the solution blows up",
    DENSE_FULL: "the dense output is full. Raise its capacity in steps, as in dense=20_000; to solve_ivp, "
    "give t_eval and neither events nor dense_output",
}


class SolveError(ConvergenceError):
    """A solve failed before the end of its span, or its derivative would miss a jump of f.

    It is a ``ConvergenceError``.

    Args:
        message: What went wrong, and a remedy.
        t: The time that the solve reached. It is also an attribute.
        member: The index of the failed batch element in each enclosing ``vmap``. It is also an attribute.

    Examples:
        >>> try:
        ...     fg.ode.solve(lambda t, u, p: u**2, 1.0, (0, 2))
        ... except fg.ode.SolveError as error:
        ...     print(round(error.t, 2))
        1.0
    """

    def __init__(self, message: str, t: float = np.nan, member: Shape = ()) -> None:
        super().__init__(message)
        self.t, self.member = t, member


def failure(what: str, batch_index: Shape, status: int, t: float) -> SolveError:
    return SolveError(
        f"{what} stopped at t = {t:.7g}{in_batch(batch_index)}: {_EXPLANATIONS[scalar(status)]}. "
        "With throw=False a failure gives NaN instead of this error",
        t,
        batch_index,
    )


def missed_jump(what: str, cause: str, option: str, line: str, batch_index: Shape, t: float) -> SolveError:
    return SolveError(
        f"{line} makes {what} jump near t = {t:.7g}{in_batch(batch_index)}, and the derivative of this solve would "
        f"miss how that jump moves. {cause}. Smooth it, as with tanh or softplus; to ignore it, pass {option}",
        t,
        batch_index,
    )


class Warner:
    """Issues warnings, from compiled code too, that point at the user's line that created it."""

    def __init__(self) -> None:
        frame = user_frame()
        self._place = (frame.f_code.co_filename, frame.f_lineno)
        self._registry = frame.f_globals.setdefault("__warningregistry__", {})

    def _now(self, message: str) -> None:
        warnings.warn_explicit(message, RuntimeWarning, *self._place, registry=self._registry)

    def when(self, due: Array, message: str) -> None:
        cond(due, lambda: notify(self._now, message), lambda: None)
