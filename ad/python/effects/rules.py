"""Computes the effects of a call from its row in the table and its arguments.

An argument may be traced, so only its identity and type are used, unless it is a plain number or string.
"""

import enum
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class World(enum.Enum):
    """A call's effect on external state."""

    NONE = 0
    READS = 1  # a clock, entropy, a file, the environment: harmless to repeat, but the answer may differ
    WRITES = 2  # a file, a stream, global state, a process, a sleep: must never be repeated


class Effects(NamedTuple):
    """The effects of one call, apart from advancing the iterators and calling the callbacks that it is given."""

    writes: tuple[object, ...]  # the arguments that may change, a bound method's object among them
    world: World
    looks_inside: bool  # False if it only stores its arguments, or reads just their types, shapes or definitions
    moves_only: bool = False  # whether it only moves items between containers, and so reads no array among them

    def plus(self, writes: Iterable[object] = (), world: World = World.NONE) -> "Effects":
        """The union of these effects and the given ones."""
        found = {id(x): x for x in (*self.writes, *writes) if not issubclass(type(x), _IMMUTABLE)}
        return self._replace(
            writes=tuple(found.values()), world=world if world.value > self.world.value else self.world
        )


Given = Mapping[str | int, Any]  # a call's arguments, by name and by position
Step = Callable[[Effects, Given], Effects | None]


class Row(NamedTuple):
    """One row of the effects table. A method's object is its argument 0."""

    steps: tuple[Step, ...] = ()  # each adds the effects that depend on the arguments
    world: World = World.NONE
    looks_inside: bool = True
    derived: bool = False  # whether to derive steps from conventional parameter names, such as ``out``
    ignores: str = ""  # the parameters to which those conventions do not apply
    parameters: str | None = None  # the positional parameters, for a function that may have no signature


# For each module, pairs of a row and the names that it covers. "f g" are functions, "*" is every public function with
# no other row, "A B: f g" are methods of two classes, and "*: f" is a method of every class. A row of None means that
# the effects are unknown.
Rows = dict[str, list[tuple[Row | None, str]]]

_IMMUTABLE = (type(None), type(...), int, float, complex, str, bytes, tuple, frozenset, np.number, np.bool_, np.dtype)
_SEEDS = ("rng", "seed", "random_state")
_PRINTING = ("disp", "verbose", "show", "iprint", "printmessg", "verbosityLevel", "plot")
_CONVENTIONAL = ("out", "overwrite", "inplace", "in_place", "options", "workers", "method", *_SEEDS, *_PRINTING)
_WITH_PROCESSES = ("scipy.optimize", "scipy.integrate", "scipy.stats")  # elsewhere, workers are threads


def is_on(flag: object) -> bool:
    """Whether a flag may be set."""
    return flag is not None and (type(flag) not in (bool, int, np.bool_) or bool(flag))


def pick(given: Given, keys: str) -> list[Any]:
    """The arguments that were passed under these space-separated names and positions."""
    return [given[key] for word in keys.split() if (key := int(word) if word.isdigit() else word) in given]


def writing(keys: str) -> Step:
    return lambda effects, given: effects.plus(pick(given, keys))


def moving(*kinds: type, stores_keywords: bool = False) -> Step:
    """A step for a function that only moves items, if each positional argument has exactly one of these types.

    Unless it ``stores_keywords``, those are options, and an array among them is read.
    """

    def step(effects: Effects, given: Given) -> Effects:
        are_containers = all(type(x) in kinds for key, x in given.items() if type(key) is int)
        reads_option = not stores_keywords and any(issubclass(type(x), np.ndarray) for x in given.values())
        return effects._replace(moves_only=are_containers and not reads_option)

    return step


def filling(keys: str) -> Step:
    """A step for output parameters. Each is an array, a tuple of arrays, or the dtype of a new array."""

    def step(effects: Effects, given: Given) -> Effects:
        outputs = [x for output in pick(given, keys) for x in (output if type(output) is tuple else [output])]
        return effects.plus(x for x in outputs if not callable(x))

    return step


def streaming(keys: str, world: World) -> Step:
    """A step for a file parameter, a path or an object. An in-memory file is not external state."""

    def step(effects: Effects, given: Given) -> Effects:
        files = pick(given, keys)
        if files and issubclass(type(files[0]), list | tuple):
            return effects
        in_memory = files and issubclass(type(files[0]), io.StringIO | io.BytesIO)
        return effects.plus(
            (x for x in files if not issubclass(type(x), os.PathLike)), World.NONE if in_memory else world
        )

    return step


def drawing(unseeded: World, keys: str = " ".join(_SEEDS)) -> Step:
    """A step for a seed or a generator. Without either, the call uses entropy or the global generator: ``unseeded``."""

    def step(effects: Effects, given: Given) -> Effects:
        seeds = [x for x in pick(given, keys) if x is not None]
        if not seeds:  # a distribution may hold a generator of its own
            return effects.plus(pick(given, "self"), unseeded)
        is_global = any(x is sys.modules.get("numpy.random") or is_global_generator(x) for x in seeds)
        generators = (x for x in seeds if not issubclass(type(x), list | np.ndarray))
        return effects.plus(generators, World.WRITES if is_global else World.NONE)

    return step


