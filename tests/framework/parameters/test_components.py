import array
import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from oracles import assert_same, check_everything

import flatgrad as fg
from flatgrad import ComponentArray, tree

plain_and_compiled = pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])


def example():
    return ComponentArray(k=0.5, layer={"w": np.arange(1.0, 7.0).reshape(2, 3), "b": np.array([7.0, 8.0, 9.0])})


def test_names_are_views():
    p = example()
    assert p.data.tolist() == [0.5, *range(1, 10)]
    assert np.shares_memory(p.layer.w, p.data) and p["layer"]["w"].shape == (2, 3)
    assert (p.k, p.axes.index("layer", "b"), list(p.keys()), "k" in p) == (0.5, slice(7, 10), ["k", "layer"], True)
    assert p.labels()[:3] == ["k", "layer.w[0,0]", "layer.w[0,1]"]
    assert_same(ComponentArray(p.to_tree()), p)
    assert ComponentArray(p.to_tree()).axes is p.axes


@plain_and_compiled
def test_writes_go_through(run):
    def edit(p):
        p = p.copy()
        old, w = p.k, p.layer.w
        p.k += 1
        p.layer = {"b": [1, 2, 3], "w": 2.0}
        w[1] *= old
        p["layer"]["b"][:2] = p.k
        p.layer *= 2
        p[1:3] = 0
        return p

    assert run(edit)(example()).data.tolist() == [1.5, 0, 0, 4, 2, 2, 2, 3, 3, 6]


@plain_and_compiled
def test_arithmetic_keeps_names_and_reductions_drop_them(run):
    def results(p, x):
        named = [1 - p, x * p, p / p, np.float64(2) * p, -(abs(p) ** 2), np.exp(p), np.maximum(x, p), p > 2, p[:]]
        named += [np.zeros_like(p), np.where(p > 2, p, x), np.clip(p, 1, 2), np.stack([p, p]).sum(axis=0), p.conj()]
        return named, [p @ p, x @ p, np.sum(p), p.mean(), p[2:], p[0], np.concatenate([p, x]), np.zeros(10, like=p)]

    p, x = example(), np.linspace(1, 2, 10)
    named, bare = run(results)(p, x)
    assert_same((named, bare), results(p.data, x))
    assert all(r.axes is p.axes for r in named)
    assert not any(isinstance(r, ComponentArray) for r in bare)


def test_out_writes_into_the_vector():
    p = example()
    assert np.multiply(p, 2, out=p) is p and p.k == 1


def test_under_every_transform():
    def f(p, x):
        du = ComponentArray(y=np.tanh(x @ p.layer.w / 9 + p.layer.b / 9), pair=[p.k, x[0]], still=0)
        du.still = du.y[0] * p.k
        return du * 2, p.like(np.sin(p.data)).to_tree()

    check_everything(f, example(), np.array([0.3, -0.2]))


@plain_and_compiled
def test_ties(run):
    def f(t):
        p = ComponentArray(t)
        return p, fg.grad(lambda p: (p.a**2).sum() + 5 * p.b.sum())(p)

    w = np.array([1.0, 2.0])
    p, g = run(f)({"a": w, "u": np.array([9.0]), "b": w})
    assert (p.data.tolist(), g.data.tolist()) == ([1, 2, 9], [7, 9, 0])
    back = p.to_tree()
    assert back["a"] is back["b"]


@plain_and_compiled
def test_a_component_that_a_tie_scatters(run):
    def f(p):
        p = p.copy()
        p.decoder.w[0] = 5
        p.decoder *= 2
        p.decoder.inner.b += 1
        return p, tree.map(np.add, p.decoder, p.decoder * 1), fg.grad(lambda p: np.sum(p.decoder**2))(p)

    w = np.array([1.0, 2.0])
    p, twice, g = run(f)(ComponentArray(encoder={"w": w, "b": 3.0}, decoder={"w": w, "inner": {"b": 4.0}}))
    assert (p.data.tolist(), twice.data.tolist(), g.data.tolist()) == ([10, 4, 3, 9], [20, 8, 18], [20, 8, 0, 18])
    with pytest.raises(ValueError, match="read-only"):
        p.decoder[:] = 0


