"""The methods of NumPy's and Python's random generators, as draws from a traced stream."""

import copy
import dataclasses
import functools
import inspect
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, refuse, state, untraced, with_weak
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Shape, Value
from flatgrad.ad.numpy.boundary import Flat, is_numeric, to_user, to_value
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives import draws
from flatgrad.ad.primitives.draws import Distribution, Generator, Sampler, words_of
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.python import access, paths
from flatgrad.ad.python.calls import arrays
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.effects import World, effects_of
from flatgrad.ad.python.memory import lists, streams
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.memory.regions import forbid_irreversible, is_outside
from flatgrad.ad.python.memory.session import allocated, is_older, local
from flatgrad.ad.python.memory.unhooked import unhooked
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.rewriting import rewritten

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_FLOAT, _INT = np.dtype(np.float64), np.dtype(np.int64)
_IN_PYTHON: dict[Distribution, Callable[..., object]] = {
    Distribution.UNIFORM: lambda g, x, n, size: g.random() if isinstance(g, random.Random) else g.random(size),
    **dict.fromkeys((Distribution.NORMAL, Distribution.POLAR), lambda g, x, n, size: g.standard_normal(size)),
    **dict.fromkeys(
        (Distribution.EXPONENTIAL, Distribution.INVERTED), lambda g, x, n, size: g.standard_exponential(size)
    ),
    Distribution.GAMMA: lambda g, x, n, size: g.standard_gamma(x, size),
    Distribution.POISSON: lambda g, x, n, size: g.poisson(x, size),
    Distribution.BINOMIAL: lambda g, x, n, size: g.binomial(n, x, size),
    Distribution.BOUNDED: lambda g, x, n, size: g.integers(n, size=size),
    Distribution.MASKED: lambda g, x, n, size: g.randint(n, size=size),
    Distribution.BELOW: lambda g, x, n, size: g.randrange(n),
}
_RESTARTS = ("seed", "set_state", "setstate")
_SEEDING = "Seed the generator outside and pass it in, or make the seed a constant or a static argument"
_default_rng = arrays.numpy_call(np.random.default_rng)


def _holds(condition: object, what: str) -> None:
    """Guard a parameter's validity. After a miss Python runs the function, and the generator raises its own error."""
    require(to_value(condition), Guard(lambda batch_index: ValueError(what)))


def _shape(size: Any, *parameters: Any) -> Shape:
    shape = np.broadcast_shapes(*map(np.shape, parameters))
    if size is None:
        return shape
    wanted = tuple(map(int, size)) if np.ndim(size) else (int(size),)
    if np.broadcast_shapes(wanted, shape) != wanted:
        raise ValueError(f"a size of {wanted} does not fit parameters of shape {shape}")
    return wanted


def _number(x: Any, size: object) -> Any:
    """Convert a single draw to a Python number, as the generator would return."""
    return x if size is not None or np.ndim(x) else to_user(to_value(x), weak=True)


def _real(x: object) -> Any:
    return to_user(converted(to_value(x), _FLOAT))


def _require_no_derivative(name: str, values: Sequence[Value]) -> None:
    if any(map(is_differentiated, values)):
        raise refuse(
            f"passes a differentiated value to the generator's {name}; only a location or a scale has a derivative "
            "there. Pass flatgrad.stop_gradient of it, or draw with flatgrad.random"
        )


