"""One chain: its start, its warm-up and its draws."""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.libraries import trace_as_users_code
from flatgrad.ad.core.types import Array, Key
from flatgrad.ad.numpy import random
from flatgrad.sampling.metric import Metric, estimated, unit_metric
from flatgrad.sampling.nuts import Density, PhasePoint, Statistics, transition

trace_as_users_code(__name__)

WINDOW = 256  # the most draws from which a metric is estimated
SHORTEST_WINDOW = 10
START_ATTEMPTS = 60  # tries at a starting point, each half as far from the given one as the last
MAX_DEPTH = 20
UNKNOWN = -1e300  # the log density of a point that has yet to be evaluated


class Tuning(NamedTuple):
    warmup: int
    target_accept: float
    max_depth: int


class StepSize(NamedTuple):
    """The state of dual averaging (Nesterov, 2009), on the log of the step."""

    centre: float
    current: float
    average: float
    shortfall: float
    updates: int


class ChainState(NamedTuple):
    key: Key
    iteration: int  # negative until the chain has a starting point
    point: PhasePoint
    step: StepSize
    metric: Metric
    window: Array  # the positions and gradients since the metric last changed


def _restarted(centre: float) -> StepSize:
    return StepSize(centre, centre, centre, np.float64(0), 0)


def new_chain(key: Key, start: Array) -> ChainState:
    """A chain that has not started. Its fields have the types that ``advance`` returns, so that it is traced only
    once."""
    point, step = PhasePoint(start, np.float64(UNKNOWN), np.zeros(len(start))), np.float64(np.log(len(start)) / -4)
    window = np.zeros((2, WINDOW, len(start)))
    return ChainState(key, -START_ATTEMPTS, point, _restarted(step), unit_metric(len(start)), window)


def _tuned(step: StepSize, shortfall: float) -> StepSize:
    """One update of dual averaging. ``shortfall`` is the target acceptance rate minus the observed one."""
    count = step.updates + 1
    mean = step.shortfall + (shortfall - step.shortfall) / (count + 10)
    current = step.centre - np.sqrt(count) * mean / 0.1
    return StepSize(step.centre, current, step.average + (current - step.average) * count**-0.75, mean, count)


def _window(iteration: int, warmup: int) -> tuple[int, int]:
    """The first and the end iteration of the adaptation window that holds ``iteration``. Each window is twice as long
    as the one before, and the last leaves 15% of the warm-up for the step size to settle."""
    end = warmup * 17 // 20
    while end // 2 > iteration and end // 2 >= SHORTEST_WINDOW:
        end //= 2
    return end // 2 if end // 2 >= SHORTEST_WINDOW else 0, end


def advance(
    density: Density, chain: ChainState, tuning: Tuning, count: int, capacity: int
) -> tuple[ChainState, Array, Array]:
    """Run ``count`` more iterations of a chain.

    The result is the chain, and two buffers of ``capacity`` rows whose first rows hold the positions and the
    statistics.

    A chain starts at a random point near the given one, at which the log density is not much lower. Candidates are
    evaluated by transitions that take one step of length zero, so that the density is compiled only once.
    """
    key, iteration, point, step, metric, window = chain
    size, first = len(point.position), max(iteration, 0)
    positions, statistics = np.zeros((capacity, size)), np.zeros((capacity, len(Statistics._fields)))
    momenta, window = np.zeros((MAX_DEPTH + 1, 3, size)), window.copy()

    while iteration < first + count:
        own, start, depth = random.fold_in(key, iteration), point, tuning.max_depth
        length: float = np.exp(step.current if iteration < tuning.warmup else step.average)
        if iteration < tuning.warmup // 40:  # long trajectories are wasted until there is a metric
            depth = min(depth, 4)
        if iteration < 0:
            reach = 0.0 if iteration == -START_ATTEMPTS else 0.5 ** (iteration + START_ATTEMPTS - 1)
            trial = point.position + reach * (2 * random.uniform(random.fold_in(key, -START_ATTEMPTS - 1), (size,)) - 1)
            start, length, depth = PhasePoint(trial, np.float64(UNKNOWN), np.zeros(size)), 0.0, 1
        new, found = transition(density, metric, start, own, length, depth, momenta)

        if iteration == -START_ATTEMPTS:
            point = new
            if found.diverging:
                break
        elif iteration < 0:
            # The drop of a normal density at two standard deviations.
            if new.log_density > point.log_density - 2 * size:
                point, iteration = new, -1
        else:
            point = new
            positions[iteration - first], statistics[iteration - first] = new.position, np.array(found, float)

        if 0 <= iteration < tuning.warmup:
            step = _tuned(step, tuning.target_accept - found.acceptance_rate)
            begin, end = _window(iteration, tuning.warmup)
            if iteration < end:
                row = (iteration - begin) * WINDOW // max(end - begin, WINDOW)
                window[0, row], window[1, row] = new.position, new.gradient
            if iteration + 1 == end and end >= SHORTEST_WINDOW:
                has_moved = np.any(window[0, 0] != new.position)
                metric = estimated(metric, window[0], window[1], min(end - begin, WINDOW))
                step = _restarted(np.log(size) / -4 if has_moved else step.current)
        iteration += 1

    return ChainState(key, iteration, point, step, metric, window), positions, statistics
