"""Routes calls, operators, loads and stores through the hooks, and leaves Python's control flow unchanged."""

import ast
import copy
from collections.abc import Container
from types import EllipsisType
from typing import TypeVar

from flatgrad.ad.python.rewriting.liveness import contains, jumps

Node = TypeVar("Node", bound=ast.AST)
Pattern = tuple["Pattern | EllipsisType | None", ...]  # an unpacking target: its nested patterns, with ... for a star

OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne", ast.Is: "same",
    ast.IsNot: "not_same", ast.In: "among", ast.NotIn: "not_among",
}  # fmt: skip


def at(place: ast.AST, node: Node) -> Node:
    """Give generated nodes the source position of ``place``."""
    todo: list[ast.AST] = [node]
    while todo:
        part = todo.pop()
        if not hasattr(part, "lineno"):
            ast.copy_location(part, place)
            todo += ast.iter_child_nodes(part)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def signature(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return at(body, ast.Lambda(signature(), body))


def is_movable(node: ast.AST) -> bool:
    """Whether an expression means the same inside a lambda."""
    return not contains([node], ast.NamedExpr, ast.Yield, ast.YieldFrom)


def _pattern(target: ast.expr) -> Pattern | None:
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    return tuple(... if isinstance(part, ast.Starred) else _pattern(part) for part in target.elts)


def _is_name(node: ast.expr) -> bool:
    """Whether an expression is made only of names, so that evaluating it early is harmless."""
    parts = node.elts if isinstance(node, ast.Tuple) else [node.value] if isinstance(node, ast.Attribute) else None
    return isinstance(node, ast.Name) if parts is None else all(map(_is_name, parts))


def _has_arguments(pattern: ast.AST) -> bool:
    return isinstance(pattern, ast.MatchClass) and bool(pattern.patterns or pattern.kwd_patterns)


class Expressions(ast.NodeTransformer):
    """The expression rewriter. Objects are embedded as constants: ``constants`` maps a placeholder string to each."""

    masks: Container[ast.AST] = ()  # see masks.py

    def __init__(self, hooks: object, constants: dict[str, object], class_name: str | None, first: str | None) -> None:
        self.hooks, self.constants, self.class_name, self.first = hooks, constants, class_name, first
        self._hooks = self.constant(hooks).value

    def constant(self, value: object) -> ast.Constant:
        key = f"\0flatgrad {id(value)}"
        self.constants[key] = value
        return ast.Constant(key)

    def hook(self, place: ast.AST, name: str, *args: ast.expr) -> ast.Call:
        """A call of a hook. Python locates a method call at the method's name, so the name is put on the first line."""
        method = at(place, ast.Attribute(ast.Constant(self._hooks), name, ast.Load()))
        method.end_lineno, method.end_col_offset = method.lineno, method.col_offset + len(name)
        return at(place, ast.Call(method, list(args), []))

    def private(self, name: str) -> str:
        """Apply Python's name mangling to a class-private name."""
        if not (self.class_name or "").lstrip("_") or not name.startswith("__") or name.endswith("__"):
            return name
        return f"_{str(self.class_name).lstrip('_')}{name}"

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression whose truth value Python itself will test."""
        if isinstance(node, ast.BoolOp):
            return at(node, ast.BoolOp(node.op, list(map(self.test, node.values))))
        return self.hook(node, "decided", self.visit(node))

    def iterable(self, node: ast.expr, target: ast.expr | None = None) -> ast.expr:
        pattern = None if target is None else _pattern(target)
        return self.hook(node, "iterate", self.visit(node), ast.Constant(pattern))  # type: ignore[arg-type]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if getattr(node.func, "id", None) == "super" and not node.args and self.class_name and self.first:
            return at(node, ast.Call(node.func, [load("__class__"), load(self.first)], []))
        self.generic_visit(node)
        node.func, node.args = self.hook(node.func, "call", node.func), self._compared(node, node.args)
        return node

    def _compared(self, node: ast.expr, operands: list[ast.expr]) -> list[ast.expr]:
        if node not in self.masks:
            return operands
        return [x if isinstance(x, ast.Constant | ast.Starred) else self.hook(x, "without_ties", x) for x in operands]

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        node.value = self.iterable(node.value) if isinstance(node.ctx, ast.Load) else self.visit(node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = self.visit(node.value) if node.arg else self.hook(node, "mapping", self.visit(node.value))
        return node

    def _key(self, node: ast.expr) -> ast.expr:
        return node if isinstance(node, ast.Constant | ast.Starred) else self.hook(node, "key", node)

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        node.values = [v if k else self.hook(v, "mapping", v) for k, v in zip(node.keys, node.values, strict=True)]
        node.keys = [key and self._key(key) for key in node.keys]
        return self.hook(node, "allocated", node)

    def visit_List(self, node: ast.List | ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return self.hook(node, "allocated", node) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node

    visit_ListComp = visit_List

    def visit_Set(self, node: ast.Set) -> ast.expr:
        self.generic_visit(node)
        node.elts = list(map(self._key, node.elts))
        return self.hook(node, "allocated", node)

    def visit_DictComp(self, node: ast.DictComp) -> ast.expr:
        self.generic_visit(node)
        node.key = self._key(node.key) if node.value else self.hook(node.key, "mapping", node.key)  # {**d for d in ds}
        return self.hook(node, "allocated", node)

    def visit_SetComp(self, node: ast.SetComp) -> ast.expr:
        self.generic_visit(node)
        node.elt = self._key(node.elt)
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        self.generic_visit(node)
        node.exc = node.exc and self.hook(node, "raised", node.exc)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        node.value = self.iterable(node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return self.hook(node, "attribute", self.visit(node.value), ast.Constant(self.private(node.attr)))
        node.value = self.hook(node, "attributes_of", self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return self.hook(node, "item", node.value, node.slice)
        node.value = self.hook(node, "items_of", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self.hook(node, OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.operand, ast.Constant):
            return node
        if isinstance(node.op, ast.Not):
            return self.hook(node, "negation", self.visit(node.operand))
        return self.hook(node, OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        names, movable = [OPERATORS[type(op)] for op in node.ops], is_movable(node)
        left, *rest = self._compared(node, list(map(self.visit, [node.left, *node.comparators])))
        if len(rest) == 1:
            return self.hook(node, names[0], left, rest[0])
        if not movable:
            first, *others = (self.hook(node, "readable", operand) for operand in [left, *rest])
            return at(node, ast.Compare(first, node.ops, [*others]))
        return self.hook(node, "chain", left, ast.Constant(tuple(names)), *map(thunk, rest))  # type: ignore[arg-type]

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        *first, last = map(self.visit, node.values)
        node.values = [*(self.hook(value, "testable", value) for value in first), last]
        return node

    def _with_test(self, node: ast.If | ast.While | ast.IfExp | ast.Assert) -> ast.AST:
        test, node.test = node.test, ast.Constant(True)
        self.generic_visit(node)
        node.test = self.test(test)
        return node

    visit_If = visit_While = visit_Assert = _with_test

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self._with_test(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts: list[ast.expr] = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = self.visit(part.format_spec) if part.format_spec else ast.Constant("")
                part = self.hook(part, "field", self.visit(part.value), ast.Constant(part.conversion), spec)
            parts.append(part)
        return self.hook(node, "formatted", *parts)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.iter, node.target = self.iterable(node.iter, node.target), self.visit(node.target)
        node.ifs = list(map(self.test, node.ifs))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        iterable, node.iter = self.iterable(node.iter, node.target), ast.Constant(None)
        self.generic_visit(node)
        node.iter = iterable
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        patterns = [_pattern(target) for target in node.targets]
        self.generic_visit(node)
        if len(patterns) == 1 and patterns[0] is not None:
            node.value = self.hook(node, "unpack", node.value, ast.Constant(patterns[0]))  # type: ignore[arg-type]
        elif any(pattern is not None for pattern in patterns):
            node.value = self.hook(node, "readable", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.visit(at(node, ast.Assign([node.target], node.value))) if node.value else self._declared(node)

    def _declared(self, node: ast.AnnAssign) -> ast.stmt:
        """A bare annotation makes a name local. Replace it by a dead store, which is also legal for a nonlocal name."""
        never = ast.If(ast.Constant(False), [ast.Assign([node.target], ast.Constant(None))], [])
        return at(node, never if isinstance(node.target, ast.Name) else ast.Pass())

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        name, target = "i" + OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Name):
            return at(
                node,
                ast.Assign(
                    [target], self.hook(node, name, self.visit(at(target, load(target.id))), self.visit(node.value))
                ),
            )
        if isinstance(target, ast.Subscript):
            held = self.hook(target, "held_item", self.visit(target.value), self.visit(target.slice))
        else:
            held = self.hook(
                target, "held_attribute", self.visit(target.value), ast.Constant(self.private(target.attr))
            )
        return at(node, ast.Expr(self.hook(node, "update", held, ast.Constant(name), self.visit(node.value))))

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = self.hook(node.context_expr, "managed", node.context_expr)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = self.matched(node)
        return node

    def matched(self, node: ast.Match) -> ast.expr:
        """Wrap the subject of a ``match``, which must already have been visited."""
        parts = [part for case in node.cases for part in ast.walk(case.pattern)]
        classes = [copy.deepcopy(part.cls) for part in parts if isinstance(part, ast.MatchClass)]
        compares = any(isinstance(part, ast.MatchValue | ast.MatchSingleton) for part in parts)
        named = at(node.subject, ast.Tuple(classes, ast.Load()))
        asks = any(isinstance(part, ast.MatchValue | ast.MatchMapping) or _has_arguments(part) for part in parts)
        return self.hook(node.subject, "matched", node.subject, named, ast.Constant(compares), ast.Constant(asks))

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern, node.guard = pattern, node.guard and self.hook(node.guard, "decided", node.guard)
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        leaves = any(map(jumps, node.finalbody))
        self.generic_visit(node)
        return self.let_pass(node, leaves)

    visit_TryStar = visit_Try

    def let_pass(self, node: ast.Try | ast.TryStar, leaves: bool) -> ast.stmt:
        """Tell the hooks what the handlers catch, and keep them from swallowing errors that only tracing causes.

        ``leaves`` says that the ``finally`` block ends in a jump, which would swallow them too.
        """
        if leaves:
            node.finalbody = [ast.If(self.hook(node, "may_swallow"), node.finalbody, [])]
        if node.handlers or leaves:
            named = [h.type if h.type and _is_name(h.type) else self.constant(BaseException) for h in node.handlers]
            kinds = thunk(at(node, ast.Tuple([self.constant(BaseException)] if leaves else named, ast.Load())))
            wanted = any("TraceError" in ast.unparse(handler.type) for handler in node.handlers if handler.type)
            node.body = [ast.With([ast.withitem(self.hook(node, "catching", kinds))], node.body)]
            if isinstance(node, ast.Try):
                passing = self.hook(node, "passing", ast.Constant(wanted))
                node.handlers.insert(0, ast.ExceptHandler(passing, None, [ast.Raise()]))
            else:
                for handler in node.handlers:
                    handler.body.insert(0, at(handler, ast.Expr(self.hook(handler, "pass_in_group"))))
        for part in [*node.body, *node.handlers, *node.finalbody]:
            at(node, part)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        """Leave the handler's type unchanged, since ``let_pass`` reads it."""
        kind, node.type = node.type, None
        self.generic_visit(node)
        node.type = kind
        return node

    def _definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> ast.AST:
        """Rewrite only the defaults and decorators. A nested function's body is rewritten when it is called."""
        node.args.defaults = list(map(self.visit, node.args.defaults))
        node.args.kw_defaults = [default and self.visit(default) for default in node.args.kw_defaults]
        if not isinstance(node, ast.Lambda):
            node.decorator_list = [self.hook(one, "call", self.visit(one)) for one in node.decorator_list]
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _definition

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node