def test_dtypes_and_constants():
    p = ComponentArray(w=np.float32([1]), n=np.array([16777217]), x=2, y=[0.5, 1], name="tanh", on=True, no=None)
    assert_same(p.data, np.float32([1, 2, 0.5, 1]))
    back = fg.jit(lambda p: p * 1)(p).to_tree()
    assert_same(back["n"], np.array([16777217]))
    assert (back["name"], back["on"], back["no"]) == ("tanh", True, None)
    assert ComponentArray(S=990, I=10).dtype == np.float64
    assert ComponentArray(a=np.float32([1]), b=np.float64([1])).dtype == np.float64
    assert ComponentArray(a=np.float32([1]), b=1j).dtype == np.complex64
    assert ComponentArray(a=1.0, n=np.arange(2)).axes is not ComponentArray(a=1.0, n=np.arange(1, 3)).axes


@plain_and_compiled
def test_batches(run):
    def f(p, scales):
        return fg.vmap(lambda s: p * s)(scales), fg.scan(lambda p, _: (p * 2, p), p, length=3)[1]

    p = example()
    batch, history = run(f)(p, np.array([1.0, 2.0, 4.0]))
    assert_same(batch, history)
    assert batch.k.tolist() == [0.5, 1, 2] and batch.layer.w.shape == (3, 2, 3)
    assert batch[-1].k == 2 and batch[1:].k.tolist() == [1, 2] and [row.k for row in batch] == [0.5, 1, 2]
    assert batch[batch.k > 1].k.tolist() == [2] and batch.max(axis=0).k == 2
    assert type(batch[:, 0]) is type(batch[..., ::-1]) is np.ndarray
    batch.layer.b = [1, 2, 3]
    assert batch.data[:, 7:].tolist() == [[1, 2, 3]] * 3


def test_a_hessian_is_a_matrix_with_named_columns():
    p = ComponentArray(x=np.array([1.0, 2.0]), y=3.0)
    h = fg.hessian(lambda p: np.sum(p.x**2) * p.y)(p)
    assert np.asarray(h).tolist() == [[6, 0, 2], [0, 6, 4], [2, 4, 0]]
    assert h[p.axes.index("x")].y.tolist() == [2, 4]
    assert type(fg.jacobian(lambda x: p * x)(np.ones(3))) is np.ndarray


@dataclasses.dataclass
class Point:
    x: object
    mean: object


def test_other_nodes():
    inner = example()
    p = ComponentArray(net=inner, layers=[{"w": np.ones(2)}, {"w": np.zeros(1)}], point=Point(1.0, 2.0), T=3.0)
    p.layers[1].w += 4
    p.point.mean = 5
    assert p.net.axes is inner.axes and p.data[10:].tolist() == [1, 1, 4, 1, 5, 3]
    assert (p.T, p.to_tree()["point"]) == (3, Point(1, 5))
    assert ComponentArray(a=inner.layer, b=inner.layer.copy()).size == 18


@plain_and_compiled
def test_a_sparse_component_holds_its_stored_values(run):
    p = ComponentArray(A=scipy.sparse.csr_array([[0.0, 1.0], [2.0, 3.0]]), x=np.ones(2))
    g = run(fg.grad(lambda p: np.sum((p.A @ p.x) ** 2)))(p)
    assert (g.A.toarray().tolist(), g.get("x").tolist(), g.get("y")) == ([[0, 2], [10, 10]], [20, 32], None)


@plain_and_compiled
def test_a_scipy_matrix_multiplies_it(run):
    matrix, p = scipy.sparse.csr_array([[0.0, 1.0], [2.0, 3.0]]), ComponentArray(x=1.0, y=2.0)
    assert run(fg.grad(lambda p: np.sum(matrix @ p)))(p).data.tolist() == [2, 4]


def test_scipy_accepts_it():
    p = ComponentArray(x=np.zeros(2), y=0.0)

    def loss(p):
        return np.sum((p.x - 1) ** 2) + (p.y + 2) ** 2

    result = scipy.optimize.minimize(lambda v: fg.value_and_grad(loss)(p.like(v)), p, jac=True, method="L-BFGS-B")
    np.testing.assert_allclose(result.x, [1, 1, -2], atol=1e-6)
    np.testing.assert_allclose(scipy.optimize.least_squares(lambda v: p.like(v) - 3, p + 1).x, 3)


def test_copies_and_pickles():
    w = np.ones(2)
    p = ComponentArray(a=w, b={"w": w, "n": np.arange(2), "s": "text"})
    for twin in (copy.copy(p), copy.deepcopy(p), pickle.loads(pickle.dumps(p)), ComponentArray(p)):
        assert twin.axes is p.axes and not np.shares_memory(twin.data, p.data)
        assert_same(twin, p)


