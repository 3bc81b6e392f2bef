"""Renders the loop IR as CUDA C."""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Builtin, Expr, LoopKind, Procedure
from flatgrad.ad.compiler.kernels.program import ProductStep
from flatgrad.ad.compiler.render import products
from flatgrad.ad.compiler.render.c import Renderer
from flatgrad.ad.compiler.render.text import Source, braced, c_type
from flatgrad.ad.primitives.elementwise import Elementwise

_FAILING = ("fg_run *run", "i64 launch")
_ENTER = ["fg_context own, *context = &own;", "if (!fg_enter(context, run, launch)) return;"]

# Round as the CPU does, with no fused multiply-adds. CuPy adds -ftz=true.
OPTIONS = ("--fmad=false",)
_OVERFLOWING = {"add", "subtract", "multiply", "negative", "square", "absolute"}


def may_overflow(operator: Elementwise | Builtin, dtype: ir.Type) -> bool:
    return operator.name in _OVERFLOWING and isinstance(dtype, np.dtype) and dtype.kind in "iu"


def wrapping(primitive: Elementwise, operands: Sequence[str], dtype: np.dtype) -> str:
    """The C for an integer operation that may overflow.

    NumPy's integers wrap around, but NVRTC assumes that signed ones never do. So it is computed in an unsigned type
    that is too wide for C to promote to int.
    """
    wide = np.dtype(f"u{max(dtype.itemsize, 4)}")
    unsigned = [f"(({c_type(wide)}){operand})" for operand in operands]
    if primitive.name == "absolute":
        return f"({c_type(dtype)})({operands[0]} < 0 ? -{unsigned[0]} : {unsigned[0]})"
    return f"({c_type(dtype)})({primitive.code(unsigned, [wide] * len(operands))})"


class CudaRenderer(Renderer):
    def __init__(self) -> None:
        super().__init__(Source("cuda.h", "base.h", "device.h", "groups.h", "heap.h"))
        self._position: str | None = None  # in a kernel's own body: the index that orders its failures

    def launched(self, function: Procedure) -> str:
        """Render a kernel. One that may fail takes the run record and the launch number as its first parameters."""
        with self.scope():
            parameters = [*_FAILING * function.may_fail, *self.parameters(function)]
            self._position = "0"
            lines = _ENTER * function.may_fail + self.body(function.body)
            self._position = None
        bounds = f" __launch_bounds__({function.block})" if function.block else ""
        return self.source.function(f"FG_GLOBAL void{bounds}", "launch", parameters, lines)

    def expr(self, expr: Expr) -> str:
        if isinstance(expr, ir.Apply) and may_overflow(expr.operator, expr.dtype):
            return wrapping(expr.operator, list(map(self.operand, expr.args)), expr.dtype)  # type: ignore[arg-type]
        return super().expr(expr)

    def function(self, function: Procedure) -> str:
        outer, self._position = self._position, None
        name = super().function(function)
        self._position = outer
        return name

    def call(self, call: ir.Invoke) -> list[str]:
        args = list(map(self.expr, call.args))
        if isinstance(call.callee, Procedure) and call.callee.may_fail and self._position:
            made = f"{self.function(call.callee)}({', '.join(['context', *args])})"
            return [f"if (int status = {made}) return fg_fail(context, status, launch, {self._position});"]
        if call.callee is not Builtin.DEFER:
            return super().call(call)
        parts = list(zip(args[1::2], args[2::2], strict=True))
        lines = [f"char *entry = fg_defer(context, {args[0]}, {' + '.join(args[2::2]) or 0});"]
        lines += ["if (!entry) return FG_MEMORY;"]
        return braced(
            "",
            lines + [f"fg_copy(context, entry, (char *)({start}), {size}), entry += {size};" for start, size in parts],
        )

    def product(self, name: str, product: ProductStep, arrays: list[str]) -> str:
        p = products.Matrices.of(product)
        lines = braced(
            f"for (i64 i = 0; i < {p.m}; i++) for (i64 j = 0; j < {p.n}; j++)", products.one_element(product)
        )
        return f"{self.product_function('FG_INLINE', product, lines)}({', '.join(arrays)});"

    def parallel(self, loop: ir.For) -> list[str]:
        at, stop, width = self.name(loop.counter), self.expr(loop.stop), loop.width
        if loop.kind is LoopKind.BLOCK:
            return braced(
                f"for (i64 {at} = threadIdx.x % {width}; {at} < {stop}; {at} += {width})", self.body(loop.body)
            )
        if loop.kind is LoopKind.GRID:
            self._position = at
            head = f"for (i64 {at} = FG_THREAD / {width}; {at} < {stop}; {at} += FG_THREADS / {width})"
            return braced(head, self.body(loop.body))
        assert loop.scratch is not None
        outer, self._position = self._position, None
        name, addresses = self.batch_element(loop, "FG_INLINE" if outer else "FG_KERNEL")
        self._position, arena = outer, self.expr(loop.scratch.address)
        if loop.kind is LoopKind.BATCH and not outer:
            run = f"if (int status = {name}(context, table, {arena}, {at})) return fg_blame(context, status, {at});"
            return braced("", [addresses, f"for (i64 {at} = 0; {at} < {stop}; {at}++) {run}"])
        # In a kernel's own body, a BATCH loop stands for a ``Sequential``, whose errors report no batch index.
        status = f"fg_blame(context, status, {at})" if loop.kind is LoopKind.THREADS else "status"
        start = f"context->width = {loop.group_size}; i64 group = FG_THREAD / {loop.group_size};"
        run = f"if (int status = {name}(context, table, {arena} + group * {loop.scratch.size}, {at}))"
        head = f"for (i64 {at} = group; group < {width} && {at} < {stop}; {at} += {width})"
        return [addresses, start, f"{head} {run} return fg_fail(context, {status}, launch, {at});"]
