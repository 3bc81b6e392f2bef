"""The bridges against each library's own gradient check, and against the same function written in that library."""

import argparse
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import ode
from flatgrad.interop import to_jax, to_torch

oracle, slow = pytest.mark.oracle, pytest.mark.slow
X, W = np.random.default_rng(0).normal(size=(2, 3))
BATCH = np.random.default_rng(1).normal(size=(3, 4))


def simulation(p, x, steps=3):
    """A loop, a branch, a write to an argument, and results of several kinds."""
    for _ in range(steps):
        x[0] = np.sin(x[1] * p["w"][0])
        if np.sum(x) > 0:
            x = x * p["k"]
        x = x + 0.1 * np.tanh(p["w"])
    return {"state": x, "energy": np.sum(x**2), "largest": np.argmax(x)}


def floats(bridged):
    def f(w, k, x):
        result = bridged({"w": w, "k": k}, x, steps=2)
        return result["state"], result["energy"]

    return f


def smooth(xp):
    return lambda x, w: xp.sum(xp.sin(x * w) * xp.exp(x))


def spiral(z, r):
    return np.exp(z) * np.conj(z) * r, np.abs(z) ** 2


def decayed(k):
    return ode.solve(lambda t, y, k: -k * y, np.ones(2), (0.0, 1.0), k, rtol=1e-10, atol=1e-12).u[-1]


@fg.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


@pytest.fixture
def jax():
    import jax

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def torch():
    import torch

    return torch


def leaves(torch, *arrays):
    return tuple(torch.tensor(np.asarray(x), requires_grad=True) for x in arrays)


def close(found, expected):
    for a, b in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
        a, b = (np.asarray(x.detach() if hasattr(x, "detach") else x) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-12, strict=True)


def test_neither_library_is_imported_until_a_bridge_is_made():
    code = "import sys, flatgrad.interop; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@oracle
def test_gradcheck(torch):
    f, point = floats(to_torch(simulation)), leaves(torch, W, 0.9, X)
    assert torch.autograd.gradcheck(f, point, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, point, check_fwd_over_rev=True)
    assert torch.autograd.gradcheck(torch.vmap(f, (None, None, 1)), leaves(torch, W, 0.9, BATCH))
    assert torch.autograd.gradcheck(to_torch(spiral), leaves(torch, X + 1j * W, 2.0), check_forward_ad=True)
    close(point[2], X)


@oracle
@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_gradcheck_under_torch_compile(torch, backend):
    f = floats(to_torch(simulation))
    whole = torch.compile(lambda w, k, x: f(w.cos(), k, 2 * x)[0].sin(), fullgraph=True, backend=backend)
    assert torch.autograd.gradcheck(whole, leaves(torch, W, 0.9, X))
    assert torch.autograd.gradcheck(whole, leaves(torch, BATCH[0], 0.9, BATCH[1]))  # another shape
    batched = torch.compile(torch.vmap(f, (None, None, 1)), fullgraph=True, backend=backend)
    assert torch.autograd.gradcheck(batched, leaves(torch, W, 0.9, BATCH))
    scaled = to_torch(lambda x, k, n: k * x[:n])
    compiled = torch.compile(lambda x, k, n: scaled(x, k, n), fullgraph=True, backend=backend)
    for k, n in [(1.5, 1), (2.5, 2), (3.5, 3)]:
        close(compiled(torch.tensor(X), k, n), k * X[:n])


@oracle
@slow
def test_a_compiled_graph_keeps_its_function_alive_until_it_is_dropped(torch):
    def f(x):
        return np.sum(x**3)

    (x,), reference = leaves(torch, X), weakref.ref(f)
    y = torch.compile(to_torch(f), fullgraph=True, backend="aot_eager")(x)
    del f
    gc.collect()
    y.backward()
    close(x.grad, 3 * X**2)
    del y
    torch.compiler.reset()
    gc.collect()
    assert reference() is None