def test_repr():
    w = np.arange(8.0)
    assert repr(ComponentArray(k=0.5, w=w, again=w, name="tanh")).splitlines() == [
        "ComponentArray of 9 float64",
        "  k      ()    0.5",
        "  w      (8,)  [0., 1., ..., 6., 7.]",
        "  again  (8,)  tied to w",
        "  name         constant 'tanh'",
    ]
    assert "traced" in fg.jit(fg.as_is(repr))(example())


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda p: p.layer.weight, AttributeError, r"no component is named 'weight'; there are \['w', 'b'\]"),
        (lambda p: p["kk"], KeyError, "no component is named 'kk'"),
        (lambda p: setattr(p, "kk", 1), AttributeError, "no component is named 'kk'"),
        (lambda p: p.like(np.ones(9)), ValueError, r"expected data of shape \(..., 10\), found shape \(9,\)"),
        (lambda p: setattr(p, "layer", {"w": np.ones(2), "b": 0}), ValueError, r"layer.w: expected shape \(2, 3\)"),
        (lambda p: p + ComponentArray(x=np.ones(10)), ValueError, "different layouts"),
        (lambda p: np.add(p, ComponentArray(x=np.ones(10))), ValueError, "different layouts"),
        (lambda p: ComponentArray(np.ones(3)), TypeError, "needs names"),
        (lambda p: ComponentArray(w=np.float32([1]), n=16777217), TypeError, "n: float32 cannot hold 16777217"),
        (
            lambda p: fg.jit(lambda n: ComponentArray(n=n), strict=True)(np.arange(2)),
            TypeError,
            "n: a traced int64 array",
        ),
        (lambda p: ComponentArray(n=np.arange(2), x=1.0).__setitem__("n", 0), TypeError, "n is a constant"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(example())


def test_a_constant_made_of_an_argument_is_not_compiled():
    with pytest.warns(fg.FallbackWarning, match="n: a traced int64 array"):
        assert fg.jit(lambda n: ComponentArray(n=n, x=1.0))(np.arange(2)).n.tolist() == [0, 1]


@plain_and_compiled
@pytest.mark.parametrize("real", [lambda p: p.r, lambda p: p.part.data, lambda p: p.x], ids=["array", "part", "number"])
def test_real_components_stay_real_beside_complex_ones(run, real):
    p = ComponentArray(r=np.array([1.0]), z=np.array([1j]), part={"w": np.ones(1)}, x=1.0)
    g = run(fg.grad(lambda p: np.sum(abs(real(p) * p.z - 1) ** 2)))(p)
    assert_same((np.ravel(real(g)), g.z, g.data.imag), (np.array([2.0]), np.array([-2 + 2j]), np.array([0.0, 2, 0, 0])))
    check_everything(lambda p: real(p) * p.z, p, order=1)

    opt = fg.optim.adam(0.1)
    step = run(lambda p, g: fg.optim.apply_updates(p, opt.update(g, opt.init(p))[0]))
    for gradient in (g, g + 1j):
        new = step(p, gradient)
        assert real(new).dtype == np.float64 and np.flatnonzero(new.data.imag).tolist() == [1]


@plain_and_compiled
def test_a_real_component_is_a_view_that_takes_no_complex_value(run):
    def write(p, value):
        p = p.copy()
        p.r[0] += 1
        p.x = value
        return p

    p = ComponentArray(r=np.array([1.0]), x=1.0, z=1j)
    assert run(write)(p, 3.0).data.tolist() == [2, 3, 1j]
    assert ComponentArray(p.to_tree()).axes is p.axes is pickle.loads(pickle.dumps(p)).axes
    with pytest.raises(TypeError, match="x is real"):
        run(write)(p, 1j)


def test_arrays_of_another_library_are_data():
    w = array.array("d", [1, 2])
    assert ComponentArray(a=w, b=w).data.tolist() == fg.destructure({"a": w, "b": w})[0].tolist() == [1, 2]


@pytest.mark.parametrize("number", [1e-50, 1e50, [1.0, 1e50j]])
def test_a_python_number_that_the_arrays_dtype_would_lose_is_refused(number):
    with pytest.raises(TypeError, match=r"k: .* is outside the range"):
        fg.ComponentArray(w=np.ones(2, np.float32), k=number)
    assert fg.ComponentArray(w=np.ones(2, np.float32), k=[0.0, np.inf, 0.1]).dtype == np.float32
