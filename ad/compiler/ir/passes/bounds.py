"""Bounds check elimination: drops checks that loop ranges prove, and hoists the rest by versioning the innermost
loop."""

import dataclasses
import functools

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Procedure, Scalar, Statement
from flatgrad.ad.compiler.ir.passes.ranges import IndexForm, Ranges
from flatgrad.ad.primitives.elementwise import TABLE

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal"}
_LONGEST_DOUBLED = 80  # statements in a loop that may get a second version without its checks
_FEWEST_ITERATIONS = 8


def _truth(value: bool) -> ir.Const:
    return ir.Const(np.bool_(value))


class _Folding:
    def __init__(self) -> None:
        self.ranges = Ranges()
        self.same: dict[Scalar, Expr] = {}

    def expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Scalar):
            return self.same.get(expr, expr)
        expr = walks.with_operands(expr, self.expr)
        if not isinstance(expr, ir.Apply):
            return expr
        name, args = expr.operator.name, expr.args
        if expr.operator is Builtin.WITHIN:
            is_inside = self.ranges.gap(args[0], ir.integer(0))[0] >= 0 and self.ranges.gap(*args)[1] < 0
            return args[0] if is_inside else expr
        if name in _COMPARISONS and args[0].dtype == ir.INT:
            answers = {bool(getattr(np, name)(end, 0)) for end in self.ranges.gap(*args)}
            return _truth(answers.pop()) if len(answers) == 1 else expr
        if expr.dtype != ir.BOOL and name != "where":
            return expr
        truths = [ir.known(arg) if arg.dtype == ir.BOOL else None for arg in args]
        if name == "where" and truths[0] is not None:
            return args[1] if truths[0] else args[2]
        if name == "invert" and truths[0] is not None:
            return _truth(not truths[0])
        if name == "bitwise_and" and 1 in truths:
            return args[1 - truths.index(1)]
        return expr

    def body(self, body: Body, may_double: bool = True) -> list[Statement]:
        result: list[Statement] = []
        inner = functools.partial(self.body, may_double=may_double)
        for original in body:
            statement = walks.changed(original, self.expr)
            match statement:
                case ir.Let(name, value) if not name.mutable:
                    self.same.pop(name, None)
                    if isinstance(value, ir.Const) or (isinstance(value, Scalar) and not value.mutable):
                        self.same[name] = value
                    else:
                        self.ranges.define(name, value)
                        result.append(statement)
                case ir.If(condition, then, otherwise) if ir.known(condition) is not None:
                    result += inner(then if ir.known(condition) else otherwise)
                case ir.For():
                    self.ranges.enter(statement)
                    loop = dataclasses.replace(statement, body=inner(statement.body))
                    result.append(self.doubled(loop) if may_double else loop)
                case _:
                    result.append(walks.changed(statement, body=inner))
        return result

    def unwrapped(self, index: Expr) -> Expr:
        """The index, before a negative one is counted from the end."""
        match self.ranges.values.get(index) if isinstance(index, Scalar) else None:
            case ir.Apply(operator, (_, _, plain)) if operator.name == "where":
                return plain
        return index

    def doubled(self, loop: ir.For) -> Statement:
        """If the first and the last iteration stay in bounds, all do, and a version without the checks can run."""
        everything = list(walks.statements(loop.body))
        first, stop = self.ranges.form(loop.start), self.ranges.form(loop.stop)
        is_short = min(loop.most or _FEWEST_ITERATIONS, ir.known(loop.stop) or _FEWEST_ITERATIONS) < _FEWEST_ITERATIONS
        if loop.kind is not LoopKind.SERIAL or first is None or stop is None or is_short:
            return loop
        if len(everything) > _LONGEST_DOUBLED or any(isinstance(s, ir.For | ir.While) for s in everything):
            return loop
        inside = {name for statement in everything for name in walks.defined(statement)}
        needs: dict[IndexForm, int] = {}
        for part in walks.parts(expr for statement in loop.body for expr in walks.expressions(statement)):
            if isinstance(part, ir.Apply) and part.operator is Builtin.WITHIN:
                form, length = self.ranges.form(self.unwrapped(part.args[0])), ir.known(part.args[1]) or 0
                if form is not None and inside.isdisjoint(name for name, _ in form.terms):
                    needs[form] = min(length, needs.get(form, length))
        if not any(form.factor(loop.counter) for form in needs):
            return loop
        # The end points prove nothing if the index overflows between them, which needs a longer loop than this.
        tests: list[Expr] = [ir.Apply(TABLE["less"], [loop.stop, ir.integer(2**32)], ir.BOOL)]
        saved = dict(self.ranges.assumed)
        for form, length in needs.items():
            for end in dict.fromkeys(form.replaced(loop.counter, at) for at in (first, stop.shifted(-1))):
                index = self.ranges.expression(end)
                tests.append(ir.Apply(TABLE["greater_equal"], [index, ir.integer(0)], ir.BOOL))
                tests.append(ir.Apply(TABLE["less"], [index, ir.integer(length)], ir.BOOL))
            for sums, top in ((form.terms, length - 1 - form.offset), (form.times(-1).terms, form.offset)):
                self.ranges.assumed[sums] = min(top, self.ranges.assumed.get(sums, top))
        quick = dataclasses.replace(loop, body=self.body(loop.body, may_double=False))
        self.ranges.assumed = saved
        condition = functools.reduce(lambda a, b: ir.Apply(TABLE["bitwise_and"], [a, b], ir.BOOL), tests)
        return ir.If(self.expr(condition), [quick], [loop], line=loop.line)


def check_bounds_once(function: Procedure) -> Procedure:
    return dataclasses.replace(function, body=_Folding().body(function.body))
