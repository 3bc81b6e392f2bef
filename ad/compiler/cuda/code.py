"""The GPU schedule: the kernel launches for each step of a program, and their CUDA C."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flatgrad.ad.compiler.cuda import cublas, self_tests, tapes
from flatgrad.ad.compiler.cuda.batch_elements import BatchSequencer, LaunchConfig
from flatgrad.ad.compiler.cuda.partition import LaunchPolicy
from flatgrad.ad.compiler.cuda.render import CudaRenderer
from flatgrad.ad.compiler.cuda.rows.launch import RowLaunch
from flatgrad.ad.compiler.cuda.rows.step import RowStep
from flatgrad.ad.compiler.cuda.schedule import grids, groups
from flatgrad.ad.compiler.cuda.schedule.grids import WARP as WARP
from flatgrad.ad.compiler.cuda.schedule.reductions import GridReduction
from flatgrad.ad.compiler.ir import verifier
from flatgrad.ad.compiler.ir.nodes import Procedure
from flatgrad.ad.compiler.kernels.buffers import Offsets, Plan, Planner
from flatgrad.ad.compiler.kernels.program import Block, Buffer, Kernel, MapStep, ProductStep, Program, Step, View
from flatgrad.ad.compiler.schedule.elements import Elements

# Arguments known only at run time: the run record, the launch number, the arena, and one step's scratch memory.
RUN, NUMBER, ARENA, SPARE = "run", "number", "arena", "spare"
Argument = int | tuple[Buffer | str, int]


class Launch(NamedTuple):
    """One kernel launch. An argument is an integer, or a buffer or one of the names above with a byte offset."""

    name: str
    threads: int
    block: int | None  # threads in a block, if that matters
    arguments: Sequence[Argument]


def _pointer(view: View) -> tuple[Buffer, int]:
    return view.buffer, view.offset * view.dtype.itemsize


@dataclass(frozen=True)
class _GpuPlanner(Planner):
    """Memory planning for blocks of launches: they have no locals, and each thread group of a map has an arena."""

    configs: Mapping[Step, LaunchConfig] = field(default_factory=dict)

    def inside_map(self, step: MapStep, plan: Plan) -> tuple[Offsets, int]:
        if step not in self.configs:
            return self.place(step.body, plan)
        return {step: 0}, self.configs[step].plan.size * self.configs[step].groups


class CudaCode:
    """A program's CUDA source, launches and memory plan.

    ``launches`` holds the steps that run as kernels. ``calls`` numbers the calls that threads defer to the host.
    ``features`` names the self-tested features that the kernels use; those in ``disabled`` are avoided.
    """

    def __init__(self, program: Program, disabled: Collection[str] = ()) -> None:
        self._unsound, self.features = disabled, set[str]()
        self._policy = LaunchPolicy(
            self_tests.GROUPS not in disabled, not {self_tests.GROUPS, self_tests.ROWS} & set(disabled)
        )
        self._policy.with_repeats(program.body, program.constants)
        self._policy.apply(program.body)
        self.configs: dict[Step, LaunchConfig] = {}
        self._interleaved: set[Step] = set()
        self._add_configs(program.body)
        self.plan, self._renderer = _GpuPlanner(0, self.configs).plan(program.body), CudaRenderer()
        self._sequencer, self.source = BatchSequencer(), self._renderer.source
        self.checks, self.calls = self._sequencer.checks, self._sequencer.calls
        self.launches: dict[Step, list[Launch]] = {}
        self.spare_size = 0
        self._add_launches(program.body)

    def _add_configs(self, block: Block) -> None:
        maps = [step for step in block.steps if isinstance(step, MapStep) and self._policy.is_one_launch(step)]
        widths: dict[Step, int] = {step: groups.best_width(step) if self._policy.has_groups else 1 for step in maps}
        if self_tests.TAPES not in self._unsound:
            in_warps = {step for step in maps if widths[step] == 1 and step.size >= WARP}
            self._interleaved.update(tapes.interleave(block, in_warps))
        self.configs.update({step: LaunchConfig.of(step, widths[step]) for step in maps})
        for inner in (inner for step in block.steps if step not in widths for inner in step.blocks):
            self._add_configs(inner)

    def _add_launches(self, block: Block) -> None:
        for step in block.steps:
            if isinstance(step, Kernel):
                self._grid(step)
            elif isinstance(step, RowStep):
                self.features.add(self_tests.ROWS)
                self._add(step, RowLaunch(step).function, step.tiling.threads, [(b, 0) for b in step.buffers])
            elif isinstance(step, ProductStep) and (self_tests.PRODUCTS in self._unsound or not cublas.suits(step)):
                self._add(step, grids.product(step), step.c.size, [_pointer(v) for v in (step.a, step.b, step.c)])
            elif isinstance(step, MapStep) and step in self.configs:
                self._batch_elements(step, self.configs[step])
            else:
                self.features.update([self_tests.PRODUCTS] * isinstance(step, ProductStep))
                for inner in step.blocks:
                    self._add_launches(inner)

    def _add(self, step: Step, function: Procedure, threads: int, *arguments: Sequence[Argument]) -> None:
        """Render ``function``, and add one launch of it for each list of arguments."""
        if verifier.ENABLED:
            verifier.verify(function)
        name, failing = self._renderer.launched(function), [(RUN, 0), (NUMBER, 0)] * function.may_fail
        threads = threads if step in self.configs else min(threads, grids.MOST_THREADS)
        self.features.update([self_tests.GROUPS] if function.block else [])
        launches = [Launch(name, threads, function.block, [*failing, *some]) for some in arguments]
        self.launches.setdefault(step, []).extend(launches)

    def _batch_elements(self, step: MapStep, config: LaunchConfig) -> None:
        self.features.update([self_tests.TAPES] if step in self._interleaved else [])
        function = self._sequencer.batch_elements(step, config, step in self._interleaved)
        arguments: list[Argument] = [(ARENA, self.plan.offsets[step]), *((buffer, 0) for buffer in step.buffers)]
        self._add(step, function, config.groups * config.width, arguments)

    def _reduce(self, kernel: Kernel, reduction: GridReduction, pointers: Sequence[Argument]) -> None:
        nbytes = 16 * reduction.results * reduction.parts  # for the partial results of one reduction, in any dtype
        self.spare_size = max(self.spare_size, nbytes * len(reduction.partials))
        for function, threads in reduction.stages():
            partials = [(SPARE, nbytes * i) for i in range(len(reduction.partials))]
            self._add(kernel, function, threads, [*pointers, *partials])

    def _grid(self, kernel: Kernel) -> None:
        elements = Elements(kernel, self.checks).by_address()
        pointers = [_pointer(View(buffer, (), (), offset)) for buffer, offset in elements.offsets.items()]
        replace = next((op for op in kernel.ops if op.is_contested), None)
        if elements.reduces:
            self._reduce(kernel, GridReduction(elements, grids.WIDEST if self._policy.has_groups else WARP), pointers)
        elif replace is None:
            self._add(kernel, grids.each_element(elements), kernel.size, pointers)
        else:
            self.spare_size = max(self.spare_size, 8 * replace.view.buffer.size)
            ranks = (SPARE, 8 * elements.offsets[replace.view.buffer])
            function = grids.last_wins(elements, replace)
            phases: list[list[Argument]] = [[*pointers, ranks, phase] for phase in range(3)]
            self._add(kernel, function, kernel.size, *phases)
