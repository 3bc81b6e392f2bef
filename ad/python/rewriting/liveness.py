"""Liveness analysis: which variables a statement assigns, how control may leave it, and what is read later."""

import ast
import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Names = frozenset[str]
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
CONSUMERS = {"sum", "any", "all", "min", "max", "list", "tuple"}  # they exhaust a generator at once


class Ending(enum.IntEnum):
    """How a block ends. DONE is a loop's own end."""

    NEXT = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3
    DONE = 4


@dataclass(frozen=True, eq=False)
class Site:
    """A branch or loop in the source: the variables that it assigns, and those live after each kind of ending.

    For a loop, ``entering`` has those that are live at the start of an iteration.
    """

    where: str
    assigned: Names
    live: Mapping[Ending, Names]
    entering: Names = frozenset()


class Live(NamedTuple):
    """The variables that are live after falling through, after ``break``, after ``continue``, and everywhere."""

    next: Names
    broken: Names = frozenset()
    continued: Names = frozenset()
    always: Names = frozenset()

    def by_kind(self) -> dict[Ending, Names]:
        after = {
            Ending.NEXT: self.next,
            Ending.BREAK: self.broken,
            Ending.CONTINUE: self.continued,
            Ending.RETURN: Names(),
        }
        return {kind: names | self.always for kind, names in after.items()}


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that belongs to this function: nested scopes themselves, but nothing in their bodies."""
    todo = list(roots)
    while todo:
        yield (node := todo.pop())
        if not isinstance(node, SCOPES):
            todo += [child for child in ast.iter_child_nodes(node) if child is not _comprehension_target(node)]
        elif not isinstance(node, ast.ClassDef):
            todo += filter(None, [*node.args.defaults, *node.args.kw_defaults, *getattr(node, "decorator_list", ())])


def _comprehension_target(node: ast.AST) -> ast.AST | None:
    return node.target if isinstance(node, ast.comprehension) else None


def assigned(roots: Iterable[ast.AST]) -> Names:
    found = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            found.add(name)
    return frozenset(found)


def read(*roots: ast.AST | None) -> Names:
    found: set[str] = set()
    for node in filter(None, roots):
        if isinstance(node, ast.Name):
            found.update(() if isinstance(node.ctx, ast.Store) else (node.id,))
            continue
        inner = read(*ast.iter_child_nodes(node))
        if isinstance(node, COMPREHENSIONS):
            inner = inner - assigned(part.target for part in node.generators) | read(node.generators[0].iter)
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            inner = inner - {a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)} | read(node.args)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            inner |= {node.target.id}
        found |= inner.union(node.names) if isinstance(node, ast.Nonlocal) else inner
    return frozenset(found)


def captured(body: Sequence[ast.stmt]) -> Names:
    """The variables that nested functions and lazy generators may read at any time."""
    nodes = list(own_nodes(body))
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", None) in CONSUMERS]
    eager = {id(call.args[0]) for call in calls if call.args}
    return read(*(node for node in nodes if isinstance(node, (*SCOPES, ast.GeneratorExp)) and id(node) not in eager))


def jumps(node: ast.AST, in_loop: bool = False) -> bool:
    """Whether control may leave the statement by ``return``, ``break`` or ``continue``."""
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return isinstance(node, ast.Return) or not in_loop
    if isinstance(node, (*SCOPES, ast.expr)):
        return False
    body = node.body if isinstance(node, ast.For | ast.While) else ()
    return any(jumps(child, in_loop or child in body) for child in ast.iter_child_nodes(node))


def always_jumps(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)


def contains(roots: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(roots))


def before(body: Sequence[ast.stmt], live: Live) -> Names:
    """The variables that are live before these statements."""
    for statement in reversed(body):
        live = live._replace(next=_before(statement, live))
    return live.next


def loop_liveness(loop: ast.For | ast.While, live: Live) -> tuple[Live, Names]:
    """What is live at the end of an iteration, and at its start."""
    head = before(loop.orelse, live) | (read(loop.test) if isinstance(loop, ast.While) else Names())
    entering = before(loop.body, Live(head, live.next, head, live.always))
    if isinstance(loop, ast.For):
        entering = entering - assigned([loop.target]) | read(loop.target)
    return Live(head | entering, live.next, head | entering, live.always), entering | live.always


def guarded(statement: ast.Try | ast.TryStar | ast.With, live: Live) -> Live:
    """Liveness inside a ``try`` or a ``with``, where an exception may jump out from any point."""
    parts = [*statement.handlers, *statement.finalbody] if not isinstance(statement, ast.With) else []
    may_go_on = _may_suppress(statement) if isinstance(statement, ast.With) else bool(statement.handlers)
    after = live.next | live.broken | live.continued if may_go_on else Names()
    return live._replace(always=live.always | read(*parts) | after)


def _may_suppress(statement: ast.With) -> bool:
    return not all("errstate" in ast.unparse(item.context_expr) for item in statement.items)


def _before(node: ast.stmt, live: Live) -> Names:
    match node:
        case ast.Return() | ast.Raise():
            return read(node)
        case ast.Break():
            return live.broken
        case ast.Continue():
            return live.continued
        case ast.If():
            return read(node.test) | before(node.body, live) | before(node.orelse, live)
        case ast.For() | ast.While():
            return loop_liveness(node, live)[0].next | read(getattr(node, "iter", None))
        case ast.With():
            return before(node.body, live) | read(*node.items) | guarded(node, live).always
        case ast.Try() | ast.TryStar():
            return before([*node.body, *node.orelse], live) | guarded(node, live).always
        case ast.Assign():
            plain = [target for target in node.targets if not contains([target], ast.NamedExpr)]
            return live.next - assigned(plain) | read(node)
    return live.next | read(node) | (live.broken | live.continued if jumps(node) else Names())
