"""Marks for SIMD the loops whose trip count is known only at run time and whose iterations are independent."""

import dataclasses
from collections import Counter

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Pointer, Procedure, Scalar, Statement
from flatgrad.ad.compiler.ir.passes.ranges import IndexForm, Ranges
from flatgrad.ad.primitives.elementwise import accumulate

_FEWEST_ITERATIONS = 8


def _sums(loop: ir.For) -> list[Scalar] | None:
    """The loop's reduction variables, or None unless every assigned variable is a sum that may be reassociated."""
    values: dict[Expr, Expr] = {s.name: s.value for s in loop.body if isinstance(s, ir.Let)}
    uses = Counter(name for statement in loop.body for name in walks.used(statement))
    found = []
    for assignment in (s for s in loop.body if isinstance(s, ir.Assign)):
        name, total = assignment.name, values.get(assignment.value)
        is_sum = isinstance(total, ir.Apply) and total.operator is accumulate and np.dtype(name.dtype).kind == "f"  # type: ignore
        earlier = [arg for arg in total.args if values.get(arg) is name] if is_sum else []  # type: ignore
        if len(earlier) != 1 or (uses[name], uses[earlier[0]], uses[assignment.value]) != (2, 1, 1):  # type: ignore
            return None
        found.append(name)
    return found


def _is_independent(loop: ir.For, ranges: Ranges) -> bool:
    """Whether each iteration accesses only its own element of every array that is written."""
    inside = {name for statement in loop.body for name in walks.defined(statement)}
    places: dict[Pointer, set[IndexForm | None]] = {}
    written = set()
    for statement in loop.body:
        accesses = [part for part in walks.parts(walks.expressions(statement)) if isinstance(part, ir.Load)]
        for access in [*accesses, statement] if isinstance(statement, ir.Store) else accesses:
            places.setdefault(access.pointer, set()).add(ranges.form(access.index))  # type: ignore[attr-defined]
        written.update([statement.pointer] if isinstance(statement, ir.Store) else [])
    for pointer in written - inside:
        form, *others = places[pointer]
        if others or form is None or not form.factor(loop.counter) or not inside.isdisjoint(dict(form.terms)):
            return False
    # Elements that lie apart are gathered, which is no quicker.
    forms = [form for found in places.values() for form in found]
    return None not in forms and any(form and abs(form.factor(loop.counter)) == 1 for form in forms)


def _is_plain(statement: Statement) -> bool:
    if isinstance(statement, ir.Point):
        return isinstance(statement.address, ir.Apply) and statement.address.operator is Builtin.RECORD
    return isinstance(statement, ir.Store | ir.Assign) or (isinstance(statement, ir.Let) and not statement.name.mutable)


def _body(body: Body, ranges: Ranges) -> list[Statement]:
    result = []
    for original in body:
        if isinstance(original, ir.Let) and not original.name.mutable:
            ranges.define(original.name, original.value)
        loop = walks.changed(original, body=lambda inner: _body(inner, ranges))
        is_candidate = isinstance(loop, ir.For) and loop.kind is LoopKind.SERIAL and all(map(_is_plain, loop.body))
        if is_candidate and isinstance(loop, ir.For) and (loop.most or _FEWEST_ITERATIONS) >= _FEWEST_ITERATIONS:
            sums = _sums(loop)
            if sums is not None and _is_independent(loop, ranges):
                loop = dataclasses.replace(loop, kind=LoopKind.LANES, sums=sums)
        result.append(loop)
    return result


def use_lanes(function: Procedure) -> Procedure:
    return dataclasses.replace(function, body=_body(function.body, Ranges()))
