"""What the passes on graphs know of the machine that they compile for."""

import contextlib
import threading
from typing import NamedTuple

from flatgrad.ad.core.scoping import setting

SMALL_IN_LOOP = 4096  # elements up to which a GPU runs a whole loop in one kernel


class Target(NamedTuple):
    vector_bytes: int  # of a SIMD register
    is_gpu: bool = False


GPU = Target(0, is_gpu=True)
CPU = Target(0)  # its vectors matter only after tracing, once the toolchain has been asked


class _Aim(threading.local):
    target = CPU


_aim = _Aim()


def current() -> Target:
    """That of the function being traced. The passes on loops need it then, since they come before any derivative."""
    return _aim.target


def aiming_at(target: Target) -> contextlib.AbstractContextManager[None]:
    return setting(_aim, "target", target)
