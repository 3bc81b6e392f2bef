"""Loop-invariant code motion."""

import dataclasses

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Pointer, Procedure, Scalar, Statement

_ANYWHERE = (Builtin.WITHIN, Builtin.LENGTH)
_IN_ONE_THREAD = (LoopKind.SERIAL, LoopKind.UNROLLED, LoopKind.LANES)


class _Hoisting:
    """A load moves only if its memory is a parameter that is never written, and the loop is sure to reach it."""

    def __init__(self, function: Procedure) -> None:
        self.read_only = {p for p in function.parameters if isinstance(p, Pointer) and p not in function.written}

    def stays(self, expr: Expr, inside: set[Scalar | Pointer], is_entered: bool) -> bool:
        if isinstance(expr, Scalar):
            return expr.mutable or expr in inside
        if isinstance(expr, ir.Load):
            return not is_entered or expr.pointer not in self.read_only
        is_builtin = isinstance(expr, ir.Apply) and isinstance(expr.operator, Builtin)
        return isinstance(expr, ir.Address) or (is_builtin and expr.operator not in _ANYWHERE)  # type: ignore

    def body(self, body: Body) -> list[Statement]:
        result: list[Statement] = []
        moved: set[Scalar] = set()  # a loop and its masked remainder define the same names

        def without_moved(masked: Body) -> Body:
            return [own for own in masked if not (isinstance(own, ir.Let) and own.name in moved)]

        for original in body:
            statement = walks.changed(original, body=self.body)
            if not isinstance(statement, ir.While) and getattr(statement, "kind", None) not in _IN_ONE_THREAD:
                result.append(statement)
                continue
            assert isinstance(statement, ir.For | ir.While)
            is_entered = isinstance(statement, ir.For) and bool(statement.most or ir.known(statement.stop))
            is_entered &= bool(self.read_only)  # a kernel's loops are never empty
            inside, kept = set(walks.defined(statement)), []
            for inner in statement.body:
                stays = (self.stays(part, inside, is_entered) for part in walks.parts(walks.expressions(inner)))
                if isinstance(inner, ir.Let) and not inner.name.mutable and not any(stays):
                    result += [] if inner.name in moved else [inner]
                    moved.add(inner.name)
                else:
                    kept.append(walks.changed(inner, body=without_moved) if isinstance(inner, ir.If) else inner)
                    inside.update(walks.defined(inner))
            result.append(dataclasses.replace(statement, body=kept))
        return result


def hoist_invariants(function: Procedure) -> Procedure:
    return dataclasses.replace(function, body=_Hoisting(function).body(function.body))
