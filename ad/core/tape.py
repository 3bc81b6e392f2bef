"""Reverse mode: an interpreter that records each primitive's pullback, and the walk back over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.shapes import add_values
from flatgrad.ad.core.tracing import (
    ArrayType,
    Flags,
    FlatFunction,
    Primitive,
    Trace,
    Tracer,
    Value,
    is_inexact,
    is_weak,
    state,
    type_of,
    zeros,
)

Cotangents = Sequence[Value | None]


class Patch(NamedTuple):
    """A cotangent that touches few elements. ``edit(total, inplace)`` applies it to the sum so far or, with
    ``of_result``, to the result's own cotangent. This keeps a loop over n elements linear in n."""

    type: ArrayType
    edit: Callable[[Value, bool], Value]
    of_result: bool = False


class Taped(Tracer):
    __slots__ = ("primal", "slot")

    def __init__(self, tape: "Tape", primal: Value, weak: bool = False) -> None:
        self.owner, self.primal, self.weak = tape, primal, weak
        self.shape, self.dtype = primal.shape, primal.dtype
        self.slot = tape.slots
        tape.slots += 1

    def lower(self) -> Value:
        return self.primal


# A primitive, the slots of its operands, its result's slot or a list of them, and its pullback. None is no slot.
_Entry = tuple[Primitive, list[int | None], Any, Callable[..., Any]]


class Tape(Trace):
    name = "grad"

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[_Entry] = []
        self.slots = 0

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        operands: list[int | None] = []
        primals, active = [], []
        for arg in args:
            own = type(arg) is Taped and arg.owner is self
            operands.append(arg.slot if own else None)
            primals.append(arg.primal if own else arg)
            active.append(own)
        if not primitive.differentiable:
            return primitive(*primals, **params)
        answer = primitive.vjp(primals, active, **params)
        if answer is NotImplemented:
            answer = _transpose_jvp(primitive, primals, active, params)
        result, pullback = answer[0], answer[1]  # a rule may add which of its results are active
        if not primitive.multiple:
            if not is_inexact(result.dtype):
                return result
            out = Taped(self, result)
            self.entries.append((primitive, operands, out.slot, pullback))
            return out
        wanted = answer[2] if len(answer) > 2 else [is_inexact(r.dtype) for r in result]
        outs = [Taped(self, r) if flag else r for r, flag in zip(result, wanted, strict=True)]
        slots = [out.slot if flag else None for out, flag in zip(outs, wanted, strict=True)]
        self.entries.append((primitive, operands, slots, pullback))
        return outs

    def backward(self, seeds: Sequence[tuple[int, Value]]) -> dict[int, Value]:
        """The cotangent of each input slot, given cotangents for some slots."""
        sums = _Sums()
        with np.errstate(all="ignore"):
            for slot, seed in seeds:
                sums.add(slot, seed)
            for entry in reversed(self.entries):
                sums.pull_through(entry)
        return sums.totals


class _Sums:
    """The cotangents gathered so far, and which of them nothing else refers to."""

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
        self.totals[slot] = cotangent if total is None else add_values(total, cotangent)
        if total is not None:
            self.owned.discard(slot)
        elif fresh and state.stage is None:
            self.owned.add(slot)

    def pull_through(self, entry: _Entry) -> None:
        primitive, operands, results, pullback = entry
        if primitive.multiple:
            g, owned = [self.take(slot) for slot in results], False
            if all(part is None for part in g):
                return
        else:
            owned = results in self.owned
            g = self.take(results)  # type: ignore[assignment]
            if g is None:
                return
        parts = pullback(g, [self.take(s) for s in operands]) if primitive.accumulates else pullback(g)
        for slot, part in zip(operands, parts, strict=True):
            if slot is None or part is None:
                continue
            if type(part) is not Patch:
                self.add(slot, part)
            elif part.of_result:
                self.add(slot, part.edit(g, owned), fresh=True)
            else:
                inplace = slot in self.owned
                total = self.take(slot)
                self.add(slot, part.edit(zeros(part.type) if total is None else total, inplace), fresh=True)


def vjp_flat(
    f: FlatFunction, args: Sequence[Value], active: Flags
) -> tuple[list[Value], Callable[..., list[Value | None]]]:
    """Run ``f`` on a tape. ``pullback(cotangents, sums=None)`` gives a cotangent per argument, added to
    ``sums``; None stands for zero in all three."""
    with Tape() as tape:
        inputs = [
            Taped(tape, a, not a.shape and is_weak(a)) if flag else a for a, flag in zip(args, active, strict=True)
        ]
        outs = f(*inputs)
    in_slots = [x.slot if flag else None for x, flag in zip(inputs, active, strict=True)]
    out_slots = [out.slot if tape.owns(out) else None for out in outs]

    def pullback(cotangents: Cotangents, sums: Cotangents | None = None) -> list[Value | None]:
        pairs = [*zip(in_slots, sums or (), strict=False), *zip(out_slots, cotangents, strict=True)]
        totals = tape.backward([(slot, g) for slot, g in pairs if slot is not None and g is not None])
        return [None if slot is None else totals.get(slot) for slot in in_slots]

    return [out.primal if tape.owns(out) else out for out in outs], pullback


def _transpose_jvp(primitive: Primitive, args: list[Value], active: Flags, params: dict[str, Any]) -> Any:
    """Reverse mode for a primitive that gives only its jvp, which is linear in the tangents."""
    if type(primitive).jvp is Primitive.jvp:
        raise no_derivative(primitive)

    def pullback(g: Any) -> list[Value | None]:
        def linear(*tangents: Value) -> list[Value]:
            tangent = primitive.jvp(args, tangents, **params)[1]
            return tangent if primitive.multiple else [tangent]

        origin = [zeros(type_of(a)) if flag else None for a, flag in zip(args, active, strict=True)]
        return vjp_flat(linear, origin, active)[1](g if primitive.multiple else [g])

    return primitive(*args, **params), pullback


def no_derivative(primitive: Primitive) -> TraceError:
    return TraceError(
        f"{user_line()} differentiates {primitive.name}, which has no derivative rule; "
        "put it behind stop_gradient or give it one with custom_vjp"
    )
