"""Ties inside nested graphs.

Most higher-order primitives are *transparent*: they are differentiated through their graphs, so a tie in there counts
like any other.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive
from flatgrad.ad.core.graph import Graph
from flatgrad.ad.core.types import Flags, Params
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.calls import Call
from flatgrad.ad.primitives.control.loop import loop, settled
from flatgrad.ad.primitives.control.mapping import mapped

T = TypeVar("T")
COUNT = ArrayType((), np.dtype(np.float64))  # a float, so that it can take a tangent
NONE = COUNT.dtype.type(0)


def is_transparent(primitive: Primitive, params: Params) -> bool:
    is_call = isinstance(primitive, Call) and primitive.differentiable and "rules" not in params
    return is_call or primitive in (branch, loop, mapped)


def inputs_from(primitive: Primitive, operands: Sequence[T], params: Params) -> list[T | None]:
    """For each input of the nested graphs, the operand that supplies it, or None if it varies between iterations."""
    if primitive is loop:
        own = params["sizes"].operands(operands)
        return [*own.constants, *[None] * (1 + len(own.carry) + len(own.xs))]
    return list(operands[1:] if primitive is branch else operands)


def active_inputs(primitive: Primitive, active: Flags, params: Params) -> Flags:
    """Which inputs of the nested graphs have a derivative, given which operands have one."""
    if primitive is not loop:
        return active[1:] if primitive is branch else active
    own = params["sizes"].operands(active)
    graph: Graph = params["graphs"][0]
    return [*own.constants, False, *settled(graph, params["sizes"], own, True)[1], *own.xs]
