"""A ufunc with a subclass among its operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.subclasses.instances import (
    has_own,
    on_views,
    overriding,
    protocol,
    viewed_as,
    wrapped,
    wrapping,
)

UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal, "neg": np.negative,
    "pos": np.positive, "invert": np.invert, "abs": np.absolute, "divmod": np.divmod,
}  # fmt: skip
_POWERS: dict[object, np.ufunc] = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_OPTIONS = ("axis", "dtype", "out", "keepdims", "initial", "where")  # the positional options of a reduction


def operate(name: str, *operands: Any, in_place: bool = False) -> Any:
    """``ndarray``'s operator of this name."""
    ufunc: Any = UFUNCS[name]
    if name == "pow" and isinstance(base := operands[0], np.ndarray) and type(exponent := operands[1]) in (int, float):
        short = _POWERS.get((type(exponent), exponent))
        if short is np.square or (short and base.dtype.kind in "fc"):
            ufunc, operands = short, (base,)
    return ufunc_call(ufunc, "__call__", operands, {"out": operands[:1]} if in_place else {})


def ufunc_call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if method == "__call__" and len(inputs) > ufunc.nin:
        inputs, kwargs = inputs[: ufunc.nin], {**kwargs, "out": tuple(inputs[ufunc.nin :])}
    elif method in ("reduce", "accumulate"):
        given = {name: x for name, x in zip(_OPTIONS, inputs[1:], strict=False) if x is not np._NoValue}
        inputs, kwargs = inputs[:1], {**kwargs, **given}
    outs = kwargs.pop("out", None)
    is_array_wanted = outs is ...
    outs = outs if type(outs) is tuple else () if outs is None or outs is ... else (outs,)
    outs = outs if any(out is not None for out in outs) else ()
    kwargs |= {"out": outs} if outs else {}
    if asked := overriding([*inputs, *outs], "__array_ufunc__"):
        for x in asked:
            if (result := protocol(x, "__array_ufunc__")(ufunc, method, *inputs, **kwargs)) is not NotImplemented:
                return result
        raise TypeError(f"operand type(s) all returned NotImplemented from __array_ufunc__({ufunc!r}, {method!r})")
    if method == "outer":
        first, second = (x if is_subclass(x) else resolved(np.asarray)(x) for x in inputs)
        column = on_views(np.reshape, [first, first.shape + (1,) * second.ndim], {})
        column = viewed_as(column, type(first), first) if is_subclass(first) else column
        return ufunc_call(ufunc, "__call__", [column, second], kwargs)
    like = wrapping(inputs[:1] if method == "reduceat" else inputs) if kwargs.pop("subok", True) else None
    kwargs |= {"out": outs[0]} if len(outs) == 1 else {}
    found = on_views(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)
    if method == "at":
        return None
    results = []
    for k, result in enumerate(found if type(found) is tuple else [found]):
        context = (ufunc, (*inputs, *outs), k) if method == "__call__" else None
        if k < len(outs) and (out := outs[k]) is not None:
            result = wrapped(out, out, context, False) if is_subclass(out) and has_own(out, "__array_wrap__") else out
        elif like is not None:
            result = wrapped(result, like, context, not (np.ndim(result) or is_array_wanted))
        results.append(result)
    return tuple(results) if type(found) is tuple else results[0]