@dataclasses.dataclass
class Drawing:
    """The methods of ``Generator`` and ``RandomState``, with NumPy's names and parameters."""

    generator: Any

    def sampled(self, sampler: Sampler, *parameters: Value) -> Value:
        """Make one draw on the generator's stream."""
        stream = stream_of(self.generator) or streams.open_stream(self.generator)
        if type(stream.generator) is not type(self.generator):
            raise refuse("draws from generators of two kinds that share a bit generator")
        after, sample = draws.draw(stream.words.value, *parameters, sampler=sampler)
        stream.words.write(None, after)
        streams.find(self.generator)
        return sample

    def sample_from(
        self, distribution: Distribution, size: object, *shaped: object, real: object = 0.0, whole: object = 0
    ) -> Any:
        shape = _shape(size, real, whole, *shaped)
        given = [converted(with_weak(to_value(x), False), dtype) for x, dtype in ((real, _FLOAT), (whole, _INT))]
        _require_no_derivative(distribution.name.lower(), given)
        is_whole = distribution in (
            Distribution.POISSON,
            Distribution.BINOMIAL,
            Distribution.BOUNDED,
            Distribution.MASKED,
            Distribution.BELOW,
        )
        function = functools.partial(_IN_PYTHON[distribution], size=shape or None)
        sampler = Sampler(self.generator, function, ArrayType(shape, _INT if is_whole else _FLOAT), distribution)
        return _given(self.sampled(sampler, *(broadcasted(x, shape) if x.shape else x for x in given)))

    def on_host(self, function: Callable[..., object], name: str, /, *args: object, **kwargs: object) -> Any:
        """Draw by calling ``function(generator, *args, **kwargs)`` back in Python from the compiled code."""
        inputs = Flat((args, kwargs), is_unknown_array)
        _require_no_derivative(name, inputs.values)

        def call(generator: Generator, *values: Value) -> object:
            with untraced():
                own, options = inputs.rebuild(values)
                return function(generator, *own, **options)

        found = [paths.peek(value) for value in inputs.values]
        examples = [_plausible(value) if x is None else x for x, value in zip(found, inputs.values, strict=True)]
        sample: Any = call(copy.deepcopy(self.generator), *examples)
        if not is_numeric(sample):
            raise refuse(f"calls a generator's {name}, which gives a {type(sample).__name__} that cannot be compiled")
        sampler = Sampler(self.generator, call, ArrayType(np.shape(sample), np.asarray(sample).dtype))
        return _given(
            self.sampled(sampler, *(with_weak(x, False) for x in inputs.values)), not hasattr(sample, "dtype")
        )

    def method(self, name: str, /, *args: object, **kwargs: object) -> Any:
        return self.on_host(getattr(type(self.generator), name), name, *args, **kwargs)

    @property
    def is_legacy(self) -> bool:
        return isinstance(self.generator, np.random.RandomState)

    def _scaled(self, standard: Any, loc: object, scale: Any, size: object) -> Any:
        _holds(~np.signbit(scale) | np.isnan(scale), "scale < 0")
        return _number(_real(scale) * standard if loc is None else _real(loc) + _real(scale) * standard, size)

    def random(self, size: object = None) -> Any:
        return _number(self.sample_from(Distribution.UNIFORM, size), size)

    def rand(self, *shape: int) -> Any:
        return self.random(shape or None)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: object = None) -> Any:
        width = _real(high) - _real(low)
        _holds(np.isfinite(width) & (self.is_legacy | (width >= 0)), "high - low is negative or not finite")
        return _number(_real(low) + width * self.sample_from(Distribution.UNIFORM, size, width), size)

    def standard_normal(self, size: object = None) -> Any:
        return _number(self.sample_from(Distribution.POLAR if self.is_legacy else Distribution.NORMAL, size), size)

    def randn(self, *shape: int) -> Any:
        return self.standard_normal(shape or None)

    def normal(self, loc: object = 0.0, scale: object = 1.0, size: object = None) -> Any:
        return self._scaled(self.standard_normal(_shape(size, loc, scale) or None), loc, scale, size)

    def lognormal(self, mean: object = 0.0, sigma: object = 1.0, size: object = None) -> Any:
        return _number(np.exp(self.normal(mean, sigma, size)), size)

    def standard_exponential(self, size: object = None) -> Any:
        return _number(
            self.sample_from(Distribution.INVERTED if self.is_legacy else Distribution.EXPONENTIAL, size), size
        )

    def exponential(self, scale: object = 1.0, size: object = None) -> Any:
        return self._scaled(self.standard_exponential(_shape(size, scale) or None), None, scale, size)

    def standard_gamma(self, shape: Any, size: object = None) -> Any:
        if self.is_legacy:
            return self.method("standard_gamma", shape, size)
        _holds(~np.signbit(shape), "shape < 0")
        return _number(self.sample_from(Distribution.GAMMA, size, real=shape), size)

    def gamma(self, shape: object, scale: object = 1.0, size: object = None) -> Any:
        return self._scaled(self.standard_gamma(shape, _shape(size, shape, scale) or None), None, scale, size)

    def _moved(self, name: str, loc: object = 0.0, scale: object = 1.0, size: object = None) -> Any:
        return self._scaled(self.method(name, 0.0, 1.0, _shape(size, loc, scale) or None), loc, scale, size)

    def poisson(self, lam: Any = 1.0, size: object = None) -> Any:
        _holds((_real(lam) >= 0) & (_real(lam) < 9.2e18), "lam < 0, or lam is too large or NaN")
        return _number(self.sample_from(Distribution.POISSON, size, real=lam), size)

    def binomial(self, n: Any, p: Any, size: object = None) -> Any:
        if self.is_legacy or to_value(n).dtype.kind not in "iu":
            return self.method("binomial", n, p, size)
        _holds((_real(n) >= 0) & (_real(p) >= 0) & (_real(p) <= 1), "n < 0, or p is not in [0, 1]")
        return _number(self.sample_from(Distribution.BINOMIAL, size, real=p, whole=n), size)

    def integers(self, low: Any, high: Any = None, size: object = None) -> Any:
        ends = [to_value(x) for x in ((0, low) if high is None else (low, high))]
        if any(end.shape or end.dtype != _INT for end in ends) or not math.prod(_shape(size)):
            return self.method("randint" if self.is_legacy else "integers", low, high, size)
        first, end = map(to_user, ends)
        _holds(first < end, "low >= high")
        with np.errstate(over="ignore"):
            found = first + self.sample_from(
                Distribution.MASKED if self.is_legacy else Distribution.BOUNDED, size, whole=end - first
            )
        return _number(found, size) if self.is_legacy else found

    def choice(self, a: Any, size: object = None, replace: bool = True, p: Any = None) -> Any:
        options = None if not np.ndim(a) else a if type(a) is TracedArray or is_traced_data(a) else np.asarray(a)
        count = a if options is None else len(options)
        if not replace:
            at = self.method("choice", count, size, False, p)
        elif p is None:
            at = self.integers(count, None, size)
        else:
            chances, tolerance = asarray(p), np.sqrt(np.finfo(np.result_type(asarray(p).dtype, np.float32)).eps)
            totals = np.cumsum(_real(chances))
            _holds(np.all(chances >= 0) & (abs(totals[-1] - 1) <= tolerance), "p must be non-negative and sum to 1")
            _holds(np.equal(count, len(totals)) & (chances.ndim == 1), "a and p must have the same size")
            at = np.searchsorted(totals / totals[-1], self.random(size), "right")
        if options is None:
            return _number(at, size)
        return access.item(options if size is None and type(options) is list else _as_table(options), at)

    def permutation(self, x: Any) -> Any:
        return (
            access.item(_as_table(x), self.method("permutation", len(x)))
            if np.ndim(x)
            else self.method("permutation", x)
        )

    def shuffle(self, x: Any) -> None:
        _reorder(x, self.method("permutation", len(x)))

    random_sample, randint = random, integers
    laplace = functools.partialmethod(_moved, "laplace")
    logistic = functools.partialmethod(_moved, "logistic")
    gumbel = functools.partialmethod(_moved, "gumbel")


