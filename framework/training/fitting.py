"""A training loop with a history, validation, early stopping and checkpoints."""

import dataclasses
import itertools
import math
import operator
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Scalar, Tree
from flatgrad.ad.numpy.boundary import arrays_in, by_value, is_differentiable, is_numeric
from flatgrad.ad.python import as_written
from flatgrad.layers import testmode
from flatgrad.optim import GradientTransformation, hyperparameters
from flatgrad.optim.base import State
from flatgrad.parameters.packing import named_tree, with_own_arrays
from flatgrad.storage import saving
from flatgrad.storage.conforming import conform
from flatgrad.training import mpi
from flatgrad.training.batching import as_arrays, batch_size
from flatgrad.training.history import Averages, History
from flatgrad.training.stepping import Loss, Model, training_step, validation_step

if TYPE_CHECKING:
    from tqdm import tqdm as Bar

Data: TypeAlias = Tree | Callable[[int], Iterable[Tree]]
SAVE_INTERVAL = 1.0  # seconds; an epoch can take far less time than writing a file


@dataclasses.dataclass(slots=True)
class Run:
    """A training run: what ``fit`` returns, and what its callback gets.

    ``epoch`` counts the finished epochs. ``best_params`` and ``best_state`` gave ``best_loss`` in ``best_epoch``.
    ``stopped`` is None, ``"epochs"``, ``"patience"``, ``"callback"``, ``"interrupted"`` or ``"non-finite"``.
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

    def __repr__(self) -> str:
        best = f"best_loss={self.best_loss:.6g}, best_epoch={self.best_epoch}"
        return f"Run(epoch={self.epoch}, {best}, stopped={self.stopped!r})"


class _NonFinite(Exception):
    """Training has diverged; the argument says what was not finite."""


def asks_to_stop(answer: object, advice: str = "") -> bool:
    """Whether a callback's answer ends the run."""
    if not isinstance(answer, bool | np.bool_ | None):
        raise TypeError(
            f"the callback returned a {type(answer).__name__}; return True to stop or None to go on{advice}"
        )
    return bool(answer)


def require_trainable(params: Tree) -> None:
    """Refuse a tree with nothing to vary, and warn of a 20 that was probably meant as 20.0."""
    leaves, structure = tree.flatten(named_tree(params))
    if not any(is_differentiable(leaf) and np.size(leaf) for leaf in leaves):
        raise TypeError("params holds no floating-point or complex value to vary; convert integers to float")
    named = list(zip(structure.paths("params"), leaves, strict=True))
    if fixed := [path for path, leaf in named if is_numeric(leaf) and np.result_type(leaf).kind == "i"]:
        advice = "convert it to float to vary it, or keep it outside the parameters"
        warnings.warn(f"an integer stays fixed ({', '.join(fixed)}); {advice}", stacklevel=3)
    if fixed := [path for path, leaf in named if not is_numeric(leaf) and arrays_in(leaf)]:
        advice = "make it a dataclass or use flatgrad.tree.register, or keep it outside the parameters"
        warnings.warn(
            f"the arrays of an object that is no tree stay fixed ({', '.join(fixed)}); {advice}", stacklevel=3
        )


def _source(data: Data, name: str) -> Callable[[int], Iterable[tuple[Tree, int]]]:
    """A function from the epoch to its batches that are not empty, each with its size."""
    if callable(data):
        return lambda epoch: ((batch, size) for batch in map(as_arrays, data(epoch)) if (size := batch_size(batch)))
    if isinstance(data, Iterable) and tree.kind_of(type(data)) is None and not hasattr(data, "shape"):
        raise TypeError(
            f"{name} must be one batch or a function from the epoch to its batches, not a {type(data).__name__}; "
            "use flatgrad.batches, or lambda epoch: ..."
        )
    if type(data) is list and data and all(isinstance(item, tuple | dict) for item in data):
        raise TypeError(
            f"{name} looks like a list of batches, but would be one batch; pass lambda epoch: {name} to go through "
            f"them, or tuple({name}) to give the loss all of them at once"
        )
    whole = as_arrays(data)
    only = [(whole, batch_size(whole))] if batch_size(whole) else []
    return lambda epoch: only


def _is_finite(params: Tree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in tree.leaves(params) if is_differentiable(leaf))


def _fresh(params: Tree, state: Tree, optimizer: GradientTransformation) -> Run:
    history: dict[str, np.ndarray] = {"epoch": np.zeros(0, np.int64)}
    history |= {name: np.zeros(0) for name in ("loss", "learning_rate", "duration")}
    opt_state = as_written(optimizer.init)(params)
    return Run(by_value(params), by_value(state), opt_state, by_value(params), by_value(state), history)


