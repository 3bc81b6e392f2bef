"""A backstop that detects unhooked reads of a promoted array's stale memory.

That memory is filled with a NaN that has a recognisable payload. Arithmetic preserves the payload, so a result that
carries it raises an error where it would otherwise be a plausible number.
"""

from collections.abc import Iterable

import numpy as np

from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.graph import Graph, Stage

_BITS = np.uint32(0x7FD5A1E0)  # in float32, whose payload survives a conversion in either direction
_NAN = _BITS.view(np.float32)


class HiddenArrayError(TraceError):
    """Code without hooks could read the stale memory of a promoted array."""


def mark(array: object) -> bool:
    """Fill the array with the marked NaN, if it is a writable floating-point one. Returns whether it was."""
    if type(array) is not np.ndarray or array.dtype.char not in "fdFD" or not array.flags.writeable:
        return False
    array[...] = _NAN
    return True


def constants(stage: Stage) -> list[object]:
    return [*stage.captured.values(), *(atom for node in Graph([], stage.nodes, []).walk() for atom in node.inputs)]


def _is_marked(x: object) -> bool:
    if not isinstance(x, np.ndarray | np.inexact | float) or np.asarray(x).dtype.char not in "fdFD":
        return False
    numbers = np.asarray(x).real
    return bool(np.any(numbers[np.isnan(numbers)].astype(np.float32).view(np.uint32) << 1 == _BITS << 1))


def require_fresh(values: Iterable[object]) -> None:
    if any(map(_is_marked, values)):
        raise HiddenArrayError(
            f"{user_line()}: code without hooks has read a plain array after it took traced values, and so missed "
            "them. Pass that array as an argument, or make it with np.zeros(n, like=x)"
        )
