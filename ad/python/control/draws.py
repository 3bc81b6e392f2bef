"""Random numbers from NumPy's and Python's generators. In a compiled loop they are drawn ahead, in Python's order."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import is_numeric, to_user
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.python.effects import World, effects_of
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.regions import EffectBailout, Region, forbid, is_outside
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import GeneratorState
from flatgrad.ad.python.memory.unhooked import require_current, unhooked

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
    type: tuple[object, ...]

    def __call__(self) -> ArrayLike:
        sample = getattr(self.generator, self.name)(*self.args, **self.kwargs)
        if _type_of(sample) != self.type:
            raise EffectBailout(f"the results of its call of {self.name} differ in type")
        return sample


def _type_of(sample: object) -> tuple[object, ...]:
    return type(sample), getattr(sample, "dtype", None), getattr(sample, "shape", None)


class Repeat(NamedTuple):
    iterations: int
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
        for i in range(self.iterations):
            for step in self.steps:
                if isinstance(step, Draw):
                    step.table[(*at, i)] = step()
                else:
                    step.fill((*at, i))


class IterationRegion(Region):
    """One iteration of a loop, recorded speculatively."""

    is_iteration = True

    def __init__(self, origin: object, line: SourceLine, count: Integer | None, can_unroll: bool) -> None:
        super().__init__(origin, line)
        self.count, self.can_unroll = count, can_unroll
        self.counter: Value
        self.steps: list[Draw | Repeat] = []


@contextlib.contextmanager
def drawn(repeat: Repeat) -> Iterator[None]:
    """Fill the tables. If what follows fails, the generators go back to where they were."""
    slots = map(GeneratorState, {draw.generator for draw in repeat.draws()})
    saved = [(slot, slot.get()) for slot in slots]
    try:
        if saved:
            repeat.fill()
        yield
    except BaseException:
        for slot, earlier in saved:
            slot.put(earlier)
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
    method, regions = getattr(generator, name), local.now.regions
    effects = effects_of(method, args, kwargs)
    targets = [x for x in effects.writes if x is not generator] if effects else [generator]
    if not targets:
        args, kwargs = exposed((args, kwargs))
        if is_traced_data([*args, *kwargs.values()]):
            return _from_standard(generator, name, args, kwargs)
    if local.transaction:
        local.transaction.note(GeneratorState(generator))
    if not is_outside(generator) or targets:
        return unhooked(method, args, kwargs, effects and effects._replace(world=World.NONE))
    if not all(type(region) is IterationRegion for region in regions):
        forbid("draws random numbers")
    require_current([args, kwargs], name)
    if name in ("seed", "spawn") or "state" in name:
        forbid(f"calls a generator's {name}")
    iterations: list[IterationRegion] = regions  # type: ignore[assignment]
    sample = getattr(copy.deepcopy(generator), name)(*args, **kwargs)
    shape = (*(iteration.count if type(iteration.count) is int else 1 for iteration in iterations), *np.shape(sample))
    is_copy = isinstance(sample, np.ndarray) and isinstance(generator, random.Random)  # of an item of a list
    if not is_numeric(sample) or is_copy or np.prod(shape, dtype=float) * np.asarray(sample).itemsize > MOST_BYTES:
        forbid(f"draws what is no number, or more than {MOST_BYTES >> 30} GiB of numbers in all")
    table = np.zeros(shape, np.asarray(sample).dtype)
    iterations[-1].steps.append(Draw(generator, name, *copy.deepcopy((args, kwargs)), table, _type_of(sample)))
    at = [iteration.counter if type(iteration.count) is int else 0 * iteration.counter for iteration in iterations]
    return to_user(gather(table, *at, axes=tuple(range(len(at)))), weak=not hasattr(sample, "dtype"))
