"""A training loop with a history, validation, early stopping and checkpoints."""

import contextlib
import contextvars
import dataclasses
import math
import operator
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Tree
from flatgrad.ad.numpy.boundary import arrays_in, by_value, is_differentiable, is_numeric
from flatgrad.ad.numpy.sharing import require_no_views
from flatgrad.ad.python import as_written
from flatgrad.optim import GradientTransformation
from flatgrad.optim.walks import ties_are_kept
from flatgrad.parameters.packing import named_tree, with_own_arrays
from flatgrad.parameters.support import Support
from flatgrad.storage import saving
from flatgrad.storage.conforming import conform
from flatgrad.training import mpi
from flatgrad.training.batching import Data
from flatgrad.training.progress import progress_bar
from flatgrad.training.running import NonFinite, Run, Trainer, is_finite, shared_settings
from flatgrad.training.stepping import Loss

if TYPE_CHECKING:
    from tqdm import tqdm as Bar

SAVE_INTERVAL = 1.0  # seconds; an epoch can take far less time than writing a file
_FIELDS = {field.name for field in dataclasses.fields(Run)}


def require_trainable(params: Tree) -> None:
    """Refuse a tree with nothing to train, and warn about leaves that stay fixed, such as a 20 that was meant as
    20.0."""
    require_no_views(params, "params")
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
            f"the arrays of an object that is not a tree stay fixed ({', '.join(fixed)}); {advice}", stacklevel=3
        )


def _fresh(support: Support, state: Tree, optimizer: GradientTransformation) -> Run:
    history: dict[str, np.ndarray] = {"epoch": np.zeros(0, np.int64)}
    history |= {name: np.zeros(0) for name in ("loss", "learning_rate", "duration")}
    context = contextvars.copy_context()
    context.run(ties_are_kept.set, True)
    params, free = support.params, support.free(support.params)
    opt_state = context.run(as_written(optimizer.init), free)
    run = Run(by_value(params), by_value(state), opt_state, by_value(params), by_value(state), history)
    run.free_params = by_value(free) if support else None
    return run


def _like(saved: Tree, run: Run) -> Run:
    """Rebuild a Run from its saved fields, in the containers of ``run``. The state keeps its saved dtypes, which may
    have widened during training."""
    if not isinstance(saved, dict) or saved.keys() | {"unfinished", "free_params"} != _FIELDS:
        raise ValueError("it was not written by fit, so there is no run to resume")
    if (saved.get("free_params") is None) != (run.free_params is None):
        how = "with" if run.free_params is None else "without"
        raise ValueError(f"it was trained {how} support=, so it must be resumed {how} it")
    moved = run if run.free_params is None else dataclasses.replace(run, params=run.free_params)
    for fields, like in ((saved, run), (saved.get("unfinished") or {}, moved)):
        for name in ("params", "free_params", "state", "opt_state", "best_params", "best_state"):
            if name in fields and getattr(like, name) is not None:
                fields[name] = conform(fields[name], getattr(like, name), name, name not in ("state", "best_state"))
    return dataclasses.replace(Run(**saved), stopped=None)


def _resumed(run: Run, path: saving.PathLike | None, resume: bool | Run, comm: mpi.Comm | None) -> Run:
    """The run to continue, which is ``run`` itself if there is no file yet. Only rank 0 reads the file."""
    is_there = path is not None and (comm is None or comm.rank == 0) and saving.destination(path).exists()
    if isinstance(resume, Run):
        with saving.naming("the run to resume"):
            return _like(by_value({name: getattr(resume, name) for name in _FIELDS}), run)
    with saving.naming(path or "rank 0's file"):
        contents = None
        if is_there and path is not None:
            if not resume:
                raise FileExistsError(f"{os.fspath(path)} exists; pass resume=True to continue that run, or remove it")
            contents = saving.read(path)
        contents = contents if comm is None else mpi.from_root(contents, comm)
        return run if contents is None else _like(contents.decode(), run)


class _Saver:
    """Writes each new run to ``path``, unless that is None, at most once in each ``SAVE_INTERVAL``."""

    def __init__(self, path: saving.PathLike | None, saved: Run | None) -> None:
        self.path, self.saved, self.time = path, saved, -math.inf

    def save(self, run: Run, now: bool = False) -> None:
        due = now or time.monotonic() - self.time >= SAVE_INTERVAL
        if self.path is not None and due and run is not self.saved and is_finite(run.params):
            try:
                saving.save(self.path, run)
            except Exception as error:
                self.path = None  # so that the final save does not try again
                error.add_note(f"fit could not save epoch {run.epoch}")
                raise
            self.saved, self.time = run, time.monotonic()


def _loop(
    trainer: Trainer,
    epochs: int,
    patience: int | None,
    callback: Callable[[Run], object] | None,
    checkpoint: _Saver,
    bar: "Bar",
) -> str:
    """Train until there is a reason to stop, and return that reason."""
    trainer.call_back(callback)
    while not trainer.run.stopped and trainer.run.epoch < epochs:
        if patience is not None and trainer.run.epoch - 1 - trainer.run.best_epoch >= patience:
            trainer.run.stopped = "patience"
            break
        row = trainer.epoch()
        trainer.call_back(callback)
        checkpoint.save(trainer.run)
        if not bar.disable:
            bar.set_postfix_str(", ".join(f"{k}={v:.4g}" for k, v in row.items() if not np.ndim(v)), refresh=False)
            bar.update()
    if not is_finite(trainer.at.latest.params):
        raise NonFinite(f"the parameters are not finite{trainer.origin_in_last_step()}")
    return trainer.run.stopped or "epochs"


