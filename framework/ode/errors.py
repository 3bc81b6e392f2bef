"""How a solve fails."""

import numpy as np

from flatgrad.ad.core import Shape
from flatgrad.ad.primitives.effects import in_member

RUNNING, TOO_MANY_STEPS, UNDERFLOW, NOT_FINITE, ACCUMULATION, ENDLESS = map(np.int64, range(6))

_EXPLANATIONS = {
    TOO_MANY_STEPS: "it has taken max_steps steps. If the problem is stiff, use solver=ode.Rodas4(); "
    "otherwise loosen rtol and atol, or raise max_steps",
    UNDERFLOW: "the step size has fallen to the rounding error of the time. The solution probably blows up here, "
    "so end the span sooner; if f jumps here, list the time in tstops",
    NOT_FINITE: "the state or its derivative is NaN or infinite. Check u0, the parameters and the domain of f; "
    "a fixed-step solver may need a smaller dt0",
    ACCUMULATION: "the events of a ContinuousCallback come ever closer together, as the bounces of a ball do before "
    "it rests. End the span sooner, or let affect bring the state to rest",
    ENDLESS: "the span is infinite, and no callback has terminated the solve. Check its condition, or give a finite t1",
}


class SolveError(RuntimeError):
    """A solve stopped short. ``t`` is the time that it reached, and ``member`` its position in each ``vmap``.

    >>> from flatgrad import ode
    >>> try:
    ...     ode.solve(lambda t, u, p: u**2, 1.0, (0, 2))
    ... except ode.SolveError as error:
    ...     print(round(error.t, 2))
    1.0
    """

    def __init__(self, message: str, t: float = np.nan, member: Shape = ()) -> None:
        super().__init__(message)
        self.t, self.member = t, member


def failure(what: str, member: Shape, status: int, t: float) -> SolveError:
    return SolveError(
        f"{what} stopped at t = {t:.7g}{in_member(member)}: {_EXPLANATIONS[np.int64(status)]}. "
        "With throw=False a failure gives NaN instead of this error",
        t,
        member,
    )
