"""``sample``: from the user's arguments to chains on threads, and from their positions to a Posterior."""

import concurrent.futures
import functools
import numbers
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np

from flatgrad.ad import custom_jvp, jit, scan, value_and_grad, vmap
from flatgrad.ad.compiler.cpu.runtime.machine import thread_count
from flatgrad.ad.core import ArrayType, state, tree
from flatgrad.ad.core.errors import FinalError, user_frame, user_line
from flatgrad.ad.core.graph import stage
from flatgrad.ad.core.types import Array, Key, Scalar, Tree
from flatgrad.ad.extension.probing import without_probes
from flatgrad.ad.numpy import random
from flatgrad.ad.numpy.boundary import by_value, is_differentiable, to_public, to_value
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.python import as_written, is_staged
from flatgrad.ad.python.memory.streams import deterministic
from flatgrad.ad.transforms import debug
from flatgrad.parameters.packing import named_tree
from flatgrad.sampling.chain import MAX_DEPTH, ChainState, Tuning, advance, new_chain
from flatgrad.sampling.nuts import Density, Statistics
from flatgrad.sampling.posterior import Posterior, convergence_warnings, diagnosed
from flatgrad.solving.failures import is_numerical, nan_on_failure
from flatgrad.training.coordinates import Coordinates, as_parameters, cached_per_function
from flatgrad.training.fitting import require_trainable
from flatgrad.training.progress import progress_bar
from flatgrad.training.stepping import one_number

LogDensity = Callable[..., Scalar]
Advance = Callable[[ChainState, int], tuple[ChainState, np.ndarray, np.ndarray]]
CAPACITY = 256  # the most iterations in one compiled call
INTERVAL = 0.1  # the target duration of a call in seconds; the bar and Ctrl-C are served between calls


def _of_vector(log_density: LogDensity, space: Coordinates, args: tuple[Tree, ...], x: Array) -> Scalar:
    free = space.free(x)
    value = one_number(as_written(log_density)(space.support.constrained(free), *by_value(args)), "the log density")
    return np.astype(np.add(value, space.support.log_jacobian(free)), np.float64)


def _recorded(function: Callable[[Array], Scalar], size: int) -> Density:
    """The value and the gradient, recorded once, with NaN where a solve fails.

    The gradient only steers a trajectory, and the value decides what is accepted. So the gradient needs no error
    control, and a differential equation takes the steps that its value alone needs.
    """
    types = [ArrayType((size,), np.dtype(float))]
    value = without_probes(stage(lambda x: [to_value(function(to_public(x)))], types, "sample"))
    differentiate = value_and_grad(lambda x: to_public(value(to_value(x))[0]))
    both = nan_on_failure(stage(lambda x: list(map(to_value, differentiate(to_public(x)))), types, "sample"))
    return lambda x: cast("tuple[float, Array]", tuple(map(to_public, both(to_value(x)))))


@cached_per_function
def _compiled(space: Coordinates, strict: bool) -> Callable[..., tuple[ChainState, np.ndarray, np.ndarray]]:
    def evaluate(log_density: LogDensity, args: tuple[Tree, ...], x: Array) -> tuple[float, Array]:
        return value_and_grad(functools.partial(_of_vector, log_density, space, args))(x)

    alone, turn = jit(evaluate, 0), threading.Lock()

    def in_python(log_density: LogDensity, args: tuple[Tree, ...], x: Array) -> tuple[float, Array]:
        """The density when the sampler has fallen back to Python. It may still compile by itself. If it does not, it
        may not be thread-safe, hence the lock."""
        try:
            with turn, deterministic("sample"):
                return alone(log_density, args, x)
        except Exception as error:
            if not is_numerical(error):
                raise
            return np.float64(np.nan), np.full_like(x, np.nan)

    def sample(log_density: LogDensity, args: tuple[Tree, ...], chain: ChainState, tuning: Tuning, count: int) -> Any:
        density: Density = functools.partial(in_python, log_density, args)
        if is_staged():
            density = _recorded(functools.partial(_of_vector, log_density, space, args), len(space.start))
        with np.errstate(all="ignore"):
            return as_written(advance)(density, chain, tuning, count, CAPACITY)

    return jit(sample, 0, strict=strict)


