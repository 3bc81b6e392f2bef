"""What both bridges share: a call of the user's function as an operation from arrays to arrays.

The derivatives of an operation and its batched form are operations too, so the foreign library's transforms nest to any
depth. Each is compiled whole and saves no residuals: a derivative runs the function again from its inputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import TraceError, asarray, jit, jvp, vjp, vmap
from flatgrad.ad.core import ArrayType, is_inexact, tree
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.graph import select
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import by_value, is_differentiable, is_numeric
from flatgrad.ad.python import as_written
from flatgrad.ad.python.memory.streams import deterministic
from flatgrad.ad.transforms.surroundings import Surroundings
from flatgrad.parameters.packing import named_tree

Flags = tuple[bool, ...]
Types = list[ArrayType]
OfArrays = Callable[..., Tree]
OfTypes = Callable[[Types], Types]
_NARROW = {np.dtype(a): np.dtype(b) for a, b in [("f8", "f4"), ("c16", "c8"), ("i8", "i4"), ("u8", "u4")]}


def merged(flags: Flags, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """``others``, with the items of ``chosen`` where the flags are set."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(flags, others, strict=True)]


def _restricted(f: OfArrays, active: Flags, point: Sequence[Array]) -> OfArrays:
    """The floating-point results, as a function of the active inputs."""
    return lambda *own: list(filter(is_differentiable, tree.leaves(f(*merged(active, own, point)))))


@dataclasses.dataclass(frozen=True)
class JvpStep:
    """Maps the inputs, and the tangents of the active ones, to the tangents of the floating-point results."""

    active: Flags

    def run(self, f: OfArrays, *arrays: Array) -> Tree:
        point, tangents = arrays[: len(self.active)], arrays[len(self.active) :]
        return jvp(_restricted(f, self.active, point), select(point, self.active), tangents)[1]

    def types(self, f: OfTypes, inputs: Types) -> Types:
        return [own for own in f(inputs[: len(self.active)]) if is_inexact(own.dtype)]


@dataclasses.dataclass(frozen=True)
class VjpStep:
    """Maps the inputs, and the cotangents of the floating-point results, to the cotangents of the active inputs."""

    active: Flags

    def run(self, f: OfArrays, *arrays: Array) -> Tree:
        point, cotangents = arrays[: len(self.active)], arrays[len(self.active) :]
        return vjp(_restricted(f, self.active, point), *select(point, self.active))[1](list(cotangents))

    def types(self, f: OfTypes, inputs: Types) -> Types:
        return select(inputs[: len(self.active)], self.active)


@dataclasses.dataclass(frozen=True)
class VmapStep:
    """The mapped inputs, and all the results, have the batch on axis 0."""

    mapped: Flags

    def run(self, f: OfArrays, *arrays: Array) -> Tree:
        return vmap(f, tuple(0 if flag else None for flag in self.mapped))(*arrays)

    def types(self, f: OfTypes, inputs: Types) -> Types:
        size = select(inputs, self.mapped)[0].shape[0]
        each = [ArrayType(x.shape[flag:], x.dtype) for x, flag in zip(inputs, self.mapped, strict=True)]
        return [ArrayType((size, *own.shape), own.dtype) for own in f(each)]


Transform = JvpStep | VjpStep | VmapStep


class _ArgumentLayout(NamedTuple):
    structure: tree.Structure  # of (args, kwargs)
    foreign: Flags  # which leaves are the other library's arrays
    is_narrow: bool  # whether that library is limited to 32-bit numbers


def _called(f: OfArrays, layout: _ArgumentLayout, constants: Sequence[object], *arrays: Array) -> Tree:
    """Call ``f`` on copies of its arguments, so that its writes do not escape, and return a plain tree of new
    arrays."""
    leaves = merged(layout.foreign, list(map(by_value, arrays)), by_value(constants))
    args, kwargs = layout.structure.unflatten(leaves)
    results, structure = tree.flatten(named_tree(as_written(f)(*args, **kwargs)), is_sparse)
    for path, leaf in zip(structure.paths("result"), results, strict=True):
        if not is_numeric(leaf):
            raise TypeError(f"{path}: expected a number or a dense array, found {type(leaf).__name__}")
    narrow = _NARROW if layout.is_narrow else {}
    return structure.unflatten(x.astype(narrow.get(x.dtype, x.dtype)) for x in map(asarray, results))


