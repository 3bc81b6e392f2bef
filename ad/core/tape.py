"""Reverse mode: an interpreter that records each primitive's pullback, and the walk back over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np

from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.errors import TraceError, here, user_line
from flatgrad.ad.core.forward_slice import ForwardSlice, SliceCotangents
from flatgrad.ad.core.history import Differentiating, Numbered
from flatgrad.ad.core.tracing import ArrayType, Primitive, is_inexact, is_weak, state, type_of, zeros
from flatgrad.ad.core.types import Cotangents as Cotangents
from flatgrad.ad.core.types import Flags, Params, Value, Values

T = TypeVar("T")
_ENTRY_BYTES = 1000  # of Python's objects, for each operation on a tape


class Patch(NamedTuple):
    """A sparse cotangent, given as an edit. ``edit(total, inplace)`` applies it to the operand's cotangent so far or,
    with ``of_result``, to the result's cotangent. This keeps a loop over n elements linear in n."""

    type: ArrayType
    edit: Callable[[Value, bool], Value]
    of_result: bool = False


class Taped(Numbered):
    __slots__ = ()

    def __init__(self, tape: "Tape", primal: Value, weak: bool = False) -> None:
        self.owner = tape
        self.primal = primal
        self.weak = weak
        self.shape, self.dtype = primal.shape, primal.dtype
        self.slot = tape.slots
        tape.slots += 1


_Slots = list[int | None]  # None for a value that is not on the tape
# A primitive, the slots of its operands, its result's slot or a list of them, and its pullback.
_Entry = tuple[Primitive, _Slots, Any, Callable[..., Sequence[Value | Patch | None]]]
_Derivatives = list[Value | None]


