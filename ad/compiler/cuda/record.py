"""The run record, which the device and the host share: the first failure, the heap, and the log of deferred calls."""

import sys
import time
from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.cuda import hosting
from flatgrad.ad.compiler.kernels.program import CallStep
from flatgrad.ad.compiler.kernels.reports import MEMORY, REPORT, failure
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.graph import Node
from flatgrad.ad.core.types import Array

_WORDS = ("first", "status", "lock", "heap", "log", "size", "used", "stop")
_LAYOUT = np.dtype([*((name, "u8") for name in _WORDS), ("report", REPORT)])  # device.h's fg_run
_NOT_READY = 600  # cudaErrorNotReady. CuPy's `done` cannot distinguish it from a fault
_SPIN = 0.005  # seconds of waiting before the first sleep


class HeapFull(Exception):
    """The device heap is too small. The argument is the number of bytes requested so far."""


def bytes_at(address: int, nbytes: int) -> Array:
    """Device memory as a CuPy array."""
    return array_at(address, (nbytes,), np.dtype(np.uint8))


def array_at(address: int, shape: Sequence[int], dtype: np.dtype) -> Array:
    cupy = sys.modules["cupy"]
    memory = cupy.cuda.UnownedMemory(address, int(np.prod(shape)) * dtype.itemsize, None, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(tuple(shape), dtype, cupy.cuda.MemoryPointer(memory, 0))


class RunRecord:
    """The host's view of the record. Kernels refer to ``calls`` and ``checks`` by their index."""

    def __init__(self, calls: Sequence[CallStep], checks: Sequence[Node]) -> None:
        self._cupy, self._calls, self._checks = sys.modules["cupy"], calls, checks
        self._bytes = self._cupy.empty(_LAYOUT.itemsize, "u1")
        self.address: int = self._bytes.data.ptr

    def field(self, name: str) -> Array:
        return self._bytes[8 * _WORDS.index(name) :][:8]

    def wait(self) -> None:
        """Wait until the device finishes or faults. Ctrl-C asks its loops to stop, which leaves the device usable."""
        stream, start = self._cupy.cuda.get_current_stream(), time.perf_counter()
        try:
            while self._cupy.cuda.runtime.streamQuery(stream.ptr) == _NOT_READY:
                if (waited := time.perf_counter() - start) > _SPIN:
                    time.sleep(min(waited / 100, 0.05))
        except BaseException:
            with self._cupy.cuda.Stream(non_blocking=True):
                self._cupy.ndarray.set(self.field("stop"), np.ones(8, np.uint8))
            raise
        finally:
            stream.synchronize()  # raises any fault

    def settle(self, effects: hosting.HostCalls) -> None:
        """Make the calls that the device has deferred, and then raise its first failure, if any."""
        record = self._bytes.get().view(_LAYOUT)[0]
        if record["status"] == MEMORY:
            raise HeapFull(int(record["used"]))
        entries, address = [], int(record["log"])
        while address:
            earlier, number = to_cpu(bytes_at(address, 16)).view("u8").tolist()
            entries.append((self._calls[number], address + 16))
            address = earlier
        for call, address in entries[::-1]:
            effects.run(call, _logged_operands(call, address))
        if entries:
            self.field("log").fill(0)
        if record["status"]:
            raise failure(int(record["status"]), record["report"], self._checks)


def _logged_operands(call: CallStep, address: int) -> list[np.ndarray]:
    """Read the operands of a deferred call, which are packed back to back."""
    edges = np.cumsum([0, *(view.size * view.dtype.itemsize for view in call.operands)])
    content = to_cpu(bytes_at(address, int(edges[-1]))) if edges[-1] else np.zeros(0, np.uint8)
    spans = zip(call.operands, edges, edges[1:], strict=False)
    return [content[start:stop].copy().view(view.dtype).reshape(view.shape) for view, start, stop in spans]
