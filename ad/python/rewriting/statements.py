"""Turns the blocks of ``if``, ``for`` and ``while`` into functions, which a hook may run, record or run again.

The function's variables become cells that its blocks share. A block reports how it ended by returning an Exit.
"""

import ast
from collections.abc import Iterator, Sequence

from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.python.rewriting import liveness
from flatgrad.ad.python.rewriting.conditions import Conditions
from flatgrad.ad.python.rewriting.expressions import Expressions, at, load, signature, thunk
from flatgrad.ad.python.rewriting.liveness import Ending, Live, Names, Site, assigned, before, contains, jumps

Block = list[ast.stmt]
_ITEM, _EXIT, _VALUE = "_fg_item", "_fg_exit", "_fg_value"
_READS_THE_FRAME = {"locals", "eval", "exec"}


class Scope:
    """The rewriting of one function's body."""

    def __init__(self, function: ast.FunctionDef, expressions: Conditions, file: str, numbers: Iterator[int]) -> None:
        self.function, self.expressions, self.file, self.numbers = function, expressions, file, numbers
        self.hook = expressions.hook
        nodes = list(liveness.own_nodes(function.body))
        self.declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        self.globals = {name for node in self.declarations if isinstance(node, ast.Global) for name in node.names}
        self.outer = {name for node in self.declarations for name in node.names}
        self.parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self.is_generator = contains(function.body, ast.Yield, ast.YieldFrom)
        calls = [(getattr(node.func, "id", None), node.args) for node in nodes if isinstance(node, ast.Call)]
        self.reads_frame = any(
            name in _READS_THE_FRAME or (name in ("vars", "dir") and not args) for name, args in calls
        )
        self.pending: Block = []  # functions to define before the statement that is being rewritten

    def rewritten(self) -> ast.FunctionDef:
        function, saved = self.function, self.expressions.define
        own = assigned(function.body) - self.outer
        shared = {n for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for n in node.names}
        shared &= (own | self.parameters) - self.outer
        start: Block = [ast.AnnAssign(ast.Name(name, ast.Store()), load("object"), None, 1) for name in sorted(own)]
        start += [ast.Expr(self.hook(function, "cells_allocated", _closing_over(function, shared)))] if shared else []
        keywords = function.args.kwarg
        start += [ast.Expr(self.hook(function, "allocated", load(keywords.arg)))] if keywords else []
        self.expressions.define = None if self.reads_frame else self._define
        body = self.direct(function.body, Live(Names(), always=liveness.captured(function.body)))
        self.expressions.define = saved
        function.body = [*self.declarations, *(at(function, line) for line in start), *body]
        return function

    def _name(self) -> str:
        return f"_fg_{next(self.numbers)}"

    def _define(self, function: ast.FunctionDef) -> str:
        function.name = self._name()
        self.pending.append(Scope(function, self.expressions, self.file, self.numbers).rewritten())
        return function.name

    def _flushed(self, *statements: ast.stmt) -> Block:
        pending, self.pending = self.pending, []
        return [*pending, *statements]

    def _function(self, place: ast.AST, names: Names, body: Block, *parameters: str) -> ast.FunctionDef:
        nonlocals, globals_ = sorted(names - self.globals), sorted(self.globals)
        start: Block = [
            *([ast.Nonlocal(nonlocals)] if nonlocals else []),
            *([ast.Global(globals_)] if globals_ else []),
        ]
        return at(place, ast.FunctionDef(self._name(), signature(*parameters), [*start, *body, ast.Pass()], []))

    def _block(self, place: ast.AST, body: Sequence[ast.stmt], live: Live, *parameters: str) -> ast.FunctionDef:
        names = assigned(body)
        return self._function(body[0] if body else place, names, self.tail(body, live), *parameters)

    def _site(self, node: ast.stmt, names: Names, live: dict[Ending, Names], entering: Names = frozenset()) -> ast.expr:
        def private(some: Names) -> Names:
            return frozenset(map(self.expressions.private, some & (names - self.outer)))

        where = str(SourceLine(self.file, node.lineno))
        by_kind = {kind: private(some) for kind, some in live.items()}
        return self.expressions.constant(Site(where, private(names), by_kind, private(entering)))

    @staticmethod
    def _lives(body: Sequence[ast.stmt], live: Live) -> list[Live]:
        """What is live after each statement."""
        found = [live]
        for statement in reversed(body[1:]):
            found.append(live._replace(next=before([statement], found[-1])))
        return found[::-1][: len(body)]

    def direct(self, body: Sequence[ast.stmt], live: Live) -> Block:
        """Rewrite statements that stay in the function itself, where ``return`` is Python's own."""
        result: Block = []
        for position, (node, after) in enumerate(zip(body, self._lives(body, live), strict=True)):
            is_compound = hasattr(node, "body") or isinstance(node, ast.Match)
            if self.reads_frame or (self.is_generator and (jumps(node) or _yields(node))):
                result += self._native(node, after)
            elif is_compound and jumps(node):
                rest = self._block(node, body[position:], live)
                ending = self.hook(node, "returned", ast.Call(load(rest.name), [], []))
                return [*result, rest, at(node, ast.Return(ending))]
            else:
                result += self.statement(node, after, False)
        return result

    def _native(self, node: ast.stmt, live: Live) -> Block:
        """Rewrite a statement that cannot move into a function, so that its condition cannot be traced."""
        if not isinstance(node, ast.If | ast.While | ast.For):
            return self._simple(node) if isinstance(node, ast.Assert) else self.statement(node, live, False)
        inner = live if isinstance(node, ast.If) else liveness.loop_liveness(node, live)[0]
        if isinstance(node, ast.For):
            node.iter, node.target = (
                self.expressions.iterable(node.iter, node.target),
                self.expressions.visit(node.target),
            )
        else:
            node.test = self.expressions.test(node.test)
        start = self._flushed()
        node.body, node.orelse = self.direct(node.body, inner), self.direct(node.orelse, live)
        return [*start, node]

    def tail(self, body: Sequence[ast.stmt], live: Live) -> Block:
        """Rewrite the statements that end a block's function, where a jump returns an Exit."""
        result: Block = []
        for position, (node, after) in enumerate(zip(body, self._lives(body, live), strict=True)):
            rest = body[position + 1 :]
            if not jumps(node):
                result += self.statement(node, after, False)
            elif not rest or liveness.always_jumps([node]):
                return result + self.statement(node, after, True)
            elif isinstance(node, ast.If) and any(map(liveness.always_jumps, (node.body, node.orelse))):
                (node.orelse if liveness.always_jumps(node.body) else node.body).extend(rest)
                return result + self.statement(node, live, True)
            else:
                return result + self._in_sequence([node], after, rest, live)
        return result

    def _in_sequence(self, first: Block, between: Live, rest: Sequence[ast.stmt], live: Live) -> Block:
        """Run ``rest`` only on the paths where ``first`` falls through."""
        site = self._site(rest[0], assigned(rest), live.by_kind())
        parts = [self._block(rest[0], first, between), self._block(rest[0], rest, live)]
        ending = self.hook(rest[0], "then", ast.Call(load(parts[0].name), [], []), site, load(parts[1].name))
        return [*parts, at(rest[0], ast.Return(ending))]

    def statement(self, node: ast.stmt, live: Live, ends: bool) -> Block:
        """Rewrite one statement. With ``ends`` it may jump, and the new code returns how it ended."""
        match node:
            case ast.Return() if ends:
                value = self.expressions.visit(node.value) if node.value else ast.Constant(None)
                return self._flushed(at(node, ast.Return(self.hook(node, "returning", value))))
            case ast.Break() | ast.Continue() if ends:
                return [at(node, ast.Return(self.hook(node, "jumping", ast.Constant(type(node).__name__.upper()))))]
            case ast.Assert():
                error = ast.Call(self.expressions.constant(AssertionError), [node.msg] if node.msg else [], [])
                test = ast.BoolOp(ast.And(), [load("__debug__"), ast.UnaryOp(ast.Not(), node.test)])
                return self.statement(at(node, ast.If(test, [ast.Raise(error)], [])), live, False)
            case ast.If() | ast.For() | ast.While():
                start, call = self._branch(node, live) if isinstance(node, ast.If) else self._loop(node, live)
                return [*start, at(node, ast.Return(call) if ends else ast.Expr(call))]
            case ast.With() | ast.Match():
                return self._compound(node, live, ends)
            case ast.Try() | ast.TryStar():
                return self._try(node, live, ends)
            case ast.Global() | ast.Nonlocal():
                return [at(node, ast.Pass())]
        return self._simple(node)

    def _simple(self, node: ast.stmt) -> Block:
        if not isinstance(node, ast.Assign) or assigned([node.value]) or not assigned([node]) & self.outer:
            return [*self._touches(node, node), *self._flushed(self.expressions.visit(node))]
        touches = self._touches(node, node, is_next=True)
        node = self.expressions.visit(node)
        first, node.value = ast.Assign([ast.Name(_VALUE, ast.Store())], node.value), load(_VALUE)
        return self._flushed(at(node, first), *touches, at(node, ast.Assign(node.targets, node.value)))

    def _touches(self, place: ast.stmt, *parts: ast.AST, is_next: bool = False) -> Block:
        """Announce the stores to globals and nonlocals. ``is_next`` says that nothing is read before them."""
        names = sorted(assigned(parts) & self.outer)
        return [touch(self.expressions, place, name, name in self.globals, is_next) for name in names]

    def _branch(self, node: ast.If, live: Live) -> tuple[Block, ast.expr]:
        site = self._site(node, assigned([*node.body, *node.orelse]), live.by_kind())
        start, test = self._touches(node, node.test), self.expressions.truth(node.test)
        start += self._flushed()
        sides = [self._block(node, side, live) for side in (node.body, node.orelse)]
        return [*start, *sides], self.hook(node, "if_", test, site, *(load(side.name) for side in sides))

    def _loop(self, node: ast.For | ast.While, live: Live) -> tuple[Block, ast.expr]:
        inner, entering = liveness.loop_liveness(node, live)
        ends = {**inner.by_kind(), Ending.DONE: before(node.orelse, live) | live.always}
        site = self._site(node, assigned([getattr(node, "target", None) or node.test, *node.body]), ends, entering)  # type: ignore[union-attr]
        last = self._site(node, assigned(node.orelse), live.by_kind())
        if isinstance(node, ast.For):
            name, subject = "for_", self.expressions.space(node.iter)
            start = self._flushed()
            step = at(node.target, ast.Assign([node.target], load(_ITEM)))
            body = self._block(node, [step, *node.body], inner, _ITEM)
        else:
            names, touches = assigned([node.test]), self._touches(node, node.test)
            answer = at(node.test, ast.Return(self.expressions.truth(node.test)))
            test = self._function(node, names, [*touches, *self._flushed(answer)])
            name, subject, start, body = "while_", load(test.name), [test], self._block(node, node.body, inner)
        start.append(body)
        call = self.hook(node, name, site, subject, load(body.name))
        if not node.orelse:
            return start, self.hook(node, "after_loop", call)
        orelse = self._block(node, node.orelse, live)
        return [*start, orelse], self.hook(node, "after_loop", call, last, load(orelse.name))

    def _inner(self, body: Block, live: Live, ends: bool) -> Block:
        return self.tail(body, live) if ends else self.direct(body, live)

    def _compound(self, node: ast.With | ast.Match, live: Live, ends: bool) -> Block:
        if isinstance(node, ast.With):
            start, inner = self._touches(node, *node.items), liveness.guarded(node, live)
            node.items = list(map(self.expressions.visit, node.items))
            start += self._flushed()
            node.body = self._inner(node.body, inner, ends)
            return [*start, node]
        node.subject = self.expressions.visit(node.subject)
        node.subject = self.expressions.matched(node)
        for case in node.cases:
            case.guard = case.guard and self.expressions.test(case.guard)
        start = self._flushed()
        for case in node.cases:
            case.body = self._inner(case.body, live, ends)
        return [*start, node]

    def _try(self, node: ast.Try | ast.TryStar, live: Live, ends: bool) -> Block:
        inner, start, leaves = liveness.guarded(node, live), [], any(map(jumps, node.finalbody))
        between = inner._replace(next=before(node.orelse, inner))
        if ends and node.orelse and any(map(jumps, node.body)):
            site = self._site(node, assigned(node.orelse), inner.by_kind())
            start = [self._block(node, node.body, between), self._block(node, node.orelse, inner)]
            node.body = [ast.Assign([ast.Name(_EXIT, ast.Store())], ast.Call(load(start[0].name), [], []))]
            node.orelse = [ast.Return(self.hook(node, "then", load(_EXIT), site, load(start[1].name)))]
        else:
            node.body, node.orelse = self._inner(node.body, between, ends), self._inner(node.orelse, inner, ends)
        for handler in node.handlers:
            handler.body = self._inner(handler.body, inner, ends)
        if ends and leaves:
            start.append(final := self._block(node, node.finalbody, inner))
            ending = ast.NamedExpr(ast.Name(_EXIT, ast.Store()), ast.Call(load(final.name), [], []))
            node.finalbody = [ast.If(ending, [ast.Return(load(_EXIT))], [])]
        else:
            node.finalbody = self._inner(node.finalbody, inner, False)
        for statement in node.orelse:
            at(node, statement)
        return [*start, self.expressions.let_pass(node, leaves)]


def touch(expressions: Expressions, place: ast.stmt, name: str, is_global: bool, is_next: bool = False) -> ast.stmt:
    if is_global:
        call = expressions.hook(place, "touch_global", thunk(at(place, ast.Constant(expressions.private(name)))))
    else:
        call = expressions.hook(place, "touch_cells", _closing_over(place, {name}))
    call.args.append(at(place, ast.Constant(is_next)))
    return at(place, ast.Expr(call))


def _yields(node: ast.stmt) -> bool:
    return contains([node], ast.Yield, ast.YieldFrom)


def _closing_over(place: ast.AST, names: set[str]) -> ast.expr:
    return thunk(at(place, ast.Tuple([load(name) for name in sorted(names)], ast.Load())))
