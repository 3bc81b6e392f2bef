"""Kernel fusion: merges kernels over the same elements, so that their intermediates stay out of memory."""

from collections import Counter
from collections.abc import Iterator

from flatgrad.ad.compiler.kernels.program import (
    WORLD,
    Block,
    Buffer,
    Kernel,
    Op,
    ProductStep,
    Program,
    Step,
    View,
    with_views,
)
from flatgrad.ad.core import Shape
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.elementwise import accumulate, add

_MOST_OPS = 4000  # per kernel, counted before its loads and stores are dropped
_REACH = 16  # how many steps back a kernel looks for a partner
_COPY_REACH = 500  # a copy looks further: results are delivered long after they are made
_VECTOR, _IN_CACHE = 16, 2**15  # elements
_WITH_SCATTER = 3  # operations that are cheaper unvectorised beside a scatter than stored in memory


def fuse(program: Program, for_cpu: bool = False) -> Program:
    _fuse_block(program.body, for_cpu)
    return program


def _fuse_block(block: Block, for_cpu: bool) -> None:
    steps: list[Step] = []
    for step in _with_direct_products(block):
        for inner in step.blocks:
            _fuse_block(inner, for_cpu)
        steps.append(step)
        position = len(steps) - 1 if isinstance(step, Kernel) else None
        while position is not None:
            position = _merge_back(steps, position, for_cpu)
    steps = [Kernel(s.shape, _forwarded(s.ops)) if isinstance(s, Kernel) else s for s in steps]
    unread = set(block.buffers).difference(*(step.reads for step in steps))
    steps = [Kernel(s.shape, _needed(s.ops, unread)) if isinstance(s, Kernel) else s for s in steps]
    block.steps = [step for step in steps if not isinstance(step, Kernel) or step.ops]


def _with_direct_products(block: Block) -> Iterator[Step]:
    """The steps, with each product that is only copied or added somewhere writing there directly."""
    readers = Counter(buffer for step in block.steps for buffer in step.reads)
    own, steps = set(block.buffers), list(block.steps)
    waiting: dict[Buffer, int] = {}  # products whose operands and result have not been written since
    for position, step in enumerate(steps):
        if isinstance(step, Kernel) and (source := _moved(step)) and source.buffer in waiting:
            product, target = steps[waiting[source.buffer]], step.ops[-1].view
            assert isinstance(product, ProductStep)
            target = target.reshape(product.c.shape) if source.is_whole else None
            if target is not None and target.buffer not in product.reads:
                steps[waiting.pop(source.buffer)] = Step()
                steps[position] = ProductStep(product.a, product.b, target, add=len(step.ops) > 2)
                steps[position].line = product.line
        waiting = {b: i for b, i in waiting.items() if step.writes.keys().isdisjoint(steps[i].buffers)}
        if isinstance(step, ProductStep) and step.c.buffer in own and readers[step.c.buffer] == 1:
            waiting[step.c.buffer] = position
            waiting = dict(list(waiting.items())[-_REACH:])
    return (step for step in steps if step.reads or step.writes)


def _moved(kernel: Kernel) -> View | None:
    """The source of a kernel that does nothing but ``target = source`` or ``target += source``."""
    ops = kernel.ops
    if ops[-1].kind != "store" or any(op.picks or op.box for op in ops):
        return None
    if len(ops) == 2:
        return ops[0].view
    return (
        ops[1].view if len(ops) == 4 and ops[2].operator in (add, accumulate) and ops[0].view == ops[3].view else None
    )


def _merge_back(steps: list[Step], position: int, for_cpu: bool) -> int | None:
    """Fuse the kernel at this position into an earlier one, and return that one's new position. Steps between them on
    which the kernel depends move ahead of both."""
    kernel = steps[position]
    assert isinstance(kernel, Kernel)
    is_copy = _moved(kernel) is not None
    awaited, ahead, behind = Step(), list[Step](), list[Step]()
    reach = range(max(position - (_COPY_REACH if is_copy else _REACH), 0), position)
    farthest = next((k for k in reach if _pays(steps[k], kernel)), position)
    for earlier in reversed(range(farthest, position)):
        step = steps[earlier]
        if isinstance(step, Kernel) and len(step.ops) + len(kernel.ops) > _MOST_OPS:
            break
        blocked = step.conflicts(awaited)
        is_wanted = not blocked and _pays(step, kernel)
        if (
            isinstance(step, Kernel)
            and is_wanted
            and not (for_cpu and _loses_vectors(step, kernel))
            and _merge(step, kernel)
        ):
            steps[earlier : position + 1] = [*ahead[::-1], step, *behind[::-1]]
            return earlier + len(ahead)
        if not isinstance(step, Kernel) and not is_copy:
            break
        if blocked or step.conflicts(kernel):
            awaited.include(step)
            ahead.append(step)
        else:
            behind.append(step)
    return None


