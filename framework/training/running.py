"""``Run``, and the Trainer that advances one by an epoch at a time."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Scalar, Tree
from flatgrad.ad.numpy.boundary import by_value, is_differentiable
from flatgrad.ad.primitives.control.implicit import ConvergenceError
from flatgrad.layers import testmode
from flatgrad.optim import GradientTransformation, hyperparameters
from flatgrad.optim.base import State
from flatgrad.parameters.support import Support
from flatgrad.solving.failures import note_nan_origin
from flatgrad.training import mpi
from flatgrad.training.batching import Data, source
from flatgrad.training.history import Averages, History
from flatgrad.training.stepping import Loss, Model, origin_of_non_finite, training_step, validation_step


@dataclasses.dataclass(slots=True)
class Run:
    """A training run: what ``fit`` returns, and what its callback gets.

    Attributes:
        params: The latest parameters.
        state: The model's latest state.
        opt_state: The optimiser's latest state.
        best_params: The parameters that gave ``best_loss``.
        best_state: The model's state that went with them.
        history: A dict of arrays with one row per epoch: ``"epoch"``, ``"loss"``, ``"learning_rate"``, ``"duration"``
            in seconds, and each metric. With validation, the loss and the metrics also appear as ``"validation_loss"``
            and so on.
        epoch: The number of finished epochs.
        best_epoch: The epoch of ``best_loss``, counted from 0.
        best_loss: The lowest loss of an epoch: on the validation data if there is any, and otherwise in training.
        stopped: Why training ended: ``"epochs"``, ``"patience"``, ``"callback"``, ``"interrupted"``, ``"non-finite"``
            or ``"error"``. It is None while training goes on.
        unfinished: None between epochs. Otherwise it tells a resumed run where in the epoch to continue.
        free_params: With ``support=``, the unconstrained parameters that the optimiser moves. Otherwise None.

    Examples:
        >>> run = fg.fit(lambda p, state, batch: p**2, 2.0, fg.optim.sgd(0.25), epochs=2, progress=False)
        >>> run
        Run(epoch=2, best_loss=1, best_epoch=1, stopped='epochs')
        >>> run.best_params, run.params
        (1.0, 0.5)
    """

    params: Any
    state: Any
    opt_state: Any
    best_params: Any
    best_state: Any
    history: dict[str, np.ndarray]
    epoch: int = 0
    best_epoch: int = -1
    best_loss: float = math.inf
    stopped: str | None = None
    unfinished: dict[str, Any] | None = None
    free_params: Any = None

    def __repr__(self) -> str:
        best = f"best_loss={self.best_loss:.6g}, best_epoch={self.best_epoch}"
        return f"Run(epoch={self.epoch}, {best}, stopped={self.stopped!r})"

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A field that a pickle lacks gets its default."""
        Run.__init__(self, **state[1])


class NonFinite(Exception):
    """Training has diverged; the argument says what was not finite."""


def asks_to_stop(answer: object, advice: str = "") -> bool:
    """Whether a callback's answer ends the run."""
    if not isinstance(answer, bool | np.bool_ | None):
        raise TypeError(
            f"the callback returned a {type(answer).__name__}; return True to stop or None to go on{advice}"
        )
    return bool(answer)


def is_finite(params: Tree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in tree.leaves(params) if is_differentiable(leaf))


def shared_settings(options: dict[str, int | None], opt_state: Tree) -> dict[str, str]:
    """The settings that all ranks must share. Otherwise some would wait for ever, or their parameters would diverge."""
    states = [state for state in tree.leaves(opt_state, lambda node: type(node) is State) if type(state) is State]
    optimizer = {"the optimiser": sorted(str(state.names) for state in states)}
    pairs = sorted(pair for state in states for pair in hyperparameters(state).items())
    settings = {name: [value for own, value in pairs if own == name] for name, _ in pairs}
    return {name: str(value) for name, value in (options | optimizer | settings).items()}


class _Position(NamedTuple):
    """How far training has come. It is replaced atomically, so not even Ctrl-C can leave half a step applied."""

    run: Run  # at the end of the last epoch
    latest: Model
    good: Model  # the last model whose loss was finite
    batches: int = 0  # finished in the current epoch
    averages: Averages = Averages({}, 0)


def _model(run: Run, support: Support) -> Model:
    return Model(support.free(run.params, run.free_params), run.state, run.opt_state)


def _position(run: Run, support: Support) -> _Position:
    """The inverse of ``Trainer.result``."""
    model, partial = _model(run, support), run.unfinished or {}
    if "batches" not in partial:
        return _Position(run, model, model)
    good = model._replace(params=partial["params"], state=partial["state"])
    return _Position(run, model, good, partial["batches"], Averages(partial["totals"], partial["weight"]))


