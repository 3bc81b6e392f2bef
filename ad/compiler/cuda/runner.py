"""Running a program on the GPU: launches and their replay, and the loops, branches and calls that the host keeps."""

import itertools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.cuda import cublas, hosting
from flatgrad.ad.compiler.cuda.code import ARENA, NUMBER, RANKS, RUN, WARP, CudaCode, Launch
from flatgrad.ad.compiler.program import (
    Block,
    BranchStep,
    CallStep,
    LoopStep,
    MapStep,
    ProductStep,
    Program,
    Step,
    View,
    walk,
)
from flatgrad.ad.compiler.reports import MEMORY, REPORT, failure
from flatgrad.ad.core import state

_RECORD = np.dtype(
    [*((name, "u8") for name in ("first", "status", "lock", "heap", "log", "size", "used")), ("report", REPORT)]
)
_SEQUENCE = np.dtype([("start", "u8"), ("stride", "i8"), ("length", "i8")])
_BLOCK = 256  # threads
_FIRST_HEAP = 2**20  # bytes
_GRAPHS = 16  # kept per stretch of launches, one for each set of addresses


class _HeapFull(Exception):
    pass


class Runner:
    """A loaded program. One thread at a time may run it."""

    def __init__(self, program: Program, code: CudaCode) -> None:
        self.cupy = cupy = sys.modules["cupy"]
        self.program, self.code, steps = program, code, list(walk(program.body.steps))
        module = cupy.RawModule(code=str(code.source), options=("--fmad=false",))  # round as the CPU does
        names = {launch.name for launches in code.launches.values() for launch in launches}
        self.kernels = {name: module.get_function(name) for name in [*names, "fg_reset"]}
        self.needs_blas = any(isinstance(step, ProductStep) and cublas.suits(step) for step in steps)
        self.blas: cublas.Handle | None = None
        has_tapes = any(isinstance(step, LoopStep) and step.ys for step in steps)
        self.may_rerun = has_tapes or bool(code.calls)
        self.may_fail = self.may_rerun or bool(code.checks)
        self.record, self.heap_size = cupy.empty(_RECORD.itemsize, "u1"), _FIRST_HEAP if self.may_rerun else 1
        self.addresses: dict[Any, int] = {RUN: self.record.data.ptr}
        self.graphs: dict[Step, dict[tuple[int, ...], Any]] = {}
        self.tapes: list[Any] = []
        self.effects = hosting.Effects()
        self._reset(0)

    def run(self, addresses: Sequence[int]) -> None:
        """``addresses`` are those of the program's parameters. If the tapes outgrow the heap, it starts again."""
        self.addresses.update(zip(self.program.parameters, addresses, strict=True))
        if self.needs_blas:
            place = (self.cupy.cuda.runtime.getDevice(), threading.get_ident(), self.cupy.cuda.get_current_stream().ptr)
            self.blas = cublas.handle_for(self.cupy, *place)
        # Between runs this memory goes back to CuPy's pool, where other programs find it.
        scratch = self.cupy.empty(self.code.plan.size + self.code.ranks_size + 1, "u1")
        self.addresses.update({ARENA: scratch.data.ptr, RANKS: scratch.data.ptr + self.code.plan.size})
        self.key, self.effects = (id(self.blas), scratch.data.ptr, *addresses), hosting.Effects()
        while True:
            try:
                if self.may_fail:
                    self.tapes.append(self._allocate(self.heap_size))
                    self._reset(self.tapes[0].data.ptr)
                self.block(self.program.body, replay=True)
                return self.settle()
            except _HeapFull:
                self.heap_size *= 4
                self.effects.rewind()
            finally:
                self.tapes.clear()

    def _allocate(self, nbytes: int) -> Any:
        try:
            return self.cupy.empty(nbytes, "u1")
        except MemoryError:
            self.heap_size = _FIRST_HEAP
            raise failure(MEMORY, np.zeros((), REPORT), []) from None

    def _reset(self, heap: int) -> None:
        self.kernels["fg_reset"]((1,), (1,), tuple(map(np.uint64, (self.addresses[RUN], heap, self.heap_size))))

    def settle(self) -> None:
        """Wait for the device, make the calls that its threads have left, and raise their first failure."""
        if not self.may_fail:
            return
        record = self.record.get().view(_RECORD)[0]
        if record["status"] == MEMORY:
            raise _HeapFull
        entries, address = [], int(record["log"])
        while address:
            earlier, number = self.array(address, (), 16).get().view("u8").tolist()
            entries.append((self.code.calls[number], address + 16))
            address = earlier
        for call, address in entries[::-1]:
            self.effects.run(call, hosting.logged_operands(call, lambda n, at=address: self.array(at, (), n).get()))  # type: ignore[misc]
        if entries:
            self._field("log").fill(0)
        if record["status"]:
            raise failure(int(record["status"]), record["report"], self.code.checks)

    def array(self, address: int, shape: Sequence[int], nbytes: int, dtype: Any = None) -> Any:
        """Device memory as a CuPy array: of this shape and dtype, or of bytes."""
        cuda = self.cupy.cuda
        memory = cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, self, cuda.runtime.getDevice()), 0)
        return self.cupy.ndarray(tuple(shape) if dtype else (nbytes,), dtype or np.uint8, memory)

    def address(self, view: View) -> int:
        return self.addresses[view.buffer] + view.offset * view.dtype.itemsize

    def read(self, view: View) -> Any:
        if view.buffer.literal is not None:
            return view.buffer.literal
        dtype = view.dtype if isinstance(view.dtype, np.dtype) else _SEQUENCE
        return self.array(self.address(view), (), dtype.itemsize).get().view(dtype)[0].item()

    def write(self, view: View, value: Any) -> None:
        dtype = view.dtype if isinstance(view.dtype, np.dtype) else _SEQUENCE
        self.array(self.address(view), (), dtype.itemsize).set(np.array([value], dtype).view("u1"))

    def block(self, block: Block, replay: bool = False) -> None:
        for buffer in block.buffers:
            if buffer.home is not None:
                self.addresses[buffer] = self.addresses[buffer.home]
            elif buffer in self.code.plan.offsets:
                self.addresses[buffer] = self.addresses[ARENA] + self.code.plan.offsets[buffer]
        for on_device, group in itertools.groupby(block.steps, self._is_launched):
            if on_device:
                (self._replay if replay else self._launch)(list(group))
            for step in () if on_device else group:
                self.settle()
                handlers: dict[type, Callable[[Any], None]] = {
                    LoopStep: self.loop,
                    BranchStep: self.branch,
                    MapStep: self.map,
                }
                handlers.get(type(step), self.call)(step)
        if not replay:  # launches are numbered within a stretch, so a failure must show before the next begins
            self.settle()

    def _is_launched(self, step: Step) -> bool:
        return step in self.code.launches or type(step) in (ProductStep, Step)

    def _launch(self, steps: Sequence[Step]) -> None:
        if self.blas:
            self.blas.use(self.cupy.cuda.get_current_stream())
        for self.addresses[NUMBER], step in enumerate(steps):
            if step in self.code.launches:
                for launch in self.code.launches[step]:
                    self._start(launch)
            elif isinstance(step, ProductStep) and self.blas:
                self.blas.multiply(step, [self.address(view) for view in (step.a, step.b, step.c)])

    def _start(self, launch: Launch) -> None:
        values = [a if isinstance(a, int) else self.addresses[a[0]] + a[1] for a in launch.arguments]
        # Few threads go in small blocks, so that they spread over the card's processors.
        block = 1 if launch.threads == 1 else WARP if launch.threads < 64 * _BLOCK else _BLOCK
        self.kernels[launch.name]((math.ceil(launch.threads / block),), (block,), tuple(map(np.uint64, values)))

    def _replay(self, steps: Sequence[Step]) -> None:
        """Launch the steps, as a CUDA graph once their addresses have come up twice. CuPy's pool repeats them."""
        graphs = self.graphs.setdefault(steps[0], {})
        if self.key not in graphs or sum(type(step) is not Step for step in steps) < 2:
            graphs[self.key] = None
            if len(graphs) > _GRAPHS:
                del graphs[next(iter(graphs))]
            return self._launch(steps)
        if graphs[self.key] is None:
            with self.cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                try:
                    self._launch(steps)
                finally:
                    graph = stream.end_capture()
            graphs[self.key] = graph
        graphs[self.key].launch()

    def branch(self, step: BranchStep) -> None:
        self.block(step.blocks[0 if self.read(step.predicate) else 1])

    def repeat(self, owner: LoopStep | MapStep) -> None:
        """One trip or member."""
        if not owner.frees_tapes:
            return self.block(owner.body)
        mark, used = len(self.tapes), self._field("used").copy()
        self.block(owner.body)
        del self.tapes[mark:]
        self._field("used")[...] = used

    def _field(self, name: str) -> Any:
        start = _RECORD.fields[name][1]  # type: ignore[index]
        return self.record[start : start + 8]

    def map(self, step: MapStep) -> None:
        outer = state.members
        try:
            for member in range(step.size):
                state.members = (*outer, member)
                for element, whole in step.parts:
                    self.addresses[element.buffer] = self.address(whole.slice([member, *map(range, whole.shape[1:])]))
                self.repeat(step)
        finally:
            state.members = outer

    def loop(self, loop: LoopStep) -> None:
        limit, trips, (offsets, record) = int(self.read(loop.limit)), 0, loop.record()
        xs, tape = {x.element.buffer: self.read(x.whole) for x in loop.xs}, self.cupy.empty(0, "u1")
        while trips < limit and self.read(loop.go):
            i = limit - 1 - trips if loop.reverse else trips
            self.write(loop.counter, i)
            for buffer, (start, stride, length) in xs.items():
                self.addresses[buffer] = start + i * stride if i < length else self.address(loop.blank)
            if loop.ys and (i + 1) * record > tape.nbytes:
                earlier, tape = tape, self._allocate(min(2 * i + 1, limit) * record)
                tape[: earlier.nbytes] = earlier
            self.addresses.update({buffer: tape.data.ptr + i * record + at for buffer, at in offsets.items()})
            self.repeat(loop)
            trips += 1
        self.tapes.append(tape)
        self.write(loop.trips, trips)
        for element, whole in loop.ys:
            self.write(whole, (tape.data.ptr + offsets[element.buffer], record, trips))

    def call(self, call: CallStep) -> None:
        views = call.operands + call.results[: len(call.node.outputs)]
        arrays = [self.array(self.address(v), v.shape, v.size * v.dtype.itemsize, v.dtype) for v in views]
        results = self.effects.run(call, arrays[: len(call.operands)])
        for array, result in zip(arrays[len(call.operands) :], results, strict=True):
            array[...] = self.cupy.asarray(result)
