"""The No-U-Turn Sampler (Hoffman and Gelman, 2014), with multinomial sampling (Betancourt, 2017).

A trajectory doubles, forwards or backwards in time, until a part of it turns back on itself. Momenta are in the
coordinates in which the metric is the identity.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.libraries import trace_as_users_code
from flatgrad.ad.core.types import Array, Key
from flatgrad.ad.numpy import random
from flatgrad.sampling.metric import Metric, apply_low_rank

trace_as_users_code(__name__)

Density = Callable[[Array], tuple[float, Array]]  # gives the log density and its gradient
DIVERGENCE = 1000.0  # the energy error at which a trajectory counts as divergent


class PhasePoint(NamedTuple):
    position: Array
    log_density: float
    gradient: Array


class Statistics(NamedTuple):
    """The statistics of one transition, under ArviZ's names."""

    acceptance_rate: float
    diverging: bool
    energy: float
    lp: float
    n_steps: int
    step_size: float
    tree_depth: int


def _is_u_turn(first: Array, last: Array, total: Array) -> bool:
    """The U-turn criterion for a subtrajectory, from the momenta at its two ends and the sum of all its momenta."""
    return (np.dot(first, total) <= 0) | (np.dot(last, total) <= 0)


def transition(
    density: Density, metric: Metric, start: PhasePoint, key: Key, step: float, max_depth: int, momenta: Array
) -> tuple[PhasePoint, Statistics]:
    """One NUTS transition. ``momenta`` is scratch space of shape ``(max_depth + 1, 3, size)``.

    The tree is built without recursion, by counting its points in binary. For each 1 bit of the count, ``momenta``
    holds the first momentum, the last and the sum of a finished subtree, and a carry merges two subtrees. The highest
    bit stands for the whole trajectory.
    """
    momentum = random.normal(random.fold_in(key, 0), start.position.shape)
    position, force = start.position, apply_low_rank(metric, metric.scale * start.gradient)
    other_position, other_momentum, other_force = position, momentum, force
    momenta[0, 0], momenta[0, 1], momenta[0, 2] = momentum, momentum, momentum
    energy = start_energy = momentum @ momentum / 2 - start.log_density
    chosen, chosen_energy, log_weight = start, energy, 0.0
    depth, steps, acceptance, time, diverged, turned = 0, 0, 0.0, step, False, False

    while depth < max_depth and not (diverged or turned):
        coins = random.uniform(random.fold_in(key, ~depth), (2,))
        if coins[0] < 0.5:  # go on from the other end
            position, other_position = other_position, position
            momentum, other_momentum = other_momentum, momentum
            force, other_force = other_force, force
            momenta[depth, 0], momenta[depth, 1] = other_momentum, momentum
            time = -time
        candidate, candidate_energy, new_weight, is_valid = chosen, energy, -np.inf, True

        while is_valid and steps + 1 < 2 << depth:
            steps += 1
            momentum = momentum + time / 2 * force
            position = position + time * metric.scale * apply_low_rank(metric, momentum)
            log_density, gradient = density(position)
            force = apply_low_rank(metric, metric.scale * gradient)
            momentum = momentum + time / 2 * force
            energy = momentum @ momentum / 2 - log_density
            if not (np.isfinite(energy) and energy - start_energy < DIVERGENCE):
                diverged, is_valid = True, False
                break

            acceptance += np.exp(np.minimum(start_energy - energy, 0.0))
            new_weight = np.logaddexp(new_weight, start_energy - energy)
            if random.uniform(random.fold_in(key, steps)) < np.exp(start_energy - energy - new_weight):
                candidate, candidate_energy = PhasePoint(position, log_density, gradient), energy

            first, total, level = momentum.copy(), momentum.copy(), 0
            while steps >> level & 1 and not turned:
                before_first, before_last, before_total = momenta[level]
                # Two extra checks across the joint catch a U-turn that falls between the halves.
                turned = _is_u_turn(before_first, first, before_total + first)
                turned |= _is_u_turn(before_last, momentum, before_last + total)
                first, total = before_first.copy(), before_total + total
                turned |= _is_u_turn(first, momentum, total)
                level += 1
            momenta[level, 0], momenta[level, 1], momenta[level, 2] = first, momentum, total
            is_valid = not turned or level > depth

        if is_valid:
            if coins[1] < np.exp(np.minimum(new_weight - log_weight, 0.0)):  # biased progressive sampling
                chosen, chosen_energy = candidate, candidate_energy
            log_weight = np.logaddexp(log_weight, new_weight)
            depth += 1

    return chosen, Statistics(acceptance / steps, diverged, chosen_energy, chosen.log_density, steps, step, depth)
