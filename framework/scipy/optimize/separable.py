"""``scipy.optimize.elementwise``: a root or a minimum for each element of an array."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import elementwise

from flatgrad.ad.core import ArrayType, Tracer, type_of
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import ArrayLike, Params, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.scipy import hosting
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.hosting import Callback, UnsupportedField, UserFunction, hosted, real
from flatgrad.solving.linear import pushed, quiet

_REPORT = {"success": np.bool_, "status": np.int32, "nit": np.int32, "nfev": np.int32}


def _diagonal(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
    return b / pushed(function, x, np.ones(x.shape))


def _run(
    solver: Callable[..., Any], f: UserFunction, start: Value, args: object, given: Params, points: Sequence[str]
) -> tuple[Closure, Params, Params]:
    """Run SciPy's solver.

    Returns the function on a flat vector, the result's fields, and its status fields for the user.
    """
    name, extra = f"elementwise.{solver.__name__}", [to_value(x) for x in hosting.as_tuple(args)]
    if given.get("callback"):
        refuse_option(f"optimize.{name}", "the option callback")
    shape = np.broadcast_shapes(start.shape, *(x.shape for x in extra))
    recorded = Callback(name, f, [shape], [to_user(np.broadcast_to(x, shape)) for x in extra])

    def solve(f: UserFunction, start: np.ndarray, **options: object) -> Params:
        whole = np.array(np.broadcast_to(start, shape)).reshape(-1)

        def of_some(x: np.ndarray, places: np.ndarray) -> np.ndarray:
            """Evaluate ``f`` at a subset of the elements: SciPy asks only for those that have not converged."""
            rows = []
            for turn in _rounds(places := np.broadcast_to(places, x.shape).astype(int).reshape(-1)):
                whole[places[turn]] = x.reshape(-1)[turn]
                rows.append((turn, to_value(f(whole)).reshape(-1)[places[turn]]))
            turns, values = map(np.concatenate, zip(*rows, strict=True))
            return values[np.argsort(turns)].reshape(x.shape)

        first = [options.pop("init")] if "init" in options else []
        found = solver(of_some, *first, args=(np.arange(whole.size).reshape(shape),), **options)
        return {**found, **{f"end {i}": x for i, x in enumerate(found.bracket)}}

    report = {key: ArrayType(shape, np.dtype(kind)) for key, kind in _REPORT.items()}
    fields = dict.fromkeys(points, ArrayType(shape, hosting.REAL)) | report
    found = hosted(solve, {"f": recorded, "start": to_user(start), **given}, fields)
    return recorded.on_vectors(), found, {key: to_user(found[key]) for key in report}


def _rounds(places: np.ndarray) -> list[np.ndarray]:
    """Split the positions into rounds in which no element repeats. A bracket search tries both sides of one at once."""
    first = np.unique(places, return_index=True)[1]
    rest = np.setdiff1d(np.arange(len(places)), first)
    return [first, *(rest[turn] for turn in _rounds(places[rest]))] if rest.size else [first]


def _find(
    solver: Callable[..., Any], f: UserFunction, init: Sequence[ArrayLike], args: object = (), **options: object
) -> object:
    name = f"elementwise.{solver.__name__}"
    ends = np.stack(np.broadcast_arrays(*(real(x, name) for x in init)))
    function, found, report = _run(solver, f, ends[0], args, {"init": tuple(map(to_user, ends)), **options}, ["x"])
    x, equations = found["x"].reshape(-1), function
    if solver is elementwise.find_minimum:
        equations = stage(lambda y: [pushed(quiet(function), y, np.ones(y.shape))], [type_of(x)])
    success = np.all(found["success"].reshape(-1), 0)
    x = hosting.differentiable(name, equations, x, success, hosting.slack(x, x), ends, _diagonal)
    values = {"x": x, "f_x": quiet(function)(x)[0]}
    rest = {key: UnsupportedField(name, key) for key in ("bracket", "f_bracket")}
    return scipy.optimize.OptimizeResult(
        report | rest | {key: to_user(y.reshape(found["x"].shape)[()]) for key, y in values.items()}
    )


def _bracket(solver: Callable[..., Any], count: int, f: UserFunction, args: object = (), **options: Any) -> object:
    name = f"elementwise.{solver.__name__}"
    numbers = [real(x, name) for x in options.values() if x is not None]
    if any(isinstance(x, Tracer) for x in numbers):
        refuse_option(f"optimize.{name}", "a traced start or limit")
    start = np.broadcast_arrays(real(options["xl0" if count == 2 else "xm0"], name), *numbers)[0]
    names = [f"end {i}" for i in range(count)]
    function, found, report = _run(solver, f, start, args, options, names)
    heights = [quiet(function)(found[key].reshape(-1))[0].reshape(found[key].shape)[()] for key in names]
    ends = {"bracket": tuple(to_user(found[key]) for key in names), "f_bracket": tuple(map(to_user, heights))}
    return scipy.optimize.OptimizeResult(report | ends)


for _solver in (elementwise.find_root, elementwise.find_minimum):
    overrides(_solver)(functools.partial(_find, _solver))
overrides(elementwise.bracket_root)(functools.partial(_bracket, elementwise.bracket_root, 2))
overrides(elementwise.bracket_minimum)(functools.partial(_bracket, elementwise.bracket_minimum, 3))
