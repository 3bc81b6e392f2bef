"""Roots and fixed points of functions of arrays."""

import warnings
from collections.abc import Sequence
from typing import Any

import scipy.optimize

from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import stage
from flatgrad.ad.core.types import Array, ArrayLike, Params
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.control.loop import TRUE
from flatgrad.ad.python import as_written
from flatgrad.scipy import hosting
from flatgrad.scipy.dispatch import overrides
from flatgrad.scipy.hosting import COUNT, FLAG, Callback, UnsupportedField, UserFunction, as_tuple, hosted, real
from flatgrad.solving.linear import quiet

_OF_MINPACK = ("hybr", "lm")  # MINPACK's methods, which flatten the starting point


@overrides(scipy.optimize.fsolve)
def fsolve(
    func: UserFunction, x0: ArrayLike, args: object = (), fprime: object = None, full_output: int = 0, **options: object
) -> Any:
    start, extra = real(x0, "fsolve").reshape(-1), as_tuple(args)
    recorded = Callback("fsolve", func, [start.shape], extra)
    fprime = hosting.recorded_if_callable("fsolve", fprime, [start.shape], extra)

    def solve(**own: object) -> Params:
        x, details, status, text = scipy.optimize.fsolve(**own, full_output=True)
        if status != 1 and not full_output:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        return {"x": x, "nfev": details["nfev"], "status": status, "message": text}

    given = {"func": recorded, "x0": to_public(start), "fprime": fprime, **options}
    found, function = hosted(solve, given, {"x": type_of(start), "nfev": COUNT, "status": COUNT}), recorded.on_vectors()
    x = hosting.differentiable(
        "fsolve", function, found["x"], found["status"] == 1, hosting.slack(found["x"], start), start
    )
    if not full_output:
        return to_public(x)
    details = hosting.for_user(found, {"nfev": COUNT}, fvec=to_public(quiet(function)(x)[0]))
    details |= {key: UnsupportedField("fsolve", key) for key in ("fjac", "r", "qtf")}
    return to_public(x), details, to_public(found["status"], weak=True), hosting.message(found)


@overrides(scipy.optimize.root)
def root(
    fun: UserFunction,
    x0: ArrayLike,
    args: object = (),
    method: str = "hybr",
    jac: object = None,
    tol: float | None = None,
    options: Params | None = None,
) -> scipy.optimize.OptimizeResult:
    start, extra, method = real(x0, "root"), as_tuple(args), method.lower()
    start = start.reshape(-1) if method in _OF_MINPACK else start
    recorded = Callback("root", (lambda *a: _first_as_array(fun, a)) if jac is True else fun, [start.shape], extra)
    jac = hosting.recorded_if_callable("root", jac, [start.shape], extra)
    given = {"fun": recorded, "x0": to_public(start), "method": method, "jac": jac, "tol": tol, "options": options}
    report = {"success": FLAG, "nfev": COUNT} | ({} if method == "df-sane" else {"status": COUNT})
    report |= {} if method in _OF_MINPACK else {"nit": COUNT}
    found = hosted(scipy.optimize.root, given, {"x": type_of(start), **report})
    function, x = recorded.on_vectors(1 if jac is True else None), found["x"].reshape(-1)
    x = hosting.differentiable("root", function, x, found["success"], hosting.slack(x, start), start)
    values = {"x": to_public(x.reshape(start.shape)), "fun": to_public(quiet(function)(x)[0])}
    rest = {key: UnsupportedField("root", key) for key in ("fjac", "r", "qtf", "cov_x") if method in _OF_MINPACK}
    fields = hosting.for_user(found, report, message=hosting.message(found), method=method, **values, **rest)
    return scipy.optimize.OptimizeResult(fields)


def _first_as_array(fun: UserFunction, args: Sequence[object]) -> tuple[Array, object]:
    value, jacobian = as_written(fun)(*args)  # type: ignore[misc]
    return to_public(to_value(value)), jacobian  # type: ignore[has-type]


@overrides(scipy.optimize.fixed_point)
def fixed_point(func: UserFunction, x0: ArrayLike, args: Sequence[object] = (), **options: object) -> Array:
    start = real(x0, "fixed_point")
    recorded = Callback("fixed_point", func, [start.shape], args)
    given = {"func": recorded, "x0": to_public(start), **options}
    x = hosted(lambda **own: {"x": scipy.optimize.fixed_point(**own)}, given, {"x": type_of(start)})["x"].reshape(-1)
    image = recorded.on_vectors()
    equations = stage(lambda y: [image(y)[0] - y], [type_of(x)])
    x = hosting.differentiable("fixed_point", equations, x, TRUE, hosting.slack(x, start), start)
    return to_public(x.reshape(start.shape)[()])
