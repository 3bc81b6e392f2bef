"""Random numbers from NumPy's and Python's generators. In a compiled loop they are drawn ahead, in Python's order."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import is_numeric, to_user
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.python.memory.promotion import is_traced_array
from flatgrad.ad.python.memory.regions import Region, forbid, is_outside
from flatgrad.ad.python.memory.session import born, local

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
Generator: TypeAlias = np.random.Generator | np.random.RandomState | random.Random
MOST_BYTES = 2**30  # drawn ahead by one call
# Distributions that are a function of a standard one: their parameters with the standard values, and that function.
_SHIFTED: dict[str, tuple[dict[str, float], Callable[..., Array]]] = {
    **dict.fromkeys(
        ("normal", "laplace", "logistic", "gumbel"), ({"loc": 0.0, "scale": 1.0}, lambda z, a, b: a + b * z)
    ),
    **dict.fromkeys(("gauss", "normalvariate"), ({"mu": 0.0, "sigma": 1.0}, lambda z, a, b: a + z * b)),
    "uniform": ({"low": 0.0, "high": 1.0}, lambda z, a, b: a + (b - a) * z),
    "exponential": ({"scale": 1.0}, lambda z, b: b * z),
    "lognormal": ({"mean": 0.0, "sigma": 1.0}, lambda z, a, b: np.exp(a + b * np.log(z))),
}
# Where the size stands, in methods for which one long draw is the same as many short ones.
_SIZE_AT = {"normal": 2, "uniform": 2, "exponential": 1, "random": 0, "standard_normal": 0, "random_sample": 0}


class Draw(NamedTuple):
    generator: Any
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    table: np.ndarray  # with an axis for each enclosing loop

    def __call__(self) -> ArrayLike:
        return getattr(self.generator, self.name)(*self.args, **self.kwargs)


class Repeat(NamedTuple):
    trips: int
    steps: Sequence["Draw | Repeat"]

    def draws(self) -> Iterator[Draw]:
        for step in self.steps:
            yield from [step] if isinstance(step, Draw) else step.draws()

    def fill(self, at: tuple[int, ...] = ()) -> None:
        first, *others = self.draws()
        if not others and not at and first.name in _SIZE_AT and not isinstance(first.generator, random.Random):
            parameters = {key: value for key, value in first.kwargs.items() if key != "size"}
            draw, place = getattr(first.generator, first.name), _SIZE_AT[first.name]
            first.table[...] = draw(*first.args[:place], **parameters, size=first.table.shape)
            return
        for i in range(self.trips):
            for step in self.steps:
                if isinstance(step, Draw):
                    step.table[(*at, i)] = step()
                else:
                    step.fill((*at, i))


class Trip(Region):
    """One trip of a loop, on trial."""

    def __init__(self, origin: object, count: Integer | None, can_unroll: bool) -> None:
        super().__init__(origin)
        self.count, self.can_unroll = count, can_unroll
        self.counter: Value
        self.steps: list[Draw | Repeat] = []


@contextlib.contextmanager
def drawn(repeat: Repeat) -> Iterator[None]:
    """Fill the tables. If what follows fails, the generators go back to where they were."""
    saved = [(generator, copy.deepcopy(generator)) for generator in {draw.generator for draw in repeat.draws()}]
    try:
        if saved:
            repeat.fill()
        yield
    except BaseException:
        for generator, earlier in saved:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = earlier.bit_generator.state
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(earlier.get_state(legacy=False))
            else:
                generator.setstate(earlier.getstate())
        raise


def _from_standard(generator: Generator, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Array:
    if name not in _SHIFTED:
        raise refuse(
            f"passes a traced value to the generator's {name}; only a location or a scale may be traced there. "
            "flatgrad.random takes keys in place of a generator"
        )
    standard, move = _SHIFTED[name]
    given = standard | dict(zip([*standard, "size"], args, strict=False)) | kwargs
    size = given.pop("size", None)
    shape = np.broadcast_shapes(*map(np.shape, given.values())) if size is None else size
    return move(draw(generator, name, *standard.values(), *([] if shape == () else [shape])), *given.values())


def draw(generator: Generator, name: str, /, *args: Any, **kwargs: Any) -> object:
    """A call of a generator's method."""
    arguments = [*args, *kwargs.values()]
    if any(is_traced_array(x) or (type(x) in (list, tuple) and holds_traced(x)) for x in arguments):
        return _from_standard(generator, name, args, kwargs)
    regions = local.now.regions
    if not is_outside(generator) and not (regions and name == "shuffle"):
        return born(getattr(generator, name)(*args, **kwargs))
    if not all(type(region) is Trip for region in regions):
        forbid("draws random numbers")
    if name in ("shuffle", "seed", "spawn") or "state" in name or "out" in kwargs:
        forbid(f"calls a generator's {name}")
    trips: list[Trip] = regions  # type: ignore[assignment]
    sample = getattr(copy.deepcopy(generator), name)(*args, **kwargs)
    shape = (*(trip.count if type(trip.count) is int else 1 for trip in trips), *np.shape(sample))
    if not is_numeric(sample) or np.prod(shape, dtype=float) * np.asarray(sample).itemsize > MOST_BYTES:
        forbid(f"draws what is no number, or more than {MOST_BYTES >> 30} GiB of numbers in all")
    table = np.zeros(shape, np.asarray(sample).dtype)
    trips[-1].steps.append(Draw(generator, name, *copy.deepcopy((args, kwargs)), table))
    at = [trip.counter if type(trip.count) is int else 0 * trip.counter for trip in trips]
    return to_user(gather(table, *at, axes=tuple(range(len(at)))), weak=not hasattr(sample, "dtype"))
