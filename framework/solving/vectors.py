"""Converts trees to the flat real vectors that solvers work on, and gives the solvers their loop and norms."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, tree
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Shaped, Tree, Value, Values
from flatgrad.ad.numpy.boundary import Flat, as_data, by_value, to_value
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, run_loop
from flatgrad.ad.primitives.control.policies import UNBOUNDED
from flatgrad.ad.primitives.elementwise import converted, make_complex
from flatgrad.ad.python import as_written

State = TypeVar("State", bound=tuple[Value, ...])


def joined(values: Values, dtype: np.dtype) -> Value:
    """The values as one real vector. A complex array contributes its real parts and then its imaginary parts."""
    parts = [part for v in values for part in ((v.real, v.imag) if v.dtype.kind == "c" else (v,))]
    flat = [converted(part, dtype).reshape(-1) for part in parts]
    return flat[0] if len(flat) == 1 else np.concatenate([np.zeros(0, dtype), *flat])


def parted(x: Value, like: Sequence[Shaped]) -> list[Value]:
    """The inverse of ``joined``."""
    values, stop = [], 0
    for own in like:
        start, stop = stop, stop + math.prod(own.shape) * (2 if own.dtype.kind == "c" else 1)
        part = make_complex(*x[start:stop].reshape(2, -1)) if own.dtype.kind == "c" else x[start:stop]
        values.append(converted(part.reshape(own.shape) if own.shape else part[0], own.dtype))
    return values


class Unknowns:
    """The layout of a solver's unknowns, taken from its initial guess. Integers become floats."""

    def __init__(self, start: Tree, name: str) -> None:
        self.name, self.flat = name, Flat(tree.map(as_data, start))
        self.flat.weak = [False] * len(self.flat.weak)
        self.types = [ArrayType(v.shape, np.result_type(v.dtype, 1.0)) for v in self.flat.values]
        sizes = [own.size * (2 if own.dtype.kind == "c" else 1) for own in self.types]
        self.edges = list(itertools.accumulate(sizes, initial=0))
        if not self.edges[-1]:
            raise TypeError(f"{user_line()}: {name} needs a starting point with numbers in it")
        self.dtype = np.result_type(*(np.finfo(own.dtype).dtype for own in self.types))
        self.epsilon = max(float(np.finfo(own.dtype).eps) for own in self.types)
        self.start = joined(self.flat.values, self.dtype)

    def tree(self, x: Value) -> Any:
        return self.flat.rebuild(parted(x, self.types), share=False)

    def alike(self, other: Tree, what: str) -> Value:
        """The vector for ``other``, which must have the structure and the shapes of the unknowns."""
        found = self.flat.structure.match(other, what)
        values = [to_value(leaf) for leaf, flag in zip(found, self.flat.traced, strict=True) if flag]
        for path, value, own in zip(self.flat.paths(what), values, self.types, strict=True):
            if value.shape != own.shape or (value.dtype.kind == "c" and own.dtype.kind != "c"):
                raise ValueError(f"{user_line()}: {path}: expected {own}, found {ArrayType(value.shape, value.dtype)}")
        return joined([converted(v, own.dtype) for v, own in zip(values, self.types, strict=True)], self.dtype)

    def record(
        self, f: Callable[..., Tree], args: Sequence[object], vector: Callable[[Tree], Value] | None = None
    ) -> Closure:
        """Record ``f(x, *args)`` as a function from a vector to a vector, and raise ``epsilon`` to that of the least
        precise result."""

        def flat(x: Value) -> list[Value]:
            result = as_written(f)(self.tree(x), *map(by_value, args))
            values = Flat(result).values
            self.epsilon = max([self.epsilon, *(float(np.finfo(v.dtype).eps) for v in values if v.dtype.kind in "fc")])
            return [vector(result) if vector else joined(values, self.dtype)]

        return stage(flat, [ArrayType(self.start.shape, self.dtype)], self.name)


def iterate(step: Callable[[State], tuple[Value, State]], state: State, go: Value = TRUE) -> State:
    """``while go: go, state = step(state)``, for a named tuple of values. The step is recorded once."""

    def body(_: Value, carry: Values, __: Values) -> Iteration:
        again, new = step(type(state)(*carry))
        return again, new, []

    return type(state)(*run_loop(body, UNBOUNDED, state, go=go).carry)


def largest(x: Value) -> Value:
    return np.abs(x[0]) if len(x) == 1 else np.max(np.abs(x))


def length(x: Value) -> Value:
    """The Euclidean norm, scaled so that it neither overflows nor underflows."""
    size = largest(x)
    return size if len(x) == 1 else size * np.sqrt(np.sum((x / np.where(size > 0, size, 1)) ** 2))


def count(n: int) -> Value:
    return np.array(n, np.int64)[()]
