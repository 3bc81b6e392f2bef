"""Going through the IR, and copying it with changes."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence

from flatgrad.ad.compiler.ir.nodes import (
    Address,
    Affine,
    Alloc,
    Apply,
    Assign,
    Body,
    Expr,
    Fail,
    For,
    If,
    Invoke,
    Let,
    Load,
    LoopKind,
    Outlined,
    Point,
    Pointer,
    Restore,
    Rotate,
    Scalar,
    Statement,
    Store,
    While,
    affine,
)

# For each class of statement, the fields that hold one expression, several, and bodies.
_FIELDS: dict[type, tuple[Sequence[str], Sequence[str], Sequence[str]]] = {
    Let: (("value",), (), ()),
    Assign: (("value",), (), ()),
    Alloc: ((), (), ()),
    Point: (("address",), (), ()),
    Rotate: ((), (), ()),
    Restore: ((), (), ()),
    Store: (("index", "value"), (), ()),
    For: (("start", "stop"), (), ("body",)),
    While: (("condition",), (), ("body",)),
    If: (("condition",), (), ("then", "otherwise")),
    Outlined: ((), (), ("body",)),
    Fail: (("position",), ("values",), ()),
    Invoke: ((), ("args",), ()),
}


def expressions(statement: Statement) -> list[Expr]:
    """Its own, not those of its bodies."""
    single, several, _ = _FIELDS[type(statement)]
    found = [getattr(statement, name) for name in single]
    found += [expr for name in several for expr in getattr(statement, name)]
    return [*found, statement.scratch.address] if type(statement) is For and statement.scratch else found


def bodies(statement: Statement) -> list[Body]:
    return [getattr(statement, name) for name in _FIELDS[type(statement)][2]]


def is_over_batch(statement: Statement) -> bool:
    """Whether it is a loop whose body becomes a function of pointers."""
    return type(statement) is For and statement.kind in (LoopKind.BATCH, LoopKind.THREADS)


def statements(body: Body) -> Iterator[Statement]:
    """Every statement, nested ones too, in order. The functions that are called are not entered."""
    todo = list(body)[::-1]
    while todo:
        yield (statement := todo.pop())
        for inner in reversed(bodies(statement)):
            todo += reversed(inner)


def operands(expr: Expr) -> Sequence[Expr]:
    if isinstance(expr, Apply):
        return expr.args
    if isinstance(expr, Affine):
        return [term for term, _ in expr.terms]
    return (expr.index,) if isinstance(expr, Load | Address) else ()


def parts(roots: Iterable[Expr]) -> Iterator[Expr]:
    """The expressions and all that is in them."""
    todo = list(roots)
    while todo:
        yield (expr := todo.pop())
        if type(expr) is not Scalar:
            todo += operands(expr)


def used(statement: Statement) -> Iterator[Scalar | Pointer]:
    """The names that a statement itself needs."""
    for expr in parts(expressions(statement)):
        if isinstance(expr, Scalar):
            yield expr
        elif isinstance(expr, Load | Address):
            yield expr.pointer
    if isinstance(statement, Store):
        yield statement.pointer
    elif isinstance(statement, Assign):
        yield statement.name
    elif isinstance(statement, Rotate | Restore):
        yield from [*statement.pointers, *getattr(statement, "homes", ())]


def defined(statement: Statement) -> Sequence[Scalar | Pointer]:
    if isinstance(statement, Let):
        return (statement.name,)
    if isinstance(statement, Alloc | Point):
        return (statement.pointer,)
    if isinstance(statement, For):
        return (statement.counter, *([statement.scratch.pointer] if statement.scratch else []))
    return ()


def free(body: Body) -> list[Scalar | Pointer]:
    """The names that come from outside, in the order of their first use."""
    everything = list(statements(body))
    own = {name for statement in everything for name in defined(statement)}
    return list(dict.fromkeys(name for statement in everything for name in used(statement) if name not in own))


def with_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    if isinstance(expr, Apply):
        return Apply(expr.operator, [change(arg) for arg in expr.args], expr.dtype)
    if isinstance(expr, Affine):
        return affine(*[(change(term), factor) for term, factor in expr.terms], offset=expr.offset)
    return type(expr)(expr.pointer, change(expr.index)) if isinstance(expr, Load | Address) else expr


def changed(
    statement: Statement, expr: Callable[[Expr], Expr] | None = None, body: Callable[[Body], Body] | None = None
) -> Statement:
    """A copy with these functions applied to its expressions and its bodies."""
    single, several, nested = _FIELDS[type(statement)]
    if not ((expr and (single or several)) or (body and nested)):
        return statement
    new = copy.copy(statement)
    for name in single if expr else ():
        setattr(new, name, expr(getattr(new, name)))  # type: ignore[misc]
    for name in several if expr else ():
        setattr(new, name, [expr(one) for one in getattr(new, name)])  # type: ignore[misc]
    for name in nested if body else ():
        setattr(new, name, body(getattr(new, name)))  # type: ignore[misc]
    return new
