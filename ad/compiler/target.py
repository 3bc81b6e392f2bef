"""What the passes on graphs know of the machine that they compile for."""

from typing import NamedTuple


class Target(NamedTuple):
    vector_bytes: int  # of a SIMD register
    is_gpu: bool = False


GPU = Target(0, is_gpu=True)
