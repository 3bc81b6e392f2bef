"""What this process may use of the machine: cores, threads and memory, within its container or cluster job."""

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")
_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_OPENMP = re.compile(r"/\S*/lib(?:gomp|omp|iomp5)[^/\s]*\.so[.\d]*$", re.MULTILINE)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups, and those above them, whose limits hold too."""
    for line in _read(PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 has one tree for all
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The limits in these files. A limit that is not set is spelled "max" or -1, and is left out."""
    return [int(word) for name in names for word in _read(folder / name).split() if word.isdecimal()]


def _cpu_quotas() -> Iterator[int]:
    for folder in _groups("cpu"):
        with contextlib.suppress(ValueError):
            quota, period = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            yield math.ceil(quota / period)


def openmp_cores() -> set[int]:
    """The cores that an OpenMP library has shared out among its threads, if it was told to bind them.

    Such a library pins the thread that loads it to the first of them, and new threads inherit that one core.
    """
    cores: set[int] = set()
    if not any(name in os.environ for name in _BINDINGS):
        return cores
    for path in set(_OPENMP.findall(_read(PROCESS / "maps"))):
        with contextlib.suppress(OSError, AttributeError):
            openmp = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, members)
                cores.update(members)
    return cores


def cores() -> set[int]:
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return own | openmp_cores()


def thread_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return min(int(requested), 1024)
    return min([len(cores()), *_cpu_quotas()])


def cores_for_threads() -> list[int]:
    """Where our threads must be put. With nothing bound they inherit that, so a later change of affinity counts."""
    return sorted(cores()) if any(name in os.environ for name in _BINDINGS) else []


def memory_limit() -> int:
    """The bytes that loops may save. Past what is there, Linux kills a process instead of refusing it."""
    if requested := os.environ.get("FLATGRAD_MEMORY_LIMIT"):
        return int(float(requested))
    limits = [n for folder in _groups("memory") for n in _numbers(folder, "memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits]) * 3 // 4
