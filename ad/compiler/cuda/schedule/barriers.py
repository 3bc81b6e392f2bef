"""Inserts barriers into the statements that a thread group runs together.

Every thread runs every statement, and has the same values in its scalars and its private ``Alloc``s. All other memory
is common to the group. The exception is a ``BLOCK`` loop, whose iterations are distributed over the threads; if it has
only one, the first thread runs it.
"""

import enum
from collections.abc import Iterable

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Scalar, Statement


class _Since(enum.IntEnum):
    """What may have happened to common memory since the last barrier."""

    NOTHING = 0
    READ = 1
    FIRST_WROTE = 2
    ANY_WROTE = 3


def _is_distributed(statement: Statement) -> bool:
    return isinstance(statement, ir.For) and statement.kind is LoopKind.BLOCK


class _Barriers:
    def __init__(self, body: Body, width: int) -> None:
        self.width, self.since = width, _Since.NOTHING
        self.own = {s.pointer for s in walks.statements(body) if isinstance(s, ir.Alloc) and not s.shared}

    def barrier_after(self, least: _Since) -> list[Statement]:
        if self.since < least:
            return []
        self.since = _Since.NOTHING
        return [ir.Invoke(Builtin.BARRIER, [ir.integer(self.width)])]

    def reads(self, exprs: Iterable[Expr], by_address: bool = False) -> bool:
        kinds = (ir.Load, ir.Address) if by_address else ir.Load
        return any(isinstance(part, kinds) and part.pointer not in self.own for part in walks.parts(exprs))

    def body(self, body: Body) -> list[Statement]:
        return [new for statement in body for new in self.statement(statement)]

    def statement(self, statement: Statement) -> list[Statement]:
        if isinstance(statement, ir.Store) and statement.pointer not in self.own:
            zero, one = ir.integer(0), ir.integer(1)
            statement = ir.For(Scalar(ir.INT), zero, one, [statement], LoopKind.BLOCK, width=self.width)
        if isinstance(statement, ir.For) and _is_distributed(statement):
            wrote = _Since.FIRST_WROTE if ir.known(statement.stop) == 1 else _Since.ANY_WROTE
            before = [] if self.since == wrote == _Since.FIRST_WROTE else self.barrier_after(_Since.READ)
            self.since = wrote
            return [*before, statement]
        before, reads = [], self.reads(walks.expressions(statement), isinstance(statement, ir.Invoke))
        if reads:
            before, self.since = self.barrier_after(_Since.FIRST_WROTE), _Since.READ
        if isinstance(statement, ir.If):
            return [*before, self.branch(statement)]
        if isinstance(statement, ir.For | ir.While):  # every iteration must start and end in the same state
            before += self.barrier_after(_Since.FIRST_WROTE if reads else _Since.READ)
            start = self.since
            loop = walks.changed(
                statement, body=lambda iteration: self.body(iteration) + self.barrier_after(_Since(start + 1))
            )
            self.since = start
            return [*before, loop]
        return [*before, statement]

    def branch(self, branch: ir.If) -> Statement:
        start, ends = self.since, set[_Since]()

        def side(body: Body) -> Body:
            self.since = start
            body = self.body(body)
            ends.add(self.since)
            return body

        new = walks.changed(branch, body=side)
        self.since = _Since.ANY_WROTE if {_Since.READ, _Since.FIRST_WROTE} <= ends else max(ends)
        return new


def with_barriers(body: Body, width: int) -> list[Statement]:
    """Insert barriers, and give each store to common memory outside a ``BLOCK`` loop to the first thread."""
    return _Barriers(body, width).body(body)
