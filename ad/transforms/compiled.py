"""jit: trace a function once per kind of arguments, and run it as native code."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from flatgrad.ad.compiler import explaining, export
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core import state
from flatgrad.ad.core.device import is_traced, require_one_device
from flatgrad.ad.core.errors import SourceLine, TraceError, user_line
from flatgrad.ad.core.graph import Stage, select
from flatgrad.ad.core.history import count_decisions
from flatgrad.ad.core.locks import Lock
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.numpy.boundary import Flat, by_value, is_array, is_differentiable
from flatgrad.ad.numpy.contents import Contents
from flatgrad.ad.primitives.effects import miss_of
from flatgrad.ad.python import Transaction, as_written, has_promotions, is_from_tracing
from flatgrad.ad.scipy.sparse.late import Binding
from flatgrad.ad.transforms.arguments import JitArguments
from flatgrad.ad.transforms.fallback import FAILURES, Fallback, as_refusal, is_final
from flatgrad.ad.transforms.nested import NestedTrace
from flatgrad.ad.transforms.shortcut import MISS, shortcut
from flatgrad.ad.transforms.transformed import Transformed, global_name
from flatgrad.ad.transforms.variants import MOST_PATHS, Untraceable, Variant, Variants, miss_among, trace, values_of

P = ParamSpec("P")
T = TypeVar("T", covariant=True)
Keys = int | str | Sequence[int | str]  # arguments, by position or by name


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
        self.jitted._fallback = self.inner._fallback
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

    def __init__(
        self,
        fun: Callable[P, T],
        static_argnums: Keys,
        static_argnames: Keys,
        donate_argnums: Keys,
        strict: bool = False,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"jit takes a function, not a {type(fun).__name__}")
        functools.update_wrapper(self, fun, updated=())
        self._options = (static_argnums, static_argnames, donate_argnums, strict)
        self._fallback = Fallback(fun, "runs uncompiled, and so much more slowly", strict)
        self._static = _both_ways(fun, (*_several(static_argnums), *_several(static_argnames)), "static")
        self._donated = _both_ways(fun, _several(donate_argnums), "donated")
        self.compilations = 0
        self._entries: dict[Hashable, Variants] = {}
        self._shortcuts: tuple[Callable[..., Any], ...] = ()  # of the latest few kinds of arguments
        self._nested: dict[Hashable, _Inlined] = {}
        self._refusals: dict[Hashable, TraceError] = {}  # why there is no trace inside another transform
        self._transforms: dict[Hashable, _Outermost] = {}
        self._reader: Callable[..., object] = fun  # the code that may look into static arguments
        self._lock = Lock()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            for attempt in self._shortcuts:
                try:
                    if (result := attempt(args, kwargs)) is not MISS:
                        return result
                except Exception as error:
                    if not vars(attempt)["miss"](error):
                        raise
        log = EffectLog()
        try:
            call = JitArguments(self, args, kwargs)
            key = None if state.traces else call.key()
            call.require_few_numbers()
        except (TypeError, ValueError) as error:
            if self._fallback.strict or state.stage:
                raise
            python = functools.partial(as_written(self.__wrapped__), *by_value(args), **by_value(kwargs))
            return self._fallback.run(python, TraceError(error), log)
        try:
            return self._inline(call, log) if state.traces else self._run(call, self._variants(key), log)
        except Untraceable as failure:
            cause, is_general = failure.error, failure.is_general
        result = self._fallback.run(call.run, cause, log)
        if is_general and not state.traces:
            self._variants(key).refusal = TraceError(str(as_refusal(cause)))
        return result

    def _variants(self, key: Hashable) -> Variants:
        with self._lock:
            variants = self._entries.setdefault(key, Variants())
            for stale in [variant for variant in variants.found if variant.contents and variant.contents.changed()]:
                variants.found.remove(stale)
                self._shortcuts = tuple(way for way in self._shortcuts if way not in stale.shortcuts.values())
            return variants

    def _run(self, call: JitArguments, variants: Variants, log: EffectLog) -> T:
        """Run each variant until one has no miss, and then trace others, for as long as that may help."""
        require_one_device(call.args, call.kwargs)
        tried, pinned = set[Variant](), set[SourceLine]()
        error, is_hopeless = variants.refusal, False
        while True:
            with self._lock:
                variant, binding = next((pair for pair in variants.fitting(call) if pair[0] not in tried), (None, None))
                transaction = None
                if variant is None or binding is None:
                    if is_hopeless or variants.refusal or (tried and variants.traces >= MOST_PATHS):
                        assert error is not None
                        raise Untraceable(variants.refusal or error, False)
                    variants.traces += bool(tried)
                    variant, transaction = self._trace(call, variants, pinned, log)
                    binding = variant.ledger.first(variant.structure)
            log.is_last = not variant.is_guarded
            try:
                with log.attempt():
                    result = variant.run(call, binding)
            except Exception as failure:
                if not (miss := miss_among(variant.handlers, failure)):
                    raise
                if transaction:
                    transaction.undo()
                is_new = miss.is_other_path and not transaction
                is_hopeless |= not is_new and variant.pinned.issuperset(miss.lines)
                error, pinned = failure, pinned | variant.pinned | set(miss.lines)
                tried.add(variant)
            else:
                self._remember(call, variant, binding)
                return result

    def _trace(
        self, call: JitArguments, variants: Variants, pinned: set[SourceLine], log: EffectLog
    ) -> tuple[Variant, Transaction]:
        variant, transaction = trace(call, pinned, self._fallback.strict, log)
        for line, error in variant.hosted.items():
            self._fallback.warn(error, f"goes back to Python at {line}, on every call")
        self.compilations += 1
        variants.found.insert(0, variant)
        return variant, transaction

    def _remember(self, call: JitArguments, variant: Variant, binding: Binding) -> None:
        if variant.is_quick and variant.compiled.launch is not None:
            kept = {key: way for key, way in variant.shortcuts.items() if way in self._shortcuts}
            way = variant.shortcuts.get(call.structure) or shortcut(
                call.structure, call.leaves, call.traced, variant, binding
            )
            vars(way)["miss"] = functools.partial(miss_among, variant.handlers)
            variant.shortcuts = {**kept, call.structure: way}
            self._shortcuts = tuple(dict.fromkeys((way, *self._shortcuts)))[:4]

    def _entry(self, call: JitArguments) -> tuple[Variant, Binding]:
        """The variant for a call that is not made. It raises TraceError if there is none."""
        call.require_few_numbers()
        with self._lock:
            variants = self._variants(call.key())
            if (found := next(variants.fitting(call), None)) and len(variants.found) == 1 and not found[0].specialised:
                return found
            try:
                variant = trace(call, (), self._fallback.strict, EffectLog())[0]
            except Untraceable as failure:
                raise as_refusal(failure.error) if is_from_tracing(failure.error) else failure.error from None
            if not found:
                self.compilations += 1
                variants.found.append(variant)
            return variant, variant.ledger.first(variant.structure)

    def _inline(self, call: JitArguments, log: EffectLog) -> T:
        """Inside another transform the function may close over that one's values, so a trace is used again only if it
        met none, and nothing that it can reach has changed."""
        if state.stage is not None:
            closure, inputs, outputs = call.record(Stage("jit"))
            return outputs.rebuild(closure(*inputs.values))
        inputs = call.inputs()
        key = None if has_promotions() else call.exact_key(inputs)
        if key in self._refusals:
            raise Untraceable(self._refusals[key], False)
        known, is_recorded = self._nested.get(key), False
        try:
            with log.attempt(), Transaction(call.roots()).open():
                if known is None or known.contents.changed():
                    known, inputs = self._record_nested(call, key)
                is_recorded = True
                return known.outputs.rebuild(known.run(*inputs.values))
        except FAILURES as error:
            if is_final(error) or (is_recorded and not miss_of(error)):
                raise
            if key and not is_recorded and is_from_tracing(error):
                self._refusals[key] = TraceError(str(as_refusal(error)))
            raise Untraceable(error, False) from None

    def _record_nested(self, call: JitArguments, key: Hashable) -> tuple[_Inlined, Flat]:
        decisions, contents = count_decisions(), call.surroundings()
        closure, inputs, outputs = call.record(Stage("jit"))
        contents.ignore_changed()
        known = _Inlined(NestedTrace(closure), outputs, contents)
        self._nested.pop(key, None)
        alone = not any(map(is_traced, closure.captured)) and count_decisions() == decisions
        if key and alone and not has_promotions() and not any(tie.consulted for tie in inputs.ties.values()):
            self._nested[key] = known
        return known, inputs

    def compiled_with(self, transformed: Callable[..., object], recipe: Hashable) -> "_Outermost":
        """A transform of this function, compiled whole. Equal recipes share their code."""
        if recipe not in self._transforms:
            self._transforms[recipe] = _Outermost(self, transformed)
        return self._transforms[recipe]

    def source(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The generated C, or CUDA C, for these arguments."""
        return str(self._entry(JitArguments(self, args, kwargs))[0].compiled.code.source)

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> explaining.Explanation:
        """A table, by the user's lines, of which loops were compiled once or unrolled, what was specialised, what runs
        on threads, in the lanes of vectors, in BLAS or back in Python, and how much memory a call needs."""
        try:
            entry = self._entry(JitArguments(self, args, kwargs))[0]
        except TraceError as error:
            line, _, reason = str(error).partition(" ")
            return explaining.Explanation(
                [explaining.Finding(line.rstrip(":"), f"not compiled: it {reason}")], 0, False
            )
        notes = [*entry.loops.items(), *((str(line), what) for line, what in entry.specialised.items())]
        return explaining.explain(entry.compiled, notes)

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> explaining.Profile:
        """A table of the time that each of the user's lines takes, forwards and backwards. The function runs over
        and over for half a second, on the CPU."""
        entry, binding = self._entry(call := JitArguments(self, args, kwargs))
        if not isinstance(entry.compiled, Compiled):
            raise TypeError("profile times code on the CPU; for a GPU, use explain and NVIDIA's profilers")
        values, donated = values_of(call, binding), set(entry.compiled.donations.values())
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
        for line, what in entry.specialised.items():
            raise TraceError(f"{line} cannot be compiled for every path ({what}), so the function cannot be exported")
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
    *,
    strict: bool = False,
) -> Jitted[P, T]: ...


@overload
def jit(
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    strict: bool = False,
) -> Callable[[Callable[P, T]], Jitted[P, T]]: ...


def jit(
    fun: Callable[..., object] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    *,
    strict: bool = False,
) -> object:
    """``fun``, compiled to one native call.

    It is traced once per structure, shapes, dtypes and static values of its arguments. Python numbers are run-time
    values; booleans, strings, other objects and the arguments named static are fixed in the trace, which is
    made again if such an object changes. What ``fun`` closes over is fixed for good. The arrays of a donated
    argument may be overwritten by the results.

    What cannot be compiled for every path is compiled for the path that the arguments take. Failing that, ``fun`` runs
    uncompiled with one ``FallbackWarning``, or with ``strict`` there is a ``TraceError``.

    >>> import numpy as np
    >>> f = jit(lambda x, rate: x - rate * np.sin(x))
    >>> f(np.zeros(2), 0.1), f(np.ones(2), 0.0), f.compilations
    (array([0., 0.]), array([1., 1.]), 1)
    """
    if fun is None:  # as in @jit(static_argnums=1)
        return lambda later: Jitted(later, static_argnums, static_argnames, donate_argnums, strict)
    return Jitted(fun, static_argnums, static_argnames, donate_argnums, strict)
