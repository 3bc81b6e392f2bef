"""``hashlib`` and checksums of differentiated numbers. The results are cache keys, as in ``memory/keys.py``."""

import functools
import hashlib
import zlib
from collections.abc import Callable
from typing import Any

from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.calls.libraries import foreign
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.memory import keys
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.standins import Digest

Function = Callable[..., Any]
_MAKERS = [getattr(hashlib, name) for name in sorted(hashlib.algorithms_guaranteed)]
HASHERS = tuple({type(make(usedforsecurity=False)) for make in _MAKERS})


def _as_bytes(x: object) -> object:
    return keys.bytes_of(own) if type(own := current(x)) is TracedArray and not own.scalar else x


def _fed(hasher: object, values: list[Any]) -> object:
    """Record the differentiated values that a hash object has been fed."""
    local.now.hashers.setdefault(id(hasher), (hasher, []))[1].extend(values)
    return hasher


def _call(function: Function, finish: Callable[[Digest], object], /, *args: object, **kwargs: object) -> object:
    args = tuple(map(_as_bytes, args))
    if any(map(keys.is_derived, args)):
        return finish(keys.derived(function, *args, **kwargs))
    return foreign(function)(*args, **kwargs)


for _function in (*_MAKERS, hashlib.new):
    replaces(_function)(functools.partial(_call, _function, lambda made: _fed(allocated(made.plain), made.values)))
for _function in (zlib.crc32, zlib.adler32):
    replaces(_function)(functools.partial(_call, _function, lambda made: made))


def method_of(hasher: object, method: Function) -> Function:
    def call(*args: object) -> object:
        _, values = local.now.hashers.pop(id(hasher), (hasher, []))
        try:
            result = _call(method, lambda made: values.extend(made.values), *args)
        finally:
            if values:
                _fed(hasher, values)
        if result is None or not values:
            return result
        return _fed(result, values) if method.__name__ == "copy" else keys.digest(result, list(values))

    return call
