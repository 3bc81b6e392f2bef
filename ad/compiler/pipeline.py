"""The passes in order: from a recorded function to something that runs it."""

import copy
import functools
import platform
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.cpu.code import CpuCode
from flatgrad.ad.compiler.cpu.runtime import executable, toolchain
from flatgrad.ad.compiler.graph.preparing import prepared
from flatgrad.ad.compiler.kernels.flags import with_wide_flags
from flatgrad.ad.compiler.kernels.fuse import fuse
from flatgrad.ad.compiler.kernels.lower import lower
from flatgrad.ad.compiler.target import Target
from flatgrad.ad.core import Primitive, Trace, Value, untraced, with_weak
from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.locks import Lock, cached_property
from flatgrad.ad.core.types import Params, Values


@functools.cache
def _warn_of_no_compiler() -> None:
    if toolchain.find_compiler():
        reason = f"does not know how Python {platform.python_version()} and NumPy {np.__version__} lay out arrays"
        remedy = "Upgrade flatgrad, or install an older NumPy"
    else:
        reason, remedy = "found no C compiler", "Install gcc or clang, set CC, or run: pip install 'flatgrad[zig]'"
    warnings.warn(f"flatgrad {reason}, so jit runs its graphs on NumPy, many times slower. {remedy}", stacklevel=1)


class Compiled:
    """A recorded function. It is built when it is first run.

    A ``weak`` argument is a Python number. ``donations`` maps an output to the argument that it overwrites.
    """

    def __init__(
        self, closure: Closure, weak: Sequence[bool], donations: dict[int, int], is_exported: bool = False
    ) -> None:
        self.closure, self.weak, self.donations = closure, weak, donations
        graph, captured = prepared(closure, Target(toolchain.vector_bytes(), is_exported=is_exported))
        self.program = fuse(lower(graph, captured, donations, for_cpu=True), for_cpu=True)
        with_wide_flags(self.program)
        self.code = CpuCode(self.program, toolchain.vector_bytes())
        self._lock = Lock()

    def with_code(self, code: CpuCode) -> "Compiled":
        clone = copy.copy(self)
        clone.code = code
        vars(clone).pop("launch", None)
        return clone

    @cached_property
    def launch(self) -> Callable[..., Any] | None:
        """The native entry point (see ``executable.launcher``), or None if no native code can run."""
        compiler = toolchain.find_compiler()
        with self._lock:  # threads that waited find the library in the cache
            return executable.launcher(self.program, self.code, compiler, self.weak) if compiler else None

    def __call__(self, *values: Value) -> list[Any]:
        """Every output as an array, from arguments in any layout."""
        if self.launch is None:
            _warn_of_no_compiler()
            with untraced(), np.errstate(all="ignore"):
                return [np.array(out) for out in self.closure(*[with_weak(value, False) for value in values])]
        args = [
            with_weak(value, True) if weak else np.require(value, view.dtype, ["C", "A", "E"]).view(view.dtype.type)
            for value, view, weak in zip(values, self.program.inputs, self.weak, strict=True)
        ]
        results = self.launch(*args)
        if results is None:  # a donated array is read-only, or shares memory with another argument
            args = [arg.copy() if i in self.donations.values() else arg for i, arg in enumerate(args)]
            results = self.launch(*args)
        return self.program.all_outputs(args, results)


def compile_for(values: Sequence[Value], closure: Closure, weak: Sequence[bool], donations: dict[int, int]) -> Any:
    """Compile for the GPU if an argument or a captured value is there, and otherwise for the CPU."""
    if any(type(value) is Resident for value in [*values, *closure.captured]):
        from flatgrad.ad.compiler.cuda.executable import CompiledForGpu

        return CompiledForGpu(closure, weak, donations)
    return Compiled(closure, weak, donations)


class _Device(Trace):
    """The interpreter of arrays on the GPU. It lies below all others, never ends, and runs each primitive at once."""

    name = "the GPU"

    def __init__(self) -> None:
        self.level, self.alive = 0, True

    def process(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        from flatgrad.ad.compiler.cuda.eager import apply

        return apply(self, primitive, args, params)


_DEVICE = _Device()


def resident(array: Any) -> Resident:
    """A CuPy array, which nobody may write to from now on, as a value."""
    return Resident(_DEVICE, array)
