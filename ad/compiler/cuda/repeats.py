"""Unrolls counted loops at the level of launches: the body's launches are recorded once for each iteration.

Each launch then has its own iteration's addresses. So the device needs no loop counter and no copies to a tape, and a
carry can be double-buffered.
"""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.cuda.batching import Batching, new_stack
from flatgrad.ad.compiler.cuda.tapes import families
from flatgrad.ad.compiler.kernels import operations
from flatgrad.ad.compiler.kernels.program import (
    MOST_REPEATED,
    Block,
    Buffer,
    Kernel,
    LoopStep,
    MapStep,
    Op,
    Part,
    Step,
    View,
)
from flatgrad.ad.core import type_of

_MOST_WORK = 2e12  # operations, or about a second: Ctrl-C cannot interrupt an unrolled loop


class RepeatStep(MapStep):
    """An unrolled loop: a map whose batch elements are iterations, and run in order.

    Each has at most ``launches`` launches. After each, the two buffers of every pair in ``swaps`` are exchanged.
    """

    launches = 0

    def __init__(
        self, iterations: int, body: Block, xs: list[Part], ys: list[Part], swaps: Sequence[Sequence[View]]
    ) -> None:
        super().__init__(iterations, body, xs, ys)
        self.swaps = [(carry.buffer, spare.buffer) for carry, spare in swaps]
        self.include(Step(both := [view for pair in swaps for view in pair], both))


def _iterations(loop: LoopStep, known: dict[Buffer, int]) -> int | None:
    limit = known.get(loop.limit.buffer, loop.limit.buffer.literal)
    return int(limit) if loop.is_counted and loop.go.buffer.literal and limit is not None and limit > 0 else None


def _chosen(block: Block, launches: dict[Step, int]) -> dict[LoopStep, int]:
    """The loops to unroll, with their iteration counts. Loops that share tapes are unrolled together or not at all."""
    known, chosen = dict[Buffer, int](), dict[LoopStep, int]()
    for loop in block.steps:
        if isinstance(loop, LoopStep) and (iterations := _iterations(loop, known)):
            known.update({loop.iterations.buffer: iterations, **{y.whole.buffer: iterations for y in loop.ys}})
            are_numbers = all(isinstance(part.element.dtype, np.dtype) for part in loop.xs + loop.ys)
            are_long = all(known.get(x.whole.buffer, 0) >= iterations for x in loop.xs)
            is_short = loop in launches and iterations * launches[loop] <= MOST_REPEATED
            is_short = is_short and iterations * sum(step.work for step in loop.body.steps) <= _MOST_WORK
            chosen.update({loop: iterations} if are_numbers and are_long and is_short and not loop.frees_tapes else {})
    together = [family for family in families(block) if all(step in chosen for step in family)]
    taped = {step for family in together for step in family}
    return {loop: iterations for loop, iterations in chosen.items() if loop in taped or not loop.xs + loop.ys}


def _swaps(loop: LoopStep) -> list[tuple[View, View]]:
    """Remove each final copy from a temporary to a carry. Returns the pairs of buffers to swap instead."""
    body, later, swaps = loop.body, Step(), list[tuple[View, View]]()
    for step in body.steps[::-1]:
        if isinstance(step, Kernel) and [op.kind for op in step.ops] == ["load", "store"]:
            (load, store), taken = step.ops, {view.buffer for pair in swaps for view in pair}
            spare, carry = load.view, store.view
            is_plain = spare.is_whole and carry.is_whole and not (load.picks or load.box or store.picks)
            is_carried = carry.buffer in loop.writes and spare.buffer in body.buffers and not spare.buffer.home
            if is_plain and is_carried and not {spare.buffer, carry.buffer} & {*later.buffers, *taken}:
                swaps.append((carry, spare))
                body.steps.remove(step)
                body.buffers.remove(spare.buffer)
                continue
        later.include(step)
    return swaps


def _elements(marks: np.ndarray, view: View) -> np.ndarray:
    return np.lib.stride_tricks.as_strided(marks[view.offset :], view.shape, view.strides)


