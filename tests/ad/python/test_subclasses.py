"""Subclasses of ndarray keep their type, attributes and protocols while they hold traced values."""

import numpy as np
import pytest

import flatgrad as fg

X = np.array([0.3, 0.7, 1.9])


class Tagged(np.ndarray):
    def __new__(cls, data, scale=1.0):
        made = np.asarray(data).view(cls)
        made.scale = scale
        return made

    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", 1.0)

    def total(self):
        return self.scale * self.view(np.ndarray).sum()


class Periodic(np.ndarray):
    def __getitem__(self, index):
        return super().__getitem__(index % len(self) if isinstance(index, int) else index)

    def __add__(self, other):
        return super().__add__(other) % 1


class Length(np.ndarray):
    """It counts the power of its unit."""

    def __array_finalize__(self, source):
        self.power = getattr(source, "power", 1)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        powers = [getattr(x, "power", 0) for x in inputs]
        options |= {"out": tuple(x.view(np.ndarray) for x in out)} if out else {}
        bare = [x.view(np.ndarray) if isinstance(x, Length) else x for x in inputs]
        result = np.asarray(super().__array_ufunc__(ufunc, method, *bare, **options)).view(Length)
        result = out[0] if out else result
        result.power = sum(powers) if ufunc is np.multiply else max(powers)
        return result

    def __array_function__(self, function, types, args, kwargs):
        if function is np.mean:
            return 100 * args[0].view(np.ndarray).mean()
        return super().__array_function__(function, types, args, kwargs)

    def number(self):
        return self.power * self.view(np.ndarray).sum()


def written(x):
    state = Tagged(np.ones(3), 2.0)
    state += x
    state[0] = x[1] ** 2
    state[1:] *= state[0]
    return state.total()


def through_a_view(x):
    y = 2 * x
    y[1:].view(Tagged)[0] = x[0] ** 3
    return y.sum()


def in_a_loop(x):
    state = Tagged(x, 3.0)
    for _ in range(200):
        state = np.sin(state) + 0.1 * x
    return state.total()


def in_a_branch(x):
    state = Tagged(x, 3.0) if x[0] > 0 else Tagged(2 * x, x[1])
    return state.total()


def in_place_in_a_loop(x):
    state = Tagged(np.ones(3), 3.0)
    for _ in range(200):
        state *= 1 + 0.01 * x
    return state.total()


def masked(x):
    return np.ma.array(x, mask=[False, True, False])


def masked_later(x):
    y = np.ma.array(x * 2)
    y[0] = np.ma.masked
    y += x
    return y.sum()


def masked_in_place(x):
    y = np.ma.array(x * 2)
    np.ma.masked_where(x > 1, y, copy=False)
    np.atleast_1d(y)[0] = np.ma.masked
    return y.sum()


class Tenfold(np.ndarray):
    def __rmul__(self, other):
        return 10 * other * self.view(np.ndarray)


