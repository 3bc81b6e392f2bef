"""Where each buffer of a function lives: in a local variable, or at an offset in one arena that reuses dead space."""

import bisect
from dataclasses import dataclass, field

from flatgrad.ad.compiler.kernels.program import Block, Buffer, MapStep, Step

ALIGNMENT = 64
LOCAL = 256  # bytes up to which a buffer is a local variable, which the C compiler may keep in registers

Offsets = dict[Buffer | Step, int]  # of buffers, and of each map's own arena


@dataclass
class Plan:
    offsets: Offsets = field(default_factory=dict)
    locals: set[Buffer] = field(default_factory=set)
    maps: dict[Step, "Plan"] = field(default_factory=dict)  # the body of a map is a function of its own
    size: int = 0
    stack: int = 0


@dataclass(frozen=True)
class Planner:
    stack: int = 32_768  # bytes of locals per function

    def may_be_local(self, buffer: Buffer) -> bool:
        return buffer.nbytes <= LOCAL

    def plan(self, block: Block) -> Plan:
        plan = Plan()
        plan.offsets, plan.size = self.place(block, plan)
        return plan

    def place(self, block: Block, plan: Plan) -> tuple[Offsets, int]:
        """Arena offsets for a block and those nested in it, and their total size. Inner blocks get locals first."""
        nested = [self.inside_map(s, plan) if isinstance(s, MapStep) else self._inside(s, plan) for s in block.steps]
        own = {buffer for buffer in block.buffers if buffer.home is None}
        last = {buffer: step for step in block.steps for buffer in step.buffers}
        arena, offsets = _Arena(), Offsets()
        for step, (inner, nbytes_inside) in zip(block.steps, nested, strict=True):
            for buffer in step.buffers:
                if buffer not in own or buffer in offsets or buffer in plan.locals:
                    continue
                if self.may_be_local(buffer) and plan.stack + buffer.nbytes < self.stack:
                    plan.locals.add(buffer)
                    plan.stack += buffer.nbytes
                else:
                    offsets[buffer] = arena.take(buffer.nbytes)
            if inner:
                base = arena.take(nbytes_inside)
                offsets.update({key: base + offset for key, offset in inner.items()})
                arena.release(base)
            for buffer in step.buffers:
                if last[buffer] is step and buffer in offsets:
                    arena.release(offsets[buffer])
        return offsets, arena.size

    def inside_map(self, step: MapStep, plan: Plan) -> tuple[Offsets, int]:
        plan.maps[step] = self.plan(step.body)
        return {step: 0}, plan.maps[step].size

    def _inside(self, step: Step, plan: Plan) -> tuple[Offsets, int]:
        placed = [self.place(block, plan) for block in step.blocks]
        merged = {key: offset for offsets, _ in placed for key, offset in offsets.items()}
        return merged, max((nbytes_inside for _, nbytes_inside in placed), default=0)


class _Arena:
    """First fit over a sorted list of gaps."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []
        self.ends: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        nbytes = max(-(-nbytes // ALIGNMENT), 1) * ALIGNMENT
        fits = (i for i, (start, end) in enumerate(self.gaps) if end - start >= nbytes or end == self.size)
        at = next(fits, None)
        start, end = (self.size, self.size) if at is None else self.gaps.pop(at)
        if start + nbytes < end:
            bisect.insort(self.gaps, (start + nbytes, end))
        self.ends[start], self.size = start + nbytes, max(self.size, start + nbytes)
        return start

    def release(self, start: int) -> None:
        end, at = self.ends.pop(start), bisect.bisect(self.gaps, (start,))
        if at < len(self.gaps) and self.gaps[at][0] == end:
            end = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, end))
