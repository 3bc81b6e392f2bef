"""Large products and routines on many items, cut into parts for the CPU's threads."""

from collections.abc import Iterable, Iterator

from flatgrad.ad.compiler.kernels import operations
from flatgrad.ad.compiler.kernels.program import Block, CallStep, MapStep, Part, ProductStep, Step, View, walk
from flatgrad.ad.compiler.render.products import THIN
from flatgrad.ad.core import ArrayType, type_of

_SHARED_PRODUCT = 2**19  # multiplications from which a product is worth sharing out
_ROWS, _COLUMNS = 96, 32  # the fewest per part of a product
_RUN = 4096  # bytes
_PART_OF_CALL, _MOST_PARTS = 2**18, 32  # operations in a part


def outside_maps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in () if isinstance(step, MapStep) else step.blocks:
            yield from outside_maps(block.steps)


def split_large_steps(block: Block) -> None:
    """Split each large product or routine into a map over parts of its result, and a step for the remainder."""
    steps: list[Step] = []
    for step in block.steps:
        for inner in () if isinstance(step, MapStep) else step.blocks:
            split_large_steps(inner)
        parts = _parts(step) if isinstance(step, ProductStep) and step.work >= _SHARED_PRODUCT else [step]
        parts = _by_items(step) if isinstance(step, CallStep) else parts
        for part in walk(parts):
            part.line = part.line or step.line
        steps += parts
    block.steps = steps


def _by_items(call: CallStep) -> list[Step]:
    routine, count = call.routine, min(call.work_on_items // _PART_OF_CALL, _MOST_PARTS)
    if routine is None or count < 2 or (items := routine.integers[0]) < 2:
        return [call]
    each = items // min(1 << count.bit_length() - 1, items)
    each -= each % 8 if each > 8 else 0  # a library may take several items in a vector
    count, ends = items // each, len(call.operands)
    arrays, scratch = [*call.operands, *call.results], []
    if routine.scratch:
        scratch.append(arrays.pop())

    def on(items: int, views: list[View]) -> CallStep:
        return CallStep(
            call.node, routine._replace(integers=(items, *routine.integers[1:])), views[:ends], views[ends:]
        )

    rows = [View(v.buffer, (items, v.size // items), (v.size // items, 1), v.offset) for v in arrays]
    stacks = [View(v.buffer, (count, each * v.shape[1]), (each * v.shape[1], 1), v.offset) for v in rows]
    parts, own = [Part(view.batch_element(), view) for view in stacks], [View.new(type_of(view)) for view in scratch]
    body = Block([on(each, [*(part.element for part in parts), *own])], [view.buffer for view in own])
    rest = [view.slice([range(count * each, items), range(view.shape[1])]) for view in rows]
    return [MapStep(count, body, parts[:ends], parts[ends:]), *[on(items % each, rest + scratch)] * bool(items % each)]


def _parts(product: ProductStep) -> list[Step]:
    a, b, c = product.a, product.b, product.c
    if len(c.shape) > 2:
        return [_over_stack([a, b, c], product.add)]
    # Parts side by side each pack only their own columns of b.
    by_columns = c.shape[1] >= 2 * _COLUMNS and c.shape[0] < 8 * c.shape[1] and not _strides_far(a)
    if by_columns or c.shape[0] < 2 * _ROWS:
        a, b, c = (view.select([1, 0]) for view in (b, a, c))
    length, least = c.shape[0], _COLUMNS if c is not product.c else _ROWS
    if c.shape[1] <= THIN and a.strides[0] == 1:  # memory bandwidth needs long contiguous runs
        least = max(least, min(_RUN // a.dtype.itemsize, length // 2))
    if length < 2 * least:
        return [product]
    count = 2 ** min((length // least).bit_length() - 1, (product.work // _SHARED_PRODUCT).bit_length(), 4)
    rows = length // count if length % (8 * count) == 0 else length // count // 16 * 16
    count = length // rows
    stacks = [View(v.buffer, (count, rows, v.shape[1]), (rows * v.strides[0], *v.strides), v.offset) for v in (a, c)]
    rest = [view.slice([range(count * rows, length), range(view.shape[1])]) for view in (a, c)]
    whole = _over_stack([stacks[0], b.broadcast((count, *b.shape)), stacks[1]], product.add)
    return [whole, ProductStep(rest[0], b, rest[1], product.add)] if rest[1].size else [whole]


def _over_stack(views: list[View], add: bool) -> MapStep:
    a, b, c = (Part(view.batch_element(), view) for view in views)
    body = Block([ProductStep(a.element, b.element, c.element, add)])
    if len(a.element.shape) == 2 and a.whole.strides[0] and _strides_far(a.element) and c.element.shape[1] > THIN:
        near = View.new(ArrayType(a.element.shape[::-1], a.element.dtype)).select([1, 0])
        body = Block([operations.copy(a.element, near), ProductStep(near, b.element, c.element, add)], [near.buffer])
    return MapStep(c.whole.shape[0], body, [a, b], [c])


def _strides_far(a: View) -> bool:
    """Whether a is a transposed matrix whose columns lie so far apart that they evict each other from the cache."""
    return a.strides[0] == 1 and a.strides[1] * a.dtype.itemsize >= 1024 and a.shape[1] >= 64
