"""NVIDIA's libraries, called directly: CuPy refuses them while a CUDA graph is being captured."""

import ctypes
import functools
import re
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from types import ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.compiler.kernels.program import CallStep, View
from flatgrad.ad.compiler.render.text import Source

BLOCK = 256  # threads
_MOST_BLOCKS = 2048
_WORKSPACE = 32 * 2**20  # bytes, as NVIDIA advises for its largest cards
_PREFIXES = {"cuda": "cu", "cublas": "cublas", "cusolver": "cusolverDn", "cufft": "cufft"}
_OUT_OF_MEMORY = {"cuda": 2, "cublas": 3, "cusolver": 2, "cufft": 2}


class LibraryError(RuntimeError):
    """A call of the CUDA driver or of a library failed, or the function does not exist."""


@functools.cache
def load(library: str) -> ctypes.CDLL:
    if library == "cuda":
        return ctypes.CDLL("libcuda.so.1")
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)


def call(library: str, function: str, *arguments: object) -> None:
    """Call a library function and check its status.

    Python integers are passed as C ints, and are range-checked because ctypes would truncate them silently.
    """
    name = _PREFIXES[library] + function
    found = getattr(load(library), name, None)
    if too_large := [number for number in arguments if type(number) is int and not -(2**31) <= number < 2**31]:
        raise LibraryError(f"{name} takes sizes of 32 bits, which {too_large[0]} exceeds")
    status = found(*arguments) if found else None
    if status == _OUT_OF_MEMORY[library]:
        raise MemoryError(f"the GPU has no memory left for {name}")
    if status != 0:
        raise LibraryError(f"{name} failed with status {status}" if found else f"this version of CUDA has no {name}")


def letter(dtype: np.dtype) -> str | None:
    """The BLAS prefix for a dtype."""
    return {"f": "S", "d": "D", "F": "C", "D": "Z"}.get(dtype.char)


def number(value: float, dtype: np.dtype) -> ctypes.Array[ctypes.c_char]:
    """A scalar that is passed by its address."""
    return ctypes.create_string_buffer(np.array(value, dtype).tobytes())


@functools.cache
def _kernels(cupy: ModuleType, device: int) -> dict[str, Callable[..., None]]:
    source = str(Source("cuda.h", "base.h", "device.h", "groups.h", "heap.h", "control.h", "libraries.h"))
    module = cupy.RawModule(code=source, options=())
    return {name: module.get_function(name) for name in re.findall(r"FG_GLOBAL void (\w+)", source)}


def kernels() -> dict[str, Callable[..., None]]:
    """The kernels of control.h and libraries.h. The first call loads them, so it must come before any capture."""
    cupy = sys.modules["cupy"]
    return _kernels(cupy, cupy.cuda.runtime.getDevice())


def launch(name: str, threads: int, *arguments: int) -> None:
    """Launch a kernel of libraries.h. They use grid-stride loops, so the number of threads can be capped."""
    launch_blocks(name, min(-(-threads // BLOCK), _MOST_BLOCKS), BLOCK, *arguments)


def launch_blocks(name: str, blocks: int, threads: int, *arguments: int) -> None:
    kernels()[name]((blocks,), (threads,), tuple(map(np.uint64, arguments)))


def duplicate(to: int, source: int, nbytes: int) -> None:
    """Copy device memory. A source address of 0 fills with zeros."""
    launch("fg_duplicate", nbytes // 16 + 1, to, source, nbytes)


def address_of(array: Any) -> int:
    """The device address of a CuPy array."""
    return array.data.ptr


def current_stream() -> c_void_p:
    return c_void_p(sys.modules["cupy"].cuda.get_current_stream().ptr)


class Handles:
    """The cuBLAS and cuSOLVER handles, shared by programs that cannot run concurrently."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy
        self._handles: dict[str, c_void_p] = {}

    @staticmethod
    def here() -> "Handles":
        """The handles for the current device, thread and stream."""
        cupy = sys.modules["cupy"]
        return _handles(cupy, cupy.cuda.runtime.getDevice(), threading.get_ident(), cupy.cuda.get_current_stream().ptr)

    def open(self, library: str) -> None:
        """Create the library's handle. This allocates, so it must come before any capture."""
        if library in self._handles or library == "cufft":
            return
        if library == "cublas":
            self._workspace = self._cupy.empty(_WORKSPACE, "u1")
        handle = c_void_p()
        call(library, "Create_v2" if library == "cublas" else "Create", ctypes.byref(handle))
        self._handles[library] = handle

    def blas(self, function: str, *arguments: object) -> None:
        """Call cuBLAS. Setting the stream resets the workspace, and without one it would allocate during a capture."""
        handle = self._handles["cublas"]
        call("cublas", "SetStream_v2", handle, current_stream())
        call("cublas", "SetWorkspace_v2", handle, c_void_p(self._workspace.data.ptr), c_size_t(_WORKSPACE))
        call("cublas", function, handle, *arguments)

    def solver(self, function: str, *arguments: object) -> None:
        call("cusolver", "SetStream", self._handles["cusolver"], current_stream())
        call("cusolver", function, self._handles["cusolver"], *arguments)


@functools.cache
def _handles(cupy: ModuleType, device: int, thread: int, stream: int) -> Handles:
    return Handles(cupy)


class LibraryCall:
    """A step that an NVIDIA library computes.

    It is created when the program loads, and allocates nothing afterwards.
    """

    libraries: Sequence[str] = ("cublas",)
    fits_graph = True

    def __init__(self, views: Sequence[View]) -> None:
        self.views, self.scratch = views, 0
        for library in self.libraries:
            Handles.here().open(library)

    def reserve(self, nbytes: int) -> int:
        """Reserve scratch memory, and return its offset."""
        offset, self.scratch = self.scratch, self.scratch + aligned(nbytes)
        return offset

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        """Submit the work to the current stream. ``addresses`` are those of ``views``."""
        raise NotImplementedError


class PrimitiveCall(LibraryCall):
    """A library call that computes one node. Its views are the operands, followed by the results."""

    dtypes = "fdFD"  # the dtypes that the first operand may have
    self_test: str  # the name of its feature in self_tests.py

    def __init__(self, step: CallStep) -> None:
        super().__init__([*step.operands, *step.results[: len(step.node.outputs)]])
        self.params = step.node.params


def aligned(nbytes: int) -> int:
    return -(-nbytes // 256) * 256


class Stacks:
    """The device arrays of pointers through which batched library functions take their matrices."""

    def __init__(self, owner: LibraryCall, views: Sequence[View]) -> None:
        places = np.indices(views[0].shape[:-2]).reshape(len(views[0].shape) - 2, -1)
        self.offsets = np.array([np.array(v.strides[:-2]) @ places * v.dtype.itemsize for v in views], np.int64)
        self._table, self._place = sys.modules["cupy"].asarray(self.offsets), owner.reserve(self.offsets.nbytes)

    def lists(self, scratch: int, *addresses: int) -> list[c_void_p]:
        (stacks, count), start = self.offsets.shape, scratch + self._place
        launch("fg_point", stacks * count, start, self._table.data.ptr, count, stacks, *(*addresses, 0, 0)[:3])
        return [c_void_p(start + 8 * count * i) for i in range(stacks)]
