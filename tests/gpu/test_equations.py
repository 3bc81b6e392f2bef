"""Differential equations give on the device what they give on the host."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import ode, sde
from flatgrad.ad.compiler.kernels.program import LoopStep, walk

STIFF = {"solver": ode.Rodas4()}


def switched(p):
    def f(t, u, p):
        return {"a": np.where(u["a"] < 1, p[0], p[1])}

    return ode.solve(f, {"a": 0.5}, (0, 2), p, solver=ode.Dop853(), dense=16)(np.array([0.2, 1.7]))["a"].sum()


def constrained(p):
    return ode.solve(lambda t, u, p: [-u[1], u[1] - p[0] * u[0]], p, (0, 1), p, mass=[1, 0], **STIFF).u_end.sum()


def banded(p):
    def f(t, u, p):
        return p[0] * (np.roll(u, 1) - u) - p[1] * u * u

    return ode.solve(f, np.linspace(0, 1, 64), (0, 0.2), p, **STIFF).u_end.sum()


def wide(p, **options):
    def f(t, u, p):
        return p[0] * (np.roll(u, 1) - u) - p[1] * np.sin(t) * u * u

    return np.sum(ode.solve(f, np.linspace(0, 1, 4200), (0, 0.5), p, saveat=[0.2, 0.5], **options).u ** 2)


def wide_with_an_event(p):
    return wide(p, callbacks=[ode.ContinuousCallback(lambda t, u, p: u[-9] - 0.99, lambda t, u, p: u / 2)])


def wide_backwards(p):
    return wide(p, adjoint=ode.InterpolatingAdjoint())


def at_rest(p):
    return ode.steady_state(lambda t, u, p: p - u**3, np.ones(2), p).sum()


def noisy(p):
    def end(key):
        return sde.solve(lambda t, u, p: -p[0] * u, lambda t, u, p: p[1] * u, p, (0, 1), p, key=key, dt=0.25).u_end

    return fg.vmap(end)(fg.random.split(fg.random.key(0), 3)).sum()


def plain(f):
    return f


def case(f, transform):
    is_quick = (f, transform) in [(switched, fg.jit), (noisy, fg.jit), (at_rest, plain)]
    return pytest.param(f, transform, marks=[] if is_quick else [pytest.mark.slow])


CASES = [case(f, t) for f in (switched, constrained, banded, at_rest, noisy) for t in (plain, fg.jit)]


@pytest.mark.cuda
def test_a_wide_solve_has_no_loop_over_its_stages(compiled_for_gpu):
    steps = compiled_for_gpu(wide, np.ones(2)).program.body.steps
    (loop,) = (step for step in steps if isinstance(step, LoopStep))
    assert not any(isinstance(step, LoopStep) and step.most == len(ode.Tsit5.c) for step in walk(loop.body.steps))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("f", "transform"), CASES + [case(f, fg.jit) for f in (wide, wide_with_an_event, wide_backwards)]
)
def test_values_and_gradients(cupy, f, transform):
    both, p = fg.value_and_grad(f), np.array([1.5, 0.25])
    found = transform(both)(fg.to_gpu(p))
    assert isinstance(found[1], cupy.ndarray)
    np.testing.assert_allclose(np.hstack(fg.to_cpu(found)), np.hstack(both(p)), rtol=1e-6)
