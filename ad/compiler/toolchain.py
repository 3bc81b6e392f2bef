"""Finding a C compiler, and turning source text into a loaded library."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from flatgrad.ad.compiler import cache

# NaN, infinity and the order of sums stay as written: no -ffast-math, and fused multiply-adds only where asked for.
_FLAGS = [
    "-O2", "-std=gnu11", "-fPIC", "-shared", "-pipe", "-w", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno",
    "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing",
    "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native",
    *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
]  # fmt: skip


class CompileError(RuntimeError):
    """The C compiler could not be run, or rejected the generated code."""


def find_compiler() -> list[str] | None:
    """``$CC``, ``cc`` or the ziglang wheel's, whichever is there first."""
    if command := shlex.split(os.environ.get("CC", "")):
        if (program := shutil.which(command[0])) is None:
            raise CompileError(f"CC names {command[0]!r}, which is not a program; correct it or unset it")
        return [program, *command[1:]]
    if program := shutil.which("cc"):
        return [program]
    zig = importlib.util.find_spec("ziglang")
    return [str(Path(zig.origin).with_name("zig")), "cc"] if zig and zig.origin else None


@functools.cache
def _processor() -> str:
    """What ``-march=native`` depends on. A cache on a cluster's shared disk serves several kinds of node."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else [platform.processor()]
    return "\n".join(line for line in lines if not line.lower().startswith(("cpu mhz", "bogomips")))


def vector_bytes() -> int:
    """The width of the vector registers. Code for another width is slower, but still right."""
    features, flags = _processor().split(), os.environ.get("FLATGRAD_CFLAGS", "")
    return 64 if "avx512f" in features and "-m" not in flags else 32 if "avx" in features else 16


def load(source: str, compiler: list[str], kind: Any = ctypes.CDLL) -> ctypes.CDLL:
    """The library of this source: from the cache, or built now."""
    command = [*compiler, *_FLAGS, *shlex.split(os.environ.get("FLATGRAD_CFLAGS", ""))]
    program = os.stat(compiler[0])
    key = hashlib.sha256(repr((command, program.st_size, program.st_mtime, _processor(), source)).encode()).hexdigest()
    if path := cache.find(key):
        try:
            return kind(str(path))
        except OSError:  # another process has just evicted it
            pass
    with tempfile.TemporaryDirectory(prefix="flatgrad") as folder:
        text, library = Path(folder, "program.c"), Path(folder, f"{key}.so")
        text.write_text(source, "utf-8")
        arguments = [*command, text.name, "-o", library.name, "-lm", "-lpthread"]
        run = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, errors="replace")
        if run.returncode or not library.exists():
            raise CompileError(f"{shlex.join(compiler)} failed with status {run.returncode}:\n{run.stderr[:3000]}")
        return kind(str(cache.store(key, library.read_bytes()) or library))
