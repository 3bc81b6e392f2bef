"""What can be said of the GPU's models without a GPU: their kernels, the bytes that those move, and their registers."""

import numpy as np

import flatgrad as fg
from benchmarks import ptxas, table
from benchmarks.rows import GPU_MODELS
from benchmarks.workloads import lorenz, models, programs
from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.cuda.executable import CompiledForGpu
from flatgrad.ad.compiler.cuda.repeats import RepeatStep
from flatgrad.ad.compiler.cuda.rows import estimates
from flatgrad.ad.compiler.kernels.program import CallStep, LoopStep, ProductStep, walk
from flatgrad.ad.python.guards.history import Inputs, TraceHistory
from flatgrad.ad.python.paths import PathStage
from flatgrad.ad.transforms.arguments import JitArguments
from flatgrad.ad.transforms.recording import JitRecording


def compiled_for_gpu(f, *args):
    """From arguments on the host."""
    with target.aiming_at(target.GPU):
        recording = JitRecording(
            JitArguments(fg.jit(f), args, {}), PathStage((), True), TraceHistory(), Inputs.NONE, by_value=True
        )
        recording.run()
    return CompiledForGpu(recording.closure, recording.inputs.weak, {})


def _totals(steps, code):
    """Kernels, calls of libraries, and bytes. A loop of unknown length counts once, as does each side of a branch."""
    totals = np.zeros(3, int)
    for step in steps:
        if step in code.launches:
            nbytes = estimates.traffic(getattr(step, "ops", ())) + getattr(step, "partial_bytes", 0)
            totals += len(code.launches[step]), 0, nbytes
        elif isinstance(step, ProductStep | CallStep):
            views = step.operands + step.results if isinstance(step, CallStep) else [step.a, step.b, step.c]
            totals += 0, 1, sum(map(estimates.distinct_bytes, views))
        else:
            totals += sum(_totals(b.steps, code) for b in step.blocks) * (
                step.size if isinstance(step, RepeatStep) else 1
            )
    return totals


def counts():
    table.header("Model", "Kernels", "Library calls", "Bytes moved", "Most registers", "Spilled", "Most shared memory")
    for row in GPU_MODELS:
        sizes = dict(row.options)
        name = sizes.pop("program", None)
        loss, *args = (
            getattr(programs, name)(models.flatgrad_library(), **sizes) if name else lorenz.flatgrad_program(**sizes)
        )
        compiled = compiled_for_gpu(fg.value_and_grad(loss), *args)
        steps = compiled.program.body.steps
        kernels, calls, nbytes = _totals(steps, compiled.code)
        registers, spilled, shared = np.max(list(ptxas.needs(str(compiled.code.source)).values()), axis=0)
        moved = "-" if any(isinstance(step, LoopStep) for step in walk(steps)) else table.size(nbytes)
        table.line(
            f"`{row.name}`", f"{kernels:,}", f"{calls:,}", moved, str(registers), f"{spilled} B", f"{shared:,} B"
        )
