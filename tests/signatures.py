"""What an editor sees. ``mypy --strict`` checks this file, and reports an ignore comment that hides no error."""

from typing import Any, assert_type

import flatgrad as fg
import flatgrad.tree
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
