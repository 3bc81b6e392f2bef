"""Dead code elimination."""

import dataclasses

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Pointer, Procedure, Scalar, Statement


def _needed(body: Body, wanted: set[Scalar | Pointer]) -> list[Statement]:
    kept = []
    for statement in reversed(body):
        if isinstance(statement, ir.Let | ir.Alloc | ir.Point) and wanted.isdisjoint(walks.defined(statement)):
            continue
        kept.append(walks.changed(statement, body=lambda inner: _needed(inner, wanted)))
        wanted.difference_update(walks.defined(statement))  # two versions of a loop use the same names
        wanted.update(walks.used(statement))
    return kept[::-1]


def drop_unused(function: Procedure) -> Procedure:
    return dataclasses.replace(function, body=_needed(function.body, set()))