def _borders(body: Block, carry: Buffer, spare: Buffer) -> list[Kernel]:
    """Remove and return the kernels that only copy elements that no iteration changes, such as a stencil's edges.

    They need to run only once.
    """

    def is_copy(op: Op) -> bool:
        if op.picks or op.box or op.kind not in ("load", "store"):
            return False
        return op.view.buffer is carry if op.kind == "load" else op.view == op.args[0].view._replace(buffer=spare)

    writers = [step for step in body.steps if spare in step.writes or carry in step.writes]
    kernels = [step for step in writers if isinstance(step, Kernel) and carry not in step.writes]
    borders = [kernel for kernel in kernels if all(map(is_copy, kernel.ops))]
    if not borders or kernels != writers:
        return []
    is_changed = np.zeros(spare.size, bool)
    for op in (op for kernel in kernels if kernel not in borders for op in kernel.ops):
        if op.kind in ("store", "reduce") and op.view.buffer is spare:
            (is_changed if op.picks else _elements(is_changed, op.view)).fill(True)
    borders = [kernel for kernel in borders if not any(_elements(is_changed, op.view).any() for op in kernel.ops)]
    body.steps = [step for step in body.steps if step not in borders]
    return borders


def _unrolled(loop: LoopStep, iterations: int, launches: int, stacks: dict[Buffer, View], outer: Block) -> list[Step]:
    """The steps that replace a loop. ``stacks`` maps the counter and each tape element to one row per iteration."""
    body, swaps = loop.body, _swaps(loop)
    for buffer in body.buffers:  # a buffer that aliases a tape element shares its stack
        if buffer.home:
            stacks[buffer], buffer.home = stacks[buffer.home], None
    body.buffers = [buffer for buffer in body.buffers if buffer not in stacks]
    body.steps = [step for step in body.steps if type(step) is not Step]
    borders = [kernel for carry, spare in swaps for kernel in _borders(body, carry.buffer, spare.buffer)]
    batching = Batching(body, iterations, stacks, {view.buffer for pair in swaps for view in pair})
    (feeders, before), after = batching.hoisted(), batching.sunk()
    outer.buffers = [buffer for buffer in outer.buffers if buffer is not loop.counter.buffer]
    outer.buffers += [*(spare.buffer for _, spare in swaps), *(stacks[buffer].buffer for buffer in batching.made)]

    def repeated(block: Block, swaps: Sequence[Sequence[View]]) -> RepeatStep:
        used, order = Step(), range(iterations)[:: -1 if loop.reverse else 1]
        for step in block.steps:
            used.include(step)
        parts: tuple[list[Part], list[Part]] = [], []
        for buffer in (buffer for buffer in used.buffers if buffer in stacks):
            rows = stacks[buffer].slice([order, range(buffer.size)])
            parts[buffer in used.writes].append(Part(View(buffer, (buffer.size,), (1,)), rows))
        step = RepeatStep(iterations, block, *parts, swaps)
        step.line, step.launches = loop.line, launches
        return step

    first = [repeated(Block(feeders), [])] if feeders else []
    copies = [operations.copy(spare, carry) for carry, spare in swaps if iterations % 2]
    return [*borders, *first, *before, repeated(body, swaps), *copies, *after]


def repeat(block: Block, launches: dict[Step, int], constants: dict[Buffer, np.ndarray]) -> None:
    """Unroll the block's loops.

    ``launches`` gives the launches per iteration of each loop with no control flow inside.
    """
    chosen, tapes, steps = _chosen(block, launches), dict[Buffer, View](), list[Step]()
    ends: dict[Buffer, Step] = {}  # the steps that write each loop's iteration count
    for loop in block.steps:
        if not isinstance(loop, LoopStep) or not (iterations := chosen.get(loop)):
            steps.append(loop)
            continue
        tapes.update({whole.buffer: new_stack(element.buffer, iterations) for element, whole in loop.ys})
        block.buffers += [tapes[whole.buffer].buffer for _, whole in loop.ys]
        counts = np.arange(iterations)[:, None]
        numbers = View.new(type_of(counts))
        constants[numbers.buffer] = counts
        stacks = {element.buffer: tapes[whole.buffer] for element, whole in loop.xs + loop.ys}
        steps += _unrolled(loop, iterations, launches[loop], stacks | {loop.counter.buffer: numbers}, block)
        steps.append(
            ends.setdefault(
                loop.iterations.buffer, operations.copy(View.of_literal(np.int64(iterations)), loop.iterations)
            )
        )
    read = {buffer for step in steps for buffer in step.reads}
    unread = {step for buffer, step in ends.items() if buffer not in read}
    block.steps = [step for step in steps if step not in unread]
