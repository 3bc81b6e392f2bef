"""A function compiled for the GPU: checks its arguments, runs it, and returns its results."""

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from flatgrad.ad.compiler.cuda import self_tests
from flatgrad.ad.compiler.cuda.code import CudaCode
from flatgrad.ad.compiler.cuda.launching import needed_features
from flatgrad.ad.compiler.cuda.runner import Runner
from flatgrad.ad.compiler.graph.preparing import prepared
from flatgrad.ad.compiler.kernels.fuse import fuse
from flatgrad.ad.compiler.kernels.lower import lower
from flatgrad.ad.compiler.kernels.program import View
from flatgrad.ad.compiler.target import GPU
from flatgrad.ad.core import Value, is_weak
from flatgrad.ad.core.device import Resident, is_cupy, to_cpu, to_gpu
from flatgrad.ad.core.graph import Closure, Node
from flatgrad.ad.core.types import Array, Values
from flatgrad.ad.primitives.effects import check

_SLOT = 32  # bytes for a scalar from the host, enough for any dtype


def as_cupy(value: Value) -> Array:
    return (
        value.array if type(value) is Resident else cast(Array, value) if is_cupy(value) else to_gpu(np.asarray(value))
    )


def _on_device(value: Value) -> Any:
    array = as_cupy(value)
    return array if array.flags.c_contiguous else array.copy()


def _uses_heap(node: Node) -> bool:
    """Whether the node allocates on the device heap.

    A run that fills the heap restarts from the same arguments, so it must not overwrite them.
    """
    saves = any(not isinstance(var.dtype, np.dtype) for var in node.outputs)
    return saves or (node.primitive.effect and node.primitive is not check and not node.outputs)


class CompiledForGpu:
    """Like ``pipeline.Compiled``, but on CuPy arrays.

    A self-test passes the features to disable as ``without``. The others are then used untested.
    """

    def __init__(
        self, closure: Closure, weak: Sequence[bool], donations: dict[int, int], without: set[str] | None = None
    ) -> None:
        self._prepared = prepared(closure, GPU)
        self.weak, self.donations = weak, {} if any(map(_uses_heap, self._prepared.graph.walk())) else donations
        self.closure = closure
        self._captures = any(type(value) is Resident for value in closure.captured)
        self._lock, self._stream, self._without = threading.Lock(), None, without
        self._build(without or set())

    def _build(self, disabled: set[str]) -> None:
        self.program = fuse(lower(self._prepared.graph, self._prepared.captured, self.donations))
        self.code, self._new_outputs = CudaCode(self.program, disabled), self.program.new_outputs

    @functools.cached_property
    def _loaded(self) -> tuple[Runner, list[Any], Any]:
        """The runner, the constants, and a buffer for the scalar arguments, which each call uploads in one copy."""
        cupy = sys.modules["cupy"]
        disabled = self._without or set()
        while self._without is None:
            needed = needed_features(self.program.body, self.code)
            disabled |= self_tests.failing((cupy, cupy.cuda.runtime.getDevice()), needed, _run_self_test)
            if disabled.isdisjoint(self.code.features):
                break
            self._build(disabled)
        scalars = cupy.empty(_SLOT * len(self.program.inputs), "u1")
        runner = Runner(self.program, self.code, disabled)
        return runner, [_on_device(c) for c in self.program.constants.values()], scalars

    def _fits(self, arg: Any, view: View, weak: bool) -> bool:
        if not is_cupy(arg):
            plain = (
                is_weak(arg) == weak and type(arg) is not bool and isinstance(arg, np.generic | int | float | complex)
            )
            return plain and not view.shape and np.asarray(arg).dtype == view.dtype
        here = arg.device.id == self._loaded[2].device.id
        return here and not weak and arg.shape == view.shape and arg.dtype == view.dtype and arg.flags.c_contiguous

    def launch(self, *args: Any) -> tuple[Any, ...] | None:
        """Run, and return the outputs that reuse no donated argument.

        Returns None, without running, if an argument does not match the compiled signature.
        """
        donated = set(self.donations.values())
        if not all(map(self._fits, args, self.program.inputs, self.weak)) or _overlap(args, donated):
            return None
        return self._run(args) if self._captures or any(map(is_cupy, args)) else None

    def _run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        runner, constants, scalars = self._loaded
        results = tuple(runner.cupy.empty(view.shape, view.dtype) for view in self._new_outputs)
        addresses = [a.data.ptr if is_cupy(a) else scalars.data.ptr + _SLOT * i for i, a in enumerate(args)]
        with self._lock:
            stream = runner.cupy.cuda.get_current_stream()
            if self._stream is not None and self._stream.ptr != stream.ptr:  # it may still be reading the scalars
                self._stream.synchronize()
            self._stream = stream
            if not all(map(is_cupy, args)):
                slots = (b"" if is_cupy(arg) else np.asarray(arg).tobytes() for arg in args)
                scalars.set(np.frombuffer(b"".join(slot.ljust(_SLOT) for slot in slots), np.uint8))
            runner.run([*addresses, *(array.data.ptr for array in (*results, *constants))])
        return results

    def __call__(self, *values: Value) -> list[Any]:
        """Run on arguments in any layout, and return every output as a CuPy array."""
        args = [value if isinstance(value, np.generic) else _on_device(value) for value in values]
        donated = set(self.donations.values())
        if _overlap(args, donated):
            args = [arg.copy() if i in donated else arg for i, arg in enumerate(args)]
        results = self._run(args)
        return self.program.all_outputs(args, results)


def _run_self_test(without: set[str], closure: Closure, x: Value) -> list[Values]:
    """Run the function twice, as separate launches and as a CUDA graph, and return both results."""
    compiled = CompiledForGpu(closure, [False], {}, without)
    launched = to_cpu(compiled(x))
    compiled._loaded[0].launcher.captures_at_once = True
    return [launched, to_cpu(compiled(x))]


def _overlap(args: Sequence[Any], donated: set[int]) -> bool:
    """Whether a donated array shares memory with another argument."""
    arrays = [(arg, i in donated) for i, arg in enumerate(args) if donated and is_cupy(arg) and arg.nbytes]
    reach = donated_reach = 0
    for start, end, given in sorted((a.data.ptr, a.data.ptr + a.nbytes, given) for a, given in arrays):
        if start < (reach if given else donated_reach):
            return True
        reach, donated_reach = max(reach, end), end if given else donated_reach
    return False
