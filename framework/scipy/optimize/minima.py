"""Minima of functions of one number and of a vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize

from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.types import ArrayLike, Params, Scalar, Value
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.scipy import hosting
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.hosting import COUNT, FLAG, NUMBER, Callback, UnsupportedField, UserFunction, as_tuple, hosted, real
from flatgrad.solving.linear import quiet
from flatgrad.solving.minima import Limits, gradient_of, optimality
from flatgrad.solving.vectors import largest

_REPORT = {"success": FLAG, "nfev": COUNT, "nit": COUNT}


def box_of(name: str, lower: object, upper: object, n: int) -> Limits:
    return Limits(*(np.broadcast_to(real(side, name), (n,)) for side in (lower, upper)))


def minimum(
    name: str, cost: Closure, x: Value, success: Value, within: Value, box: Limits | None, start: Value
) -> Value:
    """The vector ``x``, with the derivatives of a minimum. Some methods stop just short of a bound."""
    equations = optimality(cost, x, box, 1e-3 * np.maximum(np.abs(x), 1))
    return hosting.differentiable(name, equations, x, success, within, start)


@overrides(scipy.optimize.minimize_scalar)
def minimize_scalar(
    fun: UserFunction, bounds: Sequence[Scalar] | None = None, args: object = (), **options: object
) -> scipy.optimize.OptimizeResult:
    name = "minimize_scalar"
    if callable(options.get("method")):
        refuse_option(f"optimize.{name}", "a method of your own")
    recorded = Callback(name, fun, [()], as_tuple(args))
    report = _REPORT | ({} if bounds is None else {"status": COUNT})
    given = {"fun": recorded, "bounds": bounds, **options}
    found, cost = hosted(scipy.optimize.minimize_scalar, given, {"x": NUMBER, **report}), recorded.on_vectors()
    box, x = None if bounds is None else box_of(name, bounds[0], bounds[1], 1), found["x"].reshape(1)
    x = minimum(
        name,
        cost,
        x,
        found["success"],
        hosting.slack(x, x),
        box,
        real([] if (ends := options.get("bracket", bounds)) is None else ends, name),
    )
    values = {"x": to_user(x[0]), "fun": to_user(quiet(cost)(x)[0][0]), "message": hosting.message(found)}
    return scipy.optimize.OptimizeResult(hosting.for_user(found, report, **values))


def _sides(bounds: Any) -> tuple[object, object]:
    if isinstance(bounds, scipy.optimize.Bounds):
        return bounds.lb, bounds.ub
    pairs = [(-np.inf if low is None else low, np.inf if high is None else high) for low, high in bounds]
    return [low for low, _ in pairs], [high for _, high in pairs]


@overrides(scipy.optimize.minimize)
def minimize(
    fun: UserFunction,
    x0: ArrayLike,
    args: object = (),
    method: str | None = None,
    jac: object = None,
    hess: object = None,
    hessp: object = None,
    bounds: object = None,
    tol: float | None = None,
    options: Params | None = None,
) -> scipy.optimize.OptimizeResult:
    name, extra = "minimize", as_tuple(args)
    if callable(method):
        refuse_option("optimize.minimize", "a method of your own")
    start = np.atleast_1d(real(x0, name))
    recorded, report = Callback(name, fun, [start.shape], extra), _REPORT | {"status": COUNT, "njev": COUNT}
    given = {"fun": recorded, "x0": to_user(start), "method": method, "bounds": bounds, "tol": tol, "options": options}
    for key, f, count in (("jac", jac, 1), ("hess", hess, 1), ("hessp", hessp, 2)):
        given[key] = hosting.recorded_if_callable(name, f, [start.shape] * count, extra)
    found, cost = hosted(scipy.optimize.minimize, given, {"x": type_of(start), **report}), recorded.on_vectors(1)
    box = None if bounds is None else box_of(name, *_sides(bounds), len(start))
    # With a finite-difference gradient, BFGS often ends at the minimum with status 2, "precision loss".
    within = np.where(found["success"], hosting.slack(found["x"], start), 1e-4 * largest(found["x"]))
    x = minimum(name, cost, found["x"], found["success"] | (found["status"] == 2), within, box, start)
    values = {"x": to_user(x), "fun": to_user(quiet(cost)(x)[0][0]), "jac": to_user(gradient_of(cost)(x)[0])}
    rest = {"message": hosting.message(found), "hess_inv": UnsupportedField(name, "hess_inv")}
    return scipy.optimize.OptimizeResult(hosting.for_user(found, report, **values, **rest))