class Trainer:
    def __init__(
        self,
        run: Run,
        loss: Loss,
        optimizer: GradientTransformation,
        data: Data,
        validation: Data,
        comm: mpi.Comm | None,
        strict: bool,
        support: Support,
    ) -> None:
        self.at, self.comm, self.history = _position(run, support), comm, History(run.history)
        self.loss, self.support = loss, support
        self.last_batch: list[Tree] = []  # that of the last step, if one was taken
        self.data = source(data, "data")
        self.validation = None if validation is None else source(validation, "validation")
        self.step = training_step(loss, optimizer, self.at.latest.params, comm, strict, support)
        self.evaluate = validation_step(loss, strict, support)

    @property
    def run(self) -> Run:
        """The run at the end of the last epoch."""
        return self.at.run

    def _fields(self, model: Model) -> dict[str, Any]:
        """The fields of a Run for this model, whose own parameters are the unconstrained ones."""
        free = model.params if self.support else None
        return {**model._asdict(), "params": self.support.constrained(model.params), "free_params": free}

    def result(self, stopped: str) -> Run:
        """The run after the last step or, if that has diverged, before it."""
        run, latest, good, batches, averages = self.at
        if stopped == "non-finite" or not is_finite(latest.params):
            return dataclasses.replace(run, **self._fields(good), stopped=stopped, unfinished=None)
        partial = {"batches": batches, **averages._asdict(), "params": good.params, "state": good.state}
        unfinished = partial if batches else run.unfinished
        return dataclasses.replace(run, **self._fields(latest), stopped=stopped, unfinished=unfinished)

    def origin(self, state: Tree, batch: Tree) -> str:
        """Text for a message, naming the line that made the parameters non-finite, or else the loss of this batch."""
        if not is_finite(self.at.latest.params):
            return self.origin_in_last_step()
        return origin_of_non_finite(self.loss, self.support, self.at.latest.params, state, batch, False)

    def origin_in_last_step(self) -> str:
        params, state, _ = self.at.good
        return "".join(origin_of_non_finite(self.loss, self.support, params, state, x, True) for x in self.last_batch)

    def _means(self, averages: Averages) -> dict[str, Scalar]:
        return averages.means() if self.comm is None else mpi.mean(averages.means(), self.comm, averages.weight)

    def _batches(self) -> Iterator[tuple[Tree, int, bool]]:
        """Each batch with its size and, under MPI, whether another follows. A rank whose batches have run out repeats
        its last one with a weight of zero."""
        remaining = iter(self.data(self.run.epoch))
        following = next(remaining, None)
        if following is None:
            raise ValueError(f"data has no examples for epoch {self.run.epoch}")
        if self.comm is None:
            yield from ((batch, size, True) for batch, size in itertools.chain([following], remaining))
            return
        while following is not None:
            batch, size = by_value(following[0]), following[1]  # a loader may refill its buffer with the next one
            following = next(remaining, None)
            yield batch, size, following is not None
        yield from itertools.repeat((batch, 0, False))

    def _train(self) -> dict[str, Scalar]:
        for batch, weight, follows in itertools.islice(self._batches(), self.at.batches, None):
            run, latest, _, batches, averages = self.at
            try:
                model, value, more, own = self.step(latest, batch, float(weight), float(follows))
            except ConvergenceError as error:
                note_nan_origin(error, functools.partial(self.origin, latest.state, batch))
                raise
            if not math.isfinite(value):
                raise NonFinite(f"the loss is {value}{self.origin(latest.state, batch)}")
            self.last_batch = [batch]
            self.at = _Position(run, model, latest, batches + 1, averages.adding(own, weight))
            if not more:
                break
        return self._means(self.at.averages)

    def _validate(self) -> dict[str, Scalar]:
        if self.validation is None:
            return {}
        averages, state = Averages({}, 0), testmode(self.at.latest.state)
        origin = None
        for batch, weight in self.validation(self.run.epoch):
            averages = averages.adding(own := self.evaluate(self.at.latest.params, state, batch), weight)
            if origin is None and weight and not math.isfinite(own["loss"]):
                origin = self.origin(state, batch)
        if not averages.weight:
            raise ValueError(f"validation has no examples for epoch {self.run.epoch}")
        means = self._means(averages)
        if not math.isfinite(means["loss"]):
            raise NonFinite(f"the validation loss is {means['loss']}{origin or ''}")
        return {f"validation_{name}": mean for name, mean in means.items()}

    def epoch(self) -> dict[str, Scalar]:
        """Run one epoch, without its callback, and return its row of the history."""
        start = time.perf_counter()
        row = self._train() | self._validate()
        before, latest, good, _, _ = self.at
        rate = hyperparameters(latest.opt_state).get("learning_rate", math.nan)
        self.history.append(
            {"epoch": before.epoch, "learning_rate": rate, "duration": time.perf_counter() - start} | row
        )
        run = dataclasses.replace(before, **self._fields(latest), history=self.history.view(), epoch=before.epoch + 1)
        run.unfinished = {"callback": True}
        # A training loss belongs to the parameters that went into the step, not to those that came out.
        score, scored = (row["loss"], good) if self.validation is None else (row["validation_loss"], latest)
        if score < run.best_loss:
            run.best_params, run.best_state = by_value((self.support.constrained(scored.params), scored.state))
            run.best_loss, run.best_epoch = float(score), before.epoch
        self.at = _Position(run, latest, good)
        return row

    def call_back(self, callback: Callable[[Run], object] | None) -> None:
        """Run the callback of the last epoch, unless it has run. Its assignments take effect only once it returns."""
        if "callback" not in (self.run.unfinished or {}):
            return
        run = dataclasses.replace(self.run, unfinished=None)
        advice = ", and change the optimiser with run.opt_state = optim.adjust(run.opt_state, ...)"
        stop = asks_to_stop(None if callback is None else callback(run), advice)
        if self.comm is not None:
            mpi.require_agreement(shared_settings({"the epoch": run.epoch}, run.opt_state), self.comm)
            stop = any(self.comm.allgather(stop))
        if stop:
            run.stopped = "callback"
        self.at = _Position(run, self.at.latest if callback is None else _model(run, self.support), self.at.good)
