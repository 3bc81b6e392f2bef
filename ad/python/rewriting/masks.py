"""Finds comparisons that choose no path: masks that are multiplied or counted, and tests that only raise an error.

Their operands are marked, so that the derivative does not treat a tie between them as a special-case branch.
"""

import ast
from collections.abc import Iterator

_COUNTS = {"sum", "mean", "count_nonzero", "astype", "float", "int"}
_TESTS = {"allclose", "isclose", "array_equal", "array_equiv"}


def _name(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _masks(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and not node.orelse and _only_raises(node.body)):
        yield from (x for x in ast.walk(node.test) if not isinstance(x, ast.Call) or _name(x) in _TESTS)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        yield from (x for x in (node.left, node.right) if isinstance(x, ast.Compare))
    elif isinstance(node, ast.Call) and _name(node) in _COUNTS:
        yield from (x for x in [*node.args[:1], getattr(node.func, "value", None)] if isinstance(x, ast.Compare))


def _only_raises(body: list[ast.stmt]) -> bool:
    return isinstance(body[-1], ast.Raise) and all(isinstance(x, ast.Assign | ast.Expr) for x in body[:-1])


def masks_in(function: ast.FunctionDef) -> set[ast.AST]:
    """The function's comparisons of this kind, including calls such as ``allclose``."""
    found = (x for node in ast.walk(function) for x in _masks(node))
    is_about_objects = ast.Is | ast.IsNot | ast.In | ast.NotIn
    return {
        x
        for x in found
        if isinstance(x, ast.Call)
        or (isinstance(x, ast.Compare) and not any(isinstance(op, is_about_objects) for op in x.ops))
    }
