"""The implicit function theorem, for every solver.

``implicit(x, *parameters)`` is ``x``, a solution of ``F(*parameters, x) = 0`` that was found without derivatives.
Its tangent solves ``∂F/∂x dx = -∂F/∂p dp``. The rule evaluates both at the primitive's own result, so it can be
differentiated again, to any order.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from flatgrad.ad.core import ArrayType, Shape, or_zeros, type_of
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import (
    Closure,
    Graph,
    HigherOrder,
    Node,
    stage,
    with_conditions_outside,
    within_rule,
    without_effects,
)
from flatgrad.ad.core.shapes import batch_size, with_batch
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, FlatFunction, JvpResults, Tangents, Value, Values, VjpResults
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import scale, stop_gradient, where


class ConvergenceError(RuntimeError):
    """Raised when an iterative solver does not reach its tolerance.

    ``root``, ``fixed_point`` and ``least_squares`` raise it unless they are given ``throw=False``. Differentiating a
    result that has not converged raises it in any case. It is a ``RuntimeError``, and the base class of
    ``ode.SolveError``.

    Examples:
        >>> try:
        ...     fg.fixed_point(lambda x: x + 1, 0.0, max_steps=2)
        ... except fg.ConvergenceError:
        ...     print("no fixed point")
        no fixed point
    """


class LinearSolver(Protocol):
    def __call__(self, function: Closure, x: Value, b: Value, transpose: bool) -> Value:
        """The solution of ``J y = b``, or of its transpose, for the Jacobian of ``function`` at ``x``. It is
        differentiable in ``x``, ``b`` and what the function has captured."""


class Equation(NamedTuple):
    """Both take the primitive's operands, ``(converged, *parameters, x)``."""

    residual: FlatFunction
    solve: Callable[[Values, Value, bool], Value]


def _batched(equation: Equation, batched: Flags) -> Equation:
    def residual(*operands: Value) -> Values:
        return batch_flat(equation.residual, operands, batched)[0]

    def solve(operands: Values, b: Value, transpose: bool) -> Value:
        def batch_element(own: Value, *rest: Value) -> Values:
            return [equation.solve(rest, own, transpose)]

        return batch_flat(batch_element, [b, *operands], [True, *batched])[0][0]

    return Equation(residual, solve)


class Implicit(HigherOrder):
    """Its graph gives the last operand, and is all that the compiler sees of it."""

    name = "implicit"

    def bind(self, operands: Values, equation: Equation) -> list[Value]:
        graph = stage(lambda *same: same[-1:], [type_of(value) for value in operands]).graph
        return self(*operands, graphs=(graph,), equation=equation)

    def evaluate(self, *args: np.ndarray, **_: object) -> list[Value]:
        return [args[-1]]

    def infer(self, *types: ArrayType, **_: object) -> list[ArrayType]:
        return [types[-1]]

    def flows(self, flags: Flags, derivative: bool, **_: object) -> list[bool]:
        return [any(flags)]

    def prune(self, node: Node, used: Flags) -> Node:
        return node

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph], equation: Equation) -> JvpResults:
        (x,) = self(*args, graphs=graphs, equation=equation)
        operands = [*args[:-1], x]
        (moved,) = jvp_flat(equation.residual, operands, [*tangents[:-1], None])[1]
        return [x], [None if moved is None else equation.solve(operands, -moved, False)]

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph], equation: Equation) -> VjpResults:
        (x,) = self(*args, graphs=graphs, equation=equation)
        operands = [*args[:-1], x]

        def pullback(cotangents: Cotangents) -> Cotangents:
            multiplier = equation.solve(operands, -or_zeros(cotangents[0], x), True)
            return vjp_flat(equation.residual, operands, [*active[:-1], False])[1]([multiplier])

        return [x], pullback

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph], equation: Equation) -> list[Value]:
        x = with_batch(args[-1], batched[-1], batch_size(args, batched))
        return self.bind([*args[:-1], x], _batched(equation, [*batched[:-1], True]))


implicit = Implicit()


def frozen(function: Closure) -> Closure:
    """The function as an iteration uses it, with no derivative by what it has captured."""
    values = [stop_gradient(v) if dtype_kind(v.dtype) in "fc" else v for v in function.captured]
    return Closure(function.graph, values)


def solution_of(function: Closure, x: Value, converged: Value, solver: LinearSolver, name: str) -> Value:
    """``x``, with the derivatives that it has as a zero of ``function``, whose one result has the type of ``x``.

    Where the solver of this ``name`` has not ``converged``, a derivative that is not zero raises ConvergenceError.
    """
    function = with_conditions_outside(function)
    graph, line = without_effects(function.graph), user_line()

    def error(batch_index: Shape) -> Exception:
        return ConvergenceError(
            f"{line}: {name} did not converge{in_batch(batch_index)}, so its result has no derivative"
        )

    # Both replay the graph, which does not record np.errstate. So they silence NumPy's warnings, as reverse mode does.
    @np.errstate(all="ignore")
    def solve(operands: Values, b: Value, transpose: bool) -> Value:
        ok, *parameters, at = operands
        require(ok | np.all(b == 0), error)
        found = solver(Closure(within_rule(graph), parameters), at, b, transpose)
        return where(ok, found, scale(b, b.dtype.type(np.nan)))  # zero, but not if it is differentiated in turn

    @np.errstate(all="ignore")
    def residual(_: Value, *rest: Value) -> Values:
        return within_rule(graph)(*rest)

    return implicit.bind([converged, *function.captured, stop_gradient(x)], Equation(residual, solve))[0]
