"""The CPU target: one C function for the whole program, which shares large steps out to threads."""

from collections.abc import Iterable, Iterator

from flatgrad.ad.compiler import products
from flatgrad.ad.compiler.emit import TASK, Emitter
from flatgrad.ad.compiler.kernels import Nest
from flatgrad.ad.compiler.memory import Planner
from flatgrad.ad.compiler.program import WORLD, Call, Kernel, Map, Product, Program, Step, walk
from flatgrad.ad.compiler.text import Source, braced

_THREADS_FROM = 400_000  # operations from which a step is worth sharing out
_CHUNKS = 32  # per kernel


def _outside_maps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in () if isinstance(step, Map) else step.blocks:
            yield from _outside_maps(block.steps)


class CpuCode(Emitter):
    """The C of a program. ``entry`` names its function, and ``calls`` numbers what it calls back on the host."""

    def __init__(self, program: Program, vector_bytes: int) -> None:
        super().__init__(Source("cpu.h", "base.h", "context.h"))
        self.calls: list[Call] = []
        self._vector_bytes = vector_bytes
        self._shareable = set(_outside_maps(program.body.steps))
        self.blas = {step for step in self._shareable if isinstance(step, Product) and products.wants_blas(step)}
        if self.blas:  # its threads spin while idle, and would starve ours
            self._shareable.clear()
        plan = Planner().plan(program.body)
        self.arena_size = plan.size
        self.entry = self.source.function("int", "program", TASK, self.task(program.body, plan, program.parameters))

    def _is_shared(self, step: Step) -> bool:
        return step in self._shareable and step.work >= _THREADS_FROM

    def kernel(self, kernel: Kernel) -> list[str]:
        if WORLD in kernel.writes or not self._is_shared(kernel):
            return super().kernel(kernel)
        body = self.body(kernel)
        if body.ordered or not body.shape or body.reduced[0]:
            return super().kernel(kernel)
        length = body.shape[0]
        chunk = -(-length // _CHUNKS)
        chunk += -chunk % 64 if len(body.shape) == 1 else 0
        name = self.source.function(
            "FG_KERNEL void", "kernel", [*body.parameters(), "i64 begin", "i64 end"], Nest(body, split=True).lines()
        )
        pointers = "".join(f"(void *)parameters[{i}], " for i in range(len(body.pointers)))
        lines = [f"i64 begin = member * {chunk}, end = begin + {chunk};"]
        lines += [f"{name}({pointers}begin, end < {length} ? end : {length});", "return 0;"]
        task = self.source.function("FG_KERNEL int", "chunk", TASK, lines)
        return braced("", [self.table(self.arguments(body)), f"FG_MAP({task}, table, 0, 0, {-(-length // chunk)}, 1);"])

    def product(self, product: Product) -> list[str]:
        if product in self.blas:
            return self.stacked(product, "FG_KERNEL", products.by_blas(product, self.source), context=True)
        return self.stacked(product, "FG_PRODUCT", products.in_registers(product, self.source, self._vector_bytes))

    def map(self, step: Map) -> list[str]:
        name, parameters = self.member_function(step)
        calls_host = any(isinstance(inner, Call) and inner.routine is None for inner in walk([step]))
        arena = f"arena + {self._plan.offsets[step]}, {self._plan.members[step].size}"
        run = f"FG_MAP({name}, table, {arena}, {step.size}, {int(self._is_shared(step) and not calls_host)});"
        return braced("", [self.table(map(self.name, parameters)), run])

    def host(self, call: Call) -> list[str]:
        self.calls.append(call)
        table = self.table(map(self.address, call.operands + call.results))
        return braced("", [table, f"FG_TRY(context->host(context, {len(self.calls) - 1}, table));"])
