"""Roots of functions of one number."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from flatgrad.ad.core import ArrayType, is_concrete, type_of
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.types import Array, ArrayLike, Params, Scalar, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.control.implicit import frozen, solution_of
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.scipy import hosting
from flatgrad.scipy.dispatch import overrides
from flatgrad.scipy.hosting import COUNT, FLAG, NUMBER, Callback, UserFunction, as_tuple, hosted, real
from flatgrad.scipy.optimize.brent import brent
from flatgrad.solving import linear

_XTOL, _RTOL = 2e-12, 4 * float(np.finfo(float).eps)
_REPORT = {"iterations": COUNT, "function_calls": COUNT, "converged": FLAG}
_FIELDS = {"root": NUMBER, **_REPORT}


def _results(
    name: str, method: str, function: Closure, found: Params, within: Value, start: Value
) -> scipy.optimize.RootResults:
    root = hosting.differentiable(name, function, found["root"].reshape(1), found["converged"], within, start)[0]
    results = scipy.optimize.RootResults(to_public(root, weak=True), 0, 0, 0, found.get("method", method))
    results.update(hosting.for_user(found, _REPORT, flag=hosting.message(found, "flag")))
    return results


def _width(root: Value, xtol: Scalar | None, rtol: Scalar | None) -> Value:
    """How far a bracketed root may be from the true one, allowing for rounding in the function."""
    absolute, relative = (stop_gradient(to_value(0.0 if x is None else x)) for x in (xtol, rtol))
    return 100 * (absolute + _XTOL) + (100 * relative + 1e-6) * np.abs(root)


def _compiled_brent(function: Closure, a: Value, b: Value, options: Params) -> Params:
    line, options = user_line(), {"xtol": _XTOL, "rtol": _RTOL, "maxiter": 100, "disp": True} | options
    xtol, rtol, maxiter = (stop_gradient(to_value(options[key])) for key in ("xtol", "rtol", "maxiter"))
    require((xtol > 0) & (rtol >= _RTOL), lambda _: ValueError(f"{line}: xtol or rtol too small"))
    found = brent(frozen(function), stop_gradient(a), stop_gradient(b), xtol, rtol, maxiter)
    if options["disp"]:
        require(
            found["converged"],
            lambda batch_index, n: RuntimeError(
                f"{line}: Failed to converge after {n} iterations{in_batch(batch_index)}"
            ),
            found["iterations"],
        )
    return found


def _bracketing(
    solver: Callable[..., Any],
    f: UserFunction,
    a: Scalar,
    b: Scalar,
    args: object = (),
    full_output: bool = False,
    **options: Scalar,
) -> Any:
    name = solver.__name__
    recorded = Callback(name, f, [()], as_tuple(args))
    function, ends = recorded.on_vectors(), [real(end, name).reshape(()) for end in (a, b)]
    if solver is scipy.optimize.brentq and not all(map(is_concrete, [*ends, *function.captured])):
        found = _compiled_brent(function, ends[0], ends[1], options)
    else:
        given = {"f": recorded, "a": a, "b": b, **options}
        found = hosted(lambda **own: solver(**own, full_output=True)[1], given, _FIELDS)
    results = _results(
        name, name, function, found, _width(found["root"], options.get("xtol"), options.get("rtol")), np.stack(ends)
    )
    return (results.root, results) if full_output else results.root


for _name in ("brentq", "brenth", "ridder", "bisect", "toms748"):
    overrides(getattr(scipy.optimize, _name))(functools.partial(_bracketing, getattr(scipy.optimize, _name)))


def _with_derivatives(name: str, shape: tuple[int, ...], args: Sequence[object], options: Params) -> Params:
    given = {key: options[key] for key in ("fprime", "fprime2") if key in options}
    return options | {key: hosting.recorded_if_callable(name, f, [shape], args) for key, f in given.items()}


@overrides(scipy.optimize.root_scalar)
def root_scalar(f: UserFunction, args: object = (), **options: Any) -> scipy.optimize.RootResults:
    name, bracket, extra = "root_scalar", options.get("bracket"), as_tuple(args)
    given = {key for key, value in options.items() if value is not None}
    if bracket is not None and options.get("method") in (None, "brentq") and given.isdisjoint(["fprime", "options"]):
        limits = {key: options[key] for key in given & {"xtol", "rtol", "maxiter"}}
        return _bracketing(scipy.optimize.brentq, f, bracket[0], bracket[1], extra, True, disp=False, **limits)[1]
    recorded = Callback(name, f, [()], extra)
    start = real(options["x0"], name) if "x0" in given else None
    found = hosted(scipy.optimize.root_scalar, {"f": recorded, **_with_derivatives(name, (), extra, options)}, _FIELDS)
    root = found["root"]
    within = _width(root, options.get("xtol"), options.get("rtol")) if start is None else hosting.slack(root, start)
    return _results(
        name,
        options.get("method") or hosting.LATER,
        recorded.on_vectors(1),
        found,
        within,
        real(bracket, name) if start is None else start,
    )


def _newton_on_arrays(function: Closure, start: Value, given: Params, full_output: bool) -> Any:
    fields = {"root": type_of(start), **dict.fromkeys(["converged", "zero_der"], ArrayType(start.shape, FLAG.dtype))}

    def solve(**own: object) -> Params:
        found = scipy.optimize.newton(**own, full_output=True)._asdict()
        return found

    found = hosted(solve, given, fields)
    x, converged = found["root"].reshape(-1), np.all(found["converged"].reshape(-1), 0)
    x = solution_of(function, x, converged, linear.chosen(function, "auto"), "scipy.optimize.newton")
    root = to_public(hosting.free_of(start, x, converged, "newton").reshape(start.shape))
    return Roots(root, to_public(found["converged"]), to_public(found["zero_der"])) if full_output else root


class Roots(NamedTuple):
    root: Array
    converged: Array
    zero_der: Array


@overrides(scipy.optimize.newton)
def newton(
    func: UserFunction, x0: ArrayLike, args: Sequence[object] = (), full_output: bool = False, **options: Any
) -> Any:
    start = real(x0, "newton")
    recorded = Callback("newton", func, [start.shape], args)
    given = {"func": recorded, "x0": to_public(start), **_with_derivatives("newton", start.shape, args, options)}
    if start.size > 1:
        return _newton_on_arrays(recorded.on_vectors(), start, given, full_output)
    found = hosted(lambda **own: scipy.optimize.newton(**own, full_output=True)[1], given, _FIELDS)
    method = "halley" if options.get("fprime2") else "newton" if options.get("fprime") else "secant"
    results = _results("newton", method, recorded.on_vectors(), found, hosting.slack(found["root"], start), start)
    results.root = to_public(to_value(results.root).reshape(start.shape)[()])
    return (results.root, results) if full_output else results.root
