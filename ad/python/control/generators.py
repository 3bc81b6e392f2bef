"""Consumes an unstarted generator by inversion of control: its function is run as a *producer*, which calls the
consumer with each item. The generator's loops can then be compiled."""

import inspect
from collections.abc import Callable, Generator, Sequence
from types import SimpleNamespace
from typing import Any

from flatgrad.ad.core import state
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.mutation import will_advance
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.slots import Attribute, Location

Consumer = Callable[[Any], object]  # returns whether to continue, which may be traced
Producer = Callable[[Consumer], object]


def offer(generator: Generator[Any], make: Callable[[], Producer | None]) -> Generator[Any]:
    """Register a new generator. ``make`` returns its producer, or None if it cannot have one."""
    if state.stage is not None:
        local.now.producers[generator] = make
    return allocated(generator)


def producer_of(x: object) -> Producer | None:
    """The producer of an unstarted generator, or None. Taking the producer closes the generator."""
    make = local.now.producers.get(x) if inspect.isgenerator(x) else None
    if not make or inspect.getgeneratorstate(x) != inspect.GEN_CREATED or not (producer := make()):  # type: ignore[arg-type]
        return None
    will_advance(x)
    x.close()  # type: ignore[attr-defined]
    return producer


def folded(producer: Producer, step: Callable[[Any, Any], tuple[object, object]], start: object) -> Any:
    """Fold over a producer's items. ``step(total, item)`` returns the new total, and whether to continue."""
    total = allocated(SimpleNamespace(value=start))

    def consume(item: object) -> object:
        new, go = step(total.value, item)
        will_write(Attribute(total, "value"))
        total.value = new
        return go

    producer(consume)
    return total.value


def listed(x: Any) -> Any:
    """Collect an unstarted generator's items in a list that a compiled loop can fill. Return anything else
    unchanged."""
    if (producer := producer_of(x)) is None:
        return x
    items = allocated(list[object]())
    producer(lambda item: lists.append(items, item) or True)  # type: ignore[func-returns-value]
    return items


def will_assign(variables: Sequence[Location]) -> None:
    """Journal a consumer's local variables, which are outer slots to the generator's loops and branches."""
    for variable in variables if local.now.regions else ():
        local.now.regions[-1].note(variable)
