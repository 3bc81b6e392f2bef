"""Draws from NumPy's and Python's generators as pure functions, from a state to the next state and a sample.

A state is an array of 64-bit words. It flows through a graph like any other value, so a checkpoint saves it, a
recomputation sees the same draws, and a branch or a loop makes as many draws as Python would.
"""

import copy
import ctypes
import enum
import functools
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.types import Value

Generator: TypeAlias = np.random.Generator | np.random.RandomState | random.Random
WORD = np.dtype(np.uint64)
NUMPYS = (
    "standard_normal",
    "standard_exponential",
    "standard_gamma",
    "poisson",
    "binomial",
    "bounded_uint64_fill",
)  # in the order of the table in draws.h
_BITGEN = ("bit_generator", "state", "next_uint64", "next_uint32", "next_double")  # NumPy's bitgen_t, then its fields
_BINOMIAL_WORDS = 32  # the words that draws.h reserves for NumPy's binomial_t
_MASK = 2**64 - 1


def bits_of(generator: Any) -> Any:
    """The object that holds a generator's state: NumPy's bit generator, or Python's generator itself."""
    return (
        cast(Any, generator)._bit_generator
        if isinstance(generator, np.random.Generator | np.random.RandomState)
        else generator
    )


def _places(state: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for name, part in state.items():
        if type(part) is dict:
            yield from _places(part)
        elif type(part) is not str:
            yield state, name


def words_of(generator: Generator) -> np.ndarray:
    """A generator's state as words.

    The first two hold RandomState's cached normal draw, and PCG64 and MT19937 follow the layout in draws.h.
    """
    if isinstance(generator, random.Random):
        *key, place = random.Random.getstate(generator)[1]
        return np.array([0, 0, place, *key], WORD)
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        start = [state.pop("has_gauss"), np.float64(state.pop("gauss")).view(WORD)]
    else:
        state, start = generator.bit_generator.state, [0, 0]
    inner = state["state"]
    if "inc" in inner:
        wide = [inner["state"] & _MASK, inner["state"] >> 64, inner["inc"] & _MASK, inner["inc"] >> 64]
        return np.array([*start, state["has_uint32"], state["uinteger"], *wide], WORD)
    parts = [inner["pos"], inner["key"]] if "pos" in inner else [home[name] for home, name in _places(state)]
    return np.concatenate([np.array(part, WORD, ndmin=1) for part in [start, *parts]])


def set_words(generator: Generator, words: np.ndarray) -> None:
    if isinstance(generator, random.Random):
        place, *key = words[2:].tolist()
        random.Random.setstate(generator, (random.Random.VERSION, (*key, place), generator.gauss_next))  # type: ignore[attr-defined]
        return
    bits = bits_of(generator)
    state = bits.state
    if "inc" in (inner := state["state"]):
        state["has_uint32"], state["uinteger"], low, high, step_low, step_high = words[2:].tolist()
        inner["state"], inner["inc"] = high << 64 | low, step_high << 64 | step_low
    elif "pos" in inner:
        inner["pos"], inner["key"] = int(words[2]), words[3:].tolist()
    else:
        rest = words[2:]
        for home, name in _places(state):
            own, rest = np.split(rest, [np.size(home[name])])
            home[name] = own.copy() if np.ndim(home[name]) else int(own[0])
    if isinstance(generator, np.random.RandomState):
        generator.set_state({**state, "has_gauss": int(words[0]), "gauss": float(words[1:2].view(float)[0])})
    else:
        bits.state = state


class Distribution(enum.IntEnum):
    """The distributions in draws.h.

    The last four are the algorithms specific to RandomState and to Python's ``random``.
    """

    UNIFORM, NORMAL, EXPONENTIAL, GAMMA, POISSON, BINOMIAL, BOUNDED, POLAR, INVERTED, MASKED, BELOW = range(11)


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _passes_self_test(functions: list[Any]) -> bool:
    """A self-test: whether these functions, called as draws.h calls them, match the methods of a Generator."""
    ours, theirs = np.random.PCG64(0), np.random.default_rng(0)
    bits, *parts = (getattr(ours.ctypes, name) for name in _BITGEN)
    if list((ctypes.c_size_t * len(parts)).from_address(bits.value)) != list(map(_address, parts)):
        return False
    normal, exponential, gamma, poisson, binomial, bounded = functions
    normal.restype = exponential.restype = gamma.restype = ctypes.c_double
    real, whole = ctypes.c_double, ctypes.c_int64
    poisson.restype = binomial.restype = whole
    tables, below = (whole * (8 * _BINOMIAL_WORDS))(), whole()
    bounded(bits, whole(0), whole(10**12 - 1), whole(1), False, ctypes.byref(below))
    found = [below.value, normal(bits), exponential(bits), gamma(bits, real(2.5)), poisson(bits, real(1e6))]
    wanted = [theirs.integers(10**12), theirs.normal(), theirs.exponential(), theirs.gamma(2.5), theirs.poisson(1e6)]
    is_binomial = binomial(bits, real(0.3), whole(10**6), tables) == theirs.binomial(10**6, 0.3)
    return found == wanted and is_binomial and not any(tables[_BINOMIAL_WORDS:])


@functools.cache
def numpys_functions() -> list[int] | None:
    """The addresses of the C distribution functions that NumPy exports. If None, draws call back to Python."""
    library = ctypes.CDLL(np.random._generator.__file__)
    found: list[Any] = [getattr(library, f"random_{name}", None) for name in NUMPYS]
    return list(map(_address, found)) if None not in found and _passes_self_test(found) else None


class _Spares(threading.local):
    def __init__(self) -> None:
        self.by_kind: dict[tuple[type, type], Generator] = {}


_spares = _Spares()


@dataclass(frozen=True, eq=False)
class Sampler:
    """Runs ``function(generator, *parameters)`` on a generator of the same type as ``model``.

    If ``distribution`` is set, draws.h can do the same, and the parameters are a float and an integer.
    """

    model: Generator
    function: Callable[..., Any]
    result: ArrayType
    distribution: Distribution | None = None

    def __call__(self, words: np.ndarray, *parameters: Value) -> tuple[np.ndarray, Any]:
        kind = type(self.model), type(bits_of(self.model))
        if (generator := _spares.by_kind.get(kind)) is None:
            generator = _spares.by_kind[kind] = copy.deepcopy(self.model)
        set_words(generator, words)
        sample = self.function(generator, *parameters)
        return words_of(generator), sample


class Draw(Primitive):
    """``(words, *parameters) -> (words, sample)``."""

    name = "a random draw"
    multiple = True
    differentiable = False

    def evaluate(self, words: np.ndarray, *parameters: np.ndarray, sampler: Sampler) -> list[Value]:
        after, sample = sampler(np.asarray(words), *parameters)
        return [after, np.asarray(sample, sampler.result.dtype).reshape(sampler.result.shape)[()]]

    def infer(self, words: ArrayType, *parameters: ArrayType, sampler: Sampler) -> list[ArrayType]:
        return [words, sampler.result]

    def routine(self, words: ArrayType, *parameters: ArrayType, sampler: Sampler) -> Routine | None:
        is_known = type(bits_of(sampler.model)) in (np.random.PCG64, np.random.MT19937, random.Random)
        if sampler.distribution is None or not is_known or numpys_functions() is None:
            return None
        steps = [int(bool(own.shape)) for own in parameters]
        return Routine("draws.h", "draw", WORD, (words.size, int(sampler.distribution), sampler.result.size, *steps))


draw = Draw()
