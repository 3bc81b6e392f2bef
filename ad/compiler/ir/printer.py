"""The IR as text for people and tests."""

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Expr, Pointer, Procedure, Scalar, Statement, Type

_INFIX = {"add": "+", "accumulate": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "greater": ">"}
_INFIX |= {"less_equal": "<=", "greater_equal": ">=", "equal": "==", "bitwise_and": "&", "bitwise_or": "|"}


def _type(dtype: Type) -> str:
    return dtype.value if isinstance(dtype, ir.Handle) else f"{dtype.kind}{8 * dtype.itemsize}"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.counts: dict[str, int] = {}
        self.functions: list[Procedure] = []

    def name(self, thing: Scalar | Pointer | Procedure, stem: str = "") -> str:
        if thing not in self.names:
            stem = stem or ("p" if isinstance(thing, Pointer) else "kernel" if isinstance(thing, Procedure) else "t")
            self.counts[stem] = self.counts.get(stem, -1) + 1
            self.names[thing] = f"{stem}{self.counts[stem]}"
            self.functions += [thing] if isinstance(thing, Procedure) else []
        return self.names[thing]

    def listed(self, exprs: object) -> str:
        return ", ".join(map(self.expr, exprs))  # type: ignore[call-overload]

    def operand(self, expr: Expr) -> str:
        is_infix = isinstance(expr, ir.Affine) or (isinstance(expr, ir.Apply) and expr.operator.name in _INFIX)
        return f"({self.expr(expr)})" if is_infix else self.expr(expr)

    def expr(self, expr: Expr) -> str:
        match expr:
            case ir.Const(value):
                return "empty" if value is None else str(np.asarray(value))
            case ir.Affine(terms, offset):
                pieces = [self.operand(term) + (f" * {factor}" if factor != 1 else "") for term, factor in terms]
                return " + ".join([*pieces, *([str(offset)] if offset else [])]).replace("+ -", "- ")
            case ir.Load(pointer, index):
                return f"{self.name(pointer)}[{self.expr(index)}]"
            case ir.Address(pointer, index):
                return self.name(pointer) if ir.known(index) == 0 else f"&{self.name(pointer)}[{self.expr(index)}]"
            case ir.Apply(operator, args) if operator.name in _INFIX:
                return f" {_INFIX[operator.name]} ".join(map(self.operand, args))
            case ir.Apply(operator, args):
                return f"{operator.name.lower()}({self.listed(args)})"
        return self.name(expr)

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case ir.Let(name, value):
                text, label = self.expr(value), f"var {self.name(name, 'v')}" if name.mutable else self.name(name)
                return [f"{label}: {_type(name.dtype)} = {text}"]
            case ir.Assign(name, value):
                return [f"{self.name(name)} = {self.expr(value)}"]
            case ir.Alloc(pointer, size, shared):
                return [f"{self.name(pointer)} = {'shared' if shared else 'alloc'} {_type(pointer.dtype)}[{size}]"]
            case ir.Point(pointer, address):
                return [f"{self.name(pointer)}: *{_type(pointer.dtype)} = {self.expr(address)}"]
            case ir.Rotate(pointers) | ir.Restore(pointers):
                return [f"{type(statement).__name__.lower()} {', '.join(map(self.name, pointers))}"]
            case ir.Store(pointer, index, value, atomic):
                how = f"atomic {atomic.name}=" if atomic else "="
                return [f"{self.name(pointer)}[{self.expr(index)}] {how} {self.expr(value)}"]
            case ir.For(counter, start, stop, body, kind):
                sums = f" summing {self.listed(statement.sums)}" if statement.sums else ""
                head = (
                    f"for {self.name(counter, 'i')} in {self.operand(start)}..{self.operand(stop)} {kind.value}{sums}:"
                )
                return [head, *self.body(body)]
            case ir.While(condition, body):
                return [f"while {self.expr(condition)}:", *self.body(body)]
            case ir.If(condition, then, otherwise):
                lines = [f"if {self.expr(condition)}:", *self.body(then)]
                return lines + (["else:", *self.body(otherwise)] if otherwise else [])
            case ir.Fail(check, _, values):
                return [f"fail {check}({self.listed(values)})"]
            case ir.Invoke(callee, args):
                label = self.name(callee) if isinstance(callee, Procedure) else callee.name.lower()
                return [f"{label}({self.listed(args)})"]
        raise TypeError(statement)

    def body(self, body: Body) -> list[str]:
        return [f"  {line}" for statement in body for line in self.statement(statement)] or ["  pass"]

    def function(self, function: Procedure) -> list[str]:
        parameters = (f"{self.name(p)}: {'*' * isinstance(p, Pointer)}{_type(p.dtype)}" for p in function.parameters)
        return [f"{self.name(function)}({', '.join(parameters)}):", *self.body(function.body)]


def printed(function: Procedure) -> str:
    """The function, followed by those that it calls."""
    printer = _Printer()
    printer.names[function] = "main"
    lines = printer.function(function)
    for called in printer.functions:
        lines += printer.function(called)
    return "\n".join(lines)
