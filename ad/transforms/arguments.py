"""The arguments of a call of a jitted function: which are traced, and what a trace depends on."""

import inspect
import math
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from flatgrad.ad.core import state, tree
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, Stage, select
from flatgrad.ad.core.types import Params, Shape, Tree, Value
from flatgrad.ad.numpy.boundary import Flat, as_data, by_value, is_array, is_numeric, order_of
from flatgrad.ad.numpy.contents import Contents
from flatgrad.ad.numpy.integers import Fact, Passed, with_fact
from flatgrad.ad.python import as_written
from flatgrad.ad.scipy.sparse.late import PlanLedger, outline

MAX_NUMBERS = 4096  # among the arguments; the time to compile grows with their square


class JitOptions(Protocol):
    """What a jitted function knows of its arguments before it gets any."""

    @property
    def __wrapped__(self) -> Callable[..., object]: ...

    _reader: Callable[..., object]
    _static: set[int | str]
    _donated: set[int | str]


def _as_passed(value: Value, is_python: bool) -> Value:
    """Arithmetic on a Python integer must not wrap."""
    is_integer = is_python and value.dtype.kind == "i"
    return with_fact(value, Fact.between(-math.inf, math.inf, checked=True, origin=Passed())) if is_integer else value


class JitArguments:
    """The arguments of one call, divided into the leaves that are traced and those that are static."""

    def __init__(self, jitted: JitOptions, args: tuple[Tree, ...], kwargs: Params) -> None:
        self.fun, self.args, self.kwargs = jitted.__wrapped__, args, kwargs
        self.reader = jitted._reader
        self.static, donated = (
            {key + len(args) if isinstance(key, int) and key < 0 else key for key in keys}
            for keys in (jitted._static, jitted._donated)
        )
        leaves, self.structure = tree.flatten((args, kwargs))
        owners = [key for key, arg in [*enumerate(args), *kwargs.items()] for _ in tree.leaves(arg)]
        self.leaves = [leaf if key in self.static else as_data(leaf) for key, leaf in zip(owners, leaves, strict=True)]
        self.traced = [
            key not in self.static and type(leaf) is not bool and is_numeric(leaf)
            for key, leaf in zip(owners, self.leaves, strict=True)
        ]
        self.donated = [key in donated for key in select(owners, self.traced)]

    def key(self) -> Hashable:
        """What a trace depends on, ties aside."""
        parts: list[object] = []
        for position, (leaf, traced) in enumerate(zip(self.leaves, self.traced, strict=True)):
            if traced and hasattr(leaf, "dtype"):
                parts.append((leaf.shape, leaf.dtype.newbyteorder("="), is_cupy(leaf) and leaf.device.id + 1))
            elif traced:
                parts.append(type(leaf))
            elif isinstance(leaf, float | complex | np.inexact):
                parts.append((type(leaf), repr(leaf)))  # NaN differs from itself, and -0.0 equals 0.0
            elif isinstance(leaf, Hashable):
                parts.append((type(leaf), leaf))
            else:
                path = tree.argument_name(self.structure.paths()[position])
                raise TypeError(
                    f"{user_line()}: {path} is a "
                    f"{type(leaf).__name__} that jit treats as static, so it must be hashable; pass numbers as NumPy "
                    "arrays outside static_argnums, and make other containers trees with flatgrad.tree.register"
                )
        return outline(self.structure), tuple(parts)

    def paths(self) -> list[str]:
        """The name of each leaf, which starts with that of the function's parameter where it has one."""
        try:
            names = [
                p.name for p in inspect.signature(self.fun).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD
            ]
        except ValueError:  # a built-in function
            names = []
        names += [f"args[{i}]" for i in range(len(names), len(self.args))]
        named = [*zip(names, self.args, strict=False), *self.kwargs.items()]
        return [path for name, arg in named for path in tree.flatten(arg)[1].paths(name)]

    def contents(self) -> Contents | None:
        """What the function may read inside its static arguments, if that is anything."""
        static = [leaf for leaf, traced in zip(self.leaves, self.traced, strict=True) if not traced]
        objects = [leaf for leaf in static if not isinstance(leaf, int | float | str | types.FunctionType)]
        found = Contents(objects, [self.reader, *static]) if objects else None
        return found if found and (found.places or found.arrays) else None

    def require_few_numbers(self) -> None:
        count = sum(not getattr(leaf, "shape", ()) for leaf in select(self.leaves, self.traced))
        if count > MAX_NUMBERS:
            raise ValueError(
                f"{user_line()} passes {count} separate numbers to a jitted function, and the limit is {MAX_NUMBERS}. "
                "Each item of a list is an argument of its own: convert the list with np.array"
            )

    def inputs(self) -> Flat:
        flags = iter(self.traced)
        return Flat(self.structure.unflatten(self.leaves), lambda _: next(flags))

    def exact_key(self, inputs: Flat) -> Hashable:
        """What a trace inside another transform depends on. None if a static argument cannot be hashed."""
        static = [leaf for leaf, traced in zip(self.leaves, self.traced, strict=True) if not traced]
        parts = [(type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf) for leaf in static]
        key = (self.structure, *self.traced, *inputs.types, *inputs.weak, *self.layouts(), *parts, state.catching)
        try:
            hash(key)
        except TypeError:
            return None
        return cast(Hashable, key)

    def surroundings(self) -> Contents:
        return Contents(self.roots(), self.roots(), closures=True)

    def layouts(self) -> list[Shape | None]:
        return list(map(order_of, select(self.leaves, self.traced)))

    def roots(self) -> list[object]:
        """All that the function can reach but for its traced arguments."""
        return [self.fun, *(leaf for leaf, traced in zip(self.leaves, self.traced, strict=True) if not traced)]

    def _with_static(self, args: Sequence[object], kwargs: Params) -> tuple[list[object], Params]:
        args = [self.args[i] if i in self.static else arg for i, arg in enumerate(args)]
        return args, {key: self.kwargs[key] if key in self.static else arg for key, arg in kwargs.items()}

    def run(self) -> Any:
        """The function itself, on copies of the arrays that it would get traced."""
        args, kwargs = self._with_static(*by_value(self.structure.unflatten(self.leaves)))
        return as_written(self.fun)(*args, **kwargs)

    def record(self, trace: Stage, ledger: PlanLedger | None = None) -> tuple[Closure, Flat, Flat]:
        """The function's graph, its inputs and its outputs."""
        inputs, outputs = self.inputs(), []

        def flat(*values: Value) -> list[Value]:
            if ledger is not None:
                inputs.structure = ledger.open(inputs.structure)
            args, kwargs = self._with_static(*inputs.arguments(list(map(_as_passed, values, inputs.weak))))
            outputs.append(Flat(as_written(self.fun)(*args, **kwargs), is_array))
            return outputs[0].values

        return trace.record(flat, inputs.types, inputs.values), inputs, outputs[0]
