"""The compiled variants of a jitted function, and the search for one whose guards accept a call."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.pipeline import compile_for
from flatgrad.ad.core import ArrayType, escaped, state, tree, type_of
from flatgrad.ad.core.device import Resident, is_cupy, is_traced, require_one_device
from flatgrad.ad.core.errors import SourceLine, TraceError
from flatgrad.ad.core.garbage import collected_rarely
from flatgrad.ad.core.graph import Atom, Closure
from flatgrad.ad.core.history import count_decisions
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import Flat, to_value
from flatgrad.ad.primitives.effects import Guard, Miss, check, miss_of
from flatgrad.ad.python import Transaction, is_from_tracing, paths
from flatgrad.ad.python.guards.history import Inputs, Retrace, TraceHistory
from flatgrad.ad.scipy.sparse.dynamic import Binding, PlanLedger
from flatgrad.ad.transforms.arguments import JitArguments
from flatgrad.ad.transforms.fallback import FAILURES, is_final
from flatgrad.ad.transforms.fast_path import ties
from flatgrad.ad.transforms.locks import lock_of
from flatgrad.ad.transforms.modes import run_watched
from flatgrad.ad.transforms.nested import NestedTrace
from flatgrad.ad.transforms.recording import ChangesItsArgument, JitRecording

MAX_PATHS = 16  # further control-flow paths traced per argument signature
# The first BUDGETED_PATHS paths record at most BUDGET nested branches, and specialise on the rest..
BUDGETED_PATHS, BUDGET = 4, 1000
MAX_VARIANTS = 24  # variants kept per argument signature
MAX_RETRACES = 6  # per call; each leaves more branches and loops to Python
MAX_RESTARTS = 12  # restarts per call; each uses what the last trace learnt about outer state
MAX_WASTED = 8  # consecutive traces used only once, after which the function runs uncompiled for a while
GRACE = 1.0  # seconds subtracted from the back-off after a failed trace, so that a quick one is retried at once


_CHANGED = Guard(lambda batch_index: TraceError("another thread keeps changing what it reads"), Miss((), True))


class Variant:
    """One compiled trace. It holds no reference to the arguments that it was traced on."""

    def __init__(self, recording: JitRecording, stage: paths.PathStage) -> None:
        call, reads = recording.call, recording.reads
        aim = target.GPU if any(map(is_cupy, call.leaves)) else target.current() if reads.is_nested else target.CPU
        self.plans, reads.uploads = PlanLedger(call.structure, tied=aim.is_gpu or reads.is_nested), aim.is_gpu
        self.loops: dict[tuple[str, str], str] = {}
        layout_uses, decisions = state.layout_uses, count_decisions()
        with setting(state, "loops", self.loops), target.aiming_at(aim):
            recording.run(self.plans)
        closure, writes = self.plans.close(recording.closure), recording.writes
        self.enter, self.leave, self.structure = recording.enter, recording.leave, recording.structure
        self.watch, self.enter_if_unchanged = reads.watch, recording.enter_if_unchanged
        self.script, self.leaves = writes.script, recording.leaves  # the source code of ``leave``
        self.ports, self.objects = recording.ports, len(writes.environment)
        self.checks, self.compared, self.has_writes, self.draws = (
            reads.places,
            reads.compared,
            writes.has_writes,
            bool(reads.drawn),
        )
        self.pinned, self.hosted, self.handlers = stage.pinned, stage.hosted, tuple(stage.handlers)
        self.specialised = paths.specialisations(closure.graph)
        self.is_guarded = paths.is_guarded(closure.graph) or bool(self.handlers) or self.draws
        self.layouts = call.layouts() if state.layout_uses > layout_uses else None
        asked = any(tie.consulted for tie in recording.inputs.ties.values())
        self.ties = ties(call.arrays()) if asked else None
        self.fast_paths: dict[tree.Structure, Callable[..., object]] = {}  # those in use, by argument structure
        self.home, self.has_copies = recording.home, writes.has_copies
        self.is_single_use = reads.is_single_use
        if reads.is_nested:
            self.is_single_use |= asked or any(map(is_traced, closure.captured)) or count_decisions() > decisions
            self.compiled: Any = NestedTrace(closure)
            self.is_nested, self.allows_fast_path, self.reruns = True, False, self.has_writes
        else:
            self._compile(recording, closure)

    def _compile(self, recording: JitRecording, closure: Closure) -> None:
        call, inputs, outer = recording.call, recording.inputs, recording.reads.inputs
        for value in closure.captured:
            if is_traced(value):
                raise escaped(value.owner)
        values = [*inputs.values, *(value for _, value, _ in outer), *self.plans.indices]
        is_on_gpu = any(type(value) is Resident for value in [*closure.captured, *values[len(inputs.values) :]])
        require_one_device(call.args, call.kwargs, is_on_gpu)
        effects = {node.primitive for node in closure.graph.walk() if node.primitive.effect}
        effects |= {check for node in closure.graph.walk() if node.may_raise}
        donations = (
            {}
            if self.is_guarded
            else _donations(inputs, call.donated, closure.graph.outputs, recording.writes.overwrites)
        )
        # With ``reruns``, an error makes Python rerun the function, to perform the writes that precede the error.
        self.is_nested, self.reruns = False, self.has_writes and bool(effects) and not donations
        if not (effects or self.is_guarded or any(type(value) is Resident for value in values)):
            donations |= recording.writes.overwrites
        # The fast path keeps no effect log, so it cannot serve a variant whose effects a second attempt might repeat.
        self.allows_fast_path = not ((self.is_guarded or self.reruns) and effects - {check}) and not any(
            self.layouts or ()
        )
        weak = [*inputs.weak, *(flag for _, _, flag in outer), *[False] * len(self.plans.indices)]
        self.compiled = compile_for(values, closure, weak, donations)

    def values(self, call: JitArguments, match: "Match") -> list[Value]:
        leaves = [*call.arrays(), *match.found[self.objects :], *match.binding.indices]
        return [x if not self.is_nested and (type(x) is np.ndarray or is_cupy(x)) else to_value(x) for x in leaves]

    def run(self, call: JitArguments, match: "Match") -> Any:
        if self.home is None or self.is_single_use or threading.active_count() == 1:
            return self._run(call, match)
        with lock_of(self.home if type(self.home) is int else id(call.roots()[int(self.home[1:])])):  # type: ignore[index]
            if type(found := self.enter(call.arrays(), *call.roots())) is int:
                raise _CHANGED(())
            return self._run(call, match._replace(found=found))

    def _run(self, call: JitArguments, match: "Match") -> Any:
        values = self.values(call, match)
        is_watched = state.nans and not self.is_nested
        outputs = run_watched(self.compiled, values, state.nans) if is_watched else self.compiled(*values)
        return match.binding.structure.unflatten(self.leave(match.found, outputs, call.arrays()))


class Match(NamedTuple):
    """A variant whose guards accept a call, with the outer objects and inputs that they gathered."""

    variant: Variant
    binding: Binding
    found: list[Any]


def miss_among(handlers: tuple[type[BaseException], ...], error: BaseException) -> Miss | None:
    """The guard miss that this error stands for, or None if plain Python would raise the error too."""
    return miss_of(error) or (Miss(()) if isinstance(error, handlers) else None)


def _donations(inputs: Flat, donated: Sequence[bool], outputs: Sequence[Atom], taken: dict[int, int]) -> dict[int, int]:
    """Pair each output, in order, with the next donated array of its type."""
    free: dict[ArrayType, list[int]] = {}
    for position, own in reversed(list(enumerate(inputs.types))):
        if donated[position] and own.shape:
            free.setdefault(own, []).append(position)
    return {i: free[type_of(x)].pop() for i, x in enumerate(outputs) if i not in taken and free.get(type_of(x))}


@dataclasses.dataclass
class Untraceable(Exception):
    """The call cannot be compiled. If ``check`` is set, neither can any other call that passes those guards."""

    error: BaseException
    check: Callable[..., Any] | None = None
    after_trace: bool = False  # whether a trace has just been attempted


def trace(
    call: JitArguments,
    history: TraceHistory,
    pinned: Iterable[SourceLine],
    strict: bool,
    log: EffectLog,
    for_export: bool = False,
    budget: float = math.inf,
) -> Match:
    """Trace a call into the most general variant possible, recording at most ``budget`` nested branches."""
    allowed, first, is_general = Inputs.NONE if for_export else Inputs.ALL, set(pinned), not pinned
    retraces = restarts = 0
    while True:
        stage = paths.PathStage(pinned, strict, budget)
        transaction, recording = (
            Transaction([call.fun, *call.roots()]),
            JitRecording(call, stage, history, allowed, for_export),
        )
        try:
            with collected_rarely(), log.attempt(), transaction.open():
                variant = Variant(recording, stage)
            history.whole.clear()
            return Match(variant, variant.plans.first(variant.structure), recording.found)
        except Retrace as error:
            if type(error) is ChangesItsArgument:
                raise
            if (restarts := restarts + 1) > MAX_RESTARTS:
                unsettled = TraceError("the outer state that it reads and writes changes with every trace")
                raise Untraceable(unsettled, None, True) from None
        except FAILURES as error:
            if is_final(error):
                raise
            if stage.budget < 0:
                budget = math.inf
                continue
            is_long = isinstance(error, paths.PathTooLongError)
            is_general &= not stage.guards or is_long
            pinned, retraces = stage.pinned | (more := stage.to_pin()), retraces + 1
            if more and not is_long and retraces < MAX_RETRACES and not state.traces:
                continue
            if recording.reads.needed is Inputs.NONE:
                is_general &= is_from_tracing(error) and not recording.reads.is_single_use
                raise Untraceable(error, recording.checker() if is_general else None, True) from None
            allowed, pinned, retraces = Inputs(recording.reads.needed - 1), first, 0


class Variants:
    """The variants for one argument signature, most recently used first, and the back-off state for new traces."""

    def __init__(self) -> None:
        self.found: list[Variant] = []
        self.history = TraceHistory()
        self.paths = 0  # paths traced so far, including failed ones
        self.refusal: Untraceable | None = None  # why no further variants are traced
        self.changing: SourceLine | None = None  # the line whose guard failed in the most recent variant
        self.wasted = 0
        self.failure: TraceError | None = None  # the error of the last trace, if that call fell back
        self.failures = 0  # consecutive failures of that kind
        self.back_off_seconds = 0.0  # seconds of uncompiled running left before the next trace is attempted

    def matching(self, call: JitArguments, tried: Iterable[Variant] = ()) -> Iterator[Match]:
        arrays, roots = call.arrays(), call.roots()
        for variant in [own for own in self.found if own not in tried]:
            fits = variant.ties in (None, ties(arrays)) and variant.layouts in (None, call.layouts())
            if not fits or not (binding := variant.plans.bind(call.structure, variant.structure)):
                continue
            if type(found := variant.enter(arrays, *roots)) is not int:
                yield Match(variant, binding, found)
            elif variant is self.found[0]:
                self.changing = variant.checks[found]

    @property
    def budget(self) -> float:
        return BUDGET if self.paths < BUDGETED_PATHS else math.inf

    def refuses(self, call: JitArguments) -> bool:
        check = self.refusal.check if self.refusal else None
        return check is not None and type(check(call.arrays(), *call.roots())) is not int

    def keep(self, variant: Variant) -> None:
        if not variant.is_single_use:
            self.found = [variant, *(own for own in self.found if own is not variant)][:MAX_VARIANTS]

    def back_off(self, error: TraceError, seconds: float) -> None:
        """Back off after a trace that failed after ``seconds``, on a path that no guard can recognise.

        The function runs uncompiled for several times that long, so that retries are a small share of the total time.
        """
        self.failure, self.failures = error, self.failures + 1
        self.back_off_seconds = seconds * 2 ** min(self.failures + 1, 10) - GRACE

    def require_worth_tracing(self, is_first: bool) -> None:
        if self.failure and self.back_off_seconds > 0:
            raise Untraceable(self.failure)
        if is_first and self.wasted >= MAX_WASTED and self.back_off_seconds > 0:
            where = self.changing or "it"
            raise Untraceable(TraceError(f"{where} reads something that changes on every call and cannot be an input"))

    def note_new_trace(self, start: float) -> None:
        """Record a trace that began at ``start`` and has served its first call.

        It counts as wasted until it is reused.
        """
        self.wasted, self.failure, self.failures = self.wasted + 1, None, 0
        self.back_off_seconds = (time.perf_counter() - start) * 2 ** min(max(self.wasted - MAX_WASTED + 2, 0), 10)
