"""Each call of the simulated CuPy is made on the real one too, with arrays that have no data.

The real call runs until it first needs a device. So it refuses what CuPy refuses up to there, and a call that only
makes a view runs to its end.
"""

import sys

import cupy
import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError

_NO_DEVICE = (
    cupy.cuda.runtime.CUDARuntimeError,
    cupy.cuda.driver.CUDADriverError,
    DynamicLibNotFoundError,
    ImportError,
)
_IS_SAFE = not cupy.is_available()  # a device would be handed addresses that are not its own


def hollow(array):
    """A CuPy array of the same layout, at the same address."""
    first, end = np.lib.array_utils.byte_bounds(array)
    memory = cupy.cuda.UnownedMemory(first, end - first, None, 0)
    return cupy.ndarray(
        array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, array.ctypes.data - first), array.strides
    )


def replayed(call):
    """The result of the real ``call()``, or None if it has come as far as the device."""
    simulated, sys.modules["cupy"] = sys.modules["cupy"], cupy  # it imports itself in some calls
    try:
        return call() if _IS_SAFE else None
    except _NO_DEVICE:
        return None
    finally:
        sys.modules["cupy"] = simulated


def require_loop(ufunc, operands):
    """CuPy looks for a ufunc's loop only once it has a device."""
    dtypes = [x.dtype for x in operands if hasattr(x, "dtype")]
    loops = [loop.partition("->")[0] for loop in getattr(getattr(cupy, ufunc.__name__), "types", ())]
    loops = [loop for loop in loops if set(loop) <= set(np.typecodes["All"])]  # without bfloat16
    fits = (all(np.can_cast(a, b) for a, b in zip(dtypes, loop, strict=True)) for loop in loops)
    if loops and len(dtypes) == ufunc.nin and not any(fits):
        raise TypeError(f"Wrong type ({dtypes}) of arguments for cupy_{ufunc.__name__}")