class Tape(Differentiating):
    name = "grad"

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[_Entry] = []
        self.following: dict[int, list[ForwardSlice]] = {}  # by slot
        self.bytes_left = state.tape_limit

    def owns(self, value: Value) -> TypeGuard[Taped]:
        return type(value) is Taped and value.owner is self

    def input(self, value: Value) -> Taped:
        """The value as an input of this tape."""
        return Taped(self, value, weak=not value.shape and is_weak(value))

    def differentiate(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        operands: _Slots = []
        primals: list[Value] = []
        active = []
        for arg in args:
            if type(arg) is Taped and arg.owner is self:
                operands.append(arg.slot)
                primals.append(arg.primal)
                active.append(True)
            else:
                operands.append(None)
                primals.append(arg)
                active.append(False)
        if not primitive.differentiable:
            return primitive(*primals, **params)
        uses = self._uses(operands, primals, params) if self.following else None
        answer = primitive.vjp(primals, active, **params)
        if answer is NotImplemented:
            answer = _transpose_jvp(primitive, primals, active, params)
        result, pullback = answer[0], answer[1]  # a rule may add which of its results are active
        if state.stage is not None:
            pullback = _at_its_line(pullback)
        elif state.nans:
            pullback = _at_its_line(state.nans.pulled(pullback))
        elif self.bytes_left is not None and not primitive.view:
            self._charge(result if primitive.multiple else [result], "inplace" in params)
        if not primitive.multiple:
            if not is_inexact(result.dtype):
                return result
            out = Taped(self, result)
            self.entries.append((primitive, operands, out.slot, pullback))
            if uses:
                self._follow(uses, primitive, params, out.slot)
            return out
        wanted = answer[2] if len(answer) > 2 else [is_inexact(r.dtype) for r in result]
        outs = [Taped(self, r) if flag else r for r, flag in zip(result, wanted, strict=True)]
        slots = [out.slot if flag else None for out, flag in zip(outs, wanted, strict=True)]
        self.entries.append((primitive, operands, slots, pullback))
        if uses:
            self._follow(uses, primitive, params, None)
        if primitive.needs_forward_slice:
            forward_slice = ForwardSlice([out.slot for out in outs], result)
            self.following.update({out.slot: [forward_slice] for out in outs})
        return outs

    def _charge(self, results: Values, is_in_place: bool) -> None:
        assert self.bytes_left is not None
        self.bytes_left -= _ENTRY_BYTES + (0 if is_in_place else sum(getattr(r, "nbytes", 0) for r in results))
        if self.bytes_left < 0:
            raise MemoryError(
                f"{user_line()}: the values that an uncompiled function saves for its derivative have passed "
                "FLATGRAD_MEMORY_LIMIT; remove the cause of the FallbackWarning, or raise the limit"
            )

    def _uses(self, operands: _Slots, primals: Values, params: Params) -> dict[ForwardSlice, list[int | Value]]:
        forward_slices = [
            forward_slice for slot in operands if slot is not None for forward_slice in self.following.get(slot, ())
        ]
        return {forward_slice: forward_slice.prepare(operands, primals, params) for forward_slice in forward_slices}

    def _follow(
        self, uses: dict[ForwardSlice, list[int | Value]], primitive: Primitive, params: Params, slot: int | None
    ) -> None:
        going_on = [
            forward_slice
            for forward_slice, operands in uses.items()
            if forward_slice.extend(primitive, operands, params, slot)
        ]
        if going_on and slot is not None:
            self.following[slot] = going_on

    def backward(self, seeds: Sequence[tuple[int, Value]]) -> dict[int, Value]:
        """The cotangent of each input slot, given cotangents for some slots."""
        sums = _SumsWithSlices(self.following, [slot for slot, _ in seeds]) if self.following else _Sums()
        line = state.line
        try:
            with np.errstate(all="ignore"):
                for slot, seed in seeds:
                    sums.add(slot, seed)
                for entry in reversed(self.entries):
                    sums.pull_through(entry)
        finally:
            state.line = line
        return sums.totals


def _at_its_line(pullback: Callable[..., T]) -> Callable[..., T]:
    """The pullback, with the operations that it records attributed to the backward pass of the current line."""
    line = (state.line or here())._replace(backward=True)

    def run(*args: object, **kwargs: object) -> T:
        state.line = line
        return pullback(*args, **kwargs)

    return run


class _Sums:
    """The accumulated cotangents, by slot. Those that are ``owned`` have no other reference, so may be edited in
    place."""

    def __init__(self) -> None:
        self.totals: dict[int, Value] = {}
        self.owned: set[int] = set()

    def take(self, slot: int | None) -> Value | None:
        if slot is None:
            return None
        self.owned.discard(slot)
        return self.totals.pop(slot, None)

    def add(self, slot: int, cotangent: Value, fresh: bool = False) -> None:
        total = self.totals.get(slot)
        if total is None:
            self.totals[slot] = cotangent
            if fresh and state.stage is None:
                self.owned.add(slot)
        else:
            self.totals[slot] = add_values(total, cotangent)
            self.owned.discard(slot)

    def pull_through(self, entry: _Entry) -> None:
        primitive, operands, results, pullback = entry
        g: Any  # one cotangent, or a list of them
        if primitive.multiple:
            owned = False
            g = [self.take(slot) for slot in results]
            if all(part is None for part in g):
                return
        else:
            owned = results in self.owned
            g = self.take(results)
            if g is None:
                return
        parts = pullback(g, [self.take(slot) for slot in operands]) if primitive.accumulates else pullback(g)
        for slot, part in zip(operands, parts, strict=True):
            if slot is None or part is None:
                continue
            if not isinstance(part, Patch):
                self.add(slot, part)
            elif part.of_result:
                self.add(slot, part.edit(g, owned), fresh=True)
            else:
                self._patch(slot, part)

    def _patch(self, slot: int, patch: Patch) -> None:
        inplace = slot in self.owned
        total = self.take(slot)
        if total is None:
            total = zeros(patch.type)
        self.add(slot, patch.edit(total, inplace), fresh=True)


class _SumsWithSlices(_Sums):
    """Also keeps the cotangents at the ends of each forward slice, for the pullback that needs them."""

    def __init__(self, following: dict[int, list[ForwardSlice]], outputs: Sequence[int]) -> None:
        super().__init__()
        self.following, self.outputs = following, set(outputs)
        self.wanted = self.outputs.union(
            *{forward_slice: forward_slice.ends for own in following.values() for forward_slice in own}.values()
        )
        self.kept: dict[int, Value] = {}

    def pull_through(self, entry: _Entry) -> None:
        primitive, operands, results, pullback = entry
        for slot in self.wanted.intersection(results if primitive.multiple else [results]) & self.totals.keys():
            self.kept[slot] = self.totals[slot]
            self.owned.discard(slot)
        if primitive.needs_forward_slice:
            (forward_slice,) = self.following[results[0]]
            ends = sorted((forward_slice.ends | (forward_slice.slots & self.outputs)) & self.kept.keys())
            after = SliceCotangents(forward_slice, ends, [self.kept[slot] for slot in ends])
            entry = primitive, operands, results, lambda g: pullback(g, after)
        super().pull_through(entry)


def vjp_flat(
    f: Callable[..., Sequence[Value | None]], args: Sequence[Any], active: Flags
) -> tuple[list[Value], Callable[..., _Derivatives]]:
    """Run ``f`` on a tape; an argument that is not active is passed on as it is. ``pullback(cotangents, sums=())``
    gives a cotangent per argument, added to ``sums``; None stands for zero in all three."""
    with Tape() as tape:
        inputs = [tape.input(a) if flag else a for a, flag in zip(args, active, strict=True)]
        outs: Sequence[Any] = f(*inputs)
    in_slots = [x.slot if flag else None for x, flag in zip(inputs, active, strict=True)]
    out_slots = [out.slot if tape.owns(out) else None for out in outs]

    def pullback(cotangents: Cotangents, sums: Cotangents = ()) -> _Derivatives:
        pairs = list(zip(in_slots, sums or (), strict=False))
        pairs += zip(out_slots, cotangents, strict=True)
        seeds = [(slot, g) for slot, g in pairs if slot is not None and g is not None]
        totals = tape.backward(seeds)
        return [None if slot is None else totals.get(slot) for slot in in_slots]

    return [out.primal if tape.owns(out) else out for out in outs], pullback


def _transpose_jvp(
    primitive: Primitive, args: list[Value], active: Flags, params: Params
) -> tuple[Value | Values, Callable[..., Cotangents]]:
    """Reverse mode for a primitive that gives only its jvp, which is linear in the tangents."""
    if type(primitive).jvp is Primitive.jvp:
        raise no_derivative(primitive)

    def pullback(g: object) -> _Derivatives:
        def linear(*tangents: Value) -> list[Value]:
            tangent = primitive.jvp(args, tangents, **params)[1]
            return tangent if primitive.multiple else [tangent]

        origin = [zeros(type_of(a)) if flag else None for a, flag in zip(args, active, strict=True)]
        _, transposed = vjp_flat(linear, origin, active)
        return transposed(g if primitive.multiple else [g])

    return primitive(*args, **params), pullback


def no_derivative(primitive: Primitive) -> TraceError:
    return TraceError(
        f"{user_line()} differentiates {primitive.name}, which has no derivative rule; "
        "put it behind stop_gradient or give it one with custom_vjp"
    )
