"""Inverts a generator function: it calls a consumer with each item, so that its loops can be compiled."""

import ast

from flatgrad.ad.python.rewriting.expressions import at, load
from flatgrad.ad.python.rewriting.liveness import SCOPES, contains

CONSUMER = "_fg_consumer"  # the added parameter, which takes an item and returns whether to continue
_ITEM = "_fg_yielded"


class _Pushing(ast.NodeTransformer):
    """Replaces ``yield`` statements, but not one whose value is used, nor where a handler would see consumers'
    errors."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, (*SCOPES, ast.Try, ast.TryStar, ast.With, ast.expr)):
            return node
        if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Yield | ast.YieldFrom):
            return self.generic_visit(node)
        is_one = isinstance(node.value, ast.Yield)
        item = (node.value.value or ast.Constant(None)) if is_one else load(_ITEM)
        step = at(node, ast.If(ast.UnaryOp(ast.Not(), ast.Call(load(CONSUMER), [item], [])), [ast.Return(None)], []))
        return step if is_one else at(node, ast.For(ast.Name(_ITEM, ast.Store()), node.value.value, [step], []))  # type: ignore[arg-type]


def push_items(function: ast.FunctionDef) -> bool:
    """Invert the function in place. Returns whether every ``yield`` was replaced."""
    _Pushing().generic_visit(function)
    function.args.kwonlyargs.append(ast.copy_location(ast.arg(CONSUMER), function))
    function.args.kw_defaults.append(None)
    ast.fix_missing_locations(function)
    return not contains(function.body, ast.Yield, ast.YieldFrom)
