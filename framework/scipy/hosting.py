"""Runs one of SciPy's solvers on the host with recorded callbacks, and differentiates its solution implicitly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core import ArrayType, Tracer, concrete, is_concrete, type_of, untraced
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.locks import cached_property
from flatgrad.ad.core.types import ArrayLike, Params, Shape, Tree, Value, Values
from flatgrad.ad.numpy.boundary import Flat, by_value, to_user, to_value
from flatgrad.ad.primitives.control.implicit import LinearSolver, frozen, solution_of
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.python import as_written
from flatgrad.scipy.dispatch import refuse_option
from flatgrad.solving import linear
from flatgrad.solving.vectors import joined, largest

REAL = np.dtype(np.float64)
NUMBER, COUNT, FLAG = (ArrayType((), np.dtype(kind)) for kind in (np.float64, np.int64, bool))
LATER = "not known until the compiled code runs"

UserFunction = Callable[..., Tree]


def _full(name: str) -> str:
    return name if name.startswith("integrate.") else f"optimize.{name}"


class UnsupportedField:
    """A placeholder for a result's field that is a by-product of the iteration, and so has no derivative."""

    def __init__(self, function: str, field: str) -> None:
        self.function, self.field = function, field

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        refuse_option(_full(self.function), f"a use of the result's {self.field}")

    __array__ = __getitem__ = __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __float__ = todense = _refuse

    def __repr__(self) -> str:
        return "<not covered for traced values>"


def as_tuple(args: object) -> tuple[object, ...]:
    return args if isinstance(args, tuple) else (args,)


def real(x: ArrayLike | Tree, name: str) -> Value:
    value = to_value(x)
    if value.dtype.kind == "c":
        refuse_option(_full(name), "complex numbers")
    return converted(value, REAL)


class Callback:
    """``f(*arrays, *args)``, recorded for float64 arrays of these shapes. A scalar is passed like a Python float."""

    def __init__(self, name: str, f: UserFunction, shapes: Sequence[Shape], args: Sequence[object] = ()) -> None:
        def flat(*values: Value) -> Values:
            own = [to_user(value, weak=not value.shape) for value in values]
            self.outputs = Flat(as_written(f)(*own, *map(by_value, args)))
            return self.outputs.values

        self.name, self.shapes = name, shapes
        self.closure = stage(flat, [ArrayType(shape, REAL) for shape in shapes], name)

    def on_vectors(self, count: int | None = None) -> Closure:
        """The function from a flat vector to a flat vector of its results, or of the first ``count`` of them."""

        def flat(x: Value) -> Values:
            results = self.closure(x.reshape(self.shapes[0]) if self.shapes[0] else x[0])[:count]
            return [joined([real(result, self.name) for result in results], REAL)]

        return stage(flat, [ArrayType((int(np.prod(self.shapes[0])),), REAL)])

    @cached_property
    def _run(self) -> Callable[..., Values]:
        """The graph, compiled if it has loops, which are too slow to interpret at every step of the solver."""
        graph = self.closure.graph
        if not any(node.primitive is loop for node in graph.walk()):
            return graph
        return Compiled(Closure(graph, []), [False] * len(graph.inputs), {})

    def on_host(self, captured: Values) -> UserFunction:
        def call(*given: ArrayLike) -> Tree:
            arrays = [np.array(x, REAL).reshape(shape)[()] for x, shape in zip(given, self.shapes, strict=True)]
            return self.outputs.rebuild([result[()] for result in self._run(*captured, *arrays)])

        return call


def recorded_if_callable(name: str, f: object, shapes: Sequence[Shape], args: Sequence[object]) -> object:
    """Record an option such as ``jac`` if it is a function. It may also be a flag or the name of a method."""
    if isinstance(f, str) and f == "cs":
        refuse_option(_full(name), "the complex step 'cs'")
    return Callback(name, f, shapes, args) if callable(f) else f


def hosted(solve: Callable[..., Mapping[str, Any]], options: Params, fields: Mapping[str, ArrayType]) -> Params:
    """Call ``solve(**options)`` on the host, with plain numbers and functions in place of traced and recorded ones.

    The ``fields`` of its result come back as values without derivatives; a missing count is -1. If all inputs are
    concrete, the result's other fields are returned too.
    """
    functions = {key: f for key, f in options.items() if isinstance(f, Callback)}
    numbers = Flat({key: x for key, x in options.items() if key not in functions})
    operands = [*numbers.values, *(value for f in functions.values() for value in f.closure.captured)]

    def whole(*arrays: Value) -> Params:
        remaining = iter(arrays)
        with untraced():
            given = numbers.rebuild([next(remaining) for _ in numbers.values])
            given |= {key: f.on_host([next(remaining) for _ in f.closure.captured]) for key, f in functions.items()}
            found = {key: value for key, value in solve(**given).items() if value is not None}
        return found | {key: np.array(found.get(key, -1), t.dtype).reshape(t.shape)[()] for key, t in fields.items()}

    def chosen(*arrays: Value) -> Values:
        found = whole(*arrays)
        return [found[key] for key in fields]

    if all(map(is_concrete, operands)):
        return whole(*map(concrete, operands))
    operands = [stop_gradient(value) if isinstance(value, Tracer) else value for value in operands]
    return dict(zip(fields, host_call(*operands, function=chosen, types=tuple(fields.values())), strict=True))


def for_user(found: Params, fields: Mapping[str, ArrayType], **others: object) -> Params:
    """The ``fields`` that go to the user unchanged, merged with ``others``."""
    return {key: to_user(found[key], weak=not t.shape) for key, t in fields.items()} | others


def message(found: Params, key: str = "message") -> str:
    return str(found.get(key, LATER))


def slack(x: Value, start: Value) -> Value:
    """A generous bound on how far from the true solution a solver may stop."""
    return 1e-2 * np.maximum(largest(x.reshape(-1)), largest(stop_gradient(start).reshape(-1))) + 1e-3


def free_of(start: Value, x: Value, success: Value, name: str) -> Value:
    """Give ``x`` the derivative 0 with respect to ``start`` if the solver succeeded.

    If it failed, ``x`` does depend on the start, and that derivative is an error.
    """
    if not isinstance(start, Tracer):
        return x
    moved = stage(lambda y: [y - np.where(success, 0, start.reshape(-1))], [ArrayType((start.size,), REAL)])
    return x + np.sum(solution_of(moved, np.zeros(start.size), success, lambda f, y, b, _: b, f"scipy.{_full(name)}"))


def differentiable(
    name: str,
    equations: Closure,
    x: Value,
    success: Value,
    within: Value,
    start: Value,
    solver: LinearSolver | None = None,
) -> Value:
    """The vector ``x``, with the implicit derivatives of a solution of ``equations``.

    A solver may report success at a discontinuity, or where it stalled. So a derivative also requires the Newton step
    from ``x`` to be no longer than ``within``.
    """
    solver, still = solver or linear.chosen(equations, "auto"), linear.quiet(frozen(equations))
    if type_of(equations.graph.outputs[0]) != type_of(x):
        refuse_option(_full(name), "another number of equations than of unknowns")
    with np.errstate(all="ignore"):
        steps = linear.inexact if solver is linear.krylov else solver
        success = success & ~(largest(steps(still, x, still(x)[0], False)) > within)
    return free_of(start, solution_of(equations, x, success, solver, f"scipy.{_full(name)}"), success, name)
