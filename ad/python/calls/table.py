"""The callables that have a replacement of their own."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

# By id, as not every callable has a hash. The original is kept, so that its id stays its own.
REPLACEMENTS: dict[int, tuple[object, Callable[..., Any]]] = {}


def replaces(*originals: object) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        REPLACEMENTS.update({id(original): (original, function) for original in originals})
        return function

    return register
