"""Steady states."""

from typing import Any

from flatgrad.ad.extension import ArrayLike, Tree, on_any_device
from flatgrad.ode.problem import Problem, UserFunction
from flatgrad.solving.roots import root


@on_any_device
def steady_state(
    f: UserFunction, u0: Tree, p: Tree = None, *, t: ArrayLike = 0.0, throw: bool = True, **options: Any
) -> Any:
    """Find a state at which ``f(t, u, p)`` is zero, by Newton's method from ``u0``.

    The state need not be stable, nor the one that a solve would reach. Derivatives come from the implicit function
    theorem.

    Args:
        f: The right-hand side ``f(t, u, p)``, as for ``solve``.
        u0: The initial guess: an array or any tree of arrays.
        p: Any object, which is passed on to ``f``.
        t: The time at which ``f`` is evaluated.
        throw: Whether a failure raises an error. Otherwise the result has a flag.
        **options: Keyword arguments of ``root``: ``rtol``, ``atol``, ``max_steps`` and ``linear_solver``.

    Returns:
        The state, in the form of ``u0``, or with ``throw=False`` the pair ``(u, converged)``.

    Raises:
        ConvergenceError: If Newton's method fails and ``throw`` is true.

    Examples:
        >>> float(fg.ode.steady_state(lambda t, u, supply: supply - u**2, 1.0, 9.0))
        3.0
    """
    problem = Problem(f, u0, (t, t), p, "ode.steady_state")
    found = root(lambda u: problem.field(problem.t0, u), problem.u0, throw=throw, **options)
    return problem.layout.restore(found) if throw else (problem.layout.restore(found[0]), found[1])
