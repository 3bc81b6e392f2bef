"""A subclass of ndarray enters and leaves a transform as it does the function itself."""

import numpy as np
import pytest

import flatgrad as fg
from tests.ad.python.test_subclasses import Length, Slotted, Tagged

X = np.array([[0.5, 1.2, 2.1], [0.3, 0.7, 1.4]])


def with_attribute(cls, name):
    def make(x, k):
        setattr(made := x.copy().view(cls), name, 2.0 + k)
        return made

    return make


MAKERS = {
    "tagged": with_attribute(Tagged, "scale"),
    "slotted": with_attribute(Slotted, "scale"),
    "unit": with_attribute(Length, "power"),
    "masked": lambda x, k: np.ma.array(x.copy(), mask=[[0, k % 2, 0], [1, 0, 0]]),
    "no mask": lambda x, k: np.ma.array(x.copy()),
}
each_class = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def weight(a):
    return getattr(a, "scale", 1) * getattr(a, "power", 1)


def numbers(a):
    return np.asarray(np.ma.filled(a, 0))


def loss(a):
    return weight(b := a * a) * numbers(b).sum()


def several(a):
    return {"same": a, "product": a * a, "rows": a.T[1:], "sums": a.sum(0), "total": a.sum(), "loss": loss(a)}


def assert_same(found, expected):
    for a, b in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
        assert (type(a), weight(a)) == (type(b), weight(b))
        np.testing.assert_array_equal(np.ma.getmaskarray(a), np.ma.getmaskarray(b))
        np.testing.assert_allclose(numbers(a), numbers(b))


@each_class
def test_jit_takes_numbers_and_attributes_as_inputs(make):
    f = fg.jit(several, strict=True)
    for k in range(3):
        assert_same(f(make(X + k, k)), several(make(X + k, k)))
    assert f.compilations == 1


@each_class
def test_code_for_plain_arrays_does_not_serve_a_subclass(make):
    f = fg.jit(several, strict=True)
    for a in (X, X, make(X, 1), make(X, 1), X):
        assert_same(f(a), several(a))


def write(a):
    a[0, 0] = a[1, 2]
    a += a


def write_and_return(a):
    write(a)
    return a


def rename(a):
    a.scale = 7.0


def reshape(a):
    a.shape = (3, 2)


@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
@pytest.mark.parametrize("f", [write, write_and_return, rename, reshape])
@each_class
def test_jit_changes_its_argument(make, f):
    compiled = fg.jit(f, strict=f is not reshape)
    for k in range(2):
        a, b = make(X + k, k), make(X + k, k)
        assert (compiled(a) is a) == (f(b) is b)
        assert_same(a, b)


def test_jit_sees_that_two_arguments_are_one():
    f, a = fg.jit(lambda a, b: a.sum() * (a is b)), Tagged(X)
    assert [f(a, a), f(a, a.copy()), f(a, a)] == [X.sum(), 0, X.sum()]


def test_jit_stores_an_instance():
    kept = {}
    f = fg.jit(lambda x: kept.update(last=np.ma.masked_greater(x, 1)), strict=True)
    for x in (X, X / 2):
        f(x)
        assert_same(kept["last"], np.ma.masked_greater(x, 1))


def test_jit_returns_the_masked_constant():
    f = fg.jit(lambda x: np.ma.masked_greater(x, 1).sum(), strict=True)
    assert f(X) == pytest.approx(1.5)
    assert f(X + 1) is np.ma.masked


@pytest.mark.parametrize(
    "derive",
    [
        fg.grad,
        lambda f: fg.jit(fg.grad(f), strict=True),
        lambda f: fg.grad(fg.jit(f, strict=True)),
        lambda f: fg.grad(lambda a: fg.jit(f)(a)),
        lambda f: fg.grad(fg.checkpoint(f)),
        lambda f: fg.jacobian(f, mode="forward"),
    ],
)
@each_class
def test_a_gradient_is_a_plain_array(make, derive):
    steps = 1e-6 * np.eye(6).reshape(6, 2, 3)
    expected = np.reshape([(loss(make(X + h, 1)) - loss(make(X - h, 1))) / 2e-6 for h in steps], X.shape)
    found = derive(loss)(make(X, 1))
    assert type(found) is np.ndarray
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "run",
    [
        lambda a: fg.vjp(several, a)[0],
        lambda a: fg.jvp(several, (a,), (X,))[0],
        lambda a: fg.grad(lambda t, a: (t, several(a)), has_aux=True)(1.0, a)[1],
        lambda a: several(fg.stop_gradient(a)),
        lambda a: fg.cond(True, several, several, a),
        lambda a: several(fg.fori_loop(0, 30, lambda i, b: b[::-1], a)),
    ],
)
@each_class
def test_results_keep_their_class(make, run):
    for f in (run, fg.jit(run, strict=True)):
        assert_same(f(make(X, 1)), several(make(X, 1)))


def test_an_attribute_of_a_result_loses_its_tracer():
    value, pullback = fg.vjp(lambda x: Tagged(x**2, x[0, 0]), X)
    assert_same(value, Tagged(X**2, X[0, 0]))
    np.testing.assert_allclose(pullback(np.ones((2, 3)))[0], 2 * X)


@each_class
def test_a_derivative_takes_its_arguments_by_value(make):
    a = make(X, 1)
    fg.grad(lambda b, c: (write(b), write(c), loss(b))[-1])(a, a)
    assert_same(a, make(X, 1))


@pytest.mark.parametrize("axis", [0, -1])
@each_class
def test_vmap_takes_and_stacks_items(make, axis):
    a, f = make(X, 1), fg.vmap(lambda row, whole: (row * row, loss(row) + loss(whole)), (axis, None), (axis, 0))
    for run in (f, fg.jit(f, strict=True)):
        products, losses = run(a, a)
        assert_same(products, a * a)
        np.testing.assert_allclose(losses, [loss(row) + loss(a) for row in (a.T if axis else a)])


def test_vmap_stacks_masks_that_it_makes():
    assert_same(fg.vmap(lambda x: np.ma.masked_greater(x, 2) * 2)(X), np.ma.masked_greater(X, 2) * 2)


@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
def test_vmap_refuses_attributes_that_differ():
    with pytest.raises(fg.TraceError, match="differ"):
        fg.vmap(lambda x: Tagged(x, x[0]))(X)
