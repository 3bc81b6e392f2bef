"""Double buffering: carries that swap their memory at the end of an iteration, in place of a copy."""

from collections.abc import Sequence

from flatgrad.ad.compiler.kernels.buffers import LOCAL
from flatgrad.ad.compiler.kernels.program import Block, Buffer, Kernel, View

_DOUBLE_BUFFERED = 4096  # bytes from which a second buffer beats a copy


def _is_read_shifted(carry: View, body: Block) -> bool:
    """Whether the body reads the carry at shifted positions, so that its new value cannot be computed in place."""
    loads = [op for step in body.steps if isinstance(step, Kernel) and step.size * 2 > carry.size for op in step.ops]
    return any(op.kind == "load" and op.view.buffer is carry.buffer and (op.box or op.view.offset) for op in loads)


def _is_made_in_parts(value: Buffer, body: Block) -> bool:
    """Whether several steps write the value, so that fusion cannot redirect it into the carry."""
    writers = [step for step in body.steps if value in step.writes]
    return len(writers) > 1 or not all(isinstance(step, Kernel) for step in writers)


def cycles(moves: Sequence[tuple[View, View]], carries: set[Buffer], body: Block) -> list[list[Buffer]]:
    """The moves from values to carries that can be pointer swaps. In a cycle, each buffer takes the next one's memory.
    The last may be a temporary of the body, which then takes the first one's."""
    sources: dict[Buffer, Buffer] = {}
    views = {result.buffer: result for _, result in moves}
    for value, result in moves:
        fits = value.is_whole and result.is_whole and result.buffer.nbytes > LOCAL and not value.buffer.home
        if fits and result.buffer in carries and value.buffer not in sources.values():
            sources[result.buffer] = value.buffer
    temporaries, taken, found = set(body.buffers), set(sources.values()), []
    for first in sorted(sources, key=taken.__contains__):  # the heads of chains come first
        chain = [first]
        while chain[-1] in sources:
            chain.append(sources.pop(chain[-1]))
        if len(chain) > 2 and chain[-1] is first:
            found.append(chain[:-1])
        elif len(chain) > 1 and chain[-1] in temporaries:
            is_copied = _is_read_shifted(views[first], body) or _is_made_in_parts(chain[-1], body)
            found += [chain] if len(chain) > 2 or (first.nbytes >= _DOUBLE_BUFFERED and is_copied) else []
    return found
