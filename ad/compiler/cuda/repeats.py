"""Program to program: a loop whose iterations are known has its launches recorded once for each iteration.

Each launch then has the addresses of its own iteration. So nothing is counted on the device or copied to a tape, and
two buffers can trade places.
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

_MOST_WORK = 2e12  # operations, which take about a second: Ctrl-C cannot end such a loop


class RepeatStep(MapStep):
    """Its batch elements are iterations, which run in order, with up to ``launches`` in each. After each, the two
    buffers of each of ``swaps`` trade places."""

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
    """With their iterations. Loops that hand each other tapes go together."""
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
    """Takes out of the body each copy of a temporary to a carry that nothing looks at afterwards."""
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
    """Takes out the kernels that only hand on what no iteration changes, as a stencil's edges. They need to run
    once."""

    def hands_on(op: Op) -> bool:
        if op.picks or op.box or op.kind not in ("load", "store"):
            return False
        return op.view.buffer is carry if op.kind == "load" else op.view == op.args[0].view._replace(buffer=spare)

    writers = [step for step in body.steps if spare in step.writes or carry in step.writes]
    kernels = [step for step in writers if isinstance(step, Kernel) and carry not in step.writes]
    borders = [kernel for kernel in kernels if all(map(hands_on, kernel.ops))]
    if not borders or kernels != writers:
        return []
    is_changed = np.zeros(spare.size, bool)
    for op in (op for kernel in kernels if kernel not in borders for op in kernel.ops):
        if op.kind in ("store", "reduce") and op.view.buffer is spare:
            (is_changed if op.picks else _elements(is_changed, op.view)).fill(True)
    borders = [kernel for kernel in borders if not any(_elements(is_changed, op.view).any() for op in kernel.ops)]
    body.steps = [step for step in body.steps if step not in borders]
    return borders


def _recorded(loop: LoopStep, iterations: int, launches: int, stacks: dict[Buffer, View], outer: Block) -> list[Step]:
    """``stacks`` has a row for each iteration, by the buffers of the counter and the elements."""
    body, swaps = loop.body, _swaps(loop)
    for buffer in body.buffers:  # one that uses an element's memory is an element itself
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
    """``launches`` has the loops whose bodies have no control of their own, with the launches of one iteration."""
    chosen, tapes, steps = _chosen(block, launches), dict[Buffer, View](), list[Step]()
    ends: dict[Buffer, Step] = {}  # that write the number of iterations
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
        steps += _recorded(loop, iterations, launches[loop], stacks | {loop.counter.buffer: numbers}, block)
        steps.append(
            ends.setdefault(
                loop.iterations.buffer, operations.copy(View.of_literal(np.int64(iterations)), loop.iterations)
            )
        )
    read = {buffer for step in steps for buffer in step.reads}
    unread = {step for buffer, step in ends.items() if buffer not in read}
    block.steps = [step for step in steps if step not in unread]