class Bridge:
    """The user's function, and the code that is compiled for it."""

    def __init__(self, f: OfArrays, name: str) -> None:
        if not callable(f):
            raise TypeError(f"{name} takes a function, not a {type(f).__name__}")

        def transformed(
            layout: _ArgumentLayout, steps: tuple[Transform, ...], f: OfArrays, constants: Any, arrays: Sequence[Array]
        ) -> Tree:
            whole: OfArrays = functools.partial(_called, f, layout, constants)
            for step in steps:
                whole = functools.partial(step.run, whole)
            return whole(*arrays)

        self.f, self.name, self.compiled = f, name, jit(transformed, (0, 1))
        self.written: dict[str, set[Hashable]] = {}  # the outer locations that f itself writes
        self.in_graphs: list[BridgedOperation] = []  # keeps alive the operations that PyTorch's graphs refer to by name


class BridgedCall:
    """One call of the bridge, apart from the foreign arrays. It learns the layout of its result from the first run."""

    _is_fixed = True

    def __init__(self, bridge: Bridge, arguments: Tree, is_foreign: tree.NodeTest, is_narrow: bool = False) -> None:
        leaves, structure = tree.flatten(arguments)
        self.bridge, self.layout = bridge, _ArgumentLayout(structure, tuple(map(is_foreign, leaves)), is_narrow)
        self.constants = by_value(merged(self.layout.foreign, [None] * len(leaves), leaves))
        objects = [leaf for leaf in self.constants if not is_numeric(leaf)]
        self.surroundings = Surroundings([bridge.f, *objects], bridge.written)
        self.structure: tree.Structure | None = None
        self.result_types: Types = []

    def arrays_in(self, arguments: Tree) -> list[Any]:
        return select(tree.leaves(arguments), self.layout.foreign)

    def result(self, arrays: Sequence[Any]) -> Any:
        assert self.structure is not None
        return self.structure.unflatten(arrays)

    def _learn(self, result: Tree, batch_axes: int = 0) -> None:
        leaves, self.structure = tree.flatten(result)
        self.result_types = [ArrayType(x.shape[batch_axes:], x.dtype) for x in leaves]

    def types(self, inputs: Types) -> Types:
        """The types of the results. Before the first run they come from a trace or, if that fails, from a run on
        ones."""

        def probe(f: OfArrays, constants: Any, arrays: Sequence[Array]) -> None:
            self._learn(_called(f, self.layout, constants, *arrays))

        if self.structure is None:
            arguments = self.bridge.f, self.constants, [np.ones(own.shape, own.dtype) for own in inputs]
            with np.errstate(all="ignore"):
                try:
                    jit(probe)._entry(arguments, {})
                except TraceError:
                    probe(*arguments)
        return self.result_types

    def run(self, steps: tuple[Transform, ...], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        def run(*arrays: Array) -> Any:
            with deterministic(bridge.name):
                return bridge.compiled(self.layout, steps, bridge.f, self.constants, arrays)

        bridge = self.bridge
        if edits := self.surroundings.edits(run.__name__):
            raise ValueError(
                f"the function given to {bridge.name} reads {self.surroundings.describe(edits[0][0])}, which has "
                "changed between the call and its derivative or its compiled run; pass that as an argument"
            )
        result = self.surroundings.as_at_the_call(run)(*arrays)
        if self.structure is None:
            self._learn(result, len(steps))
        return list(map(np.asarray, tree.leaves(result)))


@dataclasses.dataclass(frozen=True)
class BridgedOperation:
    """A call under some transforms, the innermost first."""

    call: BridgedCall
    steps: tuple[Transform, ...] = ()

    def then(self, step: Transform) -> "BridgedOperation":
        return BridgedOperation(self.call, (*self.steps, step))

    def inner(self) -> "BridgedOperation":
        return BridgedOperation(self.call, self.steps[:-1])

    def types(self, inputs: Types) -> Types:
        return self.steps[-1].types(self.inner().types, inputs) if self.steps else self.call.types(inputs)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the operation, and check the types of its results, on which the foreign library's compiled code
        relies."""
        results = self.call.run(self.steps, arrays)
        expected, found = self.types(_types_of(arrays)), _types_of(results)
        if found != expected:
            assert self.call.structure is not None
            rows = zip(self.call.structure.paths("result"), expected, found, strict=False)
            path, *pair = next((row for row in rows if row[1] != row[2]), ("result", expected, found))
            raise ValueError(
                f"{path}: expected {pair[0]}, found {pair[1]}; under the other library's compiler, the shapes and "
                f"dtypes of the results of the function given to {self.call.bridge.name} must not depend on values"
            )
        return results


def _types_of(arrays: Sequence[np.ndarray]) -> Types:
    return [ArrayType(x.shape, x.dtype) for x in arrays]
