"""Clocks. jit takes the first reading of each among its guards, and later readings from the compiled code."""

import functools
import time
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import type_of
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.primitives.effects import host_effect
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.effects import effects_of
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.unhooked import unhooked


def _reading(clock: Callable[[], float]) -> object:
    if (reads := local.reads) and local.transaction and not local.solver:
        if local.now.regions or clock in reads.clocks:
            local.transaction.require_unsealed()
            (now,) = host_effect(function=lambda: [np.asarray(clock())], types=(type_of(np.asarray(clock())),))
            return to_user(now, weak=True)
        reads.clocks.add(clock)
    return unhooked(clock, (), {}, effects_of(clock, (), {}))


for _name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"):
    for _clock in (getattr(time, _name), getattr(time, f"{_name}_ns")):
        replaces(_clock)(functools.partial(_reading, _clock))
