"""What the passes on graphs know of the machine that they compile for."""

import contextlib
import threading
from typing import NamedTuple

from flatgrad.ad.core.scoping import setting

SMALL_IN_LOOP = 4096  # elements up to which a GPU runs a whole loop in one kernel


class Target(NamedTuple):
    vector_bytes: int  # of a SIMD register
    is_gpu: bool = False
    is_exported: bool = False  # then nothing can trace again after a miss


GPU = Target(0, is_gpu=True)
CPU = Target(0)  # the vector width is filled in after tracing, from the toolchain


class _Aim(threading.local):
    target = CPU


_aim = _Aim()


def current() -> Target:
    """The target of the function being traced. Loop transformations need it during tracing, as they precede
    derivatives."""
    return _aim.target


def aiming_at(target: Target) -> contextlib.AbstractContextManager[None]:
    return setting(_aim, "target", target)
