"""The compiled training step and validation step behind ``fit``."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import grad, jit, stop_gradient, value_and_grad
from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import FinalError
from flatgrad.ad.core.types import Array, Scalar, Tree, TreeT
from flatgrad.ad.numpy.boundary import by_value, is_differentiable, is_numeric
from flatgrad.ad.python import as_written
from flatgrad.layers import changes
from flatgrad.optim import GradientTransformation, apply_updates, loss_scale
from flatgrad.optim.base import update_with
from flatgrad.parameters.support import Support
from flatgrad.training import mpi

Loss = Callable[..., object]  # takes the parameters, the state and a batch
Metrics = dict[str, Array]
Outcome = tuple[Array, tuple[Tree, Metrics]]
_FORMS = "the loss must return a value, (value, state), or (value, state, metrics)"
_RESERVED = {"epoch", "loss", "learning_rate", "duration"}


class _NeedsRunTimeChecks(FinalError):
    """The loss drops some changes of layer state, so the step must be traced again with run-time checks on those."""

    def __init__(self, suspects: set[int], error: Exception) -> None:
        self.suspects, self.error = suspects, error


class Model(NamedTuple):
    """Everything that a training step changes."""

    params: Tree
    state: Tree
    opt_state: Tree


def one_number(value: Any, name: str = "the loss") -> Array:
    """``value``, after checking that it is a scalar."""
    if not is_numeric(value) or np.ndim(value):
        found = f"an array of shape {value.shape}" if is_numeric(value) else f"a {type(value).__name__}"
        raise TypeError(f"{name} must return one number, not {found}")
    return value


def _require_state(given: Tree, found: Tree) -> None:
    """Check that the second item of the loss's pair is a state. Metrics or a prediction would silently replace it."""
    old, new = changes.entries(given), changes.entries(found)
    lacks_a_name = isinstance(given, dict) and not (isinstance(found, dict) and found.keys() >= given.keys())
    if (new and (given is None or (lacks_a_name and not old))) or (old and old.keys().isdisjoint(new)):
        what = "fit was given no state=" if given is None else f"it has {list(new)} in place of {list(old)}"
        raise TypeError(f"{_FORMS}. The second of its pair is not the state: {what}")


def _evaluate(loss: Loss, params: Tree, state: Tree, batch: Tree, support: Support) -> Outcome:
    """``(value, (state, metrics))``, whichever form the loss returns."""
    params = support.constrained(params)
    try:
        result = as_written(loss)(params, state, batch)
    except TypeError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if all(frame.f_globals["__name__"].startswith("flatgrad.") for frame in frames):  # the call itself failed
            error.add_note("fit calls loss(params, state, batch), with None for a state or data that it was not given")
        raise
    if not isinstance(result, tuple):
        return one_number(result), (state, {})
    if len(result) == 2:
        _require_state(state, result[1])
        result = (*result, None)
    if len(result) != 3 or not isinstance(result[2], Mapping | None):
        raise TypeError(f"{_FORMS} with a dict of metrics or None")
    metrics = dict(result[2] or {})
    for name, metric in metrics.items():
        if not isinstance(name, str) or name in _RESERVED or name.startswith("validation_"):
            raise ValueError(f"a metric cannot be named {name!r}; the history has {sorted(_RESERVED)} and validation_*")
        if not is_numeric(metric):
            raise TypeError(f"the metric {name!r} must be a number or an array, not {type(metric).__name__}")
    return one_number(result[0]), (result[1], metrics)


def _evaluate_for_training(
    loss: Loss, params: Tree, state: Tree, batch: Tree, support: Support, suspects: frozenset[int], scale: Scalar
) -> tuple[Array, Outcome]:
    """The scaled loss, which is differentiated, and the outcome of ``_evaluate``."""
    watch = changes.StateWatch(state, suspects)
    with watch.active():
        result = _evaluate(loss, params, state, batch, support)
    if not (dropped := watch.dropped(result[1][0])) <= suspects:
        raise _NeedsRunTimeChecks(dropped, watch.changes[min(dropped - suspects)].error())
    return scale * result[0], result


class _Ties:
    """Keeps tied parameters tied. The first occurrence of a shared array gets the sum of the gradients, and its update
    is then shared with the others."""

    def __init__(self, params: Tree) -> None:
        leaves, self.structure = tree.flatten(params)
        first: dict[int, int] = {}
        self.owners = [
            first.setdefault(id(x), i) if is_differentiable(x) and np.ndim(x) else i for i, x in enumerate(leaves)
        ]

    def gather(self, grads: Tree) -> Tree:
        leaves = self.structure.match(grads)
        for position, owner in enumerate(self.owners):
            if owner != position:
                leaves[owner], leaves[position] = leaves[owner] + leaves[position], None
        return self.structure.unflatten(leaves)

    def share(self, params: Tree) -> Tree:
        leaves = self.structure.match(params)
        return self.structure.unflatten([leaves[owner] for owner in self.owners])


