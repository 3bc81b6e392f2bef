"""C for the CPU's runtime."""

import numpy as np

from flatgrad.ad.compiler.cpu.parts import PartsRenderer
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, LoopKind, Procedure
from flatgrad.ad.compiler.kernels.program import ProductStep
from flatgrad.ad.compiler.render import products
from flatgrad.ad.compiler.render.c import TASK, table
from flatgrad.ad.compiler.render.text import Source, braced
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.primitives.elementwise import Elementwise, cast

_LONG_LOOP, _INTERLEAVED = 24, 4  # statements; the widest stride that has shuffles
_OWN_CODE = 20  # shapes of product that get code of their own, which takes GCC 50 ms each
_HEAVY = 2**22  # multiplications from which any product does


def _wide_strides(loop: ir.Statement) -> dict[tuple[ir.Expr, int], None]:
    """The large-stride index terms of a long SIMD loop. GCC gathers such elements if the stride is hidden from it, but
    gives up vectorising the loop if it knows the stride."""
    if not isinstance(loop, ir.For) or loop.kind is not LoopKind.LANES or len(loop.body) < _LONG_LOOP:
        return {}
    named = [s.name for s in loop.body if isinstance(s, ir.Let) and (loop.counter, 1) in getattr(s.value, "terms", ())]
    reads = [
        x for s in walks.statements(loop.body) for x in walks.parts(walks.expressions(s)) if isinstance(x, ir.Load)
    ]
    terms = (term for read in reads for term in getattr(read.index, "terms", ()))
    return {term: None for term in terms if term[0] in (loop.counter, *named) and abs(term[1]) > _INTERLEAVED}


class CpuRenderer(PartsRenderer):
    """``entry`` names the program's function. With ``lines``, the code stores the number of the user's current line at
    ``fg_position`` for the profiler, and the lines are numbered in that dict."""

    def __init__(self, main: Procedure, vector_bytes: int, lines: dict[SourceLine | None, int] | None = None) -> None:
        super().__init__(Source("cpu.h", "base.h", "context.h", *["profile.h"] * (lines is not None)))
        self.vector_bytes, self.lines, self._is_in_lanes = vector_bytes, lines, False
        self._has_vectors, self._hidden = False, dict[tuple[ir.Expr, int], None]()
        self._shapes: dict[products.Matrices, int] = {}
        self.names[main.parameters[0]] = "arena"
        body = [*["FG_BEGIN();"] * (lines is not None), *self.task(main.body), *["FG_END();"] * (lines is not None)]
        self.entry = self.source.function("int", "program", TASK, [*body, "return 0;"])

    def body(self, body: Body) -> list[str]:
        if self.lines is None or self._is_in_lanes:
            return super().body(body)
        text, last = [], None
        for statement in body:
            if statement.line and statement.line != last:
                text.append(f"FG_AT({self.lines.setdefault(statement.line, len(self.lines))});")
            self._is_in_lanes = getattr(statement, "kind", None) is LoopKind.LANES
            text += self.statement(statement)
            self._is_in_lanes, last = (
                False,
                None if isinstance(statement, ir.For | ir.While | ir.If) else statement.line or last,
            )
        return text

    def statement(self, statement: ir.Statement) -> list[str]:
        outer = self._has_vectors
        self._has_vectors |= getattr(statement, "kind", None) is LoopKind.LANES
        known, self._hidden = self._hidden, {**self._hidden, **_wide_strides(statement)}
        text, self._has_vectors = super().statement(statement), outer
        new, self._hidden = sorted({abs(n) for _, n in self._hidden.keys() - known.keys()}), known
        return braced("", [*(f"i64 stride{n} = fg_opaque({n});" for n in new), *text]) if new else text

    def expr(self, expr: ir.Expr) -> str:
        is_cast = isinstance(expr, ir.Apply) and expr.operator is cast and expr.args[0].dtype == ir.INT
        if is_cast and self._has_vectors and expr.dtype == np.dtype(np.float64):
            return f"fg_from_i64({self.expr(walks.operands(expr)[0])})"
        index = expr.index if isinstance(expr, ir.Load) and self._hidden else None
        if type(index) is ir.Affine and (hidden := [term for term in index.terms if term in self._hidden]):
            rest = ir.affine(*(term for term in index.terms if term not in hidden), offset=index.offset)
            steps = "".join(f" {'-+'[n > 0]} {self.expr(counter)} * stride{abs(n)}" for counter, n in hidden)
            return f"{self.name(expr.pointer)}[{self.expr(rest)}{steps}]"  # type: ignore[union-attr]
        text = super().expr(expr)
        if isinstance(expr, ir.Apply) and isinstance(expr.operator, Elementwise) and not self._has_vectors:
            has_own = getattr(expr.args[-1].dtype, "kind", "?") in expr.operator.scalar
            return f"fg_scalar_{text[3:]}" if has_own and text.startswith("fg_") else text
        return text

    def function(self, function: Procedure) -> str:
        lines, self.lines = self.lines, None
        name = super().function(function)
        self.lines = lines
        return name

    def call(self, call: ir.Invoke) -> list[str]:
        if call.callee is not Builtin.HOST:
            return super().call(call)
        number, *addresses = map(self.expr, call.args)
        return braced("", [table(addresses), f"FG_TRY(context->host(context, {number}, table));"])

    def product(self, name: str, product: ProductStep, arrays: list[str]) -> str:
        if name == "blas":
            function = self.product_function("FG_KERNEL", product, products.by_blas(product, self.source), context=True)
            return f"{function}(context, {', '.join(arrays)});"
        shape = products.Matrices.of(product)
        is_special = self._shapes.setdefault(shape, len(self._shapes)) < _OWN_CODE or product.work >= _HEAVY
        lines = (products.in_registers if is_special else products.in_shared_code)(
            product, self.source, self.vector_bytes
        )
        return f"{self.product_function('FG_PRODUCT', product, lines)}({', '.join(arrays)});"

    def parallel(self, loop: ir.For) -> list[str]:
        name, addresses = self.batch_element(loop, "FG_VECTORISED" if loop.has_vectors else "FG_KERNEL")
        arena = f"{self.expr(loop.scratch.address)}, {loop.scratch.size}" if loop.scratch else "0, 0"
        run = f"FG_MAP({name}, table, {arena}, {self.expr(loop.stop)}, {int(loop.kind is LoopKind.THREADS)});"
        return braced("", [addresses, run])
