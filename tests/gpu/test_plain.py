"""The transforms on CuPy arrays without jit, and moving between devices."""

import subprocess
import sys

import numpy as np
import pytest
from oracles import assert_same, with_gradient
from primitives import CASES
from programs import W, X

import flatgrad as fg
from flatgrad import ode


def edited(x, w):
    y = np.zeros_like(x)
    y[1:] = np.sin(w @ x)[[2, 2]] * np.arange(2)
    return y * x


@fg.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (2 * g,))


def test_every_transform(cupy):
    def f(x, w):
        def total(x):
            return np.sum(doubled(edited(x, w)))

        looped = fg.grad(lambda x: fg.fori_loop(0, 2, lambda i, y: y * x, x, fg.Periodic(2)).sum())(x)
        unused = fg.grad(lambda x, w: x.sum(), (0, 1))(x, w)
        return fg.hessian(total)(x), fg.jvp(edited, (x, w), (x, w)), fg.vmap(edited, (0, None))(w, w), looped, unused

    found = f(*fg.to_gpu((X, W)))
    assert all(isinstance(leaf, cupy.ndarray) for leaf in fg.tree.leaves(found))
    assert_same(fg.to_cpu(found), f(X, W))


def test_a_solve(cupy):
    solution = ode.solve(lambda t, u, p: -p * u, fg.to_gpu(X), (0, 0.2), 1.0, solver=ode.RK4(), dt0=0.1)
    np.testing.assert_allclose(solution.u_end.get(), X * np.exp(-0.2), rtol=1e-6)


@pytest.mark.cuda
def test_a_gradient_copies_nothing_to_the_host(simulated):
    fg.grad(lambda x, w: edited(x, w).sum())(*fg.to_gpu((X, W)))
    assert simulated.counts["reads"] == 0


@pytest.mark.parametrize("index", [[2, 0, 2], (..., [1, 1]), ([0, 2], [1, 1]), (1, [0, 0]), W > 0.2])
def test_the_gradient_of_a_gather(cupy, index):
    f = fg.grad(lambda x: np.sum(x[index] ** 2) + np.sum(x[x > 0.2] ** 2))
    assert_same(f(fg.to_gpu(W)).get(), f(W))


def test_moving_keeps_ties_and_other_leaves(cupy):
    moved = fg.to_gpu({"a": W.T, "b": (X, "name", 2.0), "c": X.astype(">f4"), "tied": X})
    assert moved["tied"] is moved["b"][0] and moved["b"][1:] == ("name", 2.0)
    back = fg.to_cpu(moved)
    assert back["tied"] is back["b"][0]
    assert_same([back["a"], back["c"]], [W.T, X.astype("f4")])


@pytest.mark.parametrize("transform", [fg.jit, fg.grad, fg.vmap, fg.jacobian])
def test_mixing_devices_names_the_leaf(cupy, transform):
    with pytest.raises(TypeError, match=r"args\[0\].bias is on the host"):
        transform(lambda p: np.sum(p["weight"] + p["bias"]))({"weight": fg.to_gpu(X), "bias": X})


def test_cupys_own_ufuncs_reach_a_traced_array():
    cupy = pytest.importorskip("cupy")
    assert_same(fg.grad(lambda x: cupy.sin(x).sum())(X), np.cos(X))


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("sys.modules['cupy'] = None", "not installed"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no device|not installed"),
    ],
)
def test_without_a_device_to_gpu_says_what_to_install(setup, cause):
    script = f"import os, sys; {setup}; import flatgrad as fg; fg.grad(abs)(1.0); fg.to_gpu([])"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "pip install 'flatgrad[gpu]'" in error and any(part in error for part in cause.split("|"))


def test_host_scalars_stay_on_the_host_after_a_call_on_the_gpu(cupy):
    f = fg.jit(np.negative)
    assert [type(f(x)) for x in (fg.to_gpu(np.array(2.0)), np.float64(2))] == [cupy.ndarray, np.float64]


def layered(x, w, i):
    y = np.concatenate([np.tanh(x @ w), x.T.T[:, ::-1] + x.max(0)], 1)[i]
    return np.sum(np.where(y > 0, y, 0.1 * y)[1:] ** 2)


def test_another_shape_compiles_nothing(cupy):
    f, rng = fg.value_and_grad(layered, (0, 1)), np.random.default_rng(0)
    for n in (3, 4):
        args = rng.normal(size=(n + 2, n)), rng.normal(size=(n, n)), rng.integers(n, size=7 * n)
        getattr(cupy, "counts", {}).clear()
        assert_same(fg.to_cpu(f(*fg.to_gpu(args))), f(*args))
    assert not getattr(cupy, "counts", {}).get("modules")


@pytest.mark.gpu
@pytest.mark.parametrize("cupy", ["device"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_each_primitive(cupy, name):
    f, *args = CASES[name]
    g = with_gradient(f, args)
    assert_same(fg.to_cpu(g(*fg.to_gpu(args))), g(*args))
