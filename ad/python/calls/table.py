"""The registry of callables that have a replacement."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

# Keyed by id, since not every callable is hashable. The original is kept alive, so that its id is not reused.
REPLACEMENTS: dict[int, tuple[object, Callable[..., Any]]] = {}


def replaces(*originals: object) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        REPLACEMENTS.update({id(original): (original, function) for original in originals})
        return function

    return register