def is_global_generator(x: object) -> bool:
    homes = (("numpy.random.mtrand", "_rand"), ("random", "_inst"))
    return x is not None and any(x is getattr(sys.modules.get(module), name, None) for module, name in homes)


def _overwriting(flag: str, names: Sequence[str]) -> Step:
    target = flag.partition("overwrite_")[2].lower()
    if target in ("", "input"):  # as in inplace and overwrite_input
        keys = " ".join(names[:1])
    else:  # overwrite_b is for b or B, and overwrite_qruv for four arguments
        keys = " ".join([x for x in names if x.lower() == target] or [x for x in names if x.lower() in target] or names)
    return lambda effects, given: effects.plus(pick(given, keys)) if is_on(given.get(flag)) else effects


def _printing(flag: str, default: object) -> Step:
    default = default if isinstance(default, int) else None  # a sentinel default means that nothing is printed
    return lambda effects, given: effects.plus(world=World.WRITES) if is_on(given.get(flag, default)) else effects


def _with_options(effects: Effects, given: Given) -> Effects:
    options = given.get("options")
    prints = type(options) is dict and any(map(is_on, map(options.get, _PRINTING)))
    return effects.plus(world=World.WRITES) if prints else effects


def _with_workers(effects: Effects, given: Given) -> Effects:
    workers = given.get("workers")
    return effects.plus(world=World.WRITES) if type(workers) is int and workers != 1 else effects


def _with_method(effects: Effects, given: Given) -> Effects:
    """A statistical test resamples if its method is an object, such as a ``PermutationMethod``."""
    method = given.get("method")
    return effects if method is None or type(method) is str else effects.plus([method], World.WRITES)


def _parameters(function: Any) -> dict[str, inspect.Parameter] | None:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return None


def _conventions(function: object, names: Sequence[str], defaults: dict[str, object]) -> list[Step]:
    """The steps implied by conventional parameter names."""
    module = str(getattr(function, "__module__", ""))
    steps = [filling(name) for name in ("out", "output") if name in defaults]
    steps += [_overwriting(x, names) for x in defaults if x.startswith("overwrite") or x in ("inplace", "in_place")]
    steps += [_printing(name, defaults[name]) for name in _PRINTING if name in defaults]
    steps += [drawing(World.WRITES)] if any(name in defaults for name in _SEEDS) else []
    steps += [_with_options] if "options" in defaults else []
    steps += [_with_workers] if "workers" in defaults and module.startswith(_WITH_PROCESSES) else []
    steps += [_with_method] if "method" in defaults and module.startswith("scipy.stats") else []
    return steps


class Rule:
    """A row, bound to the signature of one function."""

    __slots__ = ("base", "free", "names", "steps")

    def __init__(self, function: object, row: Row) -> None:
        self.base: Effects = Effects((), row.world, row.looks_inside)
        self.names: list[str] = (row.parameters or "").split()
        self.steps: list[Step] = list(row.steps)
        defaults: dict[str, object] = dict.fromkeys(self.names)
        if row.derived and row.parameters is None:
            found = _parameters(function)
            for name, parameter in (found or {}).items():
                defaults[name] = parameter.default
                if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                    self.names.append(name)
            if found is None or any(x.kind is x.VAR_KEYWORD for x in found.values()):
                defaults.setdefault("out")
        if row.derived:
            kept = {name: x for name, x in defaults.items() if name not in row.ignores.split()}
            self.steps += _conventions(function, self.names, kept)
        # A call without keywords, and with at most this many positional arguments, has only the base effects.
        self.free = -1
        if not row.steps and self.apply((), {}) == self.base:
            self.free = next((k for k, name in enumerate(self.names) if name.startswith(_CONVENTIONAL)), sys.maxsize)

    def apply(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Effects | None:
        if not self.steps or (len(args) <= self.free and not kwargs):
            return self.base
        given: dict[str | int, object] = dict(enumerate(args))
        given.update(zip(self.names, args, strict=False))
        given.update(kwargs.items())
        effects = self.base
        for step in self.steps:
            if (found := step(effects, given)) is None:
                return None
            effects = found
        return effects


PURE = Row()
KEEPS = Row(looks_inside=False)
READS = Row(world=World.READS)
WRITES = Row(world=World.WRITES)
MUTATES = Row((writing("0"),))
STORES = Row((writing("0"),), looks_inside=False)

_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
_OTHERS = "divmod rdivmod neg pos abs invert eq ne lt le gt ge bool int float complex index round trunc floor ceil hash"
_OTHERS += " len iter reversed contains getitem repr str format copy deepcopy sizeof array"
OPERATORS = " ".join(f"__{name}__" for name in (*_BINARY, *(f"r{x}" for x in _BINARY), *_OTHERS.split()))
IN_PLACE = " ".join(f"__{name}__" for name in ("setitem", "delitem", *(f"i{x}" for x in _BINARY)))
