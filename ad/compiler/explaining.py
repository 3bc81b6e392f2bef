"""What the compiler made of a function, and where its time goes, by the user's lines."""

import copy
import ctypes
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, LoopKind
from flatgrad.ad.compiler.kernels.program import CallStep, Kernel, LoopStep, MapStep, ProductStep, Program, Step, walk
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core.errors import SourceLine

_SAMPLED_FOR, _BETWEEN_SAMPLES = 0.5, 1e-4  # seconds
_COPIED = 256  # elements from which a copy is reported
_ELSEWHERE = "elsewhere"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [head, *rows])


def _bytes(count: float) -> str:
    return next(f"{count / size:.3g} {unit}" for unit, size in _UNITS if count >= size or size == 1)


def _seconds(count: float) -> str:
    return (
        next(f"{count / size:.3g} {unit}" for unit, size in _TIMES if count >= size or size == 1e-6) if count else "-"
    )


_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 1))
_TIMES = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))


class Finding(NamedTuple):
    line: str
    what: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """``rows`` has a line such as ``model.py:14`` and what became of it. ``memory`` is the bytes that a call needs
    beside its arguments; with ``grows``, loops of unknown length save more."""

    rows: Sequence[Finding]
    memory: int
    grows: bool

    def __repr__(self) -> str:
        more = ", and what loops of run-time length save" * self.grows
        return f"{_table(['Line', 'What became of it'], self.rows)}\nMemory: {_bytes(self.memory)}{more}"


class Timing(NamedTuple):
    line: str
    forward: float
    backward: float


@dataclass(frozen=True, repr=False)
class Profile:
    """``rows`` has each line's seconds per call, the slowest first. ``total`` is their sum."""

    rows: Sequence[Timing]
    total: float

    def __repr__(self) -> str:
        rows = [
            (line, _seconds(forward), _seconds(backward), f"{(forward + backward) / self.total:.0%}")
            for line, forward, backward in self.rows
        ]
        return f"{_table(['Line', 'Forward', 'Backward', 'Share'], rows)}\nOne call: {_seconds(self.total)}"


def _on_cpu(
    body: Body, calls: Sequence[CallStep], outer: SourceLine | None = None
) -> Iterator[tuple[SourceLine | None, str]]:
    for statement in body:
        line = statement.line or outer
        match statement:
            case ir.For(kind=LoopKind.THREADS | LoopKind.LANES):
                yield line, statement.kind.value
            case ir.Invoke(ir.Procedure() as kernel):
                is_vector = any(getattr(s, "kind", None) is LoopKind.LANES for s in walks.statements(kernel.body))
                yield from {(s.line or line, "lanes") for s in walks.statements(kernel.body) if is_vector}
            case ir.Invoke(ir.Library(name, ProductStep())):
                yield line, "BLAS" if name == "blas" else "lanes"
            case ir.Invoke(Builtin.HOST, args):
                yield line, f"back to Python for {calls[ir.known(args[0]) or 0].node.primitive.name}"
        for inner in walks.bodies(statement):
            yield from _on_cpu(inner, calls, line)


def _on_gpu(program: Program, launches: Mapping[Step, object]) -> Iterator[tuple[SourceLine | None, str]]:
    for step in walk(program.body.steps):
        if step in launches:
            yield step.line, "a kernel on the GPU"
        elif isinstance(step, CallStep) and step.routine is None:
            yield step.line, f"back to Python for {step.node.primitive.name}"


def _saved(steps: Sequence[Step]) -> int:
    """The bytes that loops save, as far as their iterations have bounds."""
    total = 0
    for step in steps:
        inner = max((_saved(block.steps) for block in step.blocks), default=0)
        count = step.size if isinstance(step, MapStep) else (step.most or 0) if isinstance(step, LoopStep) else 1
        own = step.record()[1] if isinstance(step, LoopStep) and step.ys else 0
        total += count * own + inner * (1 if isinstance(step, LoopStep | MapStep) and step.frees_tapes else count)
    return total


