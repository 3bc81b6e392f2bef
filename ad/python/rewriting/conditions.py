"""Rewrites the expressions that branch or loop, for code whose conditions may be traced."""

import ast
import builtins
from collections.abc import Callable, Container

from flatgrad.ad.python.rewriting.expressions import Expressions, at, is_movable, load, signature, thunk
from flatgrad.ad.python.rewriting.generators import CONSUMER
from flatgrad.ad.python.rewriting.liveness import CONSUMERS, assigned

_OUT, _FIRST, _PART = "_fg_out", "_fg_first", "_fg_part"


def _spell_out_star(node: ast.ListComp | ast.GeneratorExp) -> None:
    """Expand Python 3.15's ``[*row for row in rows]`` into one more ``for`` clause."""
    if isinstance(node.elt, ast.Starred):
        node.generators.append(ast.comprehension(at(node, ast.Name(_PART, ast.Store())), node.elt.value, [], 0))
        node.elt = at(node, load(_PART))


class Conditions(Expressions):
    """A comprehension becomes a function with loops in it. ``define`` emits that function and returns its name."""

    define: Callable[[ast.FunctionDef], str] | None = None
    shadowed: Container[str] = ()  # the names that may hide a built-in

    outer: Container[str] = ()  # the names that may be those of globals, or of an enclosing function's variables
    globals_: Container[str] = ()  # those among them that can only be globals

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load) or (name := self.private(node.id)) not in self.outer:
            return node
        if name in self.globals_:
            return self.hook(node, "global_value", node, ast.Constant(name))
        return self.hook(node, "outer_value", node, thunk(at(node, load(node.id))))

    def _definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> ast.AST:
        super()._definition(node)
        if isinstance(node, ast.Lambda):
            return self.hook(node, "allocated", node)
        node.decorator_list.append(at(node, ast.Attribute(ast.Constant(self._hooks), "allocated", ast.Load())))
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _definition

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        body: list[ast.stmt] = [node]
        for alias in node.names:
            where = [ast.Constant(node.module or ""), ast.Constant(node.level), ast.Constant(alias.name)]
            value = self.hook(node, "imported", load(own := alias.asname or alias.name), *where)
            body.append(ast.Assign([ast.Name(own, ast.Store())], value))
        return at(node, ast.If(ast.Constant(True), body, []))

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        run = [part for part in [*node.bases, *node.keywords, *node.body] if not isinstance(part, ast.FunctionDef)]
        names = {own.id for part in run for own in ast.walk(part) if isinstance(own, ast.Name)} - assigned(node.body)
        naming = thunk(at(node, ast.Tuple(list(map(load, sorted(names))), ast.Load())))
        node.decorator_list.append(self.hook(node, "defining", naming))
        return node

    def truth(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth value is used."""
        if isinstance(node, ast.BoolOp) and all(map(is_movable, node.values[1:])):
            return self._short_circuit(node, [self.truth(value) for value in node.values])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.hook(node, "negation", self.truth(node.operand))
        return self.hook(node, "truth", self.visit(node))

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "both" if isinstance(node.op, ast.And) else "either"
        return self.hook(node, name, values[0], *map(thunk, values[1:]))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if not all(map(is_movable, node.values[1:])):
            return super().visit_BoolOp(node)
        return self._short_circuit(node, list(map(self.visit, node.values)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not is_movable(node.body) or not is_movable(node.orelse):
            return super().visit_IfExp(node)
        sides = [thunk(self.visit(side)) for side in (node.body, node.orelse)]
        return self.hook(node, "select", self.truth(node.test), *sides)

    def _visit_parts(self, node: ast.expr) -> None:
        getattr(Expressions, f"visit_{type(node).__name__}", Expressions.generic_visit)(self, node)

    def space(self, node: ast.expr) -> ast.expr:
        """Rewrite a loop's iterable. Calls such as ``zip`` use a hook that builds an iteration space from their
        parts."""
        if not isinstance(node, ast.Call) or getattr(node.func, "id", None) in {"super", *CONSUMERS}:
            return self.visit(node)
        node.func = self.hook(node.func, "call_in_loop", self.visit(node.func))
        node.args, node.keywords = list(map(self.space, node.args)), list(map(self.visit, node.keywords))
        return node

    def _in_place(self, node: ast.expr) -> ast.expr:
        """Keep a comprehension as it is. Nested ones may read its variables, so they are kept too."""
        define, self.define = self.define, None
        self._visit_parts(node)
        self.define = define
        return self.hook(node, "allocated", node)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = _in_place

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:  # type: ignore[override]
        if not self.define or not is_movable(node):
            return self._in_place(node)
        _spell_out_star(node)
        step = ast.Expr(ast.Call(ast.Attribute(load(_OUT), "append", ast.Load()), [node.elt], []))
        return self._as_loops(node, ast.List([], ast.Load()), step)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name, first = getattr(node.func, "id", ""), node.args[0] if node.args else None
        if name == CONSUMER:
            return self.generic_visit(node)  # type: ignore[return-value]
        consumes = name in CONSUMERS and name not in self.shadowed and hasattr(builtins, name)
        if not (consumes and isinstance(first, ast.GeneratorExp) and self.define and is_movable(node)):
            return super().visit_Call(node)
        _spell_out_star(first)
        if name in ("any", "all"):
            test = first.elt if name == "any" else ast.UnaryOp(ast.Not(), first.elt)
            step = ast.If(test, [ast.Return(ast.Constant(name == "any"))], [])
            return self._as_loops(first, ast.Constant(name == "all"), step)
        if name == "sum" and len(node.args) == 1 and not node.keywords:
            total = ast.Assign([ast.Name(_OUT, ast.Store())], ast.BinOp(load(_OUT), ast.Add(), first.elt))
            return self._as_loops(first, ast.Constant(0), total)
        if not any(option.arg == "key" for option in node.keywords) and all(
            isinstance(x, ast.Constant | ast.Name) for x in node.args[1:]
        ):
            node.args[0] = at(first, ast.ListComp(first.elt, first.generators))
        return super().visit_Call(node)

    def _as_loops(self, node: ast.ListComp | ast.GeneratorExp, start: ast.expr, step: ast.stmt) -> ast.expr:
        assert self.define
        for part in reversed(node.generators):
            for test in reversed(part.ifs):
                step = ast.If(test, [step], [])
            step = ast.For(part.target, load(_FIRST) if part is node.generators[0] else part.iter, [step], [])
        body = [ast.Assign([ast.Name(_OUT, ast.Store())], start), step, ast.Return(load(_OUT))]
        name = self.define(at(node, ast.FunctionDef("", signature(_FIRST), body, [])))
        return at(node, ast.Call(load(name), [self.space(node.generators[0].iter)], []))
