"""jit: trace a function once per argument signature, cache the compiled variants, and run them."""

import functools
import inspect
import math
import os
import time
import types
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, overload

from flatgrad.ad.compiler import explaining, export
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core import recursion, state
from flatgrad.ad.core.device import require_one_device
from flatgrad.ad.core.errors import LINE, SourceLine, TraceError, user_line
from flatgrad.ad.core.graph import Closure, select
from flatgrad.ad.core.locks import Lock
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import Flat, is_array, is_differentiable
from flatgrad.ad.python import as_written, is_from_tracing
from flatgrad.ad.transforms import pickling, subclasses
from flatgrad.ad.transforms.arguments import JitArguments, Key
from flatgrad.ad.transforms.fallback import Fallback, as_trace_error, is_final
from flatgrad.ad.transforms.fast_path import MISS, make_fast_path
from flatgrad.ad.transforms.modes import origin_of_non_finite
from flatgrad.ad.transforms.recording import ChangesItsArgument
from flatgrad.ad.transforms.transformed import Transformed
from flatgrad.ad.transforms.variants import MAX_PATHS, Match, Untraceable, Variant, Variants, miss_among, trace

P = ParamSpec("P")
T = TypeVar("T", covariant=True)
MAX_SIGNATURES = 64  # argument signatures for which a function keeps its compiled code
Keys = int | str | Sequence[int | str]  # arguments, by position or by name


def _as_tuple(items: Keys) -> tuple[int | str, ...]:
    return (items,) if isinstance(items, int | str) else tuple(items)


