"""Half precision. bfloat16 comes from ml_dtypes, which is optional, and NumPy does not count it among the floats."""

import sys
from typing import cast

import numpy as np

from flatgrad.ad.core.types import ArrayT

FLOAT32 = np.dtype(np.float32)


def dtype_kind(dtype: np.dtype) -> str:
    """``dtype.kind``, but ``"f"`` for bfloat16 too."""
    kind = dtype.kind
    return "f" if kind == "V" and is_bfloat16(dtype) else kind


def is_bfloat16(dtype: object) -> bool:
    return getattr(dtype, "char", "") == "E" and getattr(dtype, "name", "") == "bfloat16"


def is_half(dtype: object) -> bool:
    """Whether this is float16 or bfloat16."""
    return getattr(dtype, "char", "") == "e" or is_bfloat16(dtype)


def widened(x: ArrayT) -> ArrayT:
    """A half-precision array as float32, in which it is summed. Anything else stays as it is."""
    return cast(ArrayT, x.astype(FLOAT32)) if is_half(getattr(x, "dtype", None)) else x


def finfo(dtype: np.dtype) -> np.finfo:
    """``np.finfo``, which in most versions of NumPy refuses bfloat16."""
    return (sys.modules["ml_dtypes"] if is_bfloat16(dtype) else np).finfo(dtype)