def _resumed(run: Run, path: saving.PathLike | None, resume: bool, comm: mpi.Comm | None) -> Run:
    """The run that the file holds, or ``run`` itself if there is no file yet. Only rank 0 looks."""
    with saving.naming(path or "rank 0's file"):
        contents = None
        if path is not None and (comm is None or comm.rank == 0) and saving.destination(path).exists():
            if not resume:
                raise FileExistsError(f"{os.fspath(path)} exists; pass resume=True to continue that run, or remove it")
            contents = saving.read(path)
        contents = contents if comm is None else mpi.from_root(contents, comm)
        if contents is None:
            return run
        saved = contents.decode()
        if not isinstance(saved, dict) or saved.keys() != {field.name for field in dataclasses.fields(Run)}:
            raise ValueError("it was not written by fit, so there is no run to resume")
        for name in ("params", "state", "opt_state", "best_params", "best_state"):
            if getattr(run, name) is not None:
                saved[name] = conform(saved[name], getattr(run, name), name)
        return dataclasses.replace(Run(**saved), stopped=None)


def _facts(options: dict[str, int | None], opt_state: Tree) -> dict[str, str]:
    """What the ranks must agree on, or else some would wait for ever, or their parameters would drift apart."""
    states = [state for state in tree.leaves(opt_state, lambda node: type(node) is State) if type(state) is State]
    optimizer = {"the optimiser": sorted(str(state.names) for state in states)}
    pairs = sorted(pair for state in states for pair in hyperparameters(state).items())
    settings = {name: [value for own, value in pairs if own == name] for name, _ in pairs}
    return {name: str(value) for name, value in (options | optimizer | settings).items()}


class _Trainer:
    """Runs epochs. ``run`` is replaced only when one is complete, so it is always fit to save and to resume."""

    def __init__(
        self,
        run: Run,
        loss: Loss,
        optimizer: GradientTransformation,
        data: Data,
        validation: Data,
        comm: mpi.Comm | None,
        strict: bool,
    ) -> None:
        self.run, self.comm, self.history = run, comm, History(run.history)
        self.data = _source(data, "data")
        self.validation = None if validation is None else _source(validation, "validation")
        self.step = training_step(loss, optimizer, run.params, comm, strict)
        self.evaluate = validation_step(loss, strict)
        self.latest = Model(run.params, run.state, run.opt_state)
        self.good = self.latest  # the last model whose loss was finite

    def _means(self, averages: Averages) -> dict[str, Scalar]:
        return averages.means() if self.comm is None else mpi.mean(averages.means(), self.comm, averages.weight)

    def _batches(self) -> Iterator[tuple[Tree, int, bool]]:
        """Each batch with its size and, under MPI, whether another follows. A rank whose batches have run out repeats
        its last one, with no weight."""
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
        averages = Averages()
        for batch, weight, follows in self._batches():
            model, value, more, own = self.step(self.latest, batch, float(weight), float(follows))
            if not math.isfinite(value):
                raise _NonFinite(f"the loss is {value}")
            self.good, self.latest = self.latest, model
            averages.add(own, weight)
            if not more:
                break
        return self._means(averages)

    def _validate(self) -> dict[str, Scalar]:
        if self.validation is None:
            return {}
        averages, state = Averages(), testmode(self.latest.state)
        for batch, weight in self.validation(self.run.epoch):
            averages.add(self.evaluate(self.latest.params, state, batch), weight)
        if not averages.weight:
            raise ValueError(f"validation has no examples for epoch {self.run.epoch}")
        means = self._means(averages)
        if not math.isfinite(means["loss"]):
            raise _NonFinite(f"the validation loss is {means['loss']}")
        return {f"validation_{name}": mean for name, mean in means.items()}

    def epoch(self, callback: Callable[[Run], object] | None) -> dict[str, Scalar]:
        """Run one epoch, and give its row of the history."""
        start = time.perf_counter()
        row = self._train() | self._validate()
        rate = hyperparameters(self.latest.opt_state).get("learning_rate", math.nan)
        self.history.append(
            {"epoch": self.run.epoch, "learning_rate": rate, "duration": time.perf_counter() - start} | row
        )
        run = dataclasses.replace(
            self.run, **self.latest._asdict(), history=self.history.view(), epoch=self.run.epoch + 1
        )
        # A training loss belongs to the parameters that went into the step, not to those that came out.
        score, scored = (row["loss"], self.good) if self.validation is None else (row["validation_loss"], self.latest)
        if score < run.best_loss:
            run.best_params, run.best_state = by_value(scored.params), by_value(scored.state)
            run.best_loss, run.best_epoch = float(score), self.run.epoch
        if self._asks_to_stop(None if callback is None else callback(run), run):
            run.stopped = "callback"
        self.run, self.latest = run, Model(run.params, run.state, run.opt_state)
        return row

    def _asks_to_stop(self, answer: object, run: Run) -> bool:
        stop = asks_to_stop(answer, ", and change the optimiser with run.opt_state = optim.adjust(run.opt_state, ...)")
        if self.comm is None:
            return stop
        mpi.require_agreement(_facts({"the epoch": run.epoch}, run.opt_state), self.comm)
        return any(self.comm.allgather(stop))


