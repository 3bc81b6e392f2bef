"""Promotes one-element allocations whose address is never taken to scalar variables, as LLVM's mem2reg does."""

import dataclasses
from collections import Counter

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Expr, Pointer, Procedure, Scalar, Statement


def _candidates(function: Procedure) -> set[Pointer]:
    found, addressed = set(), set[object]()
    for statement in walks.statements(function.body):
        if isinstance(statement, ir.Alloc) and statement.size == 1 and not statement.shared:
            found.add(statement.pointer)
        elif walks.is_over_batch(statement):
            addressed.update(walks.free([statement]))
        addressed.update(e.pointer for e in walks.parts(walks.expressions(statement)) if type(e) is ir.Address)
    return found - addressed


class _ToRegisters:
    def __init__(self, function: Procedure) -> None:
        self.chosen = _candidates(function)
        self.stores = Counter(s.pointer for s in walks.statements(function.body) if type(s) is ir.Store)
        self.values: dict[Pointer | Scalar, Expr] = {}

    def expr(self, expr: Expr) -> Expr:
        if type(expr) is ir.Load and expr.pointer in self.chosen:
            return self.values[expr.pointer]
        return self.values.get(expr, expr) if type(expr) is Scalar else walks.with_operands(expr, self.expr)

    def named(self, key: Pointer | Scalar, name: Scalar, value: Expr, statement: Statement) -> list[Statement]:
        """Bind a name to a value. Constants and immutable names are propagated instead."""
        is_fixed = type(value) is ir.Const or (type(value) is Scalar and not value.mutable)
        self.values[key] = value if is_fixed else name
        return [] if is_fixed else [ir.Let(name, value, line=statement.line)]

    def body(self, body: Body) -> list[Statement]:
        stored_here = {statement.pointer for statement in body if type(statement) is ir.Store}
        once: set[Pointer] = set()
        result: list[Statement] = []
        for statement in body:
            match statement:
                case ir.Alloc(pointer) if pointer in self.chosen:
                    if self.stores[pointer] == 1 and pointer in stored_here:
                        once.add(pointer)
                        continue
                    self.values[pointer] = name = Scalar(pointer.dtype, mutable=True)
                    zero = pointer.dtype.type(0) if isinstance(pointer.dtype, np.dtype) else None
                    result.append(ir.Let(name, ir.Const(zero)))
                case ir.Store(pointer, _, value) if pointer in once:
                    result += self.named(pointer, Scalar(pointer.dtype), self.expr(value), statement)
                case ir.Store(pointer, _, value) if pointer in self.chosen:
                    variable = self.values[pointer]
                    assert isinstance(variable, Scalar)
                    result.append(ir.Assign(variable, self.expr(value), line=statement.line))
                case ir.Let(name, value) if not name.mutable:
                    result += self.named(name, name, self.expr(value), statement)
                case _:
                    result.append(walks.changed(statement, self.expr, self.body))
        return result


def keep_in_registers(function: Procedure) -> Procedure:
    return dataclasses.replace(function, body=_ToRegisters(function).body(function.body))
