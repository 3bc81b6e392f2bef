"""The interpreter of vmap. Its values stand for many batch elements, stacked on axis 0."""

from typing import TypeGuard

from flatgrad.ad.core.shapes import batch_size, with_batch
from flatgrad.ad.core.tracing import Primitive, Trace, Tracer
from flatgrad.ad.core.types import Flags, FlatFunction, Params, Value, Values
from flatgrad.ad.primitives.control.mapping import map_primitive


class Batched(Tracer):
    __slots__ = ("batch_elements",)

    def __init__(self, trace: Trace, batch_elements: Value) -> None:
        self.owner, self.batch_elements, self.weak = trace, batch_elements, False
        self.shape, self.dtype = batch_elements.shape[1:], batch_elements.dtype


class Batch(Trace):
    name = "vmap"
    concrete = False

    def owns(self, value: Value) -> TypeGuard[Batched]:
        return type(value) is Batched and value.owner is self

    def wrap(self, values: Values, batched: Flags) -> list[Value]:
        return [Batched(self, v) if flag else v for v, flag in zip(values, batched, strict=True)]

    def split(self, values: Values) -> tuple[list[Value], list[bool]]:
        batch_elements = [v.batch_elements if self.owns(v) else v for v in values]
        return batch_elements, [m is not v for m, v in zip(batch_elements, values, strict=True)]

    def process(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        values, batched = self.split(args)
        result = primitive.batch(values, batched, **params)
        if result is NotImplemented:
            result = map_primitive(primitive, values, batched, params)
        if not primitive.multiple:
            return Batched(self, result)
        # A rule with several results may give a tuple that adds which of them are batched.
        return self.wrap(*result) if isinstance(result, tuple) else self.wrap(result, [True] * len(result))


def batch_flat(
    f: FlatFunction, args: Values, batched: Flags, force: Flags | bool = True, size: int | None = None
) -> tuple[list[Value], list[bool]]:
    """Apply ``f`` to each batch element. Gives the results and which are batched; those in ``force`` always are."""
    with Batch() as trace:
        outs, flags = trace.split(f(*trace.wrap(args, batched)))
    size = batch_size(args, batched) if size is None else size
    forced = [force] * len(outs) if isinstance(force, bool) else force
    outs = [with_batch(out, flag, size) if must else out for out, flag, must in zip(outs, flags, forced, strict=True)]
    return outs, [flag or must for flag, must in zip(flags, forced, strict=True)]