class _Saver:
    """Writes a run to ``path``, unless that is None."""

    def __init__(self, path: saving.PathLike | None, run: Run) -> None:
        self.path, self.epoch, self.time = path, run.epoch, -math.inf

    def save(self, run: Run, now: bool = False) -> None:
        due = now or time.monotonic() - self.time >= SAVE_INTERVAL
        if self.path is not None and due and run.epoch > self.epoch and _is_finite(run.params):
            try:
                saving.save(self.path, run)
            except OSError as error:
                self.path = None  # so that winding down does not try again
                error.run = run  # type: ignore[attr-defined]
                error.add_note(
                    f"fit could not save epoch {run.epoch}; this exception's attribute run is the run so far"
                )
                raise
            self.epoch, self.time = run.epoch, time.monotonic()


def _loop(
    trainer: _Trainer,
    epochs: int,
    patience: int | None,
    callback: Callable[[Run], object] | None,
    checkpoint: _Saver,
    bar: "Bar",
) -> str:
    """Train until there is a reason to stop, and give it."""
    while not trainer.run.stopped and trainer.run.epoch < epochs:
        if patience is not None and trainer.run.epoch - 1 - trainer.run.best_epoch >= patience:
            trainer.run.stopped = "patience"
            break
        row = trainer.epoch(callback)
        checkpoint.save(trainer.run)
        if not bar.disable:
            bar.set_postfix_str(", ".join(f"{k}={v:.4g}" for k, v in row.items() if not np.ndim(v)), refresh=False)
            bar.update()
    if not _is_finite(trainer.latest.params):
        raise _NonFinite("the parameters are not finite")
    return trainer.run.stopped or "epochs"


def fit(
    loss: Loss,
    params: Tree,
    optimizer: GradientTransformation,
    data: Data = None,
    *,
    epochs: int,
    state: Tree = None,
    validation: Data = None,
    patience: int | None = None,
    callback: Callable[[Run], bool | None] | None = None,
    path: saving.PathLike | None = None,
    resume: bool = False,
    comm: mpi.Comm | None = None,
    progress: bool = True,
    strict: bool = False,
) -> Run:
    """Train with a compiled step. ``loss(params, state, batch)`` gives a value, or ``(value, state, metrics)``.

    ``data`` and ``validation`` are each one batch, or a function from the epoch to its batches. Validation runs in
    test mode after each epoch. Training ends after ``patience`` epochs without a new best loss.

    ``callback(run)`` follows each epoch. It may assign to ``run.opt_state``, ``run.params`` or ``run.state``, and
    returns True to stop. The run is saved to ``path``; ``resume=True`` continues it from there, bit for bit. With
    an MPI ``comm``, each rank passes its own data. Ctrl-C or a non-finite loss warns and gives the last good result.
    If a save fails, the OSError has the run so far as its attribute ``run``. ``strict`` is that of ``jit``.

    >>> from flatgrad import optim
    >>> run = fit(lambda p, state, target: (p - target) ** 2, 0.0, optim.sgd(0.25), 4.0, epochs=3, progress=False)
    >>> run.params, run.history["loss"], run.stopped
    (3.5, array([16.,  4.,  1.]), 'epochs')
    """
    from tqdm.auto import tqdm

    if operator.index(epochs) < 0 or (patience is not None and operator.index(patience) < 1):
        raise ValueError(f"epochs must not be negative and patience must be positive, not {epochs} and {patience}")
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        found = type(optimizer).__name__
        raise TypeError(f"fit(loss, params, optimizer) needs an optimiser such as optim.adam(1e-3), not a {found}")
    params, state = with_own_arrays((params, state))
    require_trainable(params)
    comm = None if comm is None or comm.size == 1 else comm
    leads = comm is None or comm.rank == 0
    with mpi.ending_the_job(comm):
        if resume and path is None and leads:
            raise ValueError("resume=True needs the path of the run")
        params, state = (params, state) if comm is None else mpi.broadcast((params, state), comm)
        run = _fresh(params, state, optimizer)
        if comm is not None:
            options = {"epochs": epochs, "patience": patience, "whether there is validation": validation is not None}
            mpi.require_agreement(_facts(options, run.opt_state), comm)
        run = _resumed(run, path, resume, comm)
        trainer = _Trainer(run, loss, optimizer, data, validation, comm, strict)
        checkpoint = _Saver(path if leads else None, run)
        try:
            with tqdm(
                total=epochs, initial=min(run.epoch, epochs), unit="epoch", disable=not (progress and leads)
            ) as bar:
                stopped, trouble = _loop(trainer, epochs, patience, callback, checkpoint, bar), None
        except _NonFinite as error:
            stopped, trouble = "non-finite", str(error)
        except KeyboardInterrupt:
            if comm is not None:  # the ranks may be at different steps, so they cannot wind down together
                raise
            stopped, trouble = "interrupted", "interrupted"
        finally:
            checkpoint.save(trainer.run, now=True)
    if trouble and leads:
        message = f"fit stopped after {trainer.run.epoch} epochs ({trouble}) and returns the last good result"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    model = trainer.good if stopped == "non-finite" or not _is_finite(trainer.latest.params) else trainer.latest
    return dataclasses.replace(trainer.run, **model._asdict(), stopped=stopped)
