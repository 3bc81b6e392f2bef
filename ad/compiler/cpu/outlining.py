"""Outlining: splits a long function into parts, since C compilers take superlinear time on one function."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Handle, LoopKind, Pointer, Procedure, Scalar, Statement, Style
from flatgrad.ad.primitives.elementwise import Elementwise

# In operations of the code.
_LONGEST_WHOLE = 6000  # a function up to this stays as it is
_LONGEST_BODY, _PART = 800, 400  # of a loop or a branch in a longer one, and of what a longer body is cut into


class _Sized(NamedTuple):
    statement: Statement
    size: int


def _own_size(statement: Statement) -> int:
    """A statement's size, including the functions inlined into it but not its nested bodies."""
    value = getattr(statement, "value", None)
    if isinstance(value, ir.Apply) and isinstance(value.operator, Elementwise):
        return value.operator.cost * (4 if getattr(value.args[-1].dtype, "kind", "") == "c" else 1)
    if isinstance(statement, ir.Invoke) and isinstance(statement.callee, Procedure):
        return _size(statement.callee.body) if statement.callee.style is Style.INLINE else 1 + len(statement.args) // 2
    return int(not isinstance(statement, ir.Alloc))


def _copies(statement: Statement) -> int:
    is_unrolled = isinstance(statement, ir.For) and statement.kind is LoopKind.UNROLLED
    return (ir.known(statement.stop) or 1) if is_unrolled else 1  # type: ignore[attr-defined]


def _size(body: Body) -> int:
    return sum(_own_size(own) + _copies(own) * sum(map(_size, walks.bodies(own))) for own in body)


def _is_declaration(statement: Statement) -> bool:
    """Whether a statement is a declaration that can be moved anywhere before its uses."""
    if isinstance(statement, ir.Point):
        return all(name.dtype is Handle.BYTE for name in walks.used(statement))
    return isinstance(statement, ir.Alloc) or (isinstance(statement, ir.Let) and type(statement.value) is ir.Const)


def _declared_late(body: list[_Sized]) -> Iterator[_Sized]:
    """Sink declarations to their first use, so that a name that only one part needs is local to it."""
    waiting: dict[Scalar | Pointer, _Sized] = {}
    for own in body:
        if _is_declaration(own.statement):
            waiting[walks.defined(own.statement)[0]] = own
        else:
            yield from (waiting.pop(name) for name in walks.free([own.statement]) if name in waiting)
            yield own


def _parts(body: list[_Sized]) -> list[Statement]:
    runs: list[list[Statement]] = []
    remaining = 0
    for statement, size in _declared_late(body):
        if not runs or (size > remaining and not all(map(_is_declaration, runs[-1]))):
            runs.append([])
            remaining = _PART
        runs[-1].append(statement)
        remaining -= size
    return [ir.Outlined(run) for run in runs]


def _statement(statement: Statement) -> _Sized:
    if getattr(statement, "kind", None) in (LoopKind.LANES, LoopKind.UNROLLED):
        return _Sized(statement, _size([statement]))
    sizes = []

    def inner(body: Body) -> Body:
        cut, size = _body(body)
        sizes.append(size)
        return cut

    changed = walks.changed(statement, body=inner)
    return _Sized(changed, _own_size(statement) + (0 if walks.is_over_batch(statement) else sum(sizes)))


def _body(body: Body) -> tuple[Body, int]:
    """The body, outlined if it is long, and the size of what remains in place."""
    sized = list(map(_statement, body))
    if (size := sum(own.size for own in sized)) <= _LONGEST_BODY:
        return [own.statement for own in sized], size
    return (parts := _parts(sized)), len(parts)


def outline(function: Procedure) -> Procedure:
    """This must be the last pass: no other knows that names defined in an outlined part stay visible after it."""
    if _size(function.body) <= _LONGEST_WHOLE:
        return function
    return dataclasses.replace(function, body=_body(function.body)[0])