@subclasses.kept
def _with_numpy_scalars(transformed: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    result = Flat(
        subclasses.as_nodes(transformed(*args, **kwargs)), lambda leaf: is_array(leaf) and is_differentiable(leaf)
    )
    result.weak = [False] * len(result.weak)
    return result.rebuild(result.values)


class Jitted(Generic[P, T]):
    """A compiled function, as ``jit`` returns it.

    Attributes:
        compilations: How many times the function has been traced and compiled.
    """

    __wrapped__: Callable[P, T]
    _keeps_subclasses = True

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
        self._static = _positions_and_names(fun, (*_as_tuple(static_argnums), *_as_tuple(static_argnames)), "static")
        self._donated = _positions_and_names(fun, _as_tuple(donate_argnums), "donated")
        self._by_reference: set[Key] = set()
        self.compilations = 0
        self._entries: dict[Hashable, Variants] = {}  # by cache key, least recently used first
        self._fast_paths: tuple[Callable[..., Any], ...] = ()  # for the most recent argument signatures
        self._is_reused = False  # whether a fast path has served a call since the last trace
        self._transforms: dict[Hashable, Jitted[..., object]] = {}
        self._lock = Lock()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if state.is_jit_off:
            return as_written(self.__wrapped__, keeps_subclasses=True)(*args, **kwargs)
        if not (state.traces or state.nans):
            for attempt in self._fast_paths:
                try:
                    if (result := attempt(args, kwargs)) is not MISS:
                        self._is_reused = True
                        return result
                except Exception as error:
                    if not vars(attempt)["miss"](error):
                        raise
        elif state.stage is not None:
            return as_written(self.__wrapped__, keeps_subclasses=True)(*args, **kwargs)
        try:
            return self._call(args, kwargs, EffectLog())
        finally:
            recursion.restore_limit()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], log: EffectLog) -> T:
        try:
            call = JitArguments(self, args, kwargs)
            call.require_traceable()
        except (TypeError, ValueError) as error:
            if self._fallback.strict:
                raise
            python = functools.partial(as_written(self.__wrapped__, keeps_subclasses=True), *args, **kwargs)
            return self._fallback.run(python, TraceError(error), log)
        variants, began = self._variants(call), time.perf_counter()
        try:
            return self._run(call, variants, log)
        except ChangesItsArgument:
            failure = None
        except Untraceable as error:
            failure = error
        if failure is None:
            return self._call(args, kwargs, log)
        start = time.perf_counter()
        result = self._fallback.run(call.run, failure.error, log)
        variants.back_off_seconds -= time.perf_counter() - start
        if failure.check:
            variants.refusal = Untraceable(TraceError(str(as_trace_error(failure.error))), failure.check)
        elif failure.after_trace:
            variants.back_off(TraceError(str(as_trace_error(failure.error))), start - began)
        return result

    def _variants(self, call: JitArguments) -> Variants:
        key = call.nested_key() if state.traces else call.key()
        with self._lock:
            variants = self._entries[key] = self._entries.pop(key) if key in self._entries else Variants()
            if len(self._entries) > MAX_SIGNATURES:
                del self._entries[next(iter(self._entries))]
            return variants

    def _run(self, call: JitArguments, variants: Variants, log: EffectLog) -> T:
        """Try the cached variants until one passes its guards.

        If none does, trace new ones for as long as that may help.
        """
        if not state.traces:
            require_one_device(call.args, call.kwargs)
        tried, pinned, is_hopeless = list[Variant](), set[SourceLine](), False
        error: BaseException | None = None
        while True:
            start = time.perf_counter()
            with self._lock:
                if is_fresh := (match := next(variants.matching(call, tried), None)) is None:
                    if variants.refusal and variants.refuses(call):
                        raise Untraceable(variants.refusal.error)
                    if error and (is_hopeless or state.traces or variants.paths >= MAX_PATHS):
                        raise Untraceable(error)
                    variants.paths += bool(tried)
                    match = self._trace(call, variants, pinned, log, not tried)
            assert match is not None
            variant = match.variant
            log.is_last = not (variant.is_guarded or variant.reruns)
            try:
                with log.attempt():
                    result = variant.run(call, match)
            except Exception as failure:
                if not (miss := miss_among(variant.handlers, failure)):
                    if variant.reruns and not (is_final(failure) or isinstance(failure, TraceError)):
                        raise Untraceable(failure) from None
                    raise
                is_new = miss.is_other_path and not (is_fresh and (miss.lines or tried))  # a trace may fill a cache
                is_hopeless |= not is_new and variant.pinned.issuperset(miss.lines)
                error, pinned = failure, pinned | variant.pinned | set(miss.lines)
                tried.append(variant)
            else:
                if not is_fresh:
                    variants.wasted = 0
                elif not tried and not state.traces:
                    variants.note_new_trace(start)
                variants.keep(variant)
                self._add_fast_path(call, match)
                return result

    def _trace(
        self, call: JitArguments, variants: Variants, pinned: set[SourceLine], log: EffectLog, is_first: bool
    ) -> Match:
        if is_first:
            variants.wasted, self._is_reused = 0 if self._is_reused else variants.wasted, False
        variants.require_worth_tracing(is_first)
        match = trace(call, variants.history, pinned, self._fallback.strict, log, budget=variants.budget)
        for line, error in match.variant.hosted.items():
            self._fallback.warn(error, f"goes back to Python at {line}, on every call")
        self.compilations += not state.traces
        variants.keep(match.variant)
        return match

    def _add_fast_path(self, call: JitArguments, match: Match) -> None:
        variant = match.variant
        if variant.allows_fast_path and not variant.is_single_use and variant.compiled.launch is not None:
            kept = {key: fast_path for key, fast_path in variant.fast_paths.items() if fast_path in self._fast_paths}
            fast_path = variant.fast_paths.get(call.structure) or make_fast_path(call, variant, match.binding)
            vars(fast_path)["miss"] = functools.partial(
                miss_among, (Exception,) if variant.reruns else variant.handlers
            )
            variant.fast_paths = {**kept, call.structure: fast_path}
            self._fast_paths = tuple(dict.fromkeys((fast_path, *self._fast_paths)))[:4]

    def _entry(
        self, args: tuple[object, ...], kwargs: dict[str, object], for_export: bool = False
    ) -> tuple[JitArguments, Match]:
        """Find or trace the variant for these arguments without running it.

        Raises TraceError if it cannot be compiled.
        """
        call = JitArguments(self, args, kwargs)
        call.require_traceable()
        with self._lock:
            variants = Variants() if for_export else self._variants(call)
            fits = list(variants.matching(call))
            if len(fits) == 1 and not fits[0].variant.specialised:
                return call, fits[0]
            try:
                match = trace(
                    call,
                    variants.history,
                    (),
                    self._fallback.strict,
                    EffectLog(),
                    for_export,
                    math.inf if for_export else variants.budget,
                )
            except ChangesItsArgument:
                return self._entry(args, kwargs)
            except Untraceable as failure:
                raise as_trace_error(failure.error) if is_from_tracing(failure.error) else failure.error from None
            finally:
                recursion.restore_limit()
            if not fits and not for_export:
                self.compilations += 1
                variants.keep(match.variant)
            return call, match

    def _origin_of_non_finite(self, *args: object) -> str:
        """A clause for an error message that names the line where a NaN or infinity arises, or "" if none is found.

        Call it only on a function that has not been traced yet.
        """

        def traced() -> tuple[Closure, list[Value]]:
            call, match = self._entry(args, {})
            return match.variant.compiled.closure, match.variant.values(call, match)

        found = origin_of_non_finite(traced)
        return f"; {found.line} {found.what}" if found else ""

    def compiled_with(self, transformed: Callable[..., object], recipe: Hashable) -> "Jitted[..., object]":
        """Return ``jit(transform(f))`` to stand in for ``transform(jit(f))``.

        Equal recipes share their compiled code.
        """
        if recipe not in self._transforms:
            whole = self._transforms[recipe] = Jitted(functools.partial(_with_numpy_scalars, transformed), (), (), ())
            whole._static, whole._fallback = self._static, self._fallback
        return self._transforms[recipe]

    def source(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Return the generated code, compiling the function if necessary.

        Args:
            *args: Example arguments. The function is traced on them but not run.
            **kwargs: Example keyword arguments.

        Returns:
            The C source, or the CUDA C source if the arguments are on a GPU.

        Raises:
            TraceError: If the function cannot be compiled.
        """
        return str(self._entry(args, kwargs)[1].variant.compiled.code.source)

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> explaining.Explanation:
        """Report how each line of the function is compiled.

        The report says which loops were compiled once or unrolled, what was specialised, what runs on threads, in SIMD
        lanes, in BLAS or back in Python, and how much memory a call needs. If the function cannot be compiled, it gives
        the reason.

        Args:
            *args: Example arguments. The function is traced on them but not run.
            **kwargs: Example keyword arguments.

        Returns:
            A report that prints as a table. Its attribute ``rows`` lists the findings.
        """
        try:
            entry = self._entry(args, kwargs)[1].variant
        except TraceError as error:
            line, rest = str(error).partition(" ")[0].rstrip(":"), LINE.sub("", str(error), 1)
            reason = rest[2:] if rest.startswith(": ") else f"it {rest.lstrip()}"  # a colon starts a whole sentence
            return explaining.Explanation([explaining.Finding(line, f"not compiled: {reason}")], 0, False)
        notes = [(line, what) for (line, _), what in sorted(entry.loops.items(), key=lambda row: row[0])]
        notes += [(str(line), what) for line, what in entry.specialised.items()]
        notes += [(line, "may store a copy of an outer object") for line, _ in entry.loops if entry.has_copies]
        return explaining.explain(entry.compiled, [*notes, *explaining.of_guards(entry.checks, entry.compared)])

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> explaining.Profile:
        """Measure the time that each line of the function takes, in the forward and the backward pass.

        The compiled code runs repeatedly for half a second, on the CPU.

        Args:
            *args: The arguments to run on.
            **kwargs: The keyword arguments to run on.

        Returns:
            A report that prints as a table. Its attribute ``rows`` lists the timings.

        Raises:
            TypeError: If the arguments are on a GPU.
            TraceError: If the function cannot be compiled.
        """
        call, match = self._entry(args, kwargs)
        entry = match.variant
        if not isinstance(entry.compiled, Compiled):
            raise TypeError("profile times code on the CPU; for a GPU, use explain and NVIDIA's profilers")
        values, donated = entry.values(call, match), set(entry.compiled.donations.values())
        return explaining.profile(
            entry.compiled, lambda clone: clone(*[x.copy() if i in donated else x for i, x in enumerate(values)])
        )

    def export(self, folder: str | os.PathLike[str], /, *args: object, name: str = "model", **kwargs: object) -> None:
        """Write the function to ``NAME.c`` and ``NAME.h``, as standalone C99 that needs only ``-lm``.

        The header declares ``int NAME(inputs..., outputs...)``, with one pointer for each traced leaf of the arguments
        and of the result, in order. Values that the function closes over become constants.

        Args:
            folder: The folder to write to.
            *args: Example arguments, which fix the structure, shapes and dtypes.
            name: The name of the C function and of the two files. It must be a C identifier.
            **kwargs: Example keyword arguments.

        Raises:
            TraceError: If the function changes state outside itself, draws from an outer generator, takes GPU arrays,
                cannot be compiled for every path, or has a result of variable shape.
        """
        export.require_identifier(name)
        call, (entry, binding, _) = self._entry(args, kwargs, for_export=True)
        if entry.has_writes:
            does = "draws from a generator" if entry.draws else "writes to something"
            raise TraceError(f"{user_line()} exports a function that {does} outside it, which C code cannot reach")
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
        results = zip(binding.structure.paths(), entry.ports, strict=True)
        outputs = [export.Port(path, number) for path, number in results if number is not None]
        if len({port.number for port in outputs}) < len(entry.compiled.program.outputs):
            raise TraceError(f"{user_line()} exports a function whose result is no tree of arrays of fixed shapes")
        own = Compiled(entry.compiled.closure, entry.compiled.weak, {}, is_exported=True)
        export.write(Path(folder), name, own, inputs, outputs, binding.indices)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickle without the compiled code. The other process traces again, and finds the library in the disk cache."""
        return pickling.reduced(self, functools.partial(Jitted, self.__wrapped__, *self._options))

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _positions_and_names(fun: Callable[..., object], keys: Sequence[int | str], what: str) -> set[int | str]:
    """Extend argument positions and names so that each argument is listed both by position and by name."""
    if not keys or not isinstance(fun, types.FunctionType | Transformed):
        return set(keys)
    signature = signature_of(fun)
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
    """Compile ``fun`` to native code, which runs in one call.

    ``fun`` is traced and compiled once for each combination of tree structure, shapes, dtypes and static values of its
    arguments. Python numbers are run-time values, so a new number causes no recompilation. Booleans and strings are
    static. With CuPy arrays as arguments, the code runs on the GPU.

    The compiled function behaves as ``fun`` does. Every call sees the current values of the globals, closures and
    attributes that it reads, repeats its writes and prints, and draws new random numbers.

    Branches and loops that depend on traced values are compiled for every path where possible. Otherwise the code is
    specialised to the path that the arguments take, under a guard. Failing that, ``fun`` runs uncompiled, with one
    ``FallbackWarning`` that gives the line and the reason.

    Args:
        fun: The function to compile. If it is omitted, ``jit`` returns a decorator, as in ``@jit(strict=True)``.
        static_argnums: The positions of arguments to treat as compile-time constants, such as an axis or a size. Each
            new value is traced again.
        static_argnames: The same, by name.
        donate_argnums: The positions of arguments whose arrays may be overwritten to hold results of the same shape and
            dtype. Do not use a donated array after the call, even if the call raised.
        strict: Whether to raise ``TraceError`` instead of running uncompiled.

    Returns:
        A function with the arguments and results of ``fun``. Its attribute ``compilations`` counts its traces. Given
        example arguments, its method ``explain(*args)`` reports how each line was compiled, ``profile(*args)`` times
        each line, ``source(*args)`` returns the generated code, and ``export(folder, *args)`` writes standalone C.

    Raises:
        ValueError: If a static or donated argument is not a parameter of ``fun``.
        TraceError: When called with ``strict``, if ``fun`` cannot be compiled.

    Examples:
        >>> step = fg.jit(lambda x, rate: x - rate * np.sin(x))
        >>> step(np.zeros(2), 0.1), step(np.ones(2), 0.0), step.compilations
        (array([0., 0.]), array([1., 1.]), 1)
    """
    if fun is None:  # as in @jit(static_argnums=1)
        return lambda later: Jitted(later, static_argnums, static_argnames, donate_argnums, strict)
    return Jitted(fun, static_argnums, static_argnames, donate_argnums, strict)
