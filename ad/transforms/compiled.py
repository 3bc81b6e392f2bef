"""jit: trace a function once per kind of arguments, and run it as native code."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from flatgrad.ad.compiler import explaining, export
from flatgrad.ad.compiler.pipeline import Compiled, compile_for
from flatgrad.ad.core import ArrayType, escaped, state, tree, type_of, with_weak
from flatgrad.ad.core.device import Resident, is_cupy, is_traced, require_one_device
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.graph import Atom, Closure, Graph, select
from flatgrad.ad.core.history import count_decisions
from flatgrad.ad.core.locks import Lock
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import Flat, is_array, is_differentiable, to_value
from flatgrad.ad.numpy.contents import Contents
from flatgrad.ad.python import has_promotions
from flatgrad.ad.scipy.sparse.late import Binding, PlanLedger
from flatgrad.ad.transforms.arguments import JitArguments
from flatgrad.ad.transforms.nested import NestedTrace
from flatgrad.ad.transforms.shortcut import MISS, shortcut, ties
from flatgrad.ad.transforms.transformed import Transformed, global_name

P = ParamSpec("P")
T = TypeVar("T", covariant=True)
Keys = int | str | Sequence[int | str]  # arguments, by position or by name


class _Variant:
    """One trace, compiled. It keeps none of the arguments that it was traced on."""

    def __init__(self, call: JitArguments) -> None:
        call.require_few_numbers()
        is_for_gpu = any(map(is_cupy, call.leaves))
        self.ledger = PlanLedger(call.structure, tied=is_for_gpu)
        self.loops: dict[str, str] = {}
        outer = state.loops, state.is_for_gpu
        state.loops, state.is_for_gpu = self.loops, is_for_gpu
        try:
            recorded, inputs, outputs = call.record(self.ledger)
        finally:
            state.loops, state.is_for_gpu = outer
        graph, captured = self.ledger.close(recorded)
        for value in captured:
            if is_traced(value):
                raise escaped(value.owner)
        require_one_device(call.args, call.kwargs, any(type(value) is Resident for value in captured))
        asked = any(tie.consulted for tie in inputs.ties.values())
        self.ties = ties(select(call.leaves, call.traced)) if asked else None
        self.structure = outputs.structure
        # Per leaf of the result: its output and whether it is weak, or None and the leaf itself.
        self.leaves: list[tuple[int | None, Any]] = []
        numbers: dict[int, int] = {}
        atoms: list[Atom] = []
        remaining = zip(graph.outputs, outputs.weak, strict=True)
        for leaf, traced in zip(outputs.leaves, outputs.traced, strict=True):
            atom, weak = next(remaining) if traced else (None, leaf)
            if traced and numbers.setdefault(id(leaf), len(atoms)) == len(atoms):
                atoms.append(atom)
            self.leaves.append((numbers[id(leaf)] if traced else None, weak))
        closure = Closure(Graph(graph.inputs, graph.nodes, atoms), captured)
        indices = self.ledger.indices
        weak = [*inputs.weak, *[False] * len(indices)]
        self.compiled = compile_for([*inputs.values, *indices], closure, weak, _donations(inputs, call.donated, atoms))
        self.shortcuts: dict[tree.Structure, Callable[..., object]] = {}  # those that are in use
        self.contents = call.contents()

    def run(self, call: JitArguments, binding: Binding) -> Any:
        arrays = self.compiled(*_values(call, binding))
        results = [array if array.shape else array[()] for array in arrays]
        return binding.structure.unflatten(x if i is None else with_weak(results[i], x) for i, x in self.leaves)


def _values(call: JitArguments, binding: Binding) -> list[Value]:
    leaves = [*select(call.leaves, call.traced), *binding.indices]
    return [leaf if type(leaf) is np.ndarray or is_cupy(leaf) else to_value(leaf) for leaf in leaves]


def _donations(inputs: Flat, donated: Sequence[bool], outputs: Sequence[Atom]) -> dict[int, int]:
    """Pair each output, in order, with the next donated array of its type."""
    free: dict[ArrayType, list[int]] = {}
    for position, own in reversed(list(enumerate(inputs.types))):
        if donated[position] and own.shape:
            free.setdefault(own, []).append(position)
    return {i: free[type_of(out)].pop() for i, out in enumerate(outputs) if free.get(type_of(out))}


def _several(items: Keys) -> tuple[int | str, ...]:
    return (items,) if isinstance(items, int | str) else tuple(items)


class _Inlined(NamedTuple):
    run: NestedTrace
    outputs: Flat
    contents: Contents


class _Outermost:
    """``jit(transform(f))`` in place of ``transform(jit(f))``. Unlike jit it follows edits to what ``f`` closes over:
    the call after one runs uncompiled, so that a function whose surroundings always change is never compiled."""

    def __init__(self, inner: "Jitted[..., object]", transformed: Callable[..., object]) -> None:
        self.inner, self.transformed = inner, transformed
        self._start_again()

    def _start_again(self) -> None:
        self.jitted = Jitted(self._with_numpy_scalars, (), (), ())
        self.jitted._static, self.jitted._reader = self.inner._static, self.inner.__wrapped__
        self.contents: Contents | None = None

    def _with_numpy_scalars(self, /, *args: object, **kwargs: object) -> object:
        result = Flat(self.transformed(*args, **kwargs), lambda leaf: is_array(leaf) and is_differentiable(leaf))
        result.weak = [False] * len(result.weak)
        return result.rebuild(result.values)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        run: Callable[..., object] = self.jitted
        if self.contents is not None and self.contents.changed():
            self._start_again()
            run = self.transformed
        if self.contents is not None:
            return run(*args, **kwargs)
        contents = Contents([self.inner], [self.inner], closures=True)
        result = run(*args, **kwargs)
        contents.ignore_changed()
        self.contents = contents
        return result


class Jitted(Generic[P, T]):
    """A compiled function; see ``jit``. ``compilations`` counts its traces."""

    __wrapped__: Callable[P, T]

    def __init__(self, fun: Callable[P, T], static_argnums: Keys, static_argnames: Keys, donate_argnums: Keys) -> None:
        if not callable(fun):
            raise TypeError(f"jit takes a function, not a {type(fun).__name__}")
        functools.update_wrapper(self, fun, updated=())
        self._options = (static_argnums, static_argnames, donate_argnums)
        self._static = _both_ways(fun, (*_several(static_argnums), *_several(static_argnames)), "static")
        self._donated = _both_ways(fun, _several(donate_argnums), "donated")
        self.compilations = 0
        self._entries: dict[Hashable, list[_Variant]] = {}
        self._shortcuts: tuple[Callable[..., Any], ...] = ()  # of the latest few kinds of arguments
        self._nested: dict[Hashable, _Inlined] = {}
        self._transforms: dict[Hashable, _Outermost] = {}
        self._reader: Callable[..., object] = fun  # the code that may look into static arguments
        self._lock = Lock()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if state.traces:
            return self._inline(JitArguments(self, args, kwargs))
        for attempt in self._shortcuts:
            if (result := attempt(args, kwargs)) is not MISS:
                return result
        call = JitArguments(self, args, kwargs)
        entry, binding = self._entry(call)
        result = entry.run(call, binding)
        if entry.compiled.launch is not None:
            kept = {key: way for key, way in entry.shortcuts.items() if way in self._shortcuts}
            way = entry.shortcuts.get(call.structure) or shortcut(
                call.structure, call.leaves, call.traced, entry, binding
            )
            entry.shortcuts = {**kept, call.structure: way}
            self._shortcuts = tuple(dict.fromkeys((way, *self._shortcuts)))[:4]
        return result

    def _entry(self, call: JitArguments) -> tuple[_Variant, Binding]:
        with self._lock:
            entries = self._entries.setdefault(call.key(), [])
            for stale in [entry for entry in entries if entry.contents and entry.contents.changed()]:
                entries.remove(stale)
                self._shortcuts = tuple(way for way in self._shortcuts if way not in stale.shortcuts.values())
            for entry in entries:
                fits = entry.ties is None or entry.ties == ties(select(call.leaves, call.traced))
                if fits and (binding := entry.ledger.bind(call.structure, entry.structure)):
                    return entry, binding
            self.compilations += 1
            entries.append(entry := _Variant(call))
            return entry, entry.ledger.first(entry.structure)

    def _inline(self, call: JitArguments) -> T:
        """Inside another transform the function may close over that one's values, so a trace is used again only if it
        met none, and nothing that it can reach has changed."""
        if state.stage is not None:
            closure, inputs, outputs = call.record()
            return outputs.rebuild(closure(*inputs.values))
        inputs = call.inputs()
        key = None if has_promotions() else call.exact_key(inputs)
        known = self._nested.get(key)
        if known is None or known.contents.changed():
            decisions, contents = count_decisions(), call.surroundings()
            closure, inputs, outputs = call.record()
            contents.ignore_changed()
            known = _Inlined(NestedTrace(closure), outputs, contents)
            self._nested.pop(key, None)
            alone = not any(map(is_traced, closure.captured)) and count_decisions() == decisions
            if key and alone and not has_promotions() and not any(tie.consulted for tie in inputs.ties.values()):
                self._nested[key] = known
        return known.outputs.rebuild(known.run(*inputs.values))

    def compiled_with(self, transformed: Callable[..., object], recipe: Hashable) -> "_Outermost":
        """A transform of this function, compiled whole. Equal recipes share their code."""
        if recipe not in self._transforms:
            self._transforms[recipe] = _Outermost(self, transformed)
        return self._transforms[recipe]

    def source(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The generated C, or CUDA C, for these arguments."""
        return str(self._entry(JitArguments(self, args, kwargs))[0].compiled.code.source)

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> explaining.Explanation:
        """A table, by the user's lines, of which loops were compiled once or unrolled, what runs on threads, in the
        lanes of vectors, in BLAS or back in Python, and how much memory a call needs. The function does not run."""
        entry = self._entry(JitArguments(self, args, kwargs))[0]
        return explaining.explain(entry.compiled, entry.loops)

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> explaining.Profile:
        """A table of the time that each of the user's lines takes, forwards and backwards. The function runs over
        and over for half a second, on the CPU."""
        entry, binding = self._entry(call := JitArguments(self, args, kwargs))
        if not isinstance(entry.compiled, Compiled):
            raise TypeError("profile times code on the CPU; for a GPU, use explain and NVIDIA's profilers")
        values, donated = _values(call, binding), set(entry.compiled.donations.values())
        return explaining.profile(
            entry.compiled, lambda twin: twin(*[x.copy() if i in donated else x for i, x in enumerate(values)])
        )

    def export(self, folder: str | os.PathLike[str], /, *args: object, name: str = "model", **kwargs: object) -> None:
        """Write ``NAME.c`` and ``NAME.h``: the function for arguments like these, as C99 that needs only ``-lm``.

        They declare ``int NAME(inputs..., outputs...)``, with a pointer for each traced leaf of the arguments and of
        the result, in order. What the function closes over is held as constants.
        """
        export.require_identifier(name)
        folder, call = Path(folder), JitArguments(self, args, kwargs)
        entry, binding = self._entry(call)
        if not isinstance(entry.compiled, Compiled):
            raise TraceError(f"{user_line()} exports a function of arrays on the GPU; move them with to_cpu")
        paths = select(call.paths(), call.traced)
        for position, first in enumerate(entry.ties or ()):
            if first != position:
                raise TraceError(
                    f"{user_line()} exports a function that relies on {paths[first]} and {paths[position]} being one "
                    "array, which two pointers cannot promise; pass a ComponentArray"
                )
        inputs = [export.Port(path, number) for number, path in enumerate(paths)]
        results = zip(binding.structure.paths(), entry.leaves, strict=True)
        outputs = [export.Port(path, number) for path, (number, _) in results if number is not None]
        own = entry.compiled
        own = Compiled(own.closure, own.weak, {}) if own.donations else own
        export.write(folder, name, own, inputs, outputs, binding.indices)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Another process traces it again, and finds the library in the cache."""
        return global_name(self) or (Jitted, (self.__wrapped__, *self._options))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _both_ways(fun: Callable[..., object], keys: Sequence[int | str], what: str) -> set[int | str]:
    """These positions and names of arguments, and those by which the same arguments may be passed instead."""
    if not keys or not isinstance(fun, types.FunctionType | Transformed):
        return set(keys)
    signature = inspect.signature(fun)
    kinds = {p.name: p.kind for p in signature.parameters.values()}
    positional = [name for name, kind in kinds.items() if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    for key in keys:
        known = key in kinds if isinstance(key, str) else key < len(positional)
        rest = inspect.Parameter.VAR_KEYWORD if isinstance(key, str) else inspect.Parameter.VAR_POSITIONAL
        if not known and rest not in kinds.values():
            raise ValueError(f"the {what} argument {key!r} is not among the function's: {signature}")
    return {*keys, *(key for both in enumerate(positional) if not set(both).isdisjoint(keys) for key in both)}


@overload
def jit(
    fun: Callable[P, T],
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> Jitted[P, T]: ...


@overload
def jit(
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> Callable[[Callable[P, T]], Jitted[P, T]]: ...


def jit(
    fun: Callable[..., object] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> object:
    """``fun``, compiled to one native call.

    It is traced once per structure, shapes, dtypes and static values of its arguments. Python numbers are run-time
    values; booleans, strings, other objects and the arguments named static are fixed in the trace, which is
    made again if such an object changes. What ``fun`` closes over is fixed for good. The arrays of a donated
    argument may be overwritten by the results.

    >>> f = jit(lambda x, rate: x - rate * np.sin(x))
    >>> f(np.zeros(2), 0.1), f(np.ones(2), 0.0), f.compilations
    (array([0., 0.]), array([1., 1.]), 1)
    """
    if fun is None:  # as in @jit(static_argnums=1)
        return lambda later: Jitted(later, static_argnums, static_argnames, donate_argnums)
    return Jitted(fun, static_argnums, static_argnames, donate_argnums)
