"""Trial points of a search. One at which a solve inside the function fails is a point to back off from."""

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
from flatgrad.ad.primitives.decompositions import Decomposition
from flatgrad.ad.primitives.effects import Guard, check, example_error, host_call
from flatgrad.ad.primitives.eigen import Eigvals
from flatgrad.ad.primitives.spectra import Spectrum

# Python and SciPy have no classes for these.
_MESSAGES = re.compile(
    "math domain error|expected a (nonnegative|positive) input|expected a number (in range|between)"
    "|must not contain infs or NaNs|must have different signs|[Ff]ailed to converge|is exactly singular"
)


def is_numerical(error: BaseException | None) -> bool:
    """Whether an error says that there is no result at this point, and not that the program is wrong."""
    if isinstance(error, ConvergenceError | np.linalg.LinAlgError | ArithmeticError):
        return True
    return type(error) in (ValueError, RuntimeError) and bool(_MESSAGES.search(str(error)))


def note_nan_origin(error: Exception, origin: Callable[[], str]) -> None:
    """Give the error of a solve that a NaN has stopped a note on where that arose."""
    if isinstance(error, ConvergenceError) and re.search(r"\b(nan|NaN)\b", str(error)) and (clause := origin()):
        error.add_note(clause.removeprefix("; "))


def _is_numerical_check(node: Node) -> bool:
    """Whether this is a check that a search may fail. A guard is left alone, since Python would get past it."""
    return node.primitive is check and not isinstance(node.params["error"], Guard) and is_numerical(example_error(node))


def _needs_finite(node: Node) -> bool:
    """Whether this is a decomposition that has no C of its own: NumPy's raises on NaN."""
    is_decomposition = isinstance(node.primitive, Decomposition | Spectrum | Eigvals)
    return is_decomposition and not node.primitive.routine(*map(type_of, node.inputs), **node.params)


def _may_fail(graph: Graph) -> bool:
    return any(_is_numerical_check(node) or _needs_finite(node) or node.primitive is host_call for node in graph.walk())


def _while_ok(ok: Value, node: Node, run: Callable[[], Values]) -> Values:
    """The flag and the node's results, which are zero after a failure: a loop might never end on what that left."""
    if ok is TRUE:
        return run()
    return run_cond(ok, run, lambda: [~TRUE, *(zeros(type_of(var)) for var in node.outputs)])


def _loop(node: Node, args: Values) -> Values:
    options = {name: node.params[name] for name in ("reverse", "most")}
    sizes = node.params["sizes"]
    p = sizes.operands(args)
    may_stop = not (options["reverse"] or sizes.results(node.outputs)[2])  # else others rely on the count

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
    """A flag, and then the results of a node."""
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
    """Whether every solve has succeeded, and then the graph's results."""
    values = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        operands = node.operands(values)
        if _is_numerical_check(node):
            ok = ok & np.all(operands[0])
        elif node.primitive is check:
            check(operands[0] | ~ok, *operands[1:], **node.params)
        elif node.graphs or node.has_effect or node.primitive is host_call or _needs_finite(node):
            ok = ok & np.all(np.isfinite(operands[0])) if _needs_finite(node) else ok
            ok, *results = _while_ok(ok, node, functools.partial(_nested, node, operands))
            values.update(zip(node.outputs, results, strict=True))
        else:
            values.update(zip(node.outputs, node.applied(values), strict=True))
    return [ok, *(values[atom] if type(atom) is Var else atom for atom in graph.outputs)]


def nan_on_failure(function: Closure) -> Closure:
    """The function of a vector, with NaN in place of the error of a failed solve. It is not for differentiating."""
    if not _may_fail(function.graph):
        return function

    def values(*args: Value) -> list[Value]:
        ok, *results = _flagged(function.graph, args)
        return [np.where(ok, result, result.dtype.type(np.nan)) for result in results]

    return function.rewritten(values)
