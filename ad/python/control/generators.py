"""Consuming a generator that has not started by running its function, which hands each item to the consumer."""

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

Consumer = Callable[[Any], object]  # it gives a truth, plain or traced: whether to go on
Producer = Callable[[Consumer], object]


def offer(generator: Generator[Any], make: Callable[[], Producer | None]) -> Generator[Any]:
    """``make`` gives the other way to the same items, if there is one."""
    if state.stage is not None:
        local.now.producers[generator] = make
    return allocated(generator)


def producer_of(x: object) -> Producer | None:
    """If there is one, the generator is spent."""
    make = local.now.producers.get(x) if inspect.isgenerator(x) else None
    if not make or inspect.getgeneratorstate(x) != inspect.GEN_CREATED or not (producer := make()):  # type: ignore[arg-type]
        return None
    will_advance(x)
    x.close()  # type: ignore[attr-defined]
    return producer


def folded(producer: Producer, step: Callable[[Any, Any], tuple[object, object]], start: object) -> Any:
    """``step(total, item)`` gives the new total, and whether to go on."""
    total = allocated(SimpleNamespace(value=start))

    def consume(item: object) -> object:
        new, go = step(total.value, item)
        will_write(Attribute(total, "value"))
        total.value = new
        return go

    producer(consume)
    return total.value


def listed(x: Any) -> Any:
    """The items of such a generator as a list, which a compiled loop can fill. Anything else as it is."""
    if (producer := producer_of(x)) is None:
        return x
    items = allocated(list[object]())
    producer(lambda item: lists.append(items, item) or True)  # type: ignore[func-returns-value]
    return items


def will_assign(variables: Sequence[Location]) -> None:
    """A consumer's own variables are outer ones to the generator's loops and branches."""
    for variable in variables if local.now.regions else ():
        local.now.regions[-1].note(variable)
