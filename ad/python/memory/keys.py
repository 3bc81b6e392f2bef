"""Cache keys derived from differentiated numbers: their bytes, hash or text, or in an outer dict the numbers
themselves.

The dict gets the same plain key as in plain Python. A hit means that a comparison came out equal, so that comparison is
repeated on the traced values, and the derivative sees the tie.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, heap, is_concrete, refuse, state
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.conversions import NUMERALS
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.exposure import key
from flatgrad.ad.python.memory.scalars import agreed
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.standins import Digest

_FEW = 64  # up to this many numbers formatted as text, each is sought as a substring of a key


def digest(plain: object, values: list[Value]) -> Any:
    """Wrap a plain object together with the differentiated values that it was computed from, if there are any."""
    local.now.has_stand_ins |= bool(values)
    return Digest(plain, values) if values else plain


def _is_tuple(x: object) -> bool:
    return type(x).__hash__ is tuple.__hash__


def values_of(x: Any) -> Iterator[Value]:
    """The differentiated values that a key is made of."""
    if _is_tuple(x):
        for part in x:
            yield from values_of(part)
    elif type(x) is Digest:
        yield from x.living()
    elif type(x) is TracedArray and x.scalar and is_differentiated(x.value):
        yield x.value
    elif type(x) in (str, bytes) and state.shown:
        text = x if type(x) is str else x.decode("latin-1")
        words = [word for word in state.shown if word in text] if len(state.shown) <= _FEW else NUMERALS.findall(text)
        yield from Digest(x, [state.shown[word] for word in words if word in state.shown]).living()


def is_differentiated_key(x: object) -> bool:
    """Whether a key depends on differentiated values."""
    return any(True for _ in values_of(x))


def is_derived(x: Any) -> bool:
    """Whether a key depends on differentiated values indirectly, as bytes, a hash or text, and not as traced
    numbers."""
    return any(map(is_derived, x)) if _is_tuple(x) else type(x) is not TracedArray and is_differentiated_key(x)


def _numbers(value: Value) -> np.ndarray:
    if not is_concrete(value):
        raise refuse("uses a differentiated number as a key, which compiled code cannot do")
    return concrete(value)


def plain_key(x: Any) -> Any:
    if _is_tuple(x):
        return tuple.__new__(type(x), map(plain_key, x)) if type(x) is tuple or is_differentiated_key(x) else key(x)
    if type(x) is Digest:
        return x.plain
    is_number = type(x) is TracedArray and is_differentiated_key(x)
    return agreed(type, x)(_numbers(x.value)) if is_number else key(x)


def derived(function: Callable[..., object], *args: Any, **kwargs: object) -> Any:
    """Apply a function of bytes, text or integers to keys. The result depends on the same differentiated values."""
    return digest(function(*(x.plain if type(x) is Digest else x for x in args), **kwargs), list(values_of(args)))


def bytes_of(array: Any, order: Any = "C") -> Digest | bytes:
    """``tobytes``."""
    if not is_differentiated(array.value):
        return array.tobytes(order)
    return digest(_numbers(flat := array.ravel(order).value).tobytes(), [flat])


class FixedHash:
    """An object whose hash is exactly ``number``. An ``int`` would be reduced modulo a prime."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __hash__(self) -> int:
        return self.number


def hash_of(x: object, of_item: Callable[[object], Digest | int]) -> Digest | int:
    """``hash`` of a tuple, or of a key that depends on differentiated values."""
    if type(x) is not tuple:
        return digest(hash(plain_key(x)), list(values_of(x)))
    parts = tuple(map(of_item, x))
    number = hash(tuple(FixedHash(part.plain if type(part) is Digest else part) for part in parts))  # type: ignore[arg-type]
    return digest(number, list(values_of(parts)))


def hashed_in(x: object) -> list[Value]:
    """The differentiated values inside an object that an unhooked ``__hash__`` may have used."""
    numbers = (own for own in heap.reach([x], heap.is_code) if type(own) is TracedArray and own.storage.is_key)
    return list(values_of(tuple(numbers)))


def _compare(values: list[Value], others: list[Value]) -> None:
    if [x.shape for x in values] != [x.shape for x in others]:
        values, others = [*values, *others], list(map(concrete, [*values, *others]))
    for a, b in zip(values, others, strict=True):
        if a is not b:
            bool(np.all(a == b))


def are_equal(a: object, b: object) -> bool:
    """Compare two keys. Equal strings show equal numbers, even if one of them is older than the transform."""
    if is_equal := bool(np.all(plain_key(a) == plain_key(b))):
        _compare(list(values_of(a)), [] if type(b) in (str, bytes) else list(values_of(b)))
    return is_equal


def key_in(owner: dict[Any, Any], index: object) -> Any:
    """The key under which ``owner`` holds, or is about to hold, the entry for ``index``."""
    now, values = local.now, list(values_of(index))
    if id(owner) not in now.differentiated_keys and not (values and (is_older(owner, 1) or is_derived(index))):
        return key(index)
    plain, known = plain_key(index), now.differentiated_keys.setdefault(id(owner), (owner, {}))[1]
    now.has_stand_ins = True
    if dict.__contains__(owner, plain):
        _compare(values, Digest(plain, known.get(plain, [])).living())
    else:
        known[plain] = values
    return plain
