"""What an editor sees. ``mypy --strict`` checks this file, and reports an ignore comment that hides no error."""

from typing import Any, assert_type

import numpy as np

import flatgrad as fg
import flatgrad.tree
from flatgrad.ad.core import Tracer, concrete
from flatgrad.ad.core.shapes import moveaxis, reshape, reshaped
from flatgrad.ad.core.types import UserArray, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.functions.writes import flat_view
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.values import snapshot
from flatgrad.debug import check


def loss(rate: float, name: str = "") -> float:
    return rate


assert_type(fg.jit(loss)(1.0, name="a"), float)
assert_type(fg.jit(loss).compilations, int)
assert_type(fg.checkpoint(loss)(1.0), float)
assert_type(fg.custom_vjp(loss)(1.0), float)
assert_type(fg.jit(fg.value_and_grad(loss))(1.0), tuple[Any, Any])
assert_type(flatgrad.tree.leaves({}), list[Any])
assert_type(fg.ode.solve(lambda t, u, p: -u, 1.0, (0, 1)), fg.ode.Solution)
assert_type(fg.optim.adam(1e-3), fg.optim.GradientTransformation)
assert_type(fg.layers.Dense(2, 3), fg.layers.Dense)


def mistakes() -> None:
    fg.jit(loss)("fast")  # type: ignore[arg-type]
    fg.grad(loss)(1.0, label="a")  # type: ignore[call-arg]
    fg.jit(fg.vmap(fg.hessian(loss)))()  # type: ignore[call-arg]
    fg.layers.Dense(2, 3, bias=False)  # type: ignore[call-arg]
    fg.optim.adam(lr=1e-3)  # type: ignore[call-arg]
    fg.gard(loss)  # type: ignore[attr-defined]
    check(True)  # type: ignore[call-arg]


def conversions(plain: np.ndarray, value: Value, handle: TracedArray) -> None:
    assert_type(to_value(handle), Value)
    assert_type(to_user(value), UserArray)
    assert_type(reshape(value, shape=(1,)), Value)
    assert_type(handle[0].T + 1, TracedArray)
    assert_type(concrete(value), np.ndarray)
    assert_type(snapshot(plain), np.ndarray)
    assert_type(moveaxis(value, 0, 1), Value)
    assert_type(moveaxis(handle, 0, 1), TracedArray)
    assert_type(fg.asarray(plain), np.ndarray)


def handle_for_value(handle: TracedArray, held: UserArray) -> None:
    reshape(handle, shape=(1,))  # type: ignore[arg-type]
    reshaped(held, (1,))  # type: ignore[arg-type]
    reshaped(to_user(to_value(held)), (1,))  # type: ignore[arg-type]
    concrete(handle)  # type: ignore[arg-type]
    to_user(handle)  # type: ignore[arg-type]
    TracedArray(handle)  # type: ignore[arg-type]


def traced_for_plain(value: Value, handle: TracedArray) -> None:
    snapshot(value)  # type: ignore[arg-type]
    snapshot(-value.sum())  # type: ignore[arg-type]
    snapshot(handle)  # type: ignore[arg-type]
    value[0] = 1.0  # type: ignore[index]


def value_for_handle(tracer: Tracer, value: Value) -> None:
    flat_view(tracer)  # type: ignore[arg-type]
    flat_view(value)  # type: ignore[arg-type]
