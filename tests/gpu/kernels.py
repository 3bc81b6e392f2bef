"""CUDA C built twice: for sm_90 by NVRTC, which reports what each kernel needs, and for the CPU, where it runs."""

import ctypes
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.ptxas import needs

HERE = Path(__file__).parent
CXX = ["g++", "-std=c++17", "-fPIC", "-fwrapv", "-ffp-contract=off", "-U_FORTIFY_SOURCE", f"-I{HERE}"]
_REGISTERS = 65_536  # of one processor, which must hold a whole block


class Kernel(NamedTuple):
    run: Callable
    parameters: int
    most_threads: int


def _library(source, *options, mode=ctypes.DEFAULT_MODE):
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*CXX, *options, "-shared", "-w", "-x", "c++", "-", "-o", f"{folder}/built.so"]
        run = subprocess.run(arguments, input=source, text=True, capture_output=True)
        assert not run.returncode, run.stderr[:3000]
        return ctypes.CDLL(f"{folder}/built.so", mode)


@functools.cache
def _prepared():
    """Loads the threads, and gives the folder of the precompiled shim."""
    _library((HERE / "threads.cpp").read_text(), "-O2", "-fcf-protection=none", mode=ctypes.RTLD_GLOBAL)
    folder = tempfile.TemporaryDirectory()
    subprocess.run([*CXX, "-x", "c++-header", HERE / "shim.h", "-o", f"{folder.name}/shim.h.gch"], check=True)
    return folder


@functools.cache
def built(code, options):
    found = re.findall(r"^FG_GLOBAL void (?:__launch_bounds__\((\d+).*?\) )?(\w+)\((.*?)\) \{$", code, re.MULTILINE)
    entries = [
        f'extern "C" int run_{name}(unsigned grid, unsigned block, const uint64_t *words, int order) {{ return '
        f"shim_launch([](const uint64_t *w) {{ shim::call({name}, w); }}, shim::spoil, grid, block, words, order); }}"
        for _, name, _ in found
    ]
    fitting = {name: _REGISTERS // (-(-own.registers // 8) * 8) for name, own in needs(code, options).items()}
    library = _library("\n".join([code, *entries]), "-include", f"{_prepared().name}/shim.h")
    return {
        name: Kernel(library[f"run_{name}"], parameters.count(",") + 1, min(int(bound or 1024), fitting[name]))
        for bound, name, parameters in found
    }