@contextlib.contextmanager
def _keeping_the_run(trainer: Trainer) -> Iterator[None]:
    """Attach the run so far, as the attribute ``run``, to any exception that is raised in the block."""
    try:
        yield
    except BaseException as error:
        vars(error)["run"] = run = trainer.result("interrupted" if isinstance(error, KeyboardInterrupt) else "error")
        if run.epoch or run.unfinished:
            error.add_note("this exception's attribute run is the run so far; fit(..., resume=error.run) continues it")
        raise


def fit(
    loss: Loss,
    params: Tree,
    optimizer: GradientTransformation,
    data: Data = None,
    *,
    epochs: int,
    state: Tree = None,
    support: Tree = None,
    validation: Data = None,
    patience: int | None = None,
    callback: Callable[[Run], bool | None] | None = None,
    path: saving.PathLike | None = None,
    resume: bool | Run = False,
    comm: mpi.Comm | None = None,
    progress: bool = True,
    strict: bool = False,
) -> Run:
    """Train parameters with a compiled step, with optional validation, early stopping and checkpoints.

    After Ctrl-C or a non-finite loss, it warns and returns the last good result. Any exception from the training loop
    has the run so far as its attribute ``run``, which ``resume=error.run`` continues.

    Args:
        loss: ``loss(params, state, batch)``, which returns a scalar, ``(value, state)`` or ``(value, state, metrics)``
            with a dict of metrics. It is an error to leave out a state that a layer has changed.
        params: The initial parameters: any tree or a ComponentArray. They are not modified.
        optimizer: An optimiser, such as ``optim.adam(1e-3)``.
        data: One batch, or a function from the epoch to its batches, such as the result of ``batches``.
        epochs: The total number of epochs, including those of a resumed run.
        state: The model's initial state, such as the second result of ``Layer.init``.
        support: Constraints from ``flatgrad.constraints``, by the name of the leaf. The loss and the run see the
            constrained values, and the optimiser moves the unconstrained ones.
        validation: Data in the same forms as ``data``. It is evaluated in test mode after each epoch, and its loss then
            decides which epoch is the best.
        patience: Stop after this many epochs without a new best loss.
        callback: ``callback(run)``, which is called after each epoch. It may assign to ``run.opt_state``,
            ``run.params`` or ``run.state``, and returns True to stop.
        path: A file to which the run is saved after each epoch, at most once a second, and at the end.
        resume: True to continue the run in ``path`` bit for bit, if that file exists; or a ``Run`` to continue.
        comm: An MPI communicator, for data-parallel training. Each rank passes its own data.
        progress: Whether to show a progress bar.
        strict: Whether a step that cannot be compiled is an error, as for ``jit``.

    Returns:
        A ``Run``.

    Raises:
        FileExistsError: If ``path`` exists and ``resume`` is false.

    Examples:
        >>> def loss(p, state, target):
        ...     return (p - target) ** 2
        >>> run = fg.fit(loss, 0.0, fg.optim.sgd(0.25), 4.0, epochs=3, progress=False)
        >>> run.params, run.history["loss"], run.stopped
        (3.5, array([16.,  4.,  1.]), 'epochs')
    """
    for name, count in (("epochs", epochs), ("patience", 1 if patience is None else patience)):
        if not hasattr(count, "__index__"):
            raise TypeError(f"{name} must be an integer, not {count!r}")
    if isinstance(resume, str | os.PathLike) and resume != path:
        raise TypeError(f"resume takes True or a Run; to continue a file, pass path={os.fspath(resume)!r}, resume=True")
    if operator.index(epochs) < 0 or (patience is not None and operator.index(patience) < 1):
        raise ValueError(f"epochs must not be negative and patience must be positive, not {epochs} and {patience}")
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        found = type(optimizer).__name__
        raise TypeError(f"fit(loss, params, optimizer) needs an optimiser such as optim.adam(1e-3), not a {found}")
    params, state = with_own_arrays((params, state))
    require_trainable(params)
    comm = None if comm is None or comm.size == 1 else comm
    leads = comm is None or comm.rank == 0
    with mpi.abort_on_error(comm):
        if resume and not isinstance(resume, Run) and path is None and leads:
            raise ValueError("resume=True needs the path of the run")
        params, state = (params, state) if comm is None else mpi.broadcast((params, state), comm)
        sets = Support(params, support)
        run = _fresh(sets, state, optimizer)
        if comm is not None:
            options = {"epochs": epochs, "patience": patience, "whether there is validation": validation is not None}
            mpi.require_agreement(shared_settings(options, run.opt_state), comm)
        run = _resumed(run, path, resume, comm)
        trainer = Trainer(run, loss, optimizer, data, validation, comm, strict, sets)
        checkpoint = _Saver(path if leads else None, None if isinstance(resume, Run) else run)
        with _keeping_the_run(trainer):
            try:
                with progress_bar(epochs, "epoch", progress and leads, min(run.epoch, epochs)) as bar:
                    stopped, trouble = _loop(trainer, epochs, patience, callback, checkpoint, bar), None
            except NonFinite as error:
                stopped, trouble = "non-finite", str(error)
            except KeyboardInterrupt:
                if comm is not None:  # the ranks may be at different steps, so they cannot stop cleanly together
                    raise
                stopped, trouble = "interrupted", "interrupted"
            finally:
                checkpoint.save(trainer.run, now=True)
            if trouble and leads:
                message = f"fit stopped after {trainer.run.epoch} epochs ({trouble}) and returns the last good result"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return trainer.result(stopped)
