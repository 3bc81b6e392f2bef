"""What every function of the IR must satisfy. The tests check it after each pass."""

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Expr, LoopKind, Pointer, Procedure, Scalar, Statement
from flatgrad.ad.core import ArrayType
from flatgrad.ad.primitives import elementwise

ENABLED = False  # it doubles the time of the passes, so only the tests set it
_ORDERED = (LoopKind.SERIAL, LoopKind.UNROLLED)


class InvalidError(AssertionError):
    """A pass or a schedule has a fault."""


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidError(problem)


def _check_types(expr: Expr) -> None:
    if isinstance(expr, ir.Affine | ir.Load | ir.Address):
        _require(all(part.dtype == ir.INT for part in walks.operands(expr)), "an index is not an int64")
    elif isinstance(expr, ir.Apply) and isinstance(expr.operator, elementwise.Elementwise):
        operator, dtypes = expr.operator, [arg.dtype for arg in expr.args]
        options = {"dtype": expr.dtype} if operator is elementwise.cast else {}
        if operator is elementwise.where:
            _require(dtypes[0] == ir.BOOL and dtypes[1] == dtypes[2] == expr.dtype, f"where takes {dtypes}")
            return
        numeric = [dtype for dtype in dtypes if isinstance(dtype, np.dtype)]
        is_defined = len(numeric) == len(dtypes) and operator.code(["x"] * len(dtypes), numeric, **options)
        _require(is_defined, f"{operator.name} does not take {dtypes}")
        inferred = operator.infer(*(ArrayType((), dtype) for dtype in numeric), **options).dtype
        _require(inferred == expr.dtype, f"{operator.name} gives {inferred}, not {expr.dtype}")


class _Verifier:
    def __init__(self, function: Procedure) -> None:
        self.function = function
        self.visible: set[Scalar | Pointer] = set(function.parameters)

    def body(self, body: Body, names: tuple[Scalar | Pointer, ...] = ()) -> None:
        own = list(names)
        self.visible.update(own)
        for statement in body:
            _require(
                self.visible.issuperset(walks.used(statement)), f"a {type(statement).__name__} uses an unknown name"
            )
            new = tuple(walks.defined(statement))
            _require(self.visible.isdisjoint(new), "a name is defined twice")
            for expr in walks.parts(walks.expressions(statement)):
                _check_types(expr)
            self.statement(statement)
            for inner in walks.bodies(statement):
                self.body(inner, new)
            if not isinstance(statement, ir.For):
                own += new
                self.visible.update(new)
        self.visible.difference_update(own)

    def statement(self, statement: Statement) -> None:
        match statement:
            case ir.Let(name, value) | ir.Assign(name, value):
                _require(name.dtype == value.dtype, f"a {name.dtype} is given a {value.dtype}")
                _require(name.mutable or isinstance(statement, ir.Let), "a constant name is assigned")
            case ir.Store(pointer, index, value):
                _require((index.dtype, value.dtype) == (ir.INT, pointer.dtype), f"a {value.dtype} is stored amiss")
                _require(
                    pointer in self.function.written or pointer not in self.function.parameters, "a store is undeclared"
                )
            case ir.If(condition) | ir.While(condition):
                _require(condition.dtype == ir.BOOL, "a condition is no truth value")
            case ir.For():
                self.loop(statement)
            case ir.Fail():
                _require(self.function.may_fail, "a function fails that may not")
            case ir.Invoke(Procedure() as callee, args):
                given = [arg.pointer.dtype if isinstance(arg, ir.Address) else arg.dtype for arg in args]
                _require(given == [parameter.dtype for parameter in callee.parameters], "a call's arguments do not fit")
                _require(self.function.may_fail or not callee.may_fail, "a function fails that may not")
                verify(callee)

    def loop(self, loop: ir.For) -> None:
        _require(loop.start.dtype == loop.stop.dtype == loop.counter.dtype == ir.INT, "a loop counts in no int64")
        if loop.kind in _ORDERED or loop.kind is LoopKind.BLOCK:
            return
        inner = list(walks.statements(loop.body))
        carried = {s.name for s in inner if isinstance(s, ir.Assign)} & self.visible
        _require(carried <= set(loop.sums), f"the iterations of a {loop.kind.value} loop share a variable")
        if loop.kind is LoopKind.LANES:
            _require(
                not any(isinstance(s, ir.Fail | ir.While | ir.Invoke) for s in inner), "lanes may go different ways"
            )


def verify(function: Procedure) -> None:
    _Verifier(function).body(function.body)
