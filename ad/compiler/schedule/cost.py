"""Roughly how many operations a piece of IR takes."""

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Expr, Statement
from flatgrad.ad.compiler.kernels.program import MANY_ITERATIONS, CallStep, Step
from flatgrad.ad.primitives.elementwise import Elementwise


def _of_expression(expr: Expr) -> int:
    if isinstance(expr, ir.Apply):
        return expr.operator.cost if isinstance(expr.operator, Elementwise) else 1
    return int(isinstance(expr, ir.Load))


def iterations(loop: ir.For | ir.While) -> int:
    if isinstance(loop, ir.While):
        return MANY_ITERATIONS
    start, stop = ir.known(loop.start), ir.known(loop.stop)
    return max(stop - start, 0) if start is not None and stop is not None else loop.most or MANY_ITERATIONS


def _of_statement(statement: Statement) -> int:
    own = sum(map(_of_expression, walks.parts(walks.expressions(statement)))) + isinstance(statement, ir.Store)
    match statement:
        case ir.For() | ir.While():
            return own + iterations(statement) * cost(statement.body)
        case ir.If(_, then, otherwise):
            return own + max(cost(then), cost(otherwise))
        case ir.Invoke(ir.Procedure() as callee):
            return own + cost(callee.body)
        case ir.Invoke(ir.Library(_, CallStep() as call)):
            return max(call.work, call.work_on_items)
        case ir.Invoke(ir.Library(_, Step() as step)):
            return step.work
    return own


def cost(body: Body) -> int:
    return sum(map(_of_statement, body))
