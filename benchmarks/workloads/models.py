"""The value and gradient of one of ``programs``. Each call waits for both, and reads the value back."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import programs

TOLERANCES = {"rtol": 1e-5, "atol": 1e-6}


class Library(NamedTuple):
    """What flatgrad and JAX spell differently."""

    xp: ModuleType
    random: ModuleType
    key: Callable
    fori_loop: Callable
    scan: Callable
    vmap: Callable
    add_at: Callable
    convolve: Callable  # 3 by 3, to the same size, with the channels last
    solve_triangular: Callable
    solve: Callable  # the state of an ODE at time 1


def flatgrad_library():

    import flatgrad as fg

    def add_at(array, index, change):
        array[index] += change
        return array

    def convolve(x, layer):
        return fg.layers.Conv(*layer["weight"].shape[2:], (3, 3), padding=1)(x, layer, {})[0]

    def solve(f, start, params):
        return fg.ode.solve(f, start, (0, 1), params, **TOLERANCES).u_end

    loops = fg.fori_loop, fg.scan, fg.vmap
    return Library(np, fg.random, fg.random.key, *loops, add_at, convolve, fg.linalg.solve_triangular, solve)


def jax_library():
    import jax

    def add_at(array, index, change):
        return array.at[index].add(change)

    def convolve(x, layer):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, layer["weight"], (1, 1), "SAME", None, None, layout) + layer["bias"]

    def solve(f, start, params):
        """With a checkpoint per step, the adjoint computes nothing twice."""
        import diffrax

        options = {
            "stepsize_controller": diffrax.PIDController(**TOLERANCES),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=16),
            "max_steps": 16,
        }
        return diffrax.diffeqsolve(diffrax.ODETerm(f), diffrax.Tsit5(), 0, 1, None, start, params, **options).ys[0]

    loops, triangular = (jax.lax.fori_loop, jax.lax.scan, jax.vmap), jax.scipy.linalg.solve_triangular
    return Library(jax.numpy, jax.random, jax.random.PRNGKey, *loops, add_at, convolve, triangular, solve)


def _leaves(tree):
    """In one order for both libraries."""
    branches = [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in _leaves(branch)] if isinstance(branches, list) else [tree]


def with_flatgrad(program, gpu=False, **sizes):
    import flatgrad as fg

    loss, *arguments = getattr(programs, program)(flatgrad_library(), **sizes)
    both, arguments = fg.jit(fg.value_and_grad(loss)), fg.to_gpu(arguments) if gpu else arguments

    def call():
        value, grads = both(*arguments)
        return [float(value), *_leaves(grads)]

    return call


def with_jax(program, gpu=False, **sizes):
    import jax

    jax.config.update("jax_enable_x64", program == "gaussian_process")
    loss, *arguments = getattr(programs, program)(jax_library(), **sizes)
    both, arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put(arguments)

    def call():
        value, grads = jax.block_until_ready(both(*arguments))
        return [float(value), *_leaves(grads)]

    return call