@oracle
def test_shape_inference_retains_nothing(torch):
    f, table = to_torch(lambda x, box: box.scale * x), np.ones(3)
    reference = weakref.ref(table)
    assert f(torch.ones(3, device="meta"), argparse.Namespace(scale=table)).shape == (3,)
    del table
    gc.collect()
    assert reference() is None


@oracle
def test_a_graph_that_outlives_its_function_says_so(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    bridges, x = [to_torch(np.sin)], torch.tensor(X)
    graph = make_fx(lambda x: bridges[0](x))(x)
    gc.collect()
    close(graph(x), np.sin(X))
    bridges.clear()
    gc.collect()
    with pytest.raises(RuntimeError, match="keep a reference to the result of to_torch"):
        graph(x)


@oracle
@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_the_transforms_of_torch_nest(torch, inner, outer):
    def hessians(f):
        second = getattr(torch.func, outer)(getattr(torch.func, inner)(f), (0, 1))
        return torch.vmap(second, (1, None))(torch.tensor(BATCH), torch.tensor(W))

    close(hessians(to_torch(smooth(np))), hessians(smooth(torch)))


@oracle
@pytest.mark.parametrize("way", ["plain", *(pytest.param(way, marks=slow) for way in ("jit", "vmap", "jit of vmap"))])
def test_check_grads(jax, way):
    from jax.test_util import check_grads

    bridged = floats(to_jax(simulation))

    def f(*args):
        return bridged(*map(jax.numpy.asarray, args))  # check_grads passes NumPy's arrays

    f = jax.vmap(f, (None, None, 1)) if "vmap" in way else f
    check_grads(jax.jit(f) if "jit" in way else f, (W, np.array(0.9), BATCH if "vmap" in way else X), order=2)


@oracle
@slow
def test_the_transforms_of_jax_nest(jax):
    def transformed(f):
        def scanned(x):
            return jax.lax.scan(lambda total, w: (total + jax.checkpoint(f)(x, w), None), 0.0, BATCH.T)[0]

        def of_tangents(x):
            return jax.vmap(lambda w: jax.jvp(f, (x, x), (w, x))[1])(BATCH.T).sum()

        linear = jax.vmap(jax.linearize(f, X, W)[1])
        return (
            jax.jit(jax.vmap(jax.hessian(f), (1, None)))(BATCH, jax.numpy.array(W)),
            jax.grad(scanned)(X),
            jax.grad(of_tangents)(X),
            jax.linear_transpose(linear, BATCH.T, BATCH.T)(np.ones(4)),
        )

    close(transformed(to_jax(smooth(np))), transformed(smooth(jax.numpy)))


@oracle
def test_complex_numbers_follow_the_convention_of_jax(jax):
    from jax.test_util import check_grads

    check_grads(jax.jit(to_jax(spiral)), (X + 1j * W, 2.0), order=1)


@oracle
def test_jax_without_64_bits_gets_32(jax):
    jax.config.update("jax_enable_x64", False)
    f = to_jax(lambda x: (np.sum(x * W), np.argmax(x)))
    (value, place), slope = jax.jit(jax.value_and_grad(f, has_aux=True))(jax.numpy.array(X))
    assert (value.dtype, place.dtype, int(place)) == (np.float32, np.int32, np.argmax(X))
    close(slope, W.astype(np.float32))


class Torch:
    def __init__(self, torch):
        self.bridge, self.array, self.grad, self.compile = to_torch, torch.tensor, torch.func.grad, lambda f: f


class Jax:
    def __init__(self, jax):
        self.bridge, self.array, self.grad, self.compile = to_jax, jax.numpy.array, jax.grad, jax.jit


@pytest.fixture(params=[Torch, Jax])
def library(request):
    return request.param(request.getfixturevalue(request.param.__name__.lower()))


@oracle
def test_a_rule_for_reverse_mode_is_enough(library):
    f = library.bridge(cube)
    close(library.compile(library.grad(lambda x: f(x).sum()))(library.array(X)), 3 * X**2)


@oracle
@slow
def test_an_ode(library):
    f = library.bridge(decayed)
    close(library.compile(library.grad(lambda k: f(k).sum()))(library.array(W[:2])), -np.exp(-W[:2]))


@oracle
def test_component_arrays_aliases_and_strides(library):
    p = fg.ComponentArray(a=np.zeros(2), b=0.0)
    f = library.bridge(lambda v, same, other: p.like(v) * same + other)
    x = library.array(BATCH)[:, 1]
    close(f(x, x, p + 1), {"a": BATCH[:2, 1] ** 2 + 1, "b": BATCH[2, 1] ** 2 + 1})
    close(library.grad(lambda x: f(x, x, p)["a"].sum())(x), 2 * BATCH[:, 1] * [1, 1, 0])


@oracle
def test_results_share_no_memory(torch):
    table, x = np.ones(3), torch.zeros(3)
    for y in to_torch(lambda x: (x, x[::-1], table, table))(x):
        y += 1
        assert y.max() <= 2
    assert not x.any() and np.all(table == 1)


@oracle
def test_no_tensor_silently_misses_its_gradient(torch):
    x, outer = leaves(torch, X, W)
    with pytest.raises(TypeError, match="reads a tensor that requires a gradient"):
        to_torch(lambda x: np.sum(x * np.asarray(outer)))(x)
    with pytest.raises(TypeError, match="reads a tensor that requires a gradient"):
        to_torch(lambda x, box: np.sum(x * np.asarray(box.w)))(x, argparse.Namespace(w=outer))
    p = torch.nn.ParameterDict({"w": outer})
    to_torch(lambda x, p: np.sum(x * p["w"]))(x, p).backward()
    close(p["w"].grad, X)


@oracle
def test_bfloat16(torch):
    x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    y = to_torch(lambda x: x * x)(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == torch.bfloat16 and (y.tolist(), x.grad.tolist()) == ([1, 4], [2, 4])


@oracle
def test_a_function_that_cannot_be_compiled_runs_uncompiled(library, tmp_path):
    def logged(x):
        (tmp_path / "log").write_text("called")
        return np.sum(x**2)

    with pytest.warns(fg.FallbackWarning):
        close(library.compile(library.grad(library.bridge(logged)))(library.array(X)), 2 * X)


@oracle
def test_what_would_make_a_wrong_derivative_is_an_error(library):
    def late(x):
        total = 0
        for rate in (1.0, 2.0):
            total = total + library.bridge(lambda x: np.sum(rate * x))(x)  # noqa: B023
        return total

    def passed(x):
        return sum(library.bridge(lambda x, rate: np.sum(rate * x))(x, rate) for rate in (1.0, 2.0))

    with pytest.raises(ValueError, match="reads rate, which has changed"):
        library.grad(late)(library.array(X))
    close(library.grad(passed)(library.array(X)), np.full(3, 3.0))
    rng = np.random.default_rng(0)
    with pytest.raises(fg.TraceError, match="deterministic"):
        library.bridge(lambda x: x * rng.normal())(library.array(X))


@oracle
def test_bad_input_is_named(library):
    with pytest.raises(TypeError, match="takes a function, not a float"):
        library.bridge(1.0)
    with pytest.raises(TypeError, match=r"result\.name: expected a number or a dense array, found str"):
        library.compile(library.bridge(lambda x: {"x": x, "name": "a"}))(library.array(X))


@oracle
def test_a_shape_that_depends_on_values_is_an_error_only_under_jit(jax):
    f, x = to_jax(lambda x: {"kept": x[x > 0]}), jax.numpy.array([1.0, -1.0, 2.0])
    close(jax.grad(lambda x: f(x)["kept"].sum())(x), np.array([1.0, 0, 1]))
    with pytest.raises(Exception, match=r"result\.kept: expected .*3.*found .*2"):
        jax.block_until_ready(jax.jit(f)(x))
