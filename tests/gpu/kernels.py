"""CUDA C built twice: for sm_90 by NVRTC, which reports what each kernel needs, and for the CPU, where it runs."""

import ctypes
import functools
import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import ptxas
from flatgrad.ad.compiler.cpu.runtime import cache

HERE = Path(__file__).parent
# NVRTC has no -fwrapv, and a device faults on a misaligned access. So both are errors here, reported to threads.cpp.
CXX = ["g++", "-std=c++17", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
CHECKED = "-fsanitize=signed-integer-overflow,shift-exponent,integer-divide-by-zero,alignment"
FAULTS = {1: "not all threads reach a barrier", 2: "undefined integer arithmetic", 3: "a misaligned access"}
_REGISTERS = 65_536  # of one processor, which must hold a whole block


class Kernel(NamedTuple):
    run: Callable
    parameters: int
    most_threads: int


def _library(make, *ingredients, mode=ctypes.DEFAULT_MODE):
    """From flatgrad's cache, or else from ``make()``, which gives the source and the options."""
    headers = [(HERE / name).read_text() for name in ("shim.h", "threads.h", "kernels.py")]
    key = hashlib.sha256(repr([headers, ingredients]).encode()).hexdigest()
    with tempfile.TemporaryDirectory() as folder:
        if found := cache.find(key):
            Path(folder, "built.so").write_bytes(found.content)
        else:
            source, options = make()
            compiling = [*CXX, f"-I{HERE}", *options, "-c", "-w", "-x", "c++", "-", "-o", f"{folder}/built.o"]
            run = subprocess.run(compiling, input=source, text=True, capture_output=True)
            assert not run.returncode, run.stderr[:3000]
            subprocess.run(["g++", "-shared", "-s", f"{folder}/built.o", "-o", f"{folder}/built.so"], check=True)
            cache.store(key, Path(folder, "built.so").read_bytes())
        return ctypes.CDLL(f"{folder}/built.so", mode)


@functools.cache
def _threads():
    source = (HERE / "threads.cpp").read_text()
    return _library(lambda: (source, ["-O2", "-fcf-protection=none"]), source, mode=ctypes.RTLD_GLOBAL)


@functools.cache
def _precompiled():
    """The folder of the shim."""
    folder = tempfile.TemporaryDirectory()
    subprocess.run([*CXX, CHECKED, "-x", "c++-header", HERE / "shim.h", "-o", f"{folder.name}/shim.h.gch"], check=True)
    return folder


@functools.cache
def built(code, options):
    found = re.findall(r"^FG_GLOBAL void (?:__launch_bounds__\((\d+).*?\) )?(\w+)\((.*?)\) \{$", code, re.MULTILINE)

    def make():
        entries = [
            f'extern "C" int run_{name}(unsigned grid, unsigned block, const uint64_t *args, int order) {{ return '
            f"shim_launch([](auto *w) {{ shim::call({name}, w); }}, shim::spoil, grid, block, args, order); }}"
            for _, name, _ in found
        ]
        registers = json.dumps({name: own.registers for name, own in ptxas.needs(code, options).items()})
        entries.append(f'const char *registers = R"({registers})";')
        return "\n".join([code, *entries]), [CHECKED, "-include", f"{_precompiled().name}/shim.h"]

    _threads()
    library = _library(make, code, options, ptxas.CUPYS_OPTIONS, ptxas.nvrtc.getVersion())
    registers = json.loads(ctypes.c_char_p.in_dll(library, "registers").value)
    fitting = {name: _REGISTERS // (-(-count // 8) * 8) for name, count in registers.items()}
    return {
        name: Kernel(library[f"run_{name}"], parameters.count(",") + 1, min(int(bound or 1024), fitting[name]))
        for bound, name, parameters in found
    }