def _refuse_start(function: Callable[[Array], Scalar], space: Coordinates) -> NoReturn:
    """Raise an error that says why the starting point is invalid. A solve that fails there raises its own."""
    both = value_and_grad(function)
    with np.errstate(all="ignore"):
        value, gradient = both(space.start)
    origin = jit(both)._origin_of_non_finite(space.start)
    if not np.isfinite(value) or np.isfinite(gradient).all():
        raise ValueError(f"the log density is {value} at the starting point{origin}")
    name = space.labels()[np.argmin(np.isfinite(gradient))]
    raise ValueError(f"the gradient of the log density by {name} is not finite at the starting point{origin}")


def _on_threads(run: Advance, chains: list[ChainState], warmup: int, draws: int, progress: bool) -> list[np.ndarray]:
    """Run the chains, and return the positions and the statistics after the warm-up. Neither depends on how the
    iterations are divided among calls."""
    size, total, stop = len(chains[0].point.position), warmup + draws, threading.Event()
    results = [np.empty((len(chains), draws, width)) for width in (size, len(Statistics._fields))]
    bar, lock = progress_bar(total * len(chains), "draw", progress), threading.Lock()

    def finish(k: int) -> None:
        chain, done, count = chains[k], 0, 4
        while done < total and not stop.is_set():
            count, began = min(count, (warmup if done < warmup else total) - done), time.perf_counter()
            chain, *found = run(chain, count)
            for result, rows in zip(results, found, strict=True) if done >= warmup else ():
                result[k, done - warmup :][:count] = rows[:count]
            with lock:
                bar.update(count)
            done += count
            count = max(min(int(count * INTERVAL / (time.perf_counter() - began + 1e-6)), CAPACITY), 1)

    # Those debugging modes are thread-local.
    threads = 1 if state.is_jit_off or state.nans else min(len(chains), thread_count())
    with bar, concurrent.futures.ThreadPoolExecutor(threads) as pool:
        try:
            if threads == 1:
                for k in range(len(chains)):
                    finish(k)
            else:
                pending = {pool.submit(finish, k) for k in range(len(chains))}
                while pending:  # a wait without a limit may sleep through Ctrl-C
                    ended, pending = concurrent.futures.wait(pending, INTERVAL, concurrent.futures.FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
        finally:
            stop.set()
    return results


@custom_jvp
def _without_derivative(positions: Array) -> Array:
    return positions


@_without_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise FinalError(f"{user_line()} differentiates sample, whose draws have no derivative; use stop_gradient")


def _traced(function: Callable[[Array], Scalar], start: Array, keys: Key, tuning: Tuning, draws: int) -> Any:
    """The same as ``_on_threads``, inside a transform."""
    density, total = _recorded(function, len(start)), tuning.warmup + draws

    def run(_: None, key: Key) -> tuple[None, list[Array]]:
        chain, *found = as_written(advance)(density, new_chain(key, start), tuning, total, total)
        debug.check(chain.iteration >= 0, "the log density or its gradient is not finite at the starting point")
        return None, [_without_derivative(rows[tuning.warmup :]) for rows in found]

    with np.errstate(all="ignore"):
        return scan(run, None, keys)[1]


def _diagnostics(draws: Array) -> Array:
    result = ArrayType((2, *draws.shape[2:]), np.dtype(float))
    return to_public(host_call(to_value(draws), function=lambda own: [diagnosed(own)], types=(result,))[0])


def _posterior(space: Coordinates, positions: Array, statistics: Array) -> Posterior:
    draws = vmap(vmap(space.tree))(positions)
    leaves, structure = tree.flatten(draws)
    found = [_diagnostics(leaf) if is_differentiable(leaf) else (None, None) for leaf in leaves]
    r_hat, ess = (structure.unflatten(pair[k] for pair in found) for k in range(2))
    kinds = enumerate(Statistics.__annotations__.items())
    stats: dict[str, Array] = {name: statistics[..., k].astype(kind) for k, (name, kind) in kinds}
    return Posterior(draws, r_hat, ess, cast(int, to_public(to_value(np.sum(stats["diverging"])), weak=True)), stats)


def _warn(place: tuple[str, int], posterior: Posterior) -> None:
    for message in convergence_warnings(posterior):
        warnings.warn_explicit(message, RuntimeWarning, *place)


def _require_settings(target_accept: float, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {count!r}")
        if count < (least := int(name != "warmup")):
            raise ValueError(f"{name} must be at least {least}, not {count}")
    debug.check(0 < target_accept < 1, "target_accept must lie between 0 and 1, not {}", target_accept)
    if counts["max_depth"] > MAX_DEPTH:
        raise ValueError(f"max_depth must be at most {MAX_DEPTH}, not {counts['max_depth']}")


def _require_finite(params: Tree) -> None:
    leaves, structure = tree.flatten(named_tree(params))
    for path, leaf in zip(structure.paths("params"), leaves, strict=True):
        if is_differentiable(leaf):
            debug.check(np.all(np.isfinite(leaf)), f"{path} is not finite at the starting point")


def sample(
    log_density: LogDensity,
    params: Tree,
    *args: Tree,
    key: Key | int,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    support: Tree = None,
    target_accept: float = 0.8,
    max_depth: int = 10,
    progress: bool = True,
    strict: bool = False,
) -> Posterior:
    """Sample from the density proportional to ``exp(log_density(params, *args))`` with the No-U-Turn Sampler.

    It is NUTS (Hoffman and Gelman, 2014) with multinomial sampling (Betancourt, 2017). The chains are compiled and run
    on threads, and their draws depend only on ``key``. A point where the density is not finite or a solve fails is
    rejected, and counts as a divergence. Divergences, and chains that have not mixed, give a RuntimeWarning.

    Args:
        log_density: ``log_density(params, *args)``, which returns a real scalar. It need not be normalised, and must be
            deterministic.
        params: The point near which the chains start: any tree or a ComponentArray. Integer leaves stay fixed.
        *args: Further arguments of ``log_density``.
        key: A key from ``flatgrad.random``, or an integer seed.
        draws: The number of draws that each chain returns.
        warmup: The number of iterations before those, in which a chain adapts its step size and its metric.
        chains: The number of chains.
        support: Constraints from ``flatgrad.constraints``, by the name of the leaf. The log density and the result see
            the constrained values, and the log Jacobian is added automatically.
        target_accept: The mean acceptance rate at which the warm-up aims. A higher one gives shorter steps.
        max_depth: A trajectory has fewer than ``2**max_depth`` steps. It is at most 20.
        progress: Whether to show a progress bar.
        strict: Whether a density that cannot be compiled is an error, as for ``jit``.

    Returns:
        A ``Posterior``.

    Raises:
        ValueError: If the log density or its gradient is not finite at ``params``.

    Examples:
        >>> def log_density(p, counts):
        ...     return np.sum(counts * np.log(p["rate"]) - p["rate"])
        >>> support, counts = {"rate": fg.constraints.positive}, np.array([3.0, 5.0, 4.0, 7.0])
        >>> posterior = fg.sample(log_density, {"rate": 1.0}, counts, key=0, support=support, progress=False)
        >>> posterior.draws["rate"].shape, round(posterior.draws["rate"].mean())
        ((4, 1000), 5)
    """
    if not callable(log_density):
        raise TypeError(f"log_density must be a function of the parameters, not a {type(log_density).__name__}")
    _require_settings(target_accept, draws=draws, warmup=warmup, chains=chains, max_depth=max_depth)
    params = as_parameters(params)
    require_trainable(params)
    _require_finite(params)
    space, frame = Coordinates(params, support), user_frame()
    keys = random.split(cast(Key, key) if np.ndim(key) else random.key(key), chains)
    tuning = Tuning(int(warmup), 1.0 * target_accept, int(max_depth))
    function = functools.partial(_of_vector, log_density, space, args)
    if state.traces:
        found = _traced(function, space.start, keys, tuning, draws)
    else:
        compiled = _compiled(log_density, space, strict)

        def run(chain: ChainState, count: int) -> tuple[ChainState, np.ndarray, np.ndarray]:
            return compiled(log_density, args, chain, tuning, count)

        started = [run(new_chain(own, space.start), 0)[0] for own in keys]
        if started[0].iteration < 0:
            _refuse_start(function, space)
        found = _on_threads(run, started, warmup, draws, progress)
    posterior = _posterior(space, *found)
    debug.callback(functools.partial(_warn, (frame.f_code.co_filename, frame.f_lineno)), posterior)
    return posterior
