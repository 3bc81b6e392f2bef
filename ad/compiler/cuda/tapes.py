"""Interleaves the tapes of a warp's 32 batch elements word by word, so that accesses coalesce.

An iteration then works on a copy of each element that it reads or saves.
"""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from flatgrad.ad.compiler.cuda.schedule.grids import WARP
from flatgrad.ad.compiler.kernels.program import WORLD, Block, Buffer, LoopStep, Part, Step, View, walk


class Transfer(Step):
    """A copy between an element and its ``words`` on a tape: a read if ``blank`` is given, and otherwise a save."""

    def __init__(self, element: View, words: View, blank: View | None) -> None:
        super().__init__(*(([words], [element]) if blank else ([element], [words])))
        self.element, self.words, self.blank = element, words, blank


def _taped_loops(step: Step) -> list[LoopStep]:
    return [inner for inner in walk([step]) if isinstance(inner, LoopStep) and inner.xs + inner.ys]


def _tapes(step: Step) -> set[Buffer]:
    return {buffer for buffer in step.buffers if not isinstance(buffer.dtype, np.dtype) and buffer is not WORLD}


def families(block: Block) -> Iterator[list[Step]]:
    """The sets of steps that are connected by tapes, where no tape enters or leaves the block."""
    found: dict[Buffer | Step, list[Step]] = {}
    for step in block.steps:
        if (own := _tapes(step)) or _taped_loops(step):
            family = [*dict.fromkeys(other for buffer in own for other in found.get(buffer, ())), step]
            found.update(dict.fromkeys(family, family))
            found.update({buffer: family for user in family for buffer in _tapes(user)})
    inside = {buffer for buffer in block.buffers if buffer.home is None}
    for family in {id(family): family for family in found.values()}.values():
        if all(_tapes(step) <= inside for step in family):
            yield family


def interleave(block: Block, suited: Container[Step]) -> Sequence[Step]:
    """Interleave the tapes whose users are all in ``suited``. Returns the steps that were changed."""
    users = [[step for step in family if _taped_loops(step)] for family in families(block)]
    chosen = [step for family in users if all(step in suited for step in family) for step in family]
    for loop in (loop for step in chosen for loop in _taped_loops(step)):
        loop.xs = [_in_words(loop.body, part, loop.blank) for part in loop.xs]
        loop.ys = [_in_words(loop.body, part, None) for part in loop.ys]
    return chosen


def _in_words(body: Block, part: Part, blank: View | None) -> Part:
    element = part.element
    count = WARP * element.buffer.size * -(-element.dtype.itemsize // 4)
    words, own = View(Buffer(np.dtype(np.uint32), count), (count,), (1,)), element.buffer
    uses = [k for k, step in enumerate(body.steps) if any(own in (b, b.home) for b in step.buffers)]
    if uses and not blank:
        body.steps.insert(uses[-1] + 1, Transfer(element, words, None))
    if uses:
        body.steps.insert(uses[0], Transfer(element, words, blank) if blank else Step([], [element]))
        body.buffers.insert(0, own)
    return Part(words, part.whole)
