"""Runs a program on the GPU: allocates its memory, and steps through the loops, branches and calls that need the
host."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.cuda import hosting
from flatgrad.ad.compiler.cuda.code import CudaCode
from flatgrad.ad.compiler.cuda.launching import Launcher, NoDeviceControl
from flatgrad.ad.compiler.cuda.libraries import address_of
from flatgrad.ad.compiler.cuda.record import HeapFull, RunRecord, array_at, bytes_at
from flatgrad.ad.compiler.cuda.repeats import RepeatStep
from flatgrad.ad.compiler.cuda.staging import Staging
from flatgrad.ad.compiler.kernels.program import (
    Block,
    BranchStep,
    CallStep,
    LoopStep,
    MapStep,
    Program,
    Step,
    View,
    walk,
)
from flatgrad.ad.compiler.kernels.reports import MEMORY, REPORT, failure
from flatgrad.ad.core import state
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array

_TAPE_VIEW = np.dtype([("start", "u8"), ("stride", "i8"), ("length", "i8")])
_FIRST_HEAP = 2**20  # bytes
_LARGE_HEAP = 2**28  # beyond this size the heap grows by a factor of 1.5 instead of 4


class Runner:
    """A loaded program. One thread at a time may run it."""

    def __init__(self, program: Program, code: CudaCode, disabled: set[str]) -> None:
        self.cupy, self.program, self.parameters = sys.modules["cupy"], program, program.parameters
        self.record = RunRecord(code.calls, code.checks)
        self.launcher = Launcher(program.body, code, self.record.address, disabled)
        self.addresses, self.address = self.launcher.addresses, self.launcher.address
        loops = [step for step in walk(program.body.steps) if isinstance(step, LoopStep)]
        self.has_loops, may_rerun = bool(loops), any(loop.ys for loop in loops) or bool(code.calls)
        self.may_fail = self.has_loops or may_rerun or bool(code.checks)
        self.heap_size = _FIRST_HEAP if may_rerun else 1
        self.tapes: list[Array] = []
        self.effects, self.staging = hosting.HostCalls(), Staging(program, code.launches)
        self.segments = self._segments(program.body.steps)
        self._reset(0)

    def _segments(self, steps: Sequence[Step]) -> list[tuple[bool, list[Step]]]:
        """Split the outermost steps into segments, each with whether it can be one CUDA graph."""
        return [(fits, list(group)) for fits, group in itertools.groupby(steps, self.launcher.fits_graph)]

    def run(self, addresses: Sequence[int]) -> None:
        """Run with the program's parameters at ``addresses``.

        If the tapes overflow the heap, restart with a larger one.
        """
        self.staging.consider(self.launcher.misses)
        size = self.launcher.scratch_size + self.staging.size
        try:  # between runs this memory goes back to CuPy's pool, where other programs find it
            scratch = self.cupy.empty(size + 1, "u1")
        except MemoryError:
            raise MemoryError(
                f"{user_line()}: the GPU has too little memory for the {size / 1e9:.3g} GB of "
                "temporary arrays that this call needs; use smaller batches, or checkpoint"
            ) from None
        given = dict(zip(self.parameters, addresses, strict=True))
        used = self.staging.copied_in(given, scratch.data.ptr + self.launcher.scratch_size)
        self.launcher.begin(scratch.data.ptr, used)
        self.effects = hosting.HostCalls()
        while True:
            try:
                self._attempt()
                return self.staging.copy_out(given, used)
            except HeapFull as full:
                self.heap_size = max(self.heap_size * (8 if self.heap_size < _LARGE_HEAP else 3) // 2, *full.args)
                self.effects.rewind()
            finally:
                self.tapes.clear()

    def _attempt(self) -> None:
        if self.may_fail:
            self.tapes.append(self._allocate(self.heap_size))
            self._reset(address_of(self.tapes[0]))
        self.launcher.place(self.program.body)
        for fits, steps in self.segments:
            if not fits:
                if self.launcher.is_launch(steps[0]):  # launch numbers restart, so report earlier failures first
                    self.settle()
                self.step_through(steps)
                continue
            try:
                self.launcher.replay(steps)
            except NoDeviceControl:
                self.segments = self._segments(self.program.body.steps)
                self.step_through(steps)
        self.settle()

    def _allocate(self, nbytes: int) -> Array:
        try:
            return self.cupy.empty(nbytes, "u1")
        except MemoryError:
            self.heap_size = _FIRST_HEAP
            raise failure(MEMORY, np.zeros((), REPORT), []) from None

    def _reset(self, heap: int) -> None:
        arguments = self.record.address, heap, self.heap_size
        self.launcher.kernels["fg_reset"]((1,), (1,), tuple(map(np.uint64, arguments)))

    def settle(self) -> None:
        """If the program can fail, wait for the device, make its deferred calls and raise any failure."""
        if self.has_loops:
            self.record.wait()
        if self.may_fail:
            self.record.settle(self.effects)

    # Host-driven control flow, for steps that call the host and for maps of large batch elements.

    def read(self, view: View) -> Any:
        if view.buffer.literal is not None:
            return view.buffer.literal if isinstance(view.dtype, np.dtype) else (0, 0, 0)
        dtype = view.dtype if isinstance(view.dtype, np.dtype) else _TAPE_VIEW
        return to_cpu(bytes_at(self.address(view), dtype.itemsize)).view(dtype)[0].item()

    def write(self, view: View, value: int | tuple[int, int, int]) -> None:
        dtype = view.dtype if isinstance(view.dtype, np.dtype) else _TAPE_VIEW
        self.cupy.ndarray.set(bytes_at(self.address(view), dtype.itemsize), np.array([value], dtype).view("u1"))

    def step_through(self, steps: Sequence[Step]) -> None:
        for on_device, group in itertools.groupby(steps, self.launcher.is_launch):
            if on_device:
                self.launcher.launch(list(group))
            for step in () if on_device else group:
                self.settle()
                self._step(step)
        self.settle()  # launch numbers restart in each segment, so report failures before the next

    def _step(self, step: Step) -> None:
        match step:
            case LoopStep():
                self.loop(step)
            case BranchStep():
                self.block(step.blocks[0 if self.read(step.predicate) else 1])
            case MapStep():
                self.map(step)
            case CallStep():
                self.call(step)

    def block(self, block: Block) -> None:
        self.launcher.place(block)
        self.step_through(block.steps)

    def repeat(self, owner: LoopStep | MapStep) -> None:
        """Run one iteration or batch element."""
        if not owner.frees_tapes:
            return self.block(owner.body)
        mark, used = len(self.tapes), self.record.field("used").copy()
        self.block(owner.body)
        del self.tapes[mark:]
        self.record.field("used")[...] = used

    def map(self, step: MapStep) -> None:
        outer = state.batch_index
        try:
            for batch_element in self.launcher.batch_elements(step):
                state.batch_index = outer if isinstance(step, RepeatStep) else (*outer, batch_element)
                self.repeat(step)
        finally:
            state.batch_index = outer

    def loop(self, loop: LoopStep) -> None:
        limit, iterations, (offsets, record) = int(self.read(loop.limit)), 0, loop.record()
        xs, tape = {x.element.buffer: self.read(x.whole) for x in loop.xs}, self.cupy.empty(0, "u1")
        while iterations < limit and self.read(loop.go):
            i = limit - 1 - iterations if loop.reverse else iterations
            self.write(loop.counter, i)
            for buffer, (start, stride, length) in xs.items():
                self.addresses[buffer] = start + i * stride if i < length else self.address(loop.blank)
            if loop.ys and (i + 1) * record > tape.nbytes:
                earlier, tape = tape, self._allocate(min(2 * i + 1, limit) * record)
                tape[: earlier.nbytes] = earlier
            self.addresses.update({buffer: tape.data.ptr + i * record + at for buffer, at in offsets.items()})
            self.repeat(loop)
            iterations += 1
        self.tapes.append(tape)
        self.write(loop.iterations, iterations)
        for element, whole in loop.ys:
            self.write(whole, (tape.data.ptr + offsets[element.buffer], record, iterations))

    def call(self, call: CallStep) -> None:
        views = call.operands + call.results[: len(call.node.outputs)]
        arrays = [array_at(self.address(view), view.shape, view.dtype) for view in views]
        results = self.effects.run(call, arrays[: len(call.operands)])
        for array, result in zip(arrays[len(call.operands) :], results, strict=True):
            array[...] = self.cupy.asarray(result)
