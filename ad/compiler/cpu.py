"""The CPU target: one C function for the whole program, which shares large steps out to threads."""

from collections.abc import Iterable, Iterator

from flatgrad.ad.compiler import operations, products
from flatgrad.ad.compiler.emit import TASK, Emitter
from flatgrad.ad.compiler.kernels import Nest
from flatgrad.ad.compiler.memory import Planner
from flatgrad.ad.compiler.program import (
    WORLD,
    Block,
    CallStep,
    Kernel,
    MapStep,
    Part,
    ProductStep,
    Program,
    Step,
    View,
    walk,
)
from flatgrad.ad.compiler.text import Source, braced
from flatgrad.ad.core import ArrayType

_THREADS_FROM = 400_000  # operations from which a step is worth sharing out
_SHARED_PRODUCT = 2**19  # the same in multiplications, which are much quicker
_ROWS, _COLUMNS = 96, 32  # the fewest per part of a product
_CHUNKS = 32  # per kernel


def _outside_maps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in () if isinstance(step, MapStep) else step.blocks:
            yield from _outside_maps(block.steps)


def _split_products(block: Block) -> None:
    """Turn each large product into a map over parts of its result, and a product for the rest."""
    steps: list[Step] = []
    for step in block.steps:
        for inner in () if isinstance(step, MapStep) else step.blocks:
            _split_products(inner)
        steps += _parts(step) if isinstance(step, ProductStep) and step.work >= _SHARED_PRODUCT else [step]
    block.steps = steps


def _parts(product: ProductStep) -> list[Step]:
    a, b, c = product.a, product.b, product.c
    if len(c.shape) > 2:
        return [_over_stack([a, b, c], product.add)]
    # Parts side by side each pack only their own columns of b.
    by_columns = c.shape[1] >= 2 * _COLUMNS and c.shape[0] < 8 * c.shape[1] and not _strides_far(a)
    if by_columns or c.shape[0] < 2 * _ROWS:
        a, b, c = (view.select([1, 0]) for view in (b, a, c))
    length, least = c.shape[0], _COLUMNS if c is not product.c else _ROWS
    if length < 2 * least:
        return [product]
    count = 2 ** min((length // least).bit_length() - 1, (product.work // _SHARED_PRODUCT).bit_length(), 4)
    rows = length // count if length % (8 * count) == 0 else length // count // 16 * 16
    count = length // rows
    stacks = [View(v.buffer, (count, rows, v.shape[1]), (rows * v.strides[0], *v.strides), v.offset) for v in (a, c)]
    rest = [view.slice([range(count * rows, length), range(view.shape[1])]) for view in (a, c)]
    whole = _over_stack([stacks[0], b.broadcast((count, *b.shape)), stacks[1]], product.add)
    return [whole, ProductStep(rest[0], b, rest[1], product.add)] if rest[1].size else [whole]


def _over_stack(views: list[View], add: bool) -> MapStep:
    a, b, c = (Part(view.member(), view) for view in views)
    body = Block([ProductStep(a.element, b.element, c.element, add)])
    if len(a.element.shape) == 2 and a.whole.strides[0] and _strides_far(a.element):
        near = View.new(ArrayType(a.element.shape[::-1], a.element.dtype)).select([1, 0])
        body = Block([operations.copy(a.element, near), ProductStep(near, b.element, c.element, add)], [near.buffer])
    return MapStep(c.whole.shape[0], body, [a, b], [c])


def _strides_far(a: View) -> bool:
    """Whether a is a transposed matrix whose columns lie so far apart that they evict each other from the cache."""
    return a.strides[0] == 1 and a.strides[1] * a.dtype.itemsize >= 1024 and a.shape[1] >= 64


class CpuCode(Emitter):
    """The C of a program. ``entry`` names its function, and ``calls`` numbers what it calls back on the host."""

    def __init__(self, program: Program, vector_bytes: int) -> None:
        super().__init__(Source("cpu.h", "base.h", "context.h"))
        self.calls: list[CallStep] = []
        self._vector_bytes = vector_bytes
        found = [step for step in _outside_maps(program.body.steps) if isinstance(step, ProductStep)]
        self.blas: set[Step] = set()
        self._shareable: set[Step] = set()
        if any(products.wants_blas(step, products.BLAS_FROM) for step in found):
            # Its threads spin while idle, and would starve ours.
            self.blas.update(step for step in found if products.wants_blas(step, products.BLAS_TOO))
        else:
            _split_products(program.body)
            self._shareable.update(_outside_maps(program.body.steps))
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
            "FG_VECTORISED void", "kernel", [*body.parameters(), "i64 begin", "i64 end"], Nest(body, split=True).lines()
        )
        pointers = "".join(f"(void *)parameters[{i}], " for i in range(len(body.pointers)))
        lines = [f"i64 begin = member * {chunk}, end = begin + {chunk};"]
        lines += [f"{name}({pointers}begin, end < {length} ? end : {length});", "return 0;"]
        task = self.source.function("FG_KERNEL int", "chunk", TASK, lines)
        return braced("", [self.table(self.arguments(body)), f"FG_MAP({task}, table, 0, 0, {-(-length // chunk)}, 1);"])

    def product(self, product: ProductStep) -> list[str]:
        if product in self.blas:
            return self.stacked(product, "FG_KERNEL", products.by_blas(product, self.source), context=True)
        return self.stacked(product, "FG_PRODUCT", products.in_registers(product, self.source, self._vector_bytes))

    def map(self, step: MapStep) -> list[str]:
        name, parameters = self.member_function(step)
        calls_host = any(isinstance(inner, CallStep) and inner.routine is None for inner in walk([step]))
        arena = f"arena + {self._plan.offsets[step]}, {self._plan.members[step].size}"
        run = f"FG_MAP({name}, table, {arena}, {step.size}, {int(self._is_shared(step) and not calls_host)});"
        return braced("", [self.table(map(self.name, parameters)), run])

    def host(self, call: CallStep) -> list[str]:
        self.calls.append(call)
        table = self.table(map(self.address, call.operands + call.results))
        return braced("", [table, f"FG_TRY(context->host(context, {len(self.calls) - 1}, table));"])
