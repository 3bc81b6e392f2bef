"""Large products by cuBLAS. It is called directly, because CuPy refuses it while a CUDA graph is being captured."""

import ctypes
import functools
from typing import Any

from flatgrad.ad.compiler import products
from flatgrad.ad.compiler.program import ProductStep, View

_FROM = 2**20  # multiplications per matrix
_LONGEST = 4096  # the longest sum that is left to one thread
_WORKSPACE = 32 * 2**20  # bytes, as NVIDIA advises for its largest cards


def _stacked(view: View) -> View | None:
    """The view with one axis for the whole stack."""
    *_, rows, columns = view.shape
    return view.reshape((view.size // (rows * columns), rows, columns))


def suits(product: ProductStep) -> bool:
    stacks = [_stacked(view) for view in (product.a, product.b, product.c)]
    p = products.Matrices.of(product)
    regular = all(stack and stack.strides[0] >= 0 for stack in stacks)
    return regular and (p.m * p.n * p.k >= _FROM or p.k > _LONGEST) and products.blas_call(product) is not None


def load_library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def handle_for(cupy: Any, device: int, thread: int, stream: int) -> "Handle":
    """Programs share a handle and its workspace wherever they cannot run at the same time."""
    return Handle(cupy)


class Handle:
    def __init__(self, cupy: Any) -> None:
        self._library, self._handle = load_library(), ctypes.c_void_p()
        self._workspace = cupy.empty(_WORKSPACE, "u1")
        self._call("Create_v2", ctypes.byref(self._handle))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._library[f"cublas{name}"](*arguments):
            raise RuntimeError(f"cublas{name} failed with status {status}")

    def use(self, stream: Any) -> None:
        """Setting the stream forgets the workspace, without which cuBLAS would allocate during a capture."""
        self._call("SetStream_v2", self._handle, ctypes.c_void_p(stream.ptr))
        self._call(
            "SetWorkspace_v2", self._handle, ctypes.c_void_p(self._workspace.data.ptr), ctypes.c_size_t(_WORKSPACE)
        )

    def multiply(self, product: ProductStep, addresses: list[int]) -> None:
        """``addresses`` are those of a, b and c. Like BLAS it sees rows as columns, so it is asked for b' a'."""
        found, stacks = products.blas_call(product), [_stacked(view) for view in (product.a, product.b, product.c)]
        assert found is not None
        p, forms = found
        given = {
            name: (ctypes.c_void_p(address), stack.strides[0], stack.shape[0])
            for name, address, stack in zip("abc", addresses, filter(None, stacks), strict=True)
        }
        a, b, c = (
            (given[name][0], leading, ctypes.c_longlong(given[name][1]))
            for name, (_, leading) in zip((p.a, p.b, "c"), forms, strict=True)
        )
        number, letter = (ctypes.c_float, "S") if product.c.dtype.itemsize == 4 else (ctypes.c_double, "D")
        alpha, beta = ctypes.byref(number(1)), ctypes.byref(number(product.add))
        turned = [int(forms[i][0] == "T") for i in (1, 0)]
        self._call(
            f"{letter}gemmStridedBatched", self._handle, *turned, p.n, p.m, p.k, alpha, *b, *a, beta, *c, given["c"][2]
        )
