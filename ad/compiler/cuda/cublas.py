"""Matrix products by cuBLAS. A stack of matrices takes one batched call."""

import math
from collections.abc import Iterable, Sequence
from ctypes import c_longlong, c_void_p

from flatgrad.ad.compiler.cuda.libraries import Handles, LibraryCall, Stacks, letter, number
from flatgrad.ad.compiler.kernels.program import ProductStep, View
from flatgrad.ad.compiler.render import products

_FROM = 2**18  # the fewest multiplications, in total, that are worth a call
_FROM_EACH = 2**12  # the same, per matrix
_LONGEST = 256  # the longest inner dimension that is left to a single thread


def suits(product: ProductStep) -> bool:
    """Whether cuBLAS can compute the product, and is likely to beat our own kernel."""
    p = products.Matrices.of(product)
    is_large = product.work >= _FROM and p.m * p.n * p.k >= _FROM_EACH
    return (is_large or p.k > _LONGEST) and products.blas_call(product) is not None


def _stride(view: View) -> int | None:
    """The stride between consecutive matrices of a stack, or None if it is uneven or negative."""
    *_, rows, columns = view.shape
    stack = view.reshape((view.size // (rows * columns), rows, columns))
    return None if stack is None or stack.strides[0] < 0 else stack.strides[0]


def is_regular(product: ProductStep) -> bool:
    return all(_stride(view) is not None for view in (product.a, product.b, product.c))


class Gemm(LibraryCall):
    """A call of gemm. cuBLAS is column-major, so it computes ``b.T @ a.T``."""

    def __init__(self, product: ProductStep, takes_lists: bool) -> None:
        found = products.blas_call(product)
        assert found is not None
        p, ((a_form, lda), (b_form, ldb), (_, ldc)) = found
        super().__init__([product.b, product.a, product.c] if p.a == "a" else [product.a, product.b, product.c])
        dtype = product.c.dtype
        self._name, self._count = f"{letter(dtype)}gemm", math.prod(product.c.shape[:-2])
        self._sizes = int(b_form == "T"), int(a_form == "T"), p.n, p.m, p.k, number(1, dtype)
        self._leading, self._beta = (ldb, lda, ldc), number(product.add, dtype)
        self._strides = [_stride(view) for view in self.views]
        self._stacks = Stacks(self, self.views) if None in self._strides else None
        self._takes_lists = takes_lists

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        if self._stacks is None:
            strides = [c_longlong(stride or 0) for stride in self._strides]
            matrices = zip(map(c_void_p, addresses), self._leading, strides, strict=True)
            return self._multiply(handles, "StridedBatched", matrices, self._count)
        places = self._stacks.offsets.T + addresses
        if self._takes_lists and not (places % 16).any():  # cuBLAS may assume that listed pointers are aligned
            lists = zip(self._stacks.lists(scratch, *addresses), self._leading, strict=True)
            return self._multiply(handles, "Batched", lists, self._count)
        for own in places.tolist():
            self._multiply(handles, "_v2", zip(map(c_void_p, own), self._leading, strict=True))

    def _multiply(self, handles: Handles, form: str, matrices: Iterable[Sequence[object]], *count: int) -> None:
        b, a, c = matrices
        handles.blas(self._name + form, *self._sizes, *b, *a, self._beta, *c, *count)
