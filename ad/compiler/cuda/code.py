"""The CUDA C of a program, and the launches of each step that the host gives to the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.compiler import products
from flatgrad.ad.compiler.cuda import cublas
from flatgrad.ad.compiler.cuda.partition import Sequential, partition, runs_on_threads
from flatgrad.ad.compiler.emit import TASK, Emitter
from flatgrad.ad.compiler.kernels import Body, is_ordered
from flatgrad.ad.compiler.memory import Offsets, Plan, Planner
from flatgrad.ad.compiler.program import (
    WORLD,
    Block,
    Buffer,
    CallStep,
    Kernel,
    MapStep,
    Op,
    ProductStep,
    Program,
    Step,
    View,
)
from flatgrad.ad.compiler.text import Source, braced, c_literal, c_type
from flatgrad.ad.core import layout

WARP = 32
_MOST_THREADS = 2**18  # about as many as a large card holds at once; each then takes several elements
_MOST_ARENAS = 2**30  # bytes, for the members of a map that run at once
_STACK = 2048  # bytes of locals per thread, which the driver reserves for every thread that the card can hold
_FAILING = ("fg_run *run", "i64 launch")
_ENTER = ["fg_context own, *context = &own;", "if (!fg_enter(context, run, launch)) return;"]

# What only the run knows: its record, the launch's number, the start of the arena, and room for a scatter's ranks.
RUN, NUMBER, ARENA, RANKS = "run", "number", "arena", "ranks"


class Launch(NamedTuple):
    """An argument is an integer, a buffer with an offset in bytes, or one of the names above with an offset."""

    name: str
    threads: int
    arguments: Sequence[int | tuple[Buffer | str, int]]


def _pointer(view: View) -> tuple[Buffer, int]:
    return view.buffer, view.offset * view.dtype.itemsize


def _threads(step: MapStep, room: int) -> int:
    return max(min(step.size, _MOST_THREADS, _MOST_ARENAS // max(room, 1)), 1)


class _Planner(Planner):
    """The blocks that the host steps through have no locals, and each thread of a map has an arena."""

    def inside_map(self, step: MapStep, plan: Plan) -> tuple[Offsets, int]:
        if not runs_on_threads(step):
            return self.place(step.body, plan)
        plan.members[step] = Planner(_STACK).plan(step.body)
        return {step: 0}, plan.members[step].size * _threads(step, plan.members[step].size)


def _indices(flat: str, axes: Sequence[int], shape: Sequence[int]) -> list[str]:
    """Split a flat position over these axes. Division is much quicker in 32 bits."""
    lengths = [shape[axis] for axis in axes]
    flat = f"(u32){flat}" if math.prod(lengths) < 2**31 else flat
    steps = zip(axes, layout.contiguous(lengths), lengths, strict=True)
    return [f"i64 i{axis} = {flat} / {step}{f' % {n}' if axis != axes[0] else ''};" for axis, step, n in steps]


def _each(size: int, lines: Sequence[str], group: int = 1) -> list[str]:
    return braced(f"for (i64 at = FG_THREAD / {group}; at < {size}; at += FG_THREADS / {group})", lines)


class CudaCode(Emitter):
    """``launches`` has the steps that are kernels. ``calls`` numbers those that threads leave to the host."""

    def __init__(self, program: Program) -> None:
        super().__init__(Source("cuda.h", "base.h", "device.h"))
        partition(program.body)
        self.plan = self._plan = _Planner(0).plan(program.body)
        self.launches: dict[Step, list[Launch]] = {}
        self.calls: list[CallStep] = []
        self.ranks_size = 0
        self._add_launches(program.body)

    def _add_launches(self, block: Block) -> None:
        for step in block.steps:
            if isinstance(step, Kernel):
                self.launches[step] = self._grid(step)
            elif isinstance(step, ProductStep) and not cublas.suits(step):
                self.launches[step] = [self._grid_product(step)]
            elif isinstance(step, MapStep) and runs_on_threads(step):
                self.launches[step] = [self._members(step)]
            else:
                for inner in step.blocks:
                    self._add_launches(inner)

    def _global(self, parameters: Sequence[str], lines: Sequence[str]) -> str:
        return self.source.function("FG_GLOBAL void", "launch", parameters, lines)

    # What one thread runs

    def product(self, product: ProductStep) -> list[str]:
        p = products.Matrices.of(product)
        loops = f"for (i64 i = 0; i < {p.m}; i++) for (i64 j = 0; j < {p.n}; j++)"
        return self.stacked(product, "FG_INLINE", braced(loops, products.one_element(product)))

    def map(self, step: MapStep) -> list[str]:
        name, parameters = self.member_function(step)
        run = f"if (int status = {name}(context, table, arena + {self._plan.offsets[step]}, m))"
        loop = f"for (i64 m = 0; m < {step.size}; m++) {run} return fg_blame(context, status, m);"
        return braced("", [self.table(map(self.name, parameters)), loop])

    def host(self, call: CallStep) -> list[str]:
        sizes = [view.size * view.dtype.itemsize for view in call.operands]
        lines = [f"char *entry = fg_defer(context->run, {len(self.calls)}, {sum(sizes)});"]
        lines += ["if (!entry) return FG_MEMORY;"]
        for view, size in zip(call.operands, sizes, strict=True):
            lines.append(f"fg_copy(entry, (char *)({self.address(view)}), {size}), entry += {size};")
        self.calls.append(call)
        return braced("", lines)

    # What the host launches

    def _members(self, step: MapStep) -> Launch:
        name, buffers = self.member_function(step)
        room, pointers = self.plan.members[step].size, [f"p{i}" for i in range(len(buffers))]
        threads = _threads(step, room)
        status = "status" if isinstance(step, Sequential) else "fg_blame(context, status, m)"
        member = f"if (int status = {name}(context, table, arena + FG_THREAD * {room}, m))"
        loop = f"for (i64 m = FG_THREAD; FG_THREAD < {threads} && m < {step.size}; m += {threads})"
        lines = [*_ENTER, self.table(pointers), f"{loop} {member} return fg_fail(context, {status}, launch, m);"]
        kernel = self._global([*_FAILING, "char *arena", *(f"char *{p}" for p in pointers)], lines)
        return Launch(
            kernel, threads, [(RUN, 0), (NUMBER, 0), (ARENA, self.plan.offsets[step]), *((b, 0) for b in buffers)]
        )

    def _grid_product(self, product: ProductStep) -> Launch:
        t, shape, views = c_type(product.c.dtype), product.c.shape, (product.a, product.b, product.c)
        stack = range(len(shape) - 2)
        lines = [*_indices("at", range(len(shape)), shape), f"i64 i = i{len(stack)}, j = i{len(stack) + 1};"]
        for name, view in zip("abc", views, strict=True):
            lines.append(f"{t} *{name} = {name}0{''.join(f' + i{axis} * {view.strides[axis]}' for axis in stack)};")
        lines = _each(product.c.size, lines + products.one_element(product))
        name = self._global([f"{t} *restrict {name}0" for name in "abc"], lines)
        return Launch(name, min(product.c.size, _MOST_THREADS), [_pointer(view) for view in views])

    def _grid(self, kernel: Kernel) -> list[Launch]:
        body, threads = self.body(kernel), min(kernel.size, _MOST_THREADS)
        pointers = [_pointer(View(buffer, (), (), offset)) for buffer, offset in body.pointers.items()]
        element = _indices("at", range(len(body.shape)), body.shape)
        if WORLD in kernel.writes:
            lines = [*element, *map(body.statement, body.ops), "return 0;"]
            check = self.source.function("FG_INLINE int", "check", [TASK[0], "i64 at", *body.parameters()], lines)
            names = "".join(f", a{i}" for i in range(len(pointers)))
            lines = _each(
                kernel.size, [f"if ({check}(context, at{names})) return fg_fail(context, FG_CHECK, launch, at);"]
            )
            name = self._global([*_FAILING, *body.parameters()], _ENTER + lines)
            return [Launch(name, threads, [(RUN, 0), (NUMBER, 0), *pointers])]
        if body.reduces:
            lines, threads = _reduction(body)
            return [Launch(self._global(body.parameters(), lines), threads, pointers)]
        replace = next((op for op in body.ops if op.kind == "store" and is_ordered(op) and not op.code), None)
        if replace is None:
            lines = _each(kernel.size, element + [_statement(body, op) for op in body.ops])
            return [Launch(self._global(body.parameters(), lines), threads, pointers)]
        self.ranks_size = max(self.ranks_size, 8 * replace.view.buffer.size)
        name = self._global(
            [*body.parameters(), "u64 *ranks", "i64 phase"], _each(kernel.size, element + _last_wins(body, replace))
        )
        ranks = (RANKS, 8 * body.pointers[replace.view.buffer])
        return [Launch(name, threads, [*pointers, ranks, phase]) for phase in range(3)]


def _statement(body: Body, op: Op, total: str = "") -> str:
    if op.kind == "store" and op.code and is_ordered(op):
        return f"fg_add_to(&{body.place(op)}, {body.names[op.args[0]]});"
    return body.statement(op, total)


def _last_wins(body: Body, replace: Op) -> list[str]:
    """A scatter in three launches: clear the ranks of its places, find the last writer of each, let that one write."""
    lines = [body.statement(op) for op in body.ops if op.kind != "store"]
    lines.append(f"u64 *rank = ranks + {body.position(replace)};")
    lines.append("if (phase == 0) *rank = 0; else if (phase == 1) atomicMax(rank, (u64)at);")
    stores = [f"{'if (*rank == at) ' * (op is replace)}{body.statement(op)}" for op in body.ops if op.kind == "store"]
    return lines + braced("else", stores)


def _reduction(body: Body) -> tuple[list[str], int]:
    """A thread for each result or, where that would leave the card idle or its reads scattered, a warp."""
    kept, reduced = ([axis for axis, flag in enumerate(body.reduced) if flag == which] for which in (False, True))
    results, count = (math.prod(body.shape[axis] for axis in axes) for axes in (kept, reduced))
    group = WARP if count >= WARP and (body.reduced[-1] or results < 4096) else 1
    totals = {op: body.names[op] for op in body.reduces}
    element = _indices("k", reduced, body.shape) + [_statement(body, op, totals.get(op, "")) for op in body.ops]
    lines = _indices("at", kept, body.shape)
    lines += [f"{c_type(op.dtype)} {total} = {c_literal(op.detail)};" for op, total in totals.items()]
    lines += braced(f"for (i64 k = threadIdx.x % {group}; k < {count}; k += {group})", element)
    for op, total in totals.items() if group > 1 else ():
        step = [f"{c_type(op.dtype)} other = fg_from_lane({total}, d);", f"{total} = {op.code.format(total, 'other')};"]
        lines += braced(f"for (int d = {WARP // 2}; d; d /= 2)", step)
    lines += [f"if (threadIdx.x % {group} == 0) {body.place(op)} = {total};" for op, total in totals.items()]
    return _each(results, lines, group), min(results * group, _MOST_THREADS)
