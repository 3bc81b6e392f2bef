"""Submits steps to the device: one by one, or as a CUDA graph that includes their loops and branches."""

import contextlib
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from flatgrad.ad.compiler.cuda import control, cublas, cufft, cusolver, libraries, self_tests
from flatgrad.ad.compiler.cuda.code import ARENA, NUMBER, RUN, SPARE, WARP, CudaCode, Launch
from flatgrad.ad.compiler.cuda.convolution import DirectConvolution
from flatgrad.ad.compiler.cuda.libraries import BLOCK, Handles, LibraryCall, PrimitiveCall, aligned
from flatgrad.ad.compiler.cuda.render import OPTIONS
from flatgrad.ad.compiler.cuda.repeats import RepeatStep
from flatgrad.ad.compiler.kernels.program import (
    Block,
    BranchStep,
    Buffer,
    CallStep,
    LoopStep,
    MapStep,
    ProductStep,
    Step,
    View,
    walk,
)

_GRAPHS = 16  # CUDA graphs cached per segment of steps, one for each set of addresses
_LIBRARY_CALLS: dict[str, type[PrimitiveCall]] = {
    "convolution": DirectConvolution,
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft"), cufft.Transform),
    "cholesky": cusolver.CholeskyFactor,
    **dict.fromkeys(("lu", "pivoted_lu"), cusolver.PivotedFactors),
    **dict.fromkeys(("eigh", "eigvalsh"), cusolver.Eigenvectors),
    "triangular_solve": cusolver.Substitution,
    "lu_solve": cusolver.PivotedSubstitution,
}


class NoDeviceControl(Exception):
    """Loops and branches could not be captured, so the host runs them from now on. Nothing has been launched."""


def _kind_of_call(step: Step) -> type[PrimitiveCall] | None:
    if not isinstance(step, CallStep) or not (kind := _LIBRARY_CALLS.get(step.node.primitive.name)):
        return None
    fits = step.operands[0].dtype.char in kind.dtypes and all(0 < view.size < 2**31 for view in step.operands)
    return kind if fits else None


def _outside_kernels(steps: Sequence[Step], code: CudaCode) -> Iterator[Step]:
    for step in steps:
        if step not in code.launches:
            yield step
            for block in step.blocks:
                yield from _outside_kernels(block.steps, code)


def needed_features(body: Block, code: CudaCode) -> set[str]:
    """The features that must pass their self-tests before this program runs."""
    needed = set(code.features)
    for step in _outside_kernels(body.steps, code):
        if kind := _kind_of_call(step):
            needed.add(kind.self_test)
        elif isinstance(step, LoopStep | BranchStep):
            needed.add(self_tests.CONTROL)
        elif isinstance(step, ProductStep) and not cublas.is_regular(step):
            needed.add(self_tests.STACKS)
    return needed


