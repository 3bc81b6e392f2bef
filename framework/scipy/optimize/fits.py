"""Nonlinear least squares."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize

from flatgrad.ad.core import ArrayType, type_of
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.types import Array, ArrayLike, Params, Scalar, Tree, Value
from flatgrad.ad.numpy.boundary import by_value, is_array, to_public, to_value
from flatgrad.ad.primitives.control.implicit import solution_of
from flatgrad.ad.primitives.control.loop import TRUE
from flatgrad.ad.primitives.solves import divide_left
from flatgrad.ad.python import as_written
from flatgrad.scipy import hosting
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.hosting import COUNT, FLAG, REAL, Callback, UnsupportedField, UserFunction, hosted, real
from flatgrad.scipy.operands import check
from flatgrad.scipy.optimize.minima import box_of, minimum
from flatgrad.solving.linear import columns, dense, quiet
from flatgrad.solving.minima import Limits, covariance, gradient_of

# Each is a function of the squared residual.
_LOSSES: dict[str, Callable[[Value], Value]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _cost(name: str, residuals: Closure, options: Params) -> Closure:
    loss, scale = options.get("loss", "linear"), real(options.get("f_scale", 1.0), name)
    if callable(loss):
        refuse_option(f"optimize.{name}", "a loss of your own")
    if loss not in _LOSSES:
        raise ValueError(f"`loss` must be one of {list(_LOSSES)} or a callable.")

    def cost(x: Value) -> list[Value]:
        return [scale**2 / 2 * np.sum(_LOSSES[loss]((residuals(x)[0] / scale) ** 2), 0)]

    return stage(cost, [type_of(residuals.graph.inputs[-1])])


def _box(name: str, bounds: Any, n: int) -> Limits | None:
    if bounds is None:
        return None
    lower, upper = (bounds.lb, bounds.ub) if isinstance(bounds, scipy.optimize.Bounds) else bounds
    return box_of(name, lower, upper, n)


def _refuse_hooks(name: str, options: Params) -> None:
    for key in ("callback", "workers", "nan_policy", "full_output"):
        if options.get(key):
            refuse_option(f"optimize.{name}", f"the option {key}")


@overrides(scipy.optimize.least_squares)
def least_squares(
    fun: UserFunction,
    x0: ArrayLike,
    jac: object = "2-point",
    args: Sequence[object] = (),
    kwargs: Params | None = None,
    **options: Any,
) -> scipy.optimize.OptimizeResult:
    name = "least_squares"
    _refuse_hooks(name, options)
    start = np.atleast_1d(real(x0, name))

    def with_arguments(f: UserFunction) -> UserFunction:
        return lambda x: as_written(f)(x, *map(by_value, args), **by_value(kwargs or {}))

    recorded = Callback(name, with_arguments(fun), [start.shape])
    residuals = recorded.on_vectors()
    cost = _cost(name, residuals, options)
    jac = hosting.recorded_if_callable(name, with_arguments(jac) if callable(jac) else jac, [start.shape], ())
    report = {"success": FLAG, "status": COUNT, "nfev": COUNT, "njev": COUNT}
    report["active_mask"] = ArrayType(start.shape, COUNT.dtype)
    given = {"fun": recorded, "x0": to_public(start), "jac": jac, **options}
    found = hosted(scipy.optimize.least_squares, given, {"x": type_of(start), **report})
    box = _box(name, options.get("bounds"), len(start))
    x = minimum(name, cost, found["x"], found["success"], hosting.slack(found["x"], start), box, start)
    values = {"x": x, "cost": quiet(cost)(x)[0], "fun": quiet(residuals)(x)[0], "grad": gradient_of(cost)(x)[0]}
    rest: Params = {key: UnsupportedField(name, key) for key in ("jac", "optimality")}
    if options.get("loss", "linear") == "linear" and options.get("jac_sparsity") is None:
        values["jac"] = columns(quiet(residuals), x).T
    rest |= {key: to_public(value) for key, value in values.items()}
    return scipy.optimize.OptimizeResult(hosting.for_user(found, report, message=hosting.message(found), **rest))


@overrides(scipy.optimize.leastsq)
def leastsq(
    func: UserFunction,
    x0: ArrayLike,
    args: object = (),
    Dfun: object = None,
    full_output: bool = False,
    **options: object,
) -> tuple[object, ...]:
    name, start, extra = "leastsq", real(x0, "leastsq").reshape(-1), hosting.as_tuple(args)
    recorded = Callback(name, func, [start.shape], extra)

    def solve(**own: object) -> Params:
        found = scipy.optimize.leastsq(**own, full_output=full_output)
        details = {"nfev": found[2]["nfev"], "message": found[3]} if full_output else {}
        return {"x": found[0], "status": found[-1], **details}

    given = {
        "func": recorded,
        "x0": to_public(start),
        "Dfun": hosting.recorded_if_callable(name, Dfun, [start.shape], extra),
    }
    found, residuals = (
        hosted(solve, given | options, {"x": type_of(start), "status": COUNT, "nfev": COUNT}),
        recorded.on_vectors(),
    )
    success, status = (found["status"] >= 1) & (found["status"] <= 4), to_public(found["status"], weak=True)
    x = minimum(name, _cost(name, residuals, {}), found["x"], success, hosting.slack(found["x"], start), None, start)
    if not full_output:
        return to_public(x), status
    details = hosting.for_user(found, {"nfev": COUNT}, fvec=to_public(quiet(residuals)(x)[0]))
    details |= {key: UnsupportedField(name, key) for key in ("fjac", "ipvt", "qtf")}
    return to_public(x), to_public(covariance(residuals, x, True)), details, hosting.message(found), status


@overrides(scipy.optimize.nnls)
def nnls(A: ArrayLike, b: ArrayLike, maxiter: int | None = None) -> tuple[Array, Array]:
    """The derivative comes from the normal equations of the elements that are not held at 0."""
    matrix, side = real(A, "nnls"), real(b, "nnls")
    if matrix.ndim != 2:
        raise ValueError(f"Expected a 2D array, but the shape of A is {matrix.shape}")
    given, vector = (
        {"A": to_public(matrix), "b": to_public(side), "maxiter": maxiter},
        ArrayType(matrix.shape[1:], REAL),
    )
    found = hosted(lambda **own: {"x": scipy.optimize.nnls(**own)[0]}, given, {"x": vector})["x"]
    equations = stage(lambda x: [np.where(found > 0, (matrix @ x - side.reshape(-1)) @ matrix, x)], [vector])
    x = solution_of(equations, found, TRUE, dense, "scipy.optimize.nnls")
    return to_public(x), to_public(np.linalg.norm(matrix @ x - side.reshape(-1)), weak=True)


def _whitened(errors: Value, sigma: Value | None) -> Value:
    if sigma is None:
        return errors
    return errors / sigma if sigma.ndim < 2 else divide_left(np.linalg.cholesky(sigma), errors[:, None], True)[:, 0]


def _count_of_parameters(f: UserFunction) -> int:
    kinds = [p.kind for p in signature_of(f).parameters.values()]
    count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1
    if count < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    return count


def _fit(f: UserFunction, jac: object, n: int, **options: object) -> Params:
    """SciPy's ``curve_fit``, for functions of the vector of parameters alone."""

    def model(_: object, *p: float) -> Tree:
        return f(p)

    names = [inspect.Parameter(f"p{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(n + 1)]
    vars(model)["__signature__"] = inspect.Signature(names)
    slopes = (lambda _, *p: jac(p)) if callable(jac) else jac
    return {"x": scipy.optimize.curve_fit(model, None, jac=slopes, **options)[0]}


@overrides(scipy.optimize.curve_fit)
def curve_fit(
    f: UserFunction,
    xdata: object,
    ydata: ArrayLike,
    p0: ArrayLike | None = None,
    sigma: ArrayLike | Scalar | None = None,
    absolute_sigma: bool = False,
    jac: object = None,
    **options: Any,
) -> tuple[Array, Array]:
    name = "curve_fit"
    _refuse_hooks(name, options)
    if options.get("loss", "linear") != "linear":
        refuse_option("optimize.curve_fit", "a robust loss")
    start = np.ones(_count_of_parameters(f)) if p0 is None else np.atleast_1d(real(p0, name))
    inputs = to_public(real(xdata, name)) if isinstance(xdata, list | tuple) or is_array(xdata) else xdata
    y, spread = real(ydata, name), None if sigma is None else real(sigma, name)
    if options.get("check_finite") in (None, True) and is_array(inputs):
        check(np.isfinite(to_value(inputs)), "array must not contain infs or NaNs")

    def of_vector(g: UserFunction) -> UserFunction:
        return lambda p: as_written(g)(by_value(inputs), *p)

    model, vector = Callback(name, of_vector(f), [start.shape]), ArrayType(start.shape, REAL)
    jac = hosting.recorded_if_callable(name, of_vector(jac) if callable(jac) else jac, [start.shape], ())
    given = {"f": model, "jac": jac, "ydata": to_public(y), "p0": p0, "sigma": sigma, **options}
    x = hosted(lambda **own: _fit(n=len(start), **own), given, {"x": vector})["x"]
    predicted = model.on_vectors()
    residuals = stage(lambda p: [_whitened(predicted(p)[0] - y.reshape(-1), spread)], [vector])
    box = _box(name, options.get("bounds"), len(start))
    x = minimum(name, _cost(name, residuals, {}), x, TRUE, hosting.slack(x, start), box, start)
    return to_public(x), to_public(covariance(residuals, x, absolute_sigma))
