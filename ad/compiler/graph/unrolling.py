"""Decides whether to unroll a short loop that fills the rows of an array, such as a solver's stages."""

from collections.abc import Callable

from flatgrad.ad.compiler import target
from flatgrad.ad.core.graph import Graph
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.products import matmul

_FEW_ITERATIONS = 7
_SHORT_ROW, _FEW_OPERATIONS = 12, 80  # up to which all rows stay in registers
_OPERATIONS_ON_GPU = 200


def pays(body: Callable[[], Graph], iterations: int, size: int) -> bool:
    """``body`` records one iteration. Unrolling pays for small bodies. On a GPU it also pays for those too wide for one
    kernel, since each iteration of such a loop costs a dozen launches."""
    is_gpu = target.current().is_gpu
    if iterations > _FEW_ITERATIONS or (size > _SHORT_ROW and not is_gpu):
        return False
    nodes = list(body().walk())
    is_simple = not any(node.graphs or node.primitive is matmul for node in nodes)
    if size <= _SHORT_ROW and len(nodes) <= _FEW_OPERATIONS and is_simple:
        return True
    widest = max([iterations * size, *(cost.size(var) for node in nodes for var in node.outputs)])
    is_straight = not any(node.primitive is loop for node in nodes)
    return is_gpu and widest > target.SMALL_IN_LOOP and len(nodes) <= _OPERATIONS_ON_GPU and is_straight
