"""One trace of a jitted function: its graph, the guards that run before it, and the writes that follow it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import heap, state, tree
from flatgrad.ad.core.graph import Stage, select
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.entry import AsIs
from flatgrad.ad.python.guards.containers import members
from flatgrad.ad.python.guards.history import Inputs, Retrace, TraceHistory
from flatgrad.ad.python.guards.provenance import Mode, Provenance, as_passed
from flatgrad.ad.python.guards.reads import Reads
from flatgrad.ad.python.guards.script import as_tuple
from flatgrad.ad.python.guards.writes import Writes
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import Location, locations
from flatgrad.ad.python.memory.transaction import finish_interrupted
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.python.rewriting import HOOKS
from flatgrad.ad.scipy.sparse.dynamic import PlanLedger
from flatgrad.ad.transforms.arguments import JitArguments


class ChangesItsArgument(Retrace):
    """The function mutates or stores a container among its arguments, so it must be retraced with the caller's own."""


def _containers(argument: object) -> list[object]:
    """The mutable nodes of a tree."""
    found: list[object] = []
    leaves = tree.leaves(argument, lambda node: bool(found.append(node)))  # type: ignore[func-returns-value]
    for instance in filter(is_subclass, leaves):
        found += [instance, *_containers(getattr(instance, "__dict__", None))]
    return [x for x in found if x is not None and not isinstance(x, tuple) and not heap.is_leaf(x)]


class _ShapeAndFlags(Location):
    """The shape and the flags of an array object."""

    def get(self) -> object:
        return self.owner.shape, self.owner.flags.writeable

    def holds(self, held: object) -> bool:
        return self.get() == held


def _locations_of(x: object) -> Iterable[Location]:
    return [_ShapeAndFlags(x, "its layout"), *members(x)] if is_subclass(x) else locations(x)


class JitRecording:
    """Traces a function, and generates the Python functions that run before and after its compiled code.

    ``enter(arrays, *roots)`` checks the guards. It returns the outer objects followed by the outer inputs, or the index
    of the guard that failed. ``leave(objects, outputs, arrays)`` performs the writes and returns the leaves of the
    result. With ``by_value``, writes to array arguments do not reach the caller.
    """

    def __init__(
        self, call: JitArguments, stage: Stage, history: TraceHistory, allowed: Inputs, by_value: bool = False
    ) -> None:
        self.call, self.stage, self.by_value = call, stage, by_value
        self.reads = Reads(stage, history, allowed, bool(state.traces))
        self.inputs = call.inputs()
        self._parameters = ["a", *(f"r{k}" for k in range(sum(call.is_root)))]

    def run(self, plans: PlanLedger | None = None) -> None:
        """Trace the function. The outer objects are restored afterwards, even after an error."""
        self._plans = plans
        self.closure = self.stage.record(self._traced, self.inputs.types, self.inputs.values)
        self.reads.finish()
        self.home = self.reads.home()
        writes, outer = self.writes, self.reads.inputs
        self.enter = self.checker(wanted := [*writes.environment, *(text for text, _, _ in outer)])
        self.enter_if_unchanged = self.reads.checker(self._parameters, wanted, is_watched=True)
        self.leave = writes.script.function(["e", "o", "a"], [*writes.script.lines, f"return {as_tuple(self.leaves)}"])
        self.found = [*map(self.reads.values.__getitem__, writes.environment), *(value for _, value, _ in outer)]

    def checker(self, wanted: Sequence[str] = ()) -> Callable[..., Any]:
        return cast(Callable[..., Any], self.reads.checker(self._parameters, wanted))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        ledger.begin()
        outer, local.reads, local.now.has_stand_ins = local.reads, self.reads, True
        try:
            yield
            self._undo(self.reads.is_outer)
        except BaseException as error:
            finish_interrupted(error)
            self._undo(bool)
            raise
        finally:
            local.reads = outer

    def _undo(self, matters: Callable[[Location], bool]) -> None:
        if local.transaction:
            local.transaction.undo(matters)
        self.reads.restore()

    def _traced(self, *values: Value) -> list[Value]:
        call, inputs, reads = self.call, self.inputs, self.reads
        if self._plans is not None:
            inputs.structure = self._plans.open(inputs.structure)
        with self._watching():
            leaves = inputs.argument_leaves(list(map(as_passed, values, inputs.weak)))
            handles = select(leaves, call.traced)
            for handle, array in zip(handles, call.arrays(), strict=True):
                if type(handle) is TracedArray and (type(array) is np.ndarray or not getattr(array, "scalar", True)):
                    handle.scalar = False
            arrays = list(zip(handles, [getattr(x, "value", x) for x in handles], call.arrays(), strict=True))
            self._acquire_roots(leaves)
            args, kwargs = inputs.structure.unflatten(leaves)
            nodes = self._nodes({**dict(enumerate(args)), **kwargs})
            reads.passed.update(id(x) for some in nodes.values() for x, _ in some)
            fun = reads.acquire(reads.anchor(call.fun))
            reads.look([fun])
            result = HOOKS[True].call(AsIs(fun) if local.is_as_is else fun)(*args, **kwargs)
            reads.require_undisturbed()
            if reads.learn():
                raise Retrace
            self.writes = Writes(reads, arrays, [flag or self.by_value for flag in call.donated], result)
            self._require_unchanged(nodes, _containers(result) if self.writes.has_writes else [])
            self.structure, self.leaves, self.ports = self.writes.results(result)
            return self.writes.outputs

    def _acquire_roots(self, leaves: list[object]) -> None:
        call, names = self.call, iter(self._parameters[1:])
        for k, (leaf, owner) in enumerate(zip(call.leaves, call.owners, strict=True)):
            if call.is_root[k]:
                self.reads.values[name := next(names)] = leaf
                mode = Mode.VARYING if owner in call.varying else Mode.FOLLOWED
                leaves[k] = self.reads.acquire(Provenance(leaf, name, name, mode))

    def _nodes(self, arguments: dict[Any, object]) -> dict[Any, list[tuple[object, list[tuple[Location, object]]]]]:
        """For each argument, the containers that unflattening has rebuilt, each with a snapshot of its contents."""
        built = {key: _containers(x) for key, x in arguments.items() if x is not self.call.given[key]}
        return {
            key: [
                (x, [(slot, slot.get()) for slot in _locations_of(x)]) for x in some if self.reads.source_of(x) is None
            ]
            for key, some in built.items()
        }

    def _require_unchanged(
        self, nodes: dict[Any, list[tuple[object, list[tuple[Location, object]]]]], returned: list[object]
    ) -> None:
        compared = self.reads.compared_types()
        for key, some in nodes.items() if not self.by_value else ():
            is_changed = any(
                self.writes.keeps(x)
                or type(x) in compared
                or any(x is own for own in returned)
                or not all(slot.holds(held) for slot, held in own)
                for x, own in some
            )
            is_donated = any(self.call.donated) and key in select(
                select(self.call.owners, self.call.traced), self.call.donated
            )
            if is_changed and not is_donated:
                self.call.jitted._by_reference.add(key)
                raise ChangesItsArgument
