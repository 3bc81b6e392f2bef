"""Where compiled code hands back to Python: a node that it cannot compute, or the report of why it stopped."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import state, untraced
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.graph import Node
from flatgrad.ad.primitives.effects import MAX_CHECK_VALUES, batch_element_at

# base.h has the same status and the same record.
MEMORY = 2
REPORT = np.dtype(
    [
        ("check", "i8"),
        ("position", "i8"),
        ("depth", "i8"),
        ("batch_elements", "i8", 8),
        ("values", "i8", MAX_CHECK_VALUES),
    ]
)


def evaluate(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    with untraced(), np.errstate(all="ignore"):
        results = node.primitive.evaluate(*operands, **node.params)
    return results if node.primitive.multiple else [results]


def failure(status: int, report: np.ndarray, checks: Sequence[Node]) -> BaseException:
    if status == MEMORY:
        return MemoryError(
            "the values that a loop saves for its derivative have exhausted the memory; make sure that the loop "
            "ends, or give it checkpoint=Periodic(every) or checkpoint=Binomial(states)"
        )
    node = checks[int(report["check"])]
    (ok, *values), batch_elements = node.inputs, report["batch_elements"][: report["depth"]][::-1].tolist()
    batch_element = (
        *state.batch_index,
        *batch_elements,
        *batch_element_at(int(report["position"]), ok.shape, node.params["batch_axes"]),
    )
    bits = [
        word.view(np.float64) if dtype_kind(v.dtype) == "f" else word
        for word, v in zip(report["values"], values, strict=False)
    ]
    return node.params["error"](
        batch_element, *(word.astype(v.dtype).item() for word, v in zip(bits, values, strict=True))
    )
