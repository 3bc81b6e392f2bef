"""Finding a C compiler, and turning source text into a loaded library."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from flatgrad.ad.compiler.cpu.runtime import cache, machine
from flatgrad.ad.compiler.render.text import Source
from flatgrad.ad.core import files

# NaN, infinity and the order of sums stay as written: no -ffast-math, and fused multiply-adds only where asked for.
# GCC may write the address of a load as 0 + a + 2 * b, then take that for a read through a null pointer, judge that
# the function has no effect, and drop its call. Without its reasoning on null pointers it does not.
_FLAGS = [
    "-O2", "-std=gnu11", "-fPIC", "-shared", "-pipe", "-w", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno",
    "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks",
    "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native",
    *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
]  # fmt: skip


class CompileError(RuntimeError):
    """The C compiler could not be run, or rejected the generated code, which is then its ``source``."""

    source: str | None = None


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


def user_flags() -> list[str]:
    return shlex.split(os.environ.get("FLATGRAD_CFLAGS", ""))


def load(
    source: str | Source,
    compiler: list[str],
    kind: Callable[[str], ctypes.CDLL] = ctypes.CDLL,
    meanwhile: Callable[[], object] = tuple,
) -> ctypes.CDLL:
    """The library of this source: from the cache, or built now. ``meanwhile`` runs first, or beside the compiler."""
    command = [*compiler, *_FLAGS, *user_flags()]
    program = os.stat(compiler[0])
    identity = command, program.st_size, program.st_mtime, _processor(), str(source)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    if entry := cache.find(key):
        meanwhile()
    with _workshop() as folder:
        library = folder / f"{key}.so"
        if entry:
            library.write_bytes(entry.content)
        else:
            _build(source, command, library, meanwhile)
            entry = cache.store(key, library.read_bytes())
        try:
            # A copy of our own: on NFS, a library that another node removes from the cache vanishes under its users.
            return kind(str(library))
        except OSError:
            if entry is None:
                raise
            return kind(str(entry.path))  # the temporary folder may forbid running code


def accepts(source: str, compiler: list[str]) -> bool:
    """Whether this is valid C."""
    with _workshop() as folder:
        (text := folder / "program.c").write_text(source, "utf-8")
        try:
            _run([Job([*compiler, "-c", str(text)], text, text.with_suffix(".o"))], tuple)
        except CompileError:
            return False
        return True


def _workshop() -> contextlib.AbstractContextManager[Path]:
    return files.scratch(Path(tempfile.gettempdir()), "flatgrad-build-")


def _build(source: str | Source, command: list[str], library: Path, meanwhile: Callable[[], object]) -> None:
    units = [source] if isinstance(source, str) else source.units(machine.thread_count())
    texts = inputs = [library.with_name(f"program{k or ''}.c") for k in range(len(units))]
    for file, text in zip(texts, units, strict=True):
        file.write_text(text, "utf-8")
    if len(texts) > 1:
        alone = [*(word for word in command if word != "-shared"), "-fcommon", "-c"]
        _run([Job([*alone, str(file)], file, file.with_suffix(".o")) for file in texts], meanwhile)
        inputs, meanwhile = [file.with_suffix(".o") for file in texts], tuple
    _run([Job([*command, *map(str, inputs), "-lm", "-lpthread"], texts[0], library)], meanwhile)


class Job(NamedTuple):
    arguments: list[str]
    text: Path
    result: Path


def _end(process: subprocess.Popen[bytes]) -> None:
    """A compiler's driver leaves the work to other processes, which would outlive it."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _run(jobs: Sequence[Job], meanwhile: Callable[[], object]) -> None:
    with contextlib.ExitStack() as stack:
        processes = []
        for job in jobs:
            # No pipes: a process that another thread forks meanwhile would hold them open.
            log = stack.enter_context(job.text.with_suffix(".log").open("w"))
            command = [*job.arguments, "-o", str(job.result)]
            environment = os.environ | {"TMPDIR": str(job.text.parent)}  # for what a killed compiler leaves
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
            )
            stack.callback(_end, process)
            processes.append(process)
        meanwhile()
        for job, process in zip(jobs, processes, strict=True):
            if (status := process.wait()) or not job.result.exists():
                message = job.text.with_suffix(".log").read_text(errors="replace")[:3000]
                error = CompileError(f"{job.arguments[0]} failed with status {status} on {job.text}:\n{message}")
                error.source = job.text.read_text("utf-8")
                error.add_note("the file has been removed; this exception's attribute source is its text")
                raise error