@dataclasses.dataclass
class StdlibDrawing:
    """The methods of ``random.Random``."""

    base: Drawing

    def random(self) -> Any:
        return self.base.random()

    def randrange(self, start: Any, stop: Any = None) -> Any:
        first, end = (0, start) if stop is None else (start, stop)
        if any(to_value(x).dtype != _INT for x in (first, end)) or (type(end - first) is int and end - first >> 32):
            return self.base.method("randrange", start, stop)
        _holds((end > first) & (end - first < 2**32), "the range is empty, or too wide to compile")
        return first + _number(self.base.sample_from(Distribution.BELOW, None, whole=end - first), None)

    def randint(self, a: Any, b: Any) -> Any:
        return self.randrange(a, b + 1)

    def choice(self, seq: Any) -> Any:
        return access.item(seq, self.randrange(resolved(len)(seq)))

    def shuffle(self, x: Any) -> None:
        def order(generator: random.Random, count: int) -> np.ndarray:
            generator.shuffle(numbers := list(range(count)))
            return np.array(numbers, int)

        _reorder(x, self.base.on_host(order, "shuffle", len(x)))

    def _picks(self, name: str, population: Any, /, *args: object, **kwargs: object) -> list[object]:
        def places(generator: random.Random, *own: object, **options: object) -> np.ndarray:
            return np.array(getattr(generator, name)(range(count), *own, **options), int)

        count = len(population)
        return allocated([access.item(population, k) for k in self.base.on_host(places, name, *args, **kwargs)])

    sample = functools.partialmethod(_picks, "sample")
    choices = functools.partialmethod(_picks, "choices")


def _given(sample: Value, weak: bool = False) -> Any:
    return to_user(sample, weak) if isinstance(sample, Tracer) or not sample.shape else allocated(np.array(sample))


def _plausible(value: Value) -> Value:
    """A sample parameter that most distributions accept, used only to find the type of the result."""
    return np.full(value.shape, 1 / (value.shape or (2,))[-1] if value.dtype.kind == "f" else 1, value.dtype)[()]


def _as_table(items: Any) -> Any:
    return asarray(items) if type(items) is TracedArray or is_traced_data(items) else np.asarray(items)


def _reorder(items: Any, order: Any) -> None:
    is_array = hasattr(items, "shape")
    access.store_item(
        items, slice(None), access.item(items, order) if is_array else [access.item(items, k) for k in order]
    )


