"""Whole jobs against values worked by hand or by the CPU. test_compiled.py has more of the loop and the neural ODE, and
the complex gradient."""

import functools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import sparse

both_ways = pytest.mark.parametrize(
    "transform", [pytest.param(lambda f: f, marks=pytest.mark.slow), fg.jit], ids=["plain", "compiled"]
)


@both_ways
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_jacobian_through_a_flat_vector(cupy, transform, mode):
    a, b = fg.to_gpu((np.array([[1.0, 2], [3, 4]]), np.array([5.0, 6])))
    flat, restructure = fg.destructure({"a": a, "b": 2.0}, order="F")
    assert flat.get().tolist() == [1, 3, 2, 4]
    found = transform(fg.jacobian(lambda v: restructure(v)["a"][0], mode=mode))(flat)
    assert found.get().tolist() == [[1, 0, 0, 0], [0, 0, 1, 0]]
    flat, restructure = fg.destructure({"a": a, "b": b}, order="F")
    found = transform(fg.jacobian(lambda v: restructure(v)["a"][0] ** restructure(v)["b"][0], mode=mode))(flat)
    np.testing.assert_allclose(found.get(), [[5, 0, 0, 0, 0, 0], [0, 0, 80, 0, 22.1807098, 0]])


def test_a_loop_of_run_time_length(cupy):
    def f(x, k):
        return fg.fori_loop(0, k, lambda i, x: np.where(x.sum() > 1, x, x + 1), x, fg.Periodic(3)).sum()

    both = fg.jit(fg.value_and_grad(f))
    for k in (10, 4):
        assert np.hstack(fg.to_cpu(both(fg.to_gpu(np.array([1.0, 2, 3])), k))).tolist() == [6, 1, 1, 1]
    assert both.compilations == 1


@pytest.mark.slow
def test_training_a_neural_ode_with_an_event(cupy, monkeypatch):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["neural_ode.py", *flags])
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "neural_ode.py"), run_name="__main__")

    fit = functools.partial(fg.fit, progress=False)
    monkeypatch.setattr(fg, "fit", lambda *args, **options: fit(*args, **options | {"epochs": 4}))
    there, here = run("--gpu"), run()
    assert isinstance(there["best"], cupy.ndarray) and there["best"].shape == (366, 4)
    np.testing.assert_allclose(there["run"].history["loss"], here["run"].history["loss"], rtol=1e-3)
    assert there["run"].history["loss"][-1] < there["run"].history["loss"][0]


@both_ways
def test_sparse_matrices_that_are_built_from_the_variables(cupy, transform):
    add, b, places = fg.custom_vjp(lambda A, B: A + B), np.array([1.0, 2, 3]), ([0, 0, 1, 2], [0, 2, 1, 2])
    add.defvjp(lambda A, B: (A + B, None), lambda _, g: (g, g))

    def values(x):
        A = sparse.csc_array(([2 * x[1] ** 3, 1 - x[0], 2 + x[2], -1], places))
        B = sparse.csc_array(([2 * x[1], 1 - x[0], 2 + x[2], -1], places))
        return np.stack([*(C[0, 0] + C[1, 1] for C in (A + B, add(A, B), A @ B, 2 * A)), b @ A @ b])

    f = transform(lambda x: (fg.vjp(values, x)[0], fg.jacobian(values, mode="reverse")(x)))
    found = np.column_stack([own.get() for own in f(fg.to_gpu(np.array([0.5, 2, 3])))])
    np.testing.assert_allclose(found, [[30, 0, 26, 2]] * 2 + [[89, 0, 128, 10], [42, 0, 48, 2], [28.5, -3, 24, 4]])
