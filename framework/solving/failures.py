"""Turns numerical failures inside a function into NaN, so that a search can back off from the point that caused
them."""

import functools
import re
from collections.abc import Callable
from typing import cast

import numpy as np

from flatgrad.ad.core import type_of, zeros
from flatgrad.ad.core.graph import Closure, Graph, Node, Var
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import branch, run_cond
from flatgrad.ad.primitives.control.implicit import ConvergenceError
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, loop, run_loop
from flatgrad.ad.primitives.control.mapping import mapped, run_map
from flatgrad.ad.primitives.effects import Guard, check, example_error, host_call

# Numerical failures that Python and SciPy report as a plain ValueError or RuntimeError.
_MESSAGES = re.compile(
    "math domain error|expected a (nonnegative|positive) input|expected a number (in range|between)"
    "|must not contain infs or NaNs|must have different signs|[Ff]ailed to converge|is exactly singular"
)


def is_numerical(error: BaseException | None) -> bool:
    """Whether an error means that the function has no value at this point, and not that the program has a bug."""
    if isinstance(error, ConvergenceError | np.linalg.LinAlgError | ArithmeticError):
        return True
    return type(error) in (ValueError, RuntimeError) and bool(_MESSAGES.search(str(error)))


def note_nan_origin(error: Exception, origin: Callable[[], str]) -> None:
    """If a NaN stopped a solve, add a note to its error that says where the NaN arose."""
    if isinstance(error, ConvergenceError) and re.search(r"\b(nan|NaN)\b", str(error)) and (clause := origin()):
        error.add_note(clause.removeprefix("; "))


def _is_numerical_check(node: Node) -> bool:
    """Whether the node is a check that raises a numerical failure. A guard is not: after a miss, Python carries on."""
    return node.primitive is check and not isinstance(node.params["error"], Guard) and is_numerical(example_error(node))


def _may_fail(graph: Graph) -> bool:
    return any(_is_numerical_check(node) or node.may_raise or node.primitive is host_call for node in graph.walk())


def _while_ok(ok: Value, node: Node, run: Callable[[], Values]) -> Values:
    """``run()`` if nothing has failed so far. Otherwise a false flag and zeros, since a loop might never end on the
    values that a failure leaves."""
    if ok is TRUE:
        return run()
    return run_cond(ok, run, lambda: [~TRUE, *(zeros(type_of(var)) for var in node.outputs)])


def _loop(node: Node, args: Values) -> Values:
    options = {name: node.params[name] for name in ("reverse", "most")}
    sizes = node.params["sizes"]
    p = sizes.operands(args)
    # Otherwise later code relies on the number of iterations.
    may_stop = not (options["reverse"] or sizes.results(node.outputs)[2])

    def body(i: Value, carry: Values, x: Values) -> Iteration:
        ok, *outs = _flagged(node.graphs[0], [*p.constants, i, *carry[1:], *x], TRUE if may_stop else carry[0])
        go, new, y = sizes.results(outs)
        return go if options["reverse"] else go & ok, [ok, *new], y

    iterations, (ok, *carry), ys = run_loop(body, p.limit, [TRUE, *p.carry], p.xs, p.go, **options)
    return [ok, iterations, *carry, *ys]


def _host_call(node: Node, args: Values) -> Values:
    def call(*arrays: Value) -> Values:
        try:
            return [TRUE, *node.params["function"](*arrays)]
        except Exception as error:
            if not is_numerical(error):
                raise
            return [~TRUE, *map(zeros, node.params["types"])]

    return host_call(*args, **{**node.params, "function": call, "types": (type_of(TRUE), *node.params["types"])})


def _nested(node: Node, args: Values) -> Values:
    """A success flag, followed by the results of a node that has subgraphs or effects, or calls Python."""
    if node.primitive is host_call:
        return _host_call(node, args)
    if not any(map(_may_fail, node.graphs)):
        results = node.primitive(*args, **node.params)
        return [TRUE, *(results if node.primitive.multiple else [results])]
    if node.primitive is loop:
        return _loop(node, args)
    if node.primitive is branch:
        return run_cond(args[0], *(functools.partial(_flagged, graph, args[1:]) for graph in node.graphs))
    if node.primitive is mapped:
        shared, stacks = args[: node.params["constants"]], args[node.params["constants"] :]
        ok, *outs = run_map(lambda *own: _flagged(node.graphs[0], [*shared, *own]), stacks, node.params["size"])
        return [cast(Value, np.all(ok)), *outs]
    return _flagged(node.graphs[0], args)  # the others run their graph once, and differ only in their derivatives


def _flagged(graph: Graph, args: Values, ok: Value = TRUE) -> list[Value]:
    """Evaluate a graph without raising numerical failures. Returns a success flag, followed by the results."""
    values = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        operands = node.operands(values)
        if _is_numerical_check(node):
            ok = ok & np.all(operands[0])
        elif node.primitive is check:
            check(operands[0] | ~ok, *operands[1:], **node.params)
        elif node.graphs or node.has_effect or node.primitive is host_call or node.may_raise:
            ok = ok & np.all(np.isfinite(operands[0])) if node.may_raise else ok
            ok, *results = _while_ok(ok, node, functools.partial(_nested, node, operands))
            values.update(zip(node.outputs, results, strict=True))
        else:
            values.update(zip(node.outputs, node.applied(values), strict=True))
    return [ok, *(values[atom] if type(atom) is Var else atom for atom in graph.outputs)]


def nan_on_failure(function: Closure) -> Closure:
    """The function, returning NaN where it would raise a numerical failure. It must not be differentiated."""
    if not _may_fail(function.graph):
        return function

    def values(*args: Value) -> list[Value]:
        ok, *results = _flagged(function.graph, args)
        return [np.where(ok, result, result.dtype.type(np.nan)) for result in results]

    return function.rewritten(values)
