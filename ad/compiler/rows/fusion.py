"""Program to program: which kernels of a block are joined, and along which axes."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.program import Block, Buffer, Kernel, Step
from flatgrad.ad.compiler.rows import estimates, forms
from flatgrad.ad.compiler.rows.joining import Joining

_REACH = 12  # steps in a row that may be passed over


class _Replacement(NamedTuple):
    """``taken`` steps give way to those that are ``done``, and those that may yet be joined with others."""

    gain: float  # microseconds
    taken: int
    done: Sequence[Step]
    rest: Sequence[Step]
    partials: Sequence[Buffer]


def _divisions(kernel: Kernel) -> Iterator[Joining]:
    shape = [n for n in kernel.shape if n > 1]
    for own in [shape, shape[:-1]] if shape[-1] <= forms.DEEPEST else [shape]:
        for axis in range(len(own)):
            yield from (Joining(math.prod(own[:axis]), math.prod(own[axis:]), is_whole) for is_whole in (True, False))


def _time(kernel: Kernel) -> float:
    return estimates.microseconds(estimates.traffic(kernel.ops), kernel.work, kernel.size)


def _joined(joining: Joining, steps: deque[Step], readers: Counter[Buffer], own: set[Buffer]) -> _Replacement | None:
    """A step that does not fit goes ahead of the joined ones if it can, and else behind them."""
    joined, deferred, ahead, behind = Step(), Step(), list[Step](), list[Step]()
    taken = before = after = 0
    for position, step in enumerate(steps):
        is_free = not step.conflicts(deferred)
        if is_free and isinstance(step, Kernel) and joining.add(step):
            joined.include(step)
            taken, before, after = position + 1, len(ahead), len(behind)
        elif not taken or position - taken >= _REACH:
            break
        elif is_free and not step.conflicts(joined):
            ahead.append(step)
        else:
            deferred.include(step)
            behind.append(step)
    if len(joining.kernels) < 2:
        return None
    inside = Counter(buffer for kernel in joining.kernels for buffer in kernel.reads)
    step, totals = joining.finished(lambda buffer: buffer not in own or readers[buffer] > inside[buffer])
    time = estimates.microseconds(estimates.traffic(step.ops) + step.partial_bytes, step.work, step.tiling.threads)
    gain = sum(map(_time, joining.kernels)) - time - sum(map(_time, totals))
    partials = [*step.by_tile.values(), *step.by_column.values()]
    return _Replacement(gain, taken, [*ahead[:before], step], [*totals, *behind[:after]], partials)


def fuse_rows(block: Block, smallest: int) -> None:
    """Only a kernel of more than ``smallest`` elements starts a RowStep."""
    readers, own = Counter(buffer for step in block.steps for buffer in step.reads), set(block.buffers)
    steps, block.steps = deque(block.steps), []
    while steps:
        first = steps[0]
        divisions = _divisions(first) if isinstance(first, Kernel) and first.size > smallest else ()
        options = [option for joining in divisions if (option := _joined(joining, steps, readers, own))]
        best = max(options, key=lambda option: option.gain, default=None)
        if best is None or best.gain <= 0:
            block.steps.append(steps.popleft())
            continue
        for _ in range(best.taken):
            steps.popleft()
        steps.extendleft(reversed(best.rest))
        block.steps += best.done
        block.buffers += best.partials