def _pays(first: Step, second: Kernel) -> bool:
    """Whether merging the two would save anything."""
    if not isinstance(first, Kernel) or first.size != second.size:
        return False
    if first.size == 1:
        return True
    if WORLD in first.writes or WORLD in second.writes:  # checks must keep their order, and would stop vectorisation
        return False
    if not first.writes.keys().isdisjoint(second.reads.keys()):
        return True
    is_shared = not first.reads.keys().isdisjoint(second.reads.keys())
    # A gather is better fused with its consumer.
    return is_shared and not any(op.picks and op.kind == "load" for op in second.ops)


def _loses_vectors(first: Kernel, second: Kernel) -> bool:
    """Whether fusing with a scalar scatter would stop much arithmetic from being vectorised."""
    if not _VECTOR <= first.size <= _IN_CACHE:
        return False
    if not any(op.may_conflict(slice(-1, None)) for op in first.ops + second.ops):
        return False
    return sum(cost.of_operator(op.operator) for op in first.ops + second.ops if op.kind == "apply") > _WITH_SCATTER


def _merge(first: Kernel, second: Kernel) -> bool:
    """Append the second kernel to the first, unless there is a dependence between different elements."""
    shape, before, after = first.shape, first.ops, _reshaped(second, first.shape)
    if after is None:
        shape, before, after = second.shape, _reshaped(first, second.shape) or [], second.ops
    if not before or (first.size > 1 and not _independent(before, after)):
        return False
    first.shape, first.ops = shape, before + after
    first.include(second)
    return True


def _reshaped(kernel: Kernel, shape: Shape) -> list[Op] | None:
    if kernel.shape == shape:
        return kernel.ops
    if kernel.has_boxes:
        return None
    views: dict[View, View] = {}
    for old in dict.fromkeys(op.view for op in kernel.ops if op.view):
        if not (view := old.reshape(shape)):
            return None
        views[old] = view.broadcast(shape)
    return with_views(kernel.ops, views.__getitem__)


def _independent(before: list[Op], after: list[Op]) -> bool:
    """Whether no element of the later ops depends on another element of the earlier ones."""
    accesses: dict[Buffer, list[Op]] = {}
    for op in after:
        if op.view:
            accesses.setdefault(op.view.buffer, []).append(op)
    for a in before:
        for b in accesses.get(a.view.buffer, ()) if a.view else ():
            if a.kind == b.kind == "load":
                continue
            same = a.view == b.view and not (a.picks or b.picks or a.box or b.box) and "reduce" not in (a.kind, b.kind)
            if not same and a.extent[0] <= b.extent[1] and b.extent[0] <= a.extent[1]:
                return False
    both = before + after
    if any(op.box for op in both) and any(op.kind == "reduce" or op.picks for op in both):
        return False
    # Reductions fix the loop order, a scatter must keep its own, and a GPU kernel can have only one scatter.
    patterns = {tuple(stride == 0 for stride in op.view.strides) for op in before + after if op.kind == "reduce"}
    return len(patterns) + sum(op.kind == "store" and bool(op.picks) for op in before + after) <= 1


def _forwarded(ops: list[Op]) -> list[Op]:
    """Store-to-load forwarding: drops loads of what the kernel has already loaded or stored."""
    known: dict[Buffer, dict[View, Op]] = {}
    same: dict[Op, Op] = {}
    kept = []
    for op in ops:
        op.args = tuple(same.get(arg, arg) for arg in op.args)
        held = known.setdefault(op.view.buffer, {}) if op.view else {}
        if op.kind == "load" and not op.picks and not op.box and held.setdefault(op.view, op) is not op:
            same[op] = held[op.view]
            continue
        if op.kind == "store" and op.picks:
            held.clear()
        elif op.kind == "store":
            held[op.view] = op.args[0]  # merging has made sure that the other views are disjoint from this one
        kept.append(op)
    return kept


def _needed(ops: list[Op], unread: set[Buffer]) -> list[Op]:
    """Dead store elimination, followed by that of the ops that only those stores need."""
    live: set[Op] = set()
    for op in reversed(ops):
        if op in live or op.kind == "check" or (op.kind in ("store", "reduce") and op.view.buffer not in unread):
            live.update((op, *op.args))
    return [op for op in ops if op in live]