def _across_ranks(comm: mpi.Comm, weight: Scalar, values: TreeT, old: Tree, new: Tree) -> tuple[TreeT, Tree]:
    """The means over the ranks of ``values`` and of the new state. The state's change is what is averaged, so that
    entries which have not changed stay exact."""

    def change(after: Array, before: Array) -> Array | None:
        return np.where(after == before, 0, after - before) if is_differentiable(after) else None

    values, changes = mpi.mean((values, tree.map(change, new, old)), comm, weight)
    return values, tree.map(lambda after, before, by: after if by is None else before + by, new, old, changes)


def _mean_loss(own_loss: Callable[[Tree], Array], params: Tree, comm: mpi.Comm, weight: Scalar) -> Array:
    """The mean of the ranks' losses, linearised at ``params`` so that its gradient is the mean of their gradients."""
    fixed = stop_gradient(params)
    value, grads = mpi.mean(value_and_grad(own_loss)(fixed), comm, weight)

    def rise(p: Array, p0: Array, g: Array | None) -> Array | None:
        return None if g is None else np.sum(np.real(np.conj(g) * (p - p0)))

    return sum(tree.leaves(tree.map(rise, params, fixed, grads)), value)


def training_step(
    loss: Loss, optimizer: GradientTransformation, params: Tree, comm: mpi.Comm | None, strict: bool, support: Support
) -> Callable[..., tuple[Model, Array, float, Metrics]]:
    """The compiled function ``(model, batch, weight, more) -> (model, value, more, this rank's loss and metrics)``.

    ``more`` is positive if another batch follows. Under MPI it is reduced together with the gradient, and so tells a
    rank whose batches have run out whether the others have any left.
    """
    ties = _Ties(params)

    def step(model: Model, batch: Tree, weight: float, more: float) -> tuple[Model, Array, float, Metrics]:
        differentiate, scale = grad(_evaluate_for_training, 1, has_aux=True), loss_scale(model.opt_state)
        grads, (value, (state, metrics)) = differentiate(
            loss, model.params, model.state, batch, support, suspects, scale
        )
        own, grads = {"loss": value, **metrics}, ties.gather(grads)
        if comm is not None:
            (value, grads, more), state = _across_ranks(comm, weight, (value, grads, more), model.state, state)

        def value_fn(trial: Tree) -> Array:
            def own_loss(params: Tree) -> Array:
                return _evaluate(loss, ties.share(params), model.state, batch, support)[0]

            return own_loss(trial) if comm is None else _mean_loss(own_loss, trial, comm, weight)

        extras = {"value": value, "grad": grads, "value_fn": value_fn}  # for a line search
        updates, opt_state = update_with(optimizer, grads, model.opt_state, model.params, extras)
        return Model(ties.share(apply_updates(model.params, updates)), state, opt_state), value, more, own

    step.__name__ = "fit's training step"  # as a FallbackWarning names it
    compiled, suspects = jit(step, strict=strict), frozenset[int]()

    def run(model: Model, batch: Tree, weight: float, more: float) -> tuple[Model, Array, float, Metrics]:
        nonlocal compiled, suspects
        for _ in range(2):
            try:
                return compiled(model, batch, weight, more)
            except _NeedsRunTimeChecks as retrace:
                compiled, suspects, error = jit(step, strict=strict), frozenset(retrace.suspects), retrace.error
        raise error

    return run


def origin_of_non_finite(loss: Loss, support: Support, params: Tree, state: Tree, batch: Tree, slope: bool) -> str:
    """Text for a message, naming the line where the loss, or with ``slope`` its gradient, stops being finite. It is
    empty if no such line is found."""

    def value(params: Tree, state: Tree, batch: Tree) -> Array:
        params, state, batch = by_value((params, state, batch))
        return _evaluate(loss, params, state, batch, support)[0]

    return jit(value_and_grad(value) if slope else value)._origin_of_non_finite(params, state, batch)


def validation_step(loss: Loss, strict: bool, support: Support) -> Callable[..., Metrics]:
    """The compiled function from ``(params, state, batch)`` to a dict of the loss and the metrics."""

    def step(params: Tree, state: Tree, batch: Tree) -> Metrics:
        # Copies, as under the gradient, so that the loss's writes do not escape.
        params, state, batch = by_value((params, state, batch))
        value, (_, metrics) = _evaluate(loss, params, state, batch, support)
        return {"loss": value, **metrics}

    step.__name__ = "fit's validation step"
    return jit(step, strict=strict)
