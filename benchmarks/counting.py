"""What can be said of the GPU's models without a GPU: their kernels, the bytes that those move, and their registers."""

import functools

import numpy as np

import flatgrad as fg
from benchmarks import ptxas, table
from benchmarks.rows import GPU_MODELS, GPU_PROGRAMS
from benchmarks.workloads import lorenz, models, plain, programs
from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.cuda.executable import CompiledForGpu
from flatgrad.ad.compiler.cuda.repeats import RepeatStep
from flatgrad.ad.compiler.cuda.rows import estimates
from flatgrad.ad.compiler.kernels.program import CallStep, LoopStep, MapStep, ProductStep, walk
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


def _kernels(steps, code, repeats=1):
    """The estimated work and the threads of each."""
    for step in steps:
        if step in code.launches:
            yield repeats * step.work, max(launch.threads for launch in code.launches[step])
        for block in () if step in code.launches else step.blocks:
            yield from _kernels(block.steps, code, repeats * (step.size if isinstance(step, RepeatStep) else 1))


def threads_of_heaviest(compiled):
    return max(_kernels(compiled.program.body.steps, compiled.code))[1]


def compiled_row(row):
    sizes = dict(row.options)
    name = sizes.pop("program", None)
    if row.workload == "plain":
        module = plain.load(name)
        args = module.data(**sizes)
        return compiled_for_gpu(plain.derived(module, fg, plain.as_written(module, args)), *args)
    make = functools.partial(getattr(programs, name), models.flatgrad_library()) if name else lorenz.flatgrad_program
    loss, *args = make(**sizes)
    return compiled_for_gpu(fg.value_and_grad(loss), *args)


def counts():
    table.header("Workload", "Kernels", "Library calls", "Threads", "Bytes moved", "Registers", "Spilled")
    for row in [*GPU_MODELS, *GPU_PROGRAMS]:
        compiled = compiled_row(row)
        steps = compiled.program.body.steps
        kernels, calls, nbytes = _totals(steps, compiled.code)
        registers, spilled, _ = np.max(list(ptxas.needs(str(compiled.code.source)).values()), axis=0)
        is_known = not any(isinstance(step, LoopStep) or type(step) is MapStep for step in walk(steps))
        numbers = (f"{number:,}" for number in (kernels, calls, threads_of_heaviest(compiled)))
        table.line(f"`{row.name}`", *numbers, table.size(nbytes) if is_known else "-", registers, f"{spilled} B")