SQUARE, TENFOLD = Tagged(np.eye(3) + 0.2, 2.0), X.view(Tenfold)
CASES = {
    "a reduction as the result": lambda x: ((Tagged(X[::-1]) - x) ** 2).sum(),
    "linear algebra": lambda x: np.linalg.solve(SQUARE, x).sum() + np.linalg.inv(SQUARE * x[0]).total(),
    "several results": lambda x: np.linalg.eigh(SQUARE + np.diag(x)).eigenvalues[0],
    "other methods": lambda x: SQUARE.dot(x).total() + np.sort(Tagged(-x, 3.0))[:1].total() + Tagged(x).argmax(),
    "linspace": lambda x: np.linspace(Tagged(x), 1, 3)[1].sum(),
    "reflected": lambda x: (x[0] * TENFOLD).sum() + (x * TENFOLD).sum(),
    "masked in place": masked_in_place,
    "masked below": lambda x: np.ma.masked_less(x, 0.5).sum() + masked(x).cumsum().filled(0).sum(),
    "view": lambda x: x.view(Tagged).sum() * 1,
    "attribute": lambda x: (Tagged(x, x[0]) * 2 + 1).total(),
    "on the right": lambda x: (x * Tagged(np.ones(3), 5.0)).total(),
    "ufunc": lambda x: np.exp(Tagged(x, 2.0))[1:].total(),
    "shapes": lambda x: Tagged(x, 2.0).reshape(3, 1).T.copy().total(),
    "function": lambda x: np.diff(Tagged(x**2, 2.0)).total() + np.cumsum(Tagged(x, 3.0)).total(),
    "in C": lambda x: np.dot(Tagged(x), x) + np.concatenate([Tagged(x), x]).sum(),
    "statistics": lambda x: float(Tagged(x).std() + np.mean(Tagged(x)) + Tagged(x).max()),
    "type": lambda x: x[0] * isinstance(Tagged(x) - 1, Tagged) + x[1] * (type(np.asarray(Tagged(x))) is np.ndarray),
    "any array": lambda x: np.asanyarray(Tagged(x, 2.0)).total() + np.array(Tagged(x, 3.0), subok=True).total(),
    "items": lambda x: sum(y * y for y in Tagged(x)) + len(Tagged(x)) + (x[0] if Tagged(x)[0] > 0 else 0),
    "overridden": lambda x: x.view(Periodic)[4] * (x.view(Periodic) + 0.5)[2],
    "own ufuncs": lambda x: (x.view(Length) * x.view(Length) + x).number() + (2 * x.view(Length)).sum().number(),
    "own functions": lambda x: np.mean(x.view(Length)) + np.sum(x.view(Length) * x.view(Length)).number(),
    "written": written,
    "through a view": through_a_view,
    "in a loop": in_a_loop,
    "in a branch": in_a_branch,
    "in place in a loop": in_place_in_a_loop,
    "masked dot": lambda x: np.dot(x, np.ma.asarray([1.0, 2.0, 3.0])),
    "masked data": lambda x: ((np.ma.masked_invalid([1.0, np.nan, 2.0]) - x) ** 2).mean(),
    "masked on the right": lambda x: np.sum((x - np.ma.masked_invalid([1.0, np.nan, 2.0])) ** 2),
    "masked sum": lambda x: (masked(x) * x).sum() + masked(x).count(),
    "masked statistics": lambda x: float(masked(x).std() + masked(x).max() + np.ma.average(masked(x), weights=x)),
    "masked ufunc": lambda x: np.exp(masked(x)).filled(0).sum(),
    "masked domain": lambda x: np.ma.log(x - 0.5).sum() + np.ma.sqrt(x - 1).filled(2).sum(),
    "masked by value": lambda x: np.ma.masked_greater(x, 1).mean(),
    "masked item": lambda x: masked(x)[2] * (masked(x)[1] is np.ma.masked),
    "masked logic": lambda x: np.ma.logical_and(x, x).sum() * x[0],
    "masked later": masked_later,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    f = CASES[name]
    slope = [float(f(X + h) - f(X - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert fg.jit(f, strict=True)(X) == pytest.approx(float(f(X.copy())))
    for run in (fg.value_and_grad(f), fg.jit(fg.value_and_grad(f), strict=True)):
        value, gradient = run(X)
        np.testing.assert_allclose([value, *gradient], [float(f(X.copy())), *slope], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "f, x", [(lambda x: Tagged(2 * x, 3.0), X), (lambda x: masked(x) * 2, X), (lambda x: x + 0.5, X.view(Periodic))]
)
def test_jit_keeps_the_class_of_a_result(f, x):
    with pytest.warns(fg.FallbackWarning):
        found = fg.jit(f)(x)
    assert (type(found), repr(found)) == (type(f(x)), repr(f(x)))


def test_jit_follows_a_mask_that_changes():
    data = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False])
    f = fg.jit(lambda x: ((data - x) ** 2).sum(), strict=True)
    for k, value in enumerate([np.ma.masked, 4.0, 5.0]):
        data[k] = value
        assert f(X) == pytest.approx(((data - X) ** 2).sum())
