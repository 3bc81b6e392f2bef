"""An elementwise primitive outside jit: one kernel for every shape and layout of the same rank."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from flatgrad.ad.compiler.cuda.libraries import BLOCK, address_of
from flatgrad.ad.compiler.cuda.render import OPTIONS
from flatgrad.ad.compiler.render.text import Source, braced, c_type
from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.types import Array

_MOST_BLOCKS = 2048


@functools.cache
def _kernel(
    cupy: ModuleType, device: int, expression: str, dtypes: Sequence[np.dtype], result: np.dtype, rank: int
) -> Callable[..., None]:
    source, axes = Source("cuda.h", "base.h", "device.h"), range(rank)
    parameters = [f"{c_type(result)} *out", "i64 size", *(f"i64 n{axis}" for axis in axes)]
    lines = ["i64 rest = at;", *(f"i64 i{axis} = rest % n{axis}; rest /= n{axis};" for axis in axes[:0:-1])]
    lines += ["i64 i0 = rest;"]
    for k, dtype in enumerate(dtypes):
        source.include_arithmetic(dtype)
        parameters += [f"const {c_type(dtype)} *a{k}", *(f"i64 s{k}_{axis}" for axis in axes)]
        place = " + ".join(f"i{axis} * s{k}_{axis}" for axis in axes)
        lines.append(f"{'flag' if dtype.kind == 'b' else c_type(dtype)} x{k} = a{k}[{place}];")
    lines.append(f"out[at] = {'(flag)' * (result.kind == 'b')}({expression});")
    loop = braced("for (i64 at = FG_THREAD; at < size; at += FG_THREADS)", lines)
    name = source.function("FG_GLOBAL void", "elementwise", parameters, loop)
    return cupy.RawModule(code=str(source), options=OPTIONS).get_function(name)


def _layout(shape: Sequence[int], arrays: Sequence[Array]) -> tuple[Sequence[int], list[list[int]]]:
    """The iteration shape, and each array's strides in elements. Contiguous arrays and scalars need only one axis."""
    if all(array.size == 1 or (array.shape == shape and array.flags.c_contiguous) for array in arrays):
        return [math.prod(shape)], [[int(array.size > 1)] for array in arrays]
    return shape, [[stride // a.itemsize for stride in np.broadcast_to(a, shape).strides] for a in arrays]


def apply(expression: str, arrays: Sequence[Array], result: ArrayType) -> Array:
    """Evaluate a C expression elementwise. Its variables x0, x1, ... are the elements of the CuPy ``arrays``."""
    cupy = sys.modules["cupy"]
    out, (shape, strides) = cupy.empty(result.shape, result.dtype), _layout(result.shape, arrays)
    if out.size:
        dtypes, words = tuple(array.dtype for array in arrays), [out.data.ptr, out.size, *shape]
        for array, own in zip(arrays, strides, strict=True):
            words += [address_of(array), *(stride % 2**64 for stride in own)]
        kernel = _kernel(cupy, cupy.cuda.runtime.getDevice(), expression, dtypes, result.dtype, len(shape))
        kernel((min(-(-out.size // BLOCK), _MOST_BLOCKS),), (BLOCK,), tuple(map(np.uint64, words)))
    return out
