"""What C and CUDA C have in common."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import (
    Body,
    Builtin,
    Expr,
    Handle,
    LoopKind,
    Pointer,
    Procedure,
    Scalar,
    Statement,
    Style,
)
from flatgrad.ad.compiler.kernels.program import CallStep, ProductStep
from flatgrad.ad.compiler.render.text import Source, braced, c_literal, c_type
from flatgrad.ad.primitives.elementwise import cast

TASK = ("fg_context *context", "char **parameters", "char *arena", "i64 batch_element")
_OPAQUE = {Handle.TAPE_VIEW: "tape_view", Handle.TAPE: "fg_tape", Handle.MARK: "fg_mark", Handle.BYTE: "char"}
_BUILTINS = {
    Builtin.WITHIN: "fg_within({0}, {1})",
    Builtin.LENGTH: "{0}.length",
    Builtin.ELEMENT: "{1} < {0}.length ? {0}.start + {1} * {0}.stride : (char *){2}",
    Builtin.RECORD: "{0}.start + {1}",
    Builtin.TAPE_VIEW: "fg_tape_view({3} ? {0}.start + {1} : 0, {2}, {3})",
    Builtin.NEW_TAPE: "{{0, 0, -1}}",
    Builtin.MARK: "FG_MARK()",
    Builtin.ARGUMENT: "parameters[{0}]",
    Builtin.LANE: "threadIdx.x % {0}",
    Builtin.THREAD_GROUP: "threadIdx.x / {0}",
    Builtin.FROM_LANE: "fg_from_lane({0}, {1}, {2})",
    Builtin.LARGEST: "fg_largest({0})",
    Builtin.SHARED_MEMORY: "fg_shared_memory<{0}>() + {1}",
    Builtin.INTERLEAVE: "FG_INTERLEAVE();",
    Builtin.SPREAD: "fg_spread<{0}>({1}, {2});",
    Builtin.COLLECT: "fg_collect<{0}>({1}, {2}, {3});",
    Builtin.GROW: "if ({2} > {0}.capacity) FG_GROW({0}, {1}, {2}, {3});",
    Builtin.RELEASE: "FG_RELEASE({0});",
    Builtin.PREFETCH: "FG_PREFETCH((char *){0} + {1}.stride * {2}, {3});",
    Builtin.POLL: "FG_POLL({0});",
    Builtin.BARRIER: "FG_BARRIER({0});",
}
_HINTS = {LoopKind.SERIAL: "", LoopKind.UNROLLED: "FG_UNROLL ", LoopKind.LANES: "FG_SIMD "}


def spelled(dtype: ir.Type) -> str:
    return _OPAQUE[dtype] if isinstance(dtype, Handle) else c_type(dtype)


def of_value(dtype: ir.Type) -> str:
    return "flag" if dtype == ir.BOOL else spelled(dtype)


def table(addresses: Iterable[str]) -> str:
    return f"char *table[] = {{{', '.join(f'(char *)({address})' for address in addresses) or 0}}};"


class Renderer:
    """Writes functions into ``source``. Names are numbered in each function, so that equal ones have equal text."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.names: dict[Scalar | Pointer, str] = {}
        self._functions: dict[Procedure, str] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer, self.names = self.names, {}
        yield
        self.names = outer

    def name(self, thing: Scalar | Pointer) -> str:
        return self.names.setdefault(thing, f"{'p' if type(thing) is Pointer else 't'}{len(self.names)}")

    def operand(self, expr: Expr) -> str:
        """Text that has the expression's type, and can stand anywhere."""
        text = self.expr(expr)
        if isinstance(expr, Scalar | ir.Load) or (not isinstance(expr.dtype, np.dtype) and type(expr) is ir.Const):
            return text
        is_number = isinstance(expr.dtype, np.dtype) and expr.dtype.kind != "c" and type(expr) is not ir.Affine
        return f"(({of_value(expr.dtype)})({text}))" if is_number else f"({text})"

    def expr(self, expr: Expr) -> str:
        match expr:
            case Scalar():
                return self.name(expr)
            case ir.Const(value):
                return c_literal(value)
            case ir.Load(pointer, index):
                return f"{self.name(pointer)}[{self.expr(index)}]"
            case ir.Address(pointer, index):
                return self.name(pointer) + ("" if ir.known(index) == 0 else f" + ({self.expr(index)})")
            case ir.Affine(terms, offset):
                pieces = [self.operand(term) + (f" * {factor}" if factor != 1 else "") for term, factor in terms]
                return " + ".join([*pieces, *([str(offset)] if offset else [])])
            case ir.Apply(Builtin() as operator, args):
                return self.builtin(operator, args)
        assert isinstance(expr, ir.Apply) and not isinstance(expr.operator, Builtin)
        dtypes, options = [arg.dtype for arg in expr.args], {"dtype": expr.dtype} if expr.operator is cast else {}
        text = expr.operator.code(list(map(self.operand, expr.args)), dtypes, **options)  # type: ignore[arg-type]
        assert text is not None
        if expr.operator.calls_header(dtypes[-1]):
            self.source.include_arithmetic(dtypes[-1])
        return text

    def builtin(self, operator: Builtin, args: Sequence[Expr]) -> str:
        return _BUILTINS[operator].format(
            *(self.expr(arg) if type(arg) is ir.Const and arg.dtype == ir.INT else self.operand(arg) for arg in args)
        )

    def body(self, body: Body) -> list[str]:
        return [line for statement in body for line in self.statement(statement)]

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case ir.Let(name, value):
                return [f"{of_value(name.dtype)} {self.name(name)} = {self.initial(value)};"]
            case ir.Assign(name, value):
                return [f"{self.name(name)} = {self.initial(value)};"]
            case ir.Alloc():
                return [self.array(statement)]
            case ir.Point(pointer, address):
                return [self.point(pointer, self.expr(address))]
            case ir.Store(pointer, index, value, atomic):
                place = f"{self.name(pointer)}[{self.expr(index)}]"
                return [
                    f"fg_atomic_{atomic.name}(&{place}, {self.operand(value)});"
                    if atomic
                    else f"{place} = {self.operand(value)};"
                ]
            case ir.Rotate(pointers):
                names = list(map(self.name, pointers))
                moves = " ".join(f"{a} = {b};" for a, b in zip(names, [*names[1:], "first"], strict=True))
                return [f"{{ {spelled(pointers[0].dtype)} *first = {names[0]}; {moves} }}"]
            case ir.Restore(pointers, homes, size):
                call = f"fg_restore({len(homes)}, table, {size} * sizeof *{self.name(homes[0])});"
                resets = [
                    f"{self.name(pointer)} = {self.name(home)};" for pointer, home in zip(pointers, homes, strict=True)
                ]
                return braced("", [table(map(self.name, [*pointers, *homes])), call, *resets])
            case ir.For(kind=kind) if kind in _HINTS:
                counter, sums = self.name(statement.counter), ", ".join(map(self.name, statement.sums))
                hint = f"FG_SIMD_SUMS({sums}) " if sums else _HINTS[kind]
                ends = f"{counter} = {self.expr(statement.start)}; {counter} < {self.bound(statement.stop)}"
                return braced(f"{hint}for (i64 {ends}; {counter}++)", self.body(statement.body))
            case ir.For():
                return self.parallel(statement)
            case ir.While(condition, body):
                return braced(f"while ({self.expr(condition)})", self.body(body))
            case ir.If(condition, then, otherwise):
                lines = braced(f"if ({self.expr(condition)})", self.body(then))
                return lines + (braced("else", self.body(otherwise)) if otherwise else [])
            case ir.Fail(check, position, values):
                fields = [f"check = {check}", f"position = {self.expr(position)}"]
                for i, value in enumerate(values):
                    fields.append(
                        f"values[{i}].{'real' if spelled(value.dtype)[0] == 'f' else 'integer'} = {self.operand(value)}"
                    )
                return [f"{''.join(f'context->report.{field}; ' for field in fields)}return FG_CHECK;"]
        assert isinstance(statement, ir.Invoke)
        return self.call(statement)

    def task(self, body: Body) -> list[str]:
        """The whole body of a function whose parameters are ``TASK``."""
        return self.body(body)

    def array(self, array: ir.Alloc) -> str:
        pointer, size, shared = array.pointer, array.size, array.shared
        aligned = "FG_ALIGNED " * (shared or size * getattr(pointer.dtype, "itemsize", 0) >= 32)
        return f"{'__shared__ ' * shared}{aligned}{spelled(pointer.dtype)} {self.name(pointer)}[{size}];"

    def initial(self, value: Expr) -> str:
        """An initialiser. A type that C only copies, such as float16, has no literal except zero."""
        is_moved = type(value) is ir.Const and isinstance(value.dtype, np.dtype) and value.dtype.char in "eEgG"
        return "{0}" if is_moved else self.expr(value)

    def bound(self, expr: Expr) -> str:
        return self.expr(expr) if type(expr) is ir.Const else self.operand(expr)

    def point(self, pointer: Pointer, address: str) -> str:
        return f"{spelled(pointer.dtype)} *{self.name(pointer)} = ({spelled(pointer.dtype)} *)({address});"

    def call(self, call: ir.Invoke) -> list[str]:
        callee, args = call.callee, list(map(self.expr, call.args))
        match callee:
            case Builtin():
                return [self.builtin(callee, call.args)]
            case Procedure(may_fail=True):
                return [f"FG_TRY({self.function(callee)}({', '.join(['context', *args])}));"]
            case Procedure():
                return [f"{self.function(callee)}({', '.join(args)});"]
            case ir.Library(name, ProductStep() as product):
                return [self.product(name, product, args)]
        assert isinstance(callee.step, CallStep)
        return self.routine(callee.step, args)

    def routine(self, call: CallStep, arrays: list[str]) -> list[str]:
        assert call.routine is not None
        header, name, dtype, integers, scratch, *_ = call.routine
        if scratch:
            arrays[-1] = f"fg_scratch({arrays[-1]})"
        return [f"fg_{name}_{self.source.include(header, dtype)}({', '.join([*arrays, *map(str, integers)])});"]

    def parameters(self, function: Procedure) -> list[str]:
        restrict = "" if function.is_cooperative else "restrict "  # which would let a load move across a barrier
        return [
            f"{of_value(p.dtype)} {self.name(p)}"
            if isinstance(p, Scalar)
            else f"{'' if p in function.written else 'const '}{spelled(p.dtype)} *{restrict}{self.name(p)}"
            for p in function.parameters
        ]

    def function(self, function: Procedure) -> str:
        if function not in self._functions:
            with self.scope():
                parameters = [TASK[0]] * function.may_fail + self.parameters(function)
                lines = self.body(function.body) + ["return 0;"] * function.may_fail
            qualifier = "FG_INLINE" if function.style is Style.INLINE else "FG_VECTORISED"
            prefix = f"{qualifier} {'int' if function.may_fail else 'void'}"
            self._functions[function] = self.source.function(prefix, "kernel", parameters, lines)
        return self._functions[function]

    def batch_element(self, loop: ir.For, qualifier: str = "FG_KERNEL") -> tuple[str, str]:
        """The function that runs one iteration of a parallel loop, and the table of addresses that it needs."""
        own = walks.defined(loop)
        outer = [name for name in walks.free(loop.body) if name not in own]
        pointers = [name for name in outer if isinstance(name, Pointer)]
        assert len(pointers) == len(outer)
        with self.scope():
            self.names.update(zip(own, ("batch_element", "arena"), strict=False))
            lines = [self.point(pointer, f"parameters[{i}]") for i, pointer in enumerate(pointers)]
            lines += [*self.task(loop.body), "return 0;"]
        return self.source.function(f"{qualifier} int", "batch_element", TASK, lines), table(map(self.name, pointers))

    def product_function(self, qualifier: str, product: ProductStep, lines: list[str], context: bool = False) -> str:
        t = c_type(product.c.dtype)
        parameters = [TASK[0]] * context + [f"const {t} *a", f"const {t} *b", f"{t} *restrict c"]
        return self.source.function(f"{qualifier} void", "product", parameters, lines)

    def product(self, name: str, product: ProductStep, arrays: list[str]) -> str:
        raise NotImplementedError

    def parallel(self, loop: ir.For) -> list[str]:
        raise NotImplementedError
