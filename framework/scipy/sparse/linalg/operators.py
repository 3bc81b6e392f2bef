"""Iterative solves with a ``LinearOperator``, whose product may close over traced values.

The product is recorded once. SciPy iterates on the recorded graph, for the solution and for each derivative.
"""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np
import scipy.sparse.linalg as sl

from flatgrad.ad.core import ArrayType, type_of
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, Graph, stage
from flatgrad.ad.core.types import Array, ArrayLike, Params, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.control.implicit import frozen, solution_of
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.python import as_written
from flatgrad.ad.scipy.sparse.pattern import SciPyMatrix
from flatgrad.ad.scipy.sparse.solvers import require_converged, unit_of
from flatgrad.scipy.dispatch import overrides_method, refuse_option
from flatgrad.scipy.operands import inexact
from flatgrad.solving.linear import product_with

Product = Callable[[Value], Value]


if hasattr(sl.LinearOperator, "_check_matching_namespace"):  # our namespace is NumPy, not SciPy's wrapper of it
    overrides_method(sl.LinearOperator, "_check_matching_namespace")(lambda self, x: None)


def _product(A: SciPyMatrix) -> Product:
    if not hasattr(A, "matvec"):
        return lambda v: to_value(A @ to_public(v))
    return lambda v: to_value(as_written(A.matvec)(to_public(v)))


def _iterate(
    name: str, graphs: dict[str, Graph], options: Params, b: np.ndarray, x0: np.ndarray, *captured: np.ndarray
) -> list[Value]:
    """Run SciPy's solver on the host.

    ``captured`` holds the captured values of the graph of ``A``, then those of ``M``.
    """
    rest, operators, unit = list(captured), {}, unit_of(b)
    for key, graph in graphs.items():
        own, rest = rest[: len(graph.inputs) - 1], rest[len(graph.inputs) - 1 :]
        apply = functools.partial(lambda graph, own, v: np.array(graph(*own, v.astype(b.dtype))[0]), graph, own)
        operators[key] = sl.LinearOperator((len(b), len(b)), apply, dtype=b.dtype)
    scaled = {**options, "atol": options.get("atol", 0.0) / unit}
    x, info = getattr(sl, name)(b=b / unit, x0=x0 / unit, **operators, **scaled)
    return [x * unit, np.array(info)]


def _solved(name: str, products: dict[str, Product], b: Value, x0: Value, options: Params) -> tuple[Value, Value]:
    recorded = {key: stage(lambda v, f=f: [converted(f(v), b.dtype)], [type_of(b)]) for key, f in products.items()}
    captured = [value for closure in recorded.values() for value in frozen(closure).captured]
    function = functools.partial(_iterate, name, {key: closure.graph for key, closure in recorded.items()}, options)
    types = type_of(b), ArrayType((), np.dtype(np.int64))
    x, info = host_call(stop_gradient(b), stop_gradient(x0), *captured, function=function, types=types)
    line, rtol = user_line(), options.get("rtol", 1e-5) or float(np.finfo(b.dtype).eps) ** 0.5
    again = {"rtol": rtol, "maxiter": max(options.get("maxiter") or 0, 10 * len(b))}
    again |= {key: options[key] for key in options.keys() & {"restart"}}

    def solver(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
        """A derivative's solve.

        It reuses the preconditioner only for the same system, and if ``M`` captures only constants.
        """
        own = {"A": product_with(function, x, transpose)}
        if "M" in recorded and (name == "cg" or not transpose) and is_constant:
            own["M"] = lambda v: recorded["M"](v)[0]
        y, failures = _solved(name, own, b, np.zeros(b.shape, b.dtype), again)
        require_converged(name, line, failures)
        return y

    is_constant = "M" in recorded and all(isinstance(value, np.ndarray) for value in recorded["M"].captured)
    equation = stage(lambda v: [recorded["A"](v)[0] - b], [type_of(b)])
    return solution_of(equation, x, info == 0, solver, name), info


def iterate(name: str, A: SciPyMatrix, b: ArrayLike, options: Params) -> tuple[Array, int]:
    given = {key: value for key, value in options.items() if value is not None}
    side: Value = inexact(b).ravel()
    side = converted(side, np.result_type(side.dtype, getattr(A, "dtype", None) or side.dtype))
    if side.dtype.kind == "c" or "callback" in given:
        refuse_option(f"sparse.linalg.{name}", "a LinearOperator and complex values or a callback")
    if A.shape != (len(side), len(side)):
        raise ValueError(f"{user_line()}: shapes of A {A.shape} and b {side.shape} are incompatible")
    products = {"A": _product(A)} | ({"M": _product(given.pop("M"))} if "M" in given else {})
    start = converted(inexact(given.pop("x0", np.zeros(len(side)))).ravel(), side.dtype)
    x, info = _solved(name, products, side, start, given)
    return to_public(x), cast(int, to_public(info, weak=True))
