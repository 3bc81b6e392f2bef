"""Chooses which steps of a block to fuse row-wise, and along which axes."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.cuda.rows import estimates, forms
from flatgrad.ad.compiler.cuda.rows.joining import Joining
from flatgrad.ad.compiler.cuda.rows.row_tiles import RowTiling
from flatgrad.ad.compiler.kernels.program import Block, Buffer, Kernel, ProductStep, Step

_REACH = 12  # consecutive steps that the search may skip


class _Gathered(NamedTuple):
    """The first ``taken`` steps of a search.

    Those that were not fused move ``ahead`` of the fused step or ``behind`` it.
    """

    taken: int
    ahead: Sequence[Step]
    behind: Sequence[Step]


class _Replacement(NamedTuple):
    """A candidate fusion.

    The ``totals`` kernels finish the reductions of ``step`` from its ``partials``, and may be fused in turn.
    """

    gain: float
    gathered: _Gathered
    step: Step
    totals: Sequence[Step]
    partials: Sequence[Buffer]


def _gathered(steps: deque[Step], add: Callable[[Step], bool]) -> _Gathered:
    joined, deferred, ahead, behind = Step(), Step(), list[Step](), list[Step]()
    taken = before = after = 0
    for position, step in enumerate(steps):
        is_free = not step.conflicts(deferred)
        if is_free and add(step):
            joined.include(step)
            taken, before, after = position + 1, len(ahead), len(behind)
        elif not taken or position - taken >= _REACH:
            break
        elif is_free and not step.conflicts(joined):
            ahead.append(step)
        else:
            deferred.include(step)
            behind.append(step)
    return _Gathered(taken, ahead[:before], behind[:after])


def _replace(block: Block, options: Callable[[deque[Step]], Iterator[_Replacement]]) -> None:
    """Greedily replace steps, from the first on, by the option with the highest gain."""
    steps, block.steps = deque(block.steps), []
    while steps:
        best = max(options(steps), key=lambda option: option.gain, default=None)
        if best is None or best.gain <= 0:
            block.steps.append(steps.popleft())
            continue
        for _ in range(best.gathered.taken):
            steps.popleft()
        steps.extendleft(reversed([*best.totals, *best.gathered.behind]))
        block.steps += [*best.gathered.ahead, best.step]
        block.buffers += best.partials


def _divisions(kernel: Kernel) -> Iterator[Joining]:
    shape = [n for n in kernel.shape if n > 1]
    for own in [shape, shape[:-1]] if shape[-1] <= forms.DEEPEST else [shape]:
        for axis in range(len(own)):
            yield from (Joining(math.prod(own[:axis]), math.prod(own[axis:]), is_whole) for is_whole in (True, False))


def _time(kernel: Kernel) -> float:
    return estimates.microseconds(estimates.traffic(kernel.ops), kernel.work, kernel.size)


def fuse_rows(block: Block, smallest: int) -> None:
    """Fuse kernels into ``RowStep``s, each starting at a kernel of over ``smallest`` elements.

    Gains are in microseconds.
    """
    readers, own = Counter(buffer for step in block.steps for buffer in step.reads), set(block.buffers)

    def option(joining: Joining, gathered: _Gathered) -> _Replacement:
        inside = Counter(buffer for kernel in joining.kernels for buffer in kernel.reads)
        step, totals = joining.finished(lambda buffer: buffer not in own or readers[buffer] > inside[buffer])
        time = estimates.microseconds(estimates.traffic(step.ops) + step.partial_bytes, step.work, step.tiling.threads)
        gain = sum(map(_time, joining.kernels)) - time - sum(map(_time, totals))
        return _Replacement(gain, gathered, step, totals, [*step.by_tile.values(), *step.by_column.values()])

    def options(steps: deque[Step]) -> Iterator[_Replacement]:
        first = steps[0]
        for joining in _divisions(first) if isinstance(first, Kernel) and first.size > smallest else ():
            gathered = _gathered(steps, joining.add)
            yield from [option(joining, gathered)] if len(joining.kernels) > 1 else []

    _replace(block, options)


def fuse_row_tiles(block: Block, is_small: Callable[[Step], bool]) -> None:
    """Fuse steps into maps over row tiles, each starting at a product too large for one block.

    Gains are in launches.
    """
    users, own = Counter(buffer for step in block.steps for buffer in step.buffers), set(block.buffers)

    def options(steps: deque[Step]) -> Iterator[_Replacement]:
        if isinstance(first := steps[0], ProductStep) and not is_small(first):
            gathered = _gathered(steps, (tiling := RowTiling(first)).add)
            inside = Counter(buffer for step in tiling.steps for buffer in step.buffers)
            if len(tiling.steps) > 2:
                step, totals, partials = tiling.finished(lambda b: b in own and users[b] == inside[b])
                yield _Replacement(len(tiling.steps) - 1 - len(totals), gathered, step, totals, partials)

    _replace(block, options)
