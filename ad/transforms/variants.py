"""The compiled forms of a jitted function, and the search for one that serves a call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.pipeline import compile_for
from flatgrad.ad.core import ArrayType, escaped, state, tree, type_of, with_weak
from flatgrad.ad.core.device import Resident, is_cupy, is_traced, require_one_device
from flatgrad.ad.core.errors import SourceLine, TraceError
from flatgrad.ad.core.graph import Atom, Closure, Graph, select
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import Flat, to_value
from flatgrad.ad.primitives.effects import Miss, check, miss_of
from flatgrad.ad.python import Transaction, paths
from flatgrad.ad.scipy.sparse.late import Binding, PlanLedger
from flatgrad.ad.transforms.arguments import JitArguments
from flatgrad.ad.transforms.fallback import FAILURES, is_final
from flatgrad.ad.transforms.shortcut import ties

MOST_PATHS = 16  # that are traced for one kind of arguments
MOST_RETRACES = 6  # of one call, each with more left to Python


class Variant:
    """One trace, compiled. It keeps none of the arguments that it was traced on."""

    def __init__(self, call: JitArguments, stage: paths.PathStage) -> None:
        is_for_gpu = any(map(is_cupy, call.leaves))
        self.ledger = PlanLedger(call.structure, tied=is_for_gpu)
        self.loops: dict[str, str] = {}
        outer, layout_uses = (state.loops, state.is_for_gpu), state.layout_uses
        state.loops, state.is_for_gpu = self.loops, is_for_gpu
        try:
            recorded, inputs, outputs = call.record(stage, self.ledger)
        finally:
            state.loops, state.is_for_gpu = outer
        graph, captured = self.ledger.close(recorded)
        for value in captured:
            if is_traced(value):
                raise escaped(value.owner)
        require_one_device(call.args, call.kwargs, any(type(value) is Resident for value in captured))
        self.pinned, self.hosted = stage.pinned, stage.hosted
        self.handlers = tuple(stage.handlers)
        self.specialised, self.is_guarded = paths.specialisations(graph), paths.is_guarded(graph) or bool(self.handlers)
        # A miss needs the arguments as they were, and a log of the effects so far.
        has_effects = any(node.primitive.effect and node.primitive is not check for node in graph.walk())
        self.layouts = call.layouts() if state.layout_uses > layout_uses else None
        self.is_quick = not (self.is_guarded and has_effects) and not any(self.layouts or ())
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
        donations = {} if self.is_guarded else _donations(inputs, call.donated, atoms)
        self.compiled = compile_for([*inputs.values, *indices], closure, weak, donations)
        self.shortcuts: dict[tree.Structure, Callable[..., object]] = {}  # those that are in use
        self.contents = call.contents()

    def run(self, call: JitArguments, binding: Binding) -> Any:
        arrays = self.compiled(*values_of(call, binding))
        results = [array if array.shape else array[()] for array in arrays]
        return binding.structure.unflatten(x if i is None else with_weak(results[i], x) for i, x in self.leaves)


def miss_among(handlers: tuple[type[BaseException], ...], error: BaseException) -> Miss | None:
    """None if Python would end with this error too."""
    return miss_of(error) or (Miss(()) if isinstance(error, handlers) else None)


def values_of(call: JitArguments, binding: Binding) -> list[Value]:
    leaves = [*select(call.leaves, call.traced), *binding.indices]
    return [leaf if type(leaf) is np.ndarray or is_cupy(leaf) else to_value(leaf) for leaf in leaves]


def _donations(inputs: Flat, donated: Sequence[bool], outputs: Sequence[Atom]) -> dict[int, int]:
    """Pair each output, in order, with the next donated array of its type."""
    free: dict[ArrayType, list[int]] = {}
    for position, own in reversed(list(enumerate(inputs.types))):
        if donated[position] and own.shape:
            free.setdefault(own, []).append(position)
    return {i: free[type_of(out)].pop() for i, out in enumerate(outputs) if free.get(type_of(out))}


class Untraceable(Exception):
    """No trace serves this call. ``is_general`` says that none would serve other values of the arguments either."""

    def __init__(self, error: BaseException, is_general: bool) -> None:
        self.error, self.is_general = error, is_general


def _require_no_effects(variant: Variant, transaction: Transaction) -> None:
    """They happen only while a function is traced, and a specialised one would be traced on some calls only."""
    if variant.specialised and ((changed := transaction.changed()) or transaction.has_output):
        does = f"changes {changed} outside the function" if changed else "prints"
        raise TraceError(
            f"{next(iter(variant.specialised))} cannot be compiled for every path, and the function {does}"
        )


def trace(
    call: JitArguments, pinned: Iterable[SourceLine], strict: bool, log: EffectLog
) -> tuple[Variant, Transaction]:
    """The most general variant that can be had, and the way to undo what tracing it has done."""
    is_general = not pinned
    for _ in range(MOST_RETRACES):
        transaction, stage = Transaction(call.roots()), paths.PathStage(pinned, strict)
        try:
            with log.attempt(), transaction.open():
                _require_no_effects(variant := Variant(call, stage), transaction)
                return variant, transaction
        except FAILURES as error:
            if is_final(error):
                raise
            is_general &= not stage.guards or isinstance(error, paths.PathTooLongError)
            failure, pinned = error, stage.pinned | (more := stage.to_pin())
            if not more or isinstance(error, paths.PathTooLongError):
                break
    raise Untraceable(failure, is_general)


class Variants:
    """Those for one kind of arguments, the latest first."""

    def __init__(self) -> None:
        self.found: list[Variant] = []
        self.traces = 0  # of paths, those that failed included
        self.refusal: BaseException | None = None  # why no more are traced

    def fitting(self, call: JitArguments) -> Iterator[tuple[Variant, Binding]]:
        for variant in list(self.found):
            fits = variant.ties is None or variant.ties == ties(select(call.leaves, call.traced))
            fits &= variant.layouts in (None, call.layouts())
            if fits and (binding := variant.ledger.bind(call.structure, variant.structure)):
                yield variant, binding