def _copies(steps: Sequence[Step]) -> Iterator[tuple[SourceLine | None, str]]:
    """Report copies of large arrays in loops whose iterations then change only a small part."""
    for loop in (step for step in walk(steps) if isinstance(step, LoopStep)):
        kernels = [step for step in walk(loop.body.steps) if isinstance(step, Kernel)]
        stores = [(kernel, op) for kernel in kernels for op in kernel.ops if op.kind == "store"]
        edited = {op.view.buffer for kernel, op in stores if _COPIED * kernel.size <= op.view.buffer.size}
        for kernel, op in stores:
            is_copy = op.args[0].kind == "load" and op.args[0].view.buffer.size == kernel.size >= _COPIED
            if is_copy and not edited.isdisjoint([op.view.buffer, op.args[0].view.buffer]):
                yield op.line, f"copies {_bytes(kernel.size * op.dtype.itemsize)} on each iteration"


def _order(line: str) -> tuple[str, int]:
    file, _, number = line.rpartition(":")
    return (file, int(number)) if number.isdigit() else ("~", 0)


def of_guards(checks: Sequence[SourceLine], compared: Iterable[tuple[SourceLine, int]]) -> list[tuple[str, str]]:
    """Notes on the guards that cost each call more than about a microsecond."""
    sizes = Counter[SourceLine]()
    for line, size in compared:
        sizes[line] += size
    notes = [(str(line), f"{count} checks of outer values") for line, count in Counter(checks).items() if count >= 50]
    return notes + [(str(line), f"compares {n:,} bytes of outer arrays") for line, n in sizes.items() if n >= 4096]


def explain(compiled: Any, traced: Iterable[tuple[str, str]]) -> Explanation:
    """``traced`` says, by line, what tracing has made of Python's loops and branches."""
    program, code = compiled.program, compiled.code
    steps = [step for step in walk(program.body.steps) if isinstance(step, LoopStep)]
    is_cpu = isinstance(compiled, Compiled)
    found = _on_cpu(code.main.body, code.calls) if is_cpu else _on_gpu(program, code.launches)
    notes: dict[str, dict[str, None]] = {}
    for place, what in traced:
        notes.setdefault(place, {})[what] = None
    for step in steps:
        notes.setdefault(str(step.line or _ELSEWHERE), {"loop compiled once": None})
    for line, what in sorted([*found, *_copies(program.body.steps)], key=lambda pair: pair[1]):
        notes.setdefault(str(line or _ELSEWHERE), {})[what] = None
    rows = [Finding(line, "; ".join(notes[line])) for line in sorted(notes, key=_order)]
    memory = (code.arena_size if is_cpu else code.plan.size) + sum(view.buffer.nbytes for view in program.new_outputs)
    return Explanation(rows, memory + _saved(program.body.steps), any(s.ys and s.most is None for s in steps))


def profile(compiled: Compiled, call: Callable[[Compiled], object]) -> Profile:
    """A sampling profiler. ``call`` repeatedly runs an instrumented copy of the code, while a thread samples its
    line."""
    lines: dict[SourceLine | None, int] = {}
    clone = compiled.with_code(code := copy.copy(compiled.code))
    code.render(lines)
    if clone.launch is None:
        raise RuntimeError("profile needs a C compiler")
    call(clone)
    position = ctypes.POINTER(ctypes.c_int64).in_dll(code.library, "fg_position")
    samples, done = Counter[int | None](), threading.Event()

    def sample() -> None:
        while not done.wait(_BETWEEN_SAMPLES):
            seen = ctypes.cast(position, ctypes.c_void_p).value
            samples[ctypes.c_int64.from_address(seen).value if seen else None] += 1

    sampler, start, times = threading.Thread(target=sample), time.perf_counter(), list[float]()
    sampler.start()
    try:
        while not times or time.perf_counter() - start < _SAMPLED_FOR:
            before = time.perf_counter()
            call(clone)
            times.append(time.perf_counter() - before)
    finally:
        done.set()
        sampler.join()
    total, count = min(times), sum(samples[number] for number in lines.values())
    shares: dict[str, list[float]] = {}
    for line, number in lines.items():
        if line and (samples[number] or not count):
            shares.setdefault(str(line), [0, 0])[line.backward] += total * (
                samples[number] / count if count else 1 / len(lines)
            )
    return Profile(sorted((Timing(line, *both) for line, both in shares.items()), key=lambda row: -sum(row[1:])), total)