class Launcher:
    """Launches a program's steps, avoiding ``disabled`` features. ``addresses`` locates each buffer in this run."""

    def __init__(self, body: Block, code: CudaCode, run: int, disabled: set[str]) -> None:
        self._cupy, self._code = sys.modules["cupy"], code
        module = self._cupy.RawModule(code=str(code.source), options=OPTIONS)
        names = {launch.name for launches in code.launches.values() for launch in launches}
        self.kernels = {name: module.get_function(name) for name in [*names, "fg_reset"]}
        self.addresses: dict[Buffer | str, int] = {RUN: run}
        self._calls: dict[Step, LibraryCall] = {}
        for step in _outside_kernels(body.steps, code):
            if isinstance(step, ProductStep):
                self._calls[step] = cublas.Gemm(step, takes_lists=self_tests.STACKS not in disabled)
            elif isinstance(step, CallStep) and (kind := _kind_of_call(step)) and kind.self_test not in disabled:
                self._calls[step] = kind(step)
        self._libraries = {library for call in self._calls.values() for library in call.libraries}
        self._elements, element_bytes = control.element_offsets(self._loops(body.steps))
        sizes = (
            code.plan.size,
            code.spare_size,
            element_bytes,
            max((call.scratch for call in self._calls.values()), default=0),
        )
        *self._starts, self.scratch_size = itertools.accumulate(map(aligned, sizes), initial=0)
        self._graphs: dict[Step, dict[Hashable, Callable[[], None] | None]] = {}
        self.misses = 0  # how often no cached graph matched the addresses
        self._has_control, self._may_capture = self_tests.CONTROL not in disabled, True
        self.captures_at_once = False  # set by self-tests, to capture on the first run

    def _loops(self, steps: Sequence[Step]) -> list[LoopStep]:
        return [step for step in _outside_kernels(steps, self._code) if isinstance(step, LoopStep)]

    def begin(self, scratch: int, parameters: dict[Buffer, int]) -> None:
        """Start a run, with ``scratch_size`` bytes at ``scratch``."""
        arena, spare, self._element_scratch, self._call_scratch = (scratch + start for start in self._starts)
        self.addresses.update([(ARENA, arena), (SPARE, spare), *parameters.items()])
        self._handles = Handles.here()
        for library in self._libraries:
            self._handles.open(library)
        self._key = (self._handles if self._libraries else None, scratch, *parameters.values())

    def address(self, view: View) -> int:
        return self.addresses[view.buffer] + view.offset * view.dtype.itemsize

    def place(self, block: Block) -> None:
        for buffer in block.buffers:
            if buffer.home is not None:
                self.addresses[buffer] = self.addresses[buffer.home]
            elif buffer in self._code.plan.offsets:
                self.addresses[buffer] = self.addresses[ARENA] + self._code.plan.offsets[buffer]

    def batch_elements(self, step: MapStep) -> Iterator[int]:
        """Yield each batch index, with the element buffers pointing at that batch element."""
        swaps = step.swaps if isinstance(step, RepeatStep) else []
        homes = {buffer: self.addresses[buffer] for pair in swaps for buffer in pair}
        try:
            for batch_element in range(step.size):
                for element, whole in step.parts:
                    self.addresses[element.buffer] = self.address(
                        whole.slice([batch_element, *map(range, whole.shape[1:])])
                    )
                yield batch_element
                for a, b in swaps:
                    self.addresses[a], self.addresses[b] = self.addresses[b], self.addresses[a]
        finally:
            self.addresses.update(homes.items())

    def is_launch(self, step: Step) -> bool:
        if isinstance(step, RepeatStep):
            return all(map(self.is_launch, step.body.steps))
        return step in self._code.launches or step in self._calls or type(step) is Step

    def fits_graph(self, step: Step) -> bool:
        if self.is_launch(step) and not isinstance(step, RepeatStep):
            return step not in self._calls or self._calls[step].fits_graph
        may_be = isinstance(step, RepeatStep) or (self._has_control and isinstance(step, LoopStep | BranchStep))
        return may_be and all(self.fits_graph(inner) for block in step.blocks for inner in block.steps)

    def launch(self, steps: Sequence[Step]) -> None:
        """Launch steps that satisfy ``is_launch``. They are numbered, so that the earliest failure is reported."""
        self.addresses[NUMBER] = 0
        for step in steps:
            self._launch(step)

    def _launch(self, step: Step) -> None:
        self.addresses[NUMBER] += 1
        if isinstance(step, RepeatStep):
            for _ in self.batch_elements(step):
                self.place(step.body)
                for inner in step.body.steps:
                    self._launch(inner)
        for launch in self._code.launches.get(step, ()):
            self._start(launch)
        if call := self._calls.get(step):
            call.start(self._handles, self._call_scratch, *map(self.address, call.views))

    def _start(self, launch: Launch) -> None:
        values = [a if isinstance(a, int) else self.addresses[a[0]] + a[1] for a in launch.arguments]
        # A launch of few threads uses small blocks, which spread over the multiprocessors.
        block = launch.block or (1 if launch.threads == 1 else WARP if launch.threads < 64 * BLOCK else BLOCK)
        self.kernels[launch.name]((math.ceil(launch.threads / block),), (block,), tuple(map(np.uint64, values)))

    def replay(self, steps: Sequence[Step]) -> None:
        """Run steps that satisfy ``fits_graph``, as a CUDA graph if that pays.

        Steps with no loop or branch are captured only when the same addresses occur a second time, which CuPy's memory
        pool makes likely.
        """
        graphs = self._graphs.setdefault(steps[0], {})
        if (replay := graphs.get(self._key)) is None:
            is_worth_it = self._key in graphs and sum(type(step) is not Step for step in walk(steps)) > 1
            is_worth_it = self._may_capture and (is_worth_it or self.captures_at_once)
            self.misses += self._may_capture
            has_control = not all(map(self.is_launch, steps))
            replay = graphs[self._key] = self._try_capture(steps) if has_control or is_worth_it else None
            if len(graphs) > _GRAPHS:
                del graphs[next(iter(graphs))]
        return replay() if replay else self.launch(steps)

    def _try_capture(self, steps: Sequence[Step]) -> Callable[[], None] | None:
        try:
            return self._capture(steps)
        except RuntimeError as error:
            self._cupy.cuda.get_current_stream().synchronize()  # raises if the cause is a fault of earlier work
            if all(map(self.is_launch, steps)):
                message = (
                    f"this function cannot be a CUDA graph ({error}), so the host launches each step, which is slower"
                )
                warnings.warn(message, stacklevel=1)
                self._may_capture = False
                return None
            warnings.warn(
                f"this function's loops and branches cannot stay on the GPU ({error}), so the host launches each "
                "iteration, which is slower",
                stacklevel=1,
            )
            self._has_control, self._graphs = False, {}
            raise NoDeviceControl from error

    def _capture(self, steps: Sequence[Step]) -> Callable[[], None]:
        def record(steps: Sequence[Step]) -> None:
            for step in steps:
                if self.is_launch(step):
                    self._launch(step)
                elif isinstance(step, LoopStep):
                    recording.loop(step)
                elif isinstance(step, BranchStep):
                    recording.branch(step)

        def record_block(block: Block) -> None:
            self.place(block)
            record(block.steps)

        self.addresses.update(
            {buffer: self._element_scratch + at for buffer, at in self._elements.items()} | {NUMBER: 0}
        )
        recording = control.Recording(self._loops(steps), self.addresses[RUN], self.address, record_block)
        if self._calls or not all(map(self.is_launch, steps)):
            libraries.kernels()
        with self._cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                record(steps)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would only repeat an earlier failure
                    stream.end_capture()
                raise
            graph = stream.end_capture()
        recording.finish()
        return functools.partial(_replay, graph.launch, recording.tables)


def _replay(launch: Callable[[], None], kept: object) -> None:
    """Launch a graph. The partial function around this call keeps the graph's tables, ``kept``, alive."""
    launch()
