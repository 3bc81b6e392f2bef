"""The GPU's schedule: the launches of each step that the host gives to the device, and their CUDA C."""

from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.cuda import cublas
from flatgrad.ad.compiler.cuda.partition import Sequential, partition, runs_on_threads
from flatgrad.ad.compiler.ir import verifier
from flatgrad.ad.compiler.ir.nodes import Builtin, Handle, LoopKind, Pointer, Procedure, Statement, Style
from flatgrad.ad.compiler.memory import Offsets, Plan, Planner
from flatgrad.ad.compiler.passes import optimised
from flatgrad.ad.compiler.program import Block, Buffer, CallStep, Kernel, MapStep, ProductStep, Program, Step, View
from flatgrad.ad.compiler.render.cuda import CudaRenderer
from flatgrad.ad.compiler.rows.step import RowStep
from flatgrad.ad.compiler.schedule import grids
from flatgrad.ad.compiler.schedule.elements import Elements
from flatgrad.ad.compiler.schedule.grids import WARP as WARP
from flatgrad.ad.compiler.schedule.reductions import GridReduction
from flatgrad.ad.compiler.schedule.rows import RowLaunch
from flatgrad.ad.compiler.schedule.steps import Sequencer, runtime

_MOST_ARENAS = 2**30  # bytes, for the members of a map that run at once
_STACK = 2048  # bytes of locals per thread, which the driver reserves for every thread that the card can hold

# What only the run knows: its record, the launch's number, the start of the arena, and room that one step may use.
RUN, NUMBER, ARENA, SPARE = "run", "number", "arena", "spare"
Argument = int | tuple[Buffer | str, int]


class Launch(NamedTuple):
    """An argument is an integer, a buffer with an offset in bytes, or one of the names above with an offset."""

    name: str
    threads: int
    block: int | None  # threads in a block, if that matters
    arguments: Sequence[Argument]


def _pointer(view: View) -> tuple[Buffer, int]:
    return view.buffer, view.offset * view.dtype.itemsize


def _threads(step: MapStep, room: int) -> int:
    return max(min(step.size, grids.MOST_THREADS, _MOST_ARENAS // max(room, 1)), 1)


class _GpuPlanner(Planner):
    """The blocks that the host steps through have no locals, and each thread of a map has an arena."""

    def inside_map(self, step: MapStep, plan: Plan) -> tuple[Offsets, int]:
        if not runs_on_threads(step):
            return self.place(step.body, plan)
        plan.members[step] = Planner(_STACK).plan(step.body)
        return {step: 0}, plan.members[step].size * _threads(step, plan.members[step].size)


class CudaCode(Sequencer):
    """``launches`` has the steps that are kernels. ``calls`` numbers those that threads leave to the host."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        partition(program.body)
        self.plan, self._renderer = _GpuPlanner(0).plan(program.body), CudaRenderer()
        self.source = self._renderer.source
        self.launches: dict[Step, list[Launch]] = {}
        self.functions: dict[Step, Procedure] = {}
        self.spare_size = 0
        self._add_launches(program.body)

    def _add_launches(self, block: Block) -> None:
        for step in block.steps:
            if isinstance(step, Kernel):
                self._grid(step)
            elif isinstance(step, RowStep):
                self._add(step, RowLaunch(step).function, step.layout.threads, [(b, 0) for b in step.buffers])
            elif isinstance(step, ProductStep) and not cublas.suits(step):
                self._add(step, grids.product(step), step.c.size, [_pointer(v) for v in (step.a, step.b, step.c)])
            elif isinstance(step, MapStep) and runs_on_threads(step):
                self._members(step)
            else:
                for inner in step.blocks:
                    self._add_launches(inner)

    def _add(self, step: Step, function: Procedure, threads: int, *arguments: Sequence[Argument]) -> None:
        """One launch for each list of arguments."""
        if verifier.ENABLED:
            verifier.verify(function)
        name, failing = self._renderer.launched(function), [(RUN, 0), (NUMBER, 0)] * function.may_fail
        self.functions.setdefault(step, function)
        launches = [Launch(name, min(threads, grids.MOST_THREADS), function.block, [*failing, *s]) for s in arguments]
        self.launches.setdefault(step, []).extend(launches)

    def host(self, call: CallStep, number: int) -> Statement:
        parts = [(self.address(view), view.size * view.dtype.itemsize) for view in call.operands]
        return runtime(Builtin.DEFER, number, *(item for part in parts for item in part))

    def _members(self, step: MapStep) -> None:
        self.arena = Pointer(Handle.BYTE)
        parameters = [self.arena, *map(self.new, step.buffers)]
        loop = self.map(step, offset=0)
        loop.kind = LoopKind.MEMBERS if isinstance(step, Sequential) else LoopKind.THREADS
        loop.width = _threads(step, self.plan.members[step].size)
        function = optimised(Procedure(parameters, [loop], Style.ENTRY, frozenset(parameters), may_fail=True))
        self._add(step, function, loop.width, [(ARENA, self.plan.offsets[step]), *((b, 0) for b in step.buffers)])

    def _reduce(self, kernel: Kernel, reduction: GridReduction, pointers: Sequence[Argument]) -> None:
        room = 16 * reduction.results * reduction.parts  # for the partial totals of one reduce, in any dtype
        self.spare_size = max(self.spare_size, room * len(reduction.partials))
        for function, threads in reduction.stages():
            partials = [(SPARE, room * i) for i in range(len(reduction.partials))]
            self._add(kernel, function, threads, [*pointers, *partials])

    def _grid(self, kernel: Kernel) -> None:
        elements = Elements(kernel, self.checks).by_address()
        pointers = [_pointer(View(buffer, (), (), offset)) for buffer, offset in elements.offsets.items()]
        replace = next((op for op in kernel.ops if op.kind == "store" and op.is_ordered and not op.operator), None)
        if elements.reduces:
            self._reduce(kernel, GridReduction(elements), pointers)
        elif replace is None:
            self._add(kernel, grids.each_element(elements), kernel.size, pointers)
        else:
            self.spare_size = max(self.spare_size, 8 * replace.view.buffer.size)
            ranks = (SPARE, 8 * elements.offsets[replace.view.buffer])
            function = grids.last_wins(elements, replace)
            phases: list[list[Argument]] = [[*pointers, ranks, phase] for phase in range(3)]
            self._add(kernel, function, kernel.size, *phases)
