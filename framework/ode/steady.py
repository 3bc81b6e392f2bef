"""Points of rest."""

from typing import Any

from flatgrad.ad.extension import ArrayLike, Tree, on_any_device
from flatgrad.ode.problem import Problem, UserFunction
from flatgrad.solving.roots import root


@on_any_device
def steady_state(
    f: UserFunction, u0: Tree, p: Tree = None, *, t: ArrayLike = 0.0, throw: bool = True, **options: Any
) -> Any:
    """The state, in the form of ``u0``, at which ``f(t, u, p)`` is zero. The ``options`` are those of ``root``.

    It is Newton's method from ``u0``, so the point need not be stable, nor the one that a solve would reach.
    Derivatives are implicit. A failure raises ConvergenceError, or with ``throw=False`` the result is
    ``(u, converged)``.

    >>> float(steady_state(lambda t, u, supply: supply - u**2, 1.0, 9.0))
    3.0
    """
    problem = Problem(f, u0, (t, t), p, "ode.steady_state")
    found = root(lambda u: problem.field(problem.t0, u), problem.u0, throw=throw, **options)
    return problem.layout.restore(found) if throw else (problem.layout.restore(found[0]), found[1])