def stream_of(generator: Generator) -> streams.Stream | None:
    """The generator's stream, or None. A generator from outside a jitted function gets one now."""
    reads = local.reads
    if reads and id(draws.bits_of(generator)) not in local.now.streams and reads.is_outer_generator(generator):
        return reads.stream(generator)
    return streams.find(generator)


def needs_stream(generator: Generator) -> bool:
    return is_outside(generator) or stream_of(generator) is not None


@replaces(np.random.default_rng)
def default_rng(*args: object, **kwargs: object) -> object:
    if is_traced_data([*args, *kwargs.values()]):
        raise TraceError(f"{user_line()} calls default_rng with a traced seed. {_SEEDING}")
    return _default_rng(*args, **kwargs)


def _restart(generator: Generator, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    if all(x is None for x in [*args, *kwargs.values()]) or is_traced_data([*args, *kwargs.values()]):
        raise refuse(f"calls a generator's {name} with a traced value, or with none. {_SEEDING}")
    getattr(spare := copy.deepcopy(generator), name)(*args, **kwargs)
    (stream_of(generator) or streams.open_stream(generator)).words.write(None, words_of(spare))
    if isinstance(spare, random.Random):
        resolved(setattr)(generator, "gauss_next", spare.gauss_next)  # type: ignore[attr-defined]


def draw(generator: Generator, name: str, /, *args: Any, **kwargs: Any) -> object:
    """A call of a generator's method."""
    method, is_pythons = getattr(generator, name), isinstance(generator, random.Random)
    if name == "spawn" and is_older(generator, 1):
        forbid_irreversible("spawns from a generator that was made outside the function")
    if isinstance(generator, random.SystemRandom):
        return unhooked(method, args, kwargs, effects_of(method, args, kwargs))
    streams.will_draw(generator)
    target = args[0] if name == "shuffle" and args else kwargs.get("out")
    given, options = exposed((args, kwargs), lists.expand if is_pythons else lists.as_array)
    if not needs_stream(generator) and not is_traced_data([*given, *options.values()]):
        effects = effects_of(method, args, kwargs)
        args, kwargs = (given, options) if target is None else (args, kwargs)
        is_entropy = name == "seed" and all(x is None for x in [*args, *kwargs.values()])
        return unhooked(method, args, kwargs, effects if is_entropy else effects and effects._replace(world=World.NONE))
    if name in _RESTARTS:
        _restart(generator, name, given, options)
        return None
    if name in ("uniform", "gauss", "expovariate", "normalvariate", "lognormvariate") and is_pythons:
        return (rewritten(method.__func__, state.stage is not None) or method.__func__)(generator, *args, **kwargs)
    drawing = Drawing(generator)
    if kwargs.get("out") is not None:
        options = {**options, "size": kwargs["out"].shape, "out": None}
        access.store_item(target, ..., drawing.method(name, *given, **options))
        return target
    own = getattr(StdlibDrawing(drawing) if is_pythons else drawing, name, None)
    try:
        inspect.signature(own).bind(*given, **options)  # type: ignore[arg-type]
    except TypeError:  # another distribution, or options that only the generator itself supports
        if target is not None:
            raise refuse(f"calls a generator's {name} in a way that cannot be compiled") from None
        return drawing.method(name, *given, **options)
    return own(target) if target is not None else own(*given, **options)  # type: ignore[misc]


def through_library(function: Any, args: Sequence[object], kwargs: Mapping[str, Any]) -> Any:
    """Call a pure function, such as ``rvs``, that takes a generator by keyword. NotImplemented if it needs no
    stream."""
    name = next((name for name, x in kwargs.items() if isinstance(x, GENERATORS)), None)
    if name is None:
        return NotImplemented
    streams.will_draw(kwargs[name])
    if not needs_stream(kwargs[name]):
        return NotImplemented
    # A distribution with an rvs of its own may do more than shift and scale its draws.
    if getattr(function, "__qualname__", None) == "rv_generic.rvs" and hasattr(owner := function.__self__, "pdf"):
        count = owner.numargs + 2
        shapes, loc, scale = owner._parse_args(
            *args[:count], **{key: x for key, x in kwargs.items() if key not in (name, "size")}
        )
        if is_traced_data([loc, scale]):
            require(to_value(scale) >= 0, lambda batch_index: ValueError("rvs needs a scale of at least 0"))
            size = _shape(args[count] if args[count:] else kwargs.get("size"), loc, scale, *shapes) or None
            return through_library(function, shapes, {name: kwargs[name], "size": size}) * scale + loc
    others = {key: x for key, x in kwargs.items() if key != name}
    return Drawing(kwargs[name]).on_host(
        lambda generator, *own, **options: function(*own, **options, **{name: generator}), name, *args, **others
    )
