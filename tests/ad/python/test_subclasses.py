"""Subclasses of ndarray keep their type, attributes and protocols while they hold traced values."""

import collections
import copy
import math
import weakref

import numpy as np
import pytest
import scipy.linalg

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


class Counted(Tagged):
    """It adds 1 to the scale of each result that it wraps."""

    __array_priority__ = 5

    def __array_wrap__(self, array, context=None, return_scalar=False):
        made = super().__array_wrap__(array, context, return_scalar)
        made.scale += 1
        return made


class Slotted(np.ndarray):
    __slots__ = ("scale",)

    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", 1.0)


class Positive(np.ndarray):
    def __array_finalize__(self, source):
        if not np.all(self.view(np.ndarray) > 0):
            raise ValueError("it must be positive")


class Watched(Tagged):
    def __setattr__(self, name, value):
        super().__setattr__(name, 2 * value)


class Percent(np.ndarray):
    def __float__(self):
        return float(self.view(np.ndarray)) / 100


class Squaring(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return (10 if ufunc is np.square else 1) * ufunc(*map(np.asarray, inputs))


class Doubling(np.ndarray):
    def __iter__(self):
        return iter(2 * np.asarray(self))


def stored(x):
    out = np.zeros(3)
    out[0] = out[1:] = x[0, ...].view(Percent)
    return out.sum()


def counted(x):
    return (1 * x).view(Counted)


def reshaped(y):
    y.shape = (1, 3)
    return y.sum(0)[0] * y.ndim


def read_only(x):
    y = Tagged(2 * x)
    y.setflags(write=False)
    try:
        y[0] = 0
    except ValueError:
        return y.total()
    return x[0]


def copies(y):
    first, (second,) = copy.copy(y), copy.deepcopy([y])
    y *= 2
    return first.sum() + second[0] * y.sum()


def skipping(x):
    y, total = np.ma.masked_greater(x, 1), 0.0
    for k in range(300):
        if (item := y[k % 3]) is not np.ma.masked:
            total = 0.9 * total + item
    return total


def through_a_masked_slice(x):
    y = masked(2 * x)
    part = y[1:]
    part[0], part[1] = y[0] ** 2, np.ma.masked
    return y.sum()


def through_flat(y):
    y.flat[2] = y.flat[0] ** 2
    return y.flat[1:].sum() + sum(np.ma.getdata(y).flat)


TRACK = np.ma.masked_greater(np.random.default_rng(0).normal(size=(200, 3)), 2)


def likelihood(x):
    total = 0.0
    for k in range(len(TRACK)):
        if not np.any(np.ma.getmask(row := TRACK[k])):
            total += np.sum(np.linalg.solve(np.diag(x), (row[None] - x).T).T ** 2, axis=1)[0]
    return total


def slotted_in_a_loop(x):
    y = (1 * x).view(Slotted)
    y.scale = 3.0
    for _ in range(200):
        y = np.sin(y) + 0.1 * x
    return y.scale * y[0]


def matched(y):
    match y:
        case Tagged():
            return y.total()
    return 0.0


Pair = collections.namedtuple("Pair", "first second")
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
    "masked solve": lambda x: np.linalg.solve(np.diag(x) + 0.1, masked(x)).sum() + np.linalg.det(np.ma.diag(masked(x))),
    "masked joined": lambda x: np.append(masked(x), x).sum() + np.hstack([masked(x), x**2]).sum(),
    "masked outer": lambda x: np.multiply.outer(masked(x), x).sum(),
    "masked numbers only": lambda x: np.pad(masked(x), 1).sum() + np.interp(0.5, np.arange(3), masked(x)),
    "masked without axes": lambda x: (np.ma.array(x[0]) * 2 + masked(x).max()) * np.isscalar(masked(x).max()),
    "masked helpers": lambda x: np.nanmean(masked(x)) + np.ma.clip(masked(x), 0.5, 2).sum() + np.ma.cov(masked(x)),
    "masked sum of items": lambda x: sum(np.ma.array(x)) + divmod(masked(x), 0.25)[1].sum(),
    "masked shape": lambda x: reshaped(masked(x)),
    "masked copies": lambda x: copies(masked(2 * x)),
    "masked flat": lambda x: through_flat(masked(2 * x)),
    "masked in a loop": skipping,
    "masked slice": through_a_masked_slice,
    "masked rows": likelihood,
    "only the mask is traced": lambda x: np.ma.array(X, mask=x > 1).copy().T.cumsum().sum() * x[0],
    "wrapped": lambda x: np.linalg.inv(counted(np.diag(x))).total() + np.delete(counted(x), 0).total(),
    "wrapped by converters": lambda x: np.ediff1d(counted(x)).total() + counted(x)[None].squeeze().total(),
    "by priority": lambda x: np.concatenate([x, counted(x)]).total(),
    "callback": lambda x: np.apply_along_axis(lambda row: row.total(), 1, Tagged(np.outer(x, x), 2.0)).sum(),
    "SciPy": lambda x: scipy.linalg.solve(np.diag(x) + 0.1, x.view(Length)).sum(),
    "left to ndarray": lambda x: np.diff(x.view(Length)).sum().number(),
    "shape": lambda x: reshaped(Tagged(2 * x)),
    "flags": read_only,
    "copies": lambda x: copies(Tagged(2 * x)),
    "flat": lambda x: through_flat(Tagged(2 * x)),
    "slots": slotted_in_a_loop,
    "checked": lambda x: (2 * x.view(Positive)).sum(),
    "own __setattr__": lambda x: Watched(x, 3.0).total(),
    "own __float__": lambda x: np.array([x[0, ...].view(Percent), x[1]]).sum(),
    "stored as a float": stored,
    "converted to a float": lambda x: np.float64(x[0, ...].view(Percent)),
    "layout": lambda x: (np.outer(x, x**2).T * 2).view(Tagged).ravel("K")[1],
    "power": lambda x: (x.view(Squaring) ** 2).sum() + (x.view(Squaring) ** 3).sum(),
    "own items": lambda x: math.fsum(x.view(Doubling)) + sum(x.view(Doubling)),
    "vectorize": lambda x: np.vectorize(math.sin)(Tagged(x, 2.0)).total() + np.vectorize(math.cos)(masked(x)).sum(),
    "on a buffer": lambda x: np.ndarray.__new__(Tagged, (2,), float, x**2).total() + np.ndarray.__new__(Tagged, 1).size,
    "match": lambda x: matched(Tagged(x, 2.0)),
    "named tuple": lambda x: Pair._make(Tagged(x, k) for k in (2.0, 3.0)).second.total(),
    "weak reference": lambda x: (lambda y: weakref.ref(y)().total())(Tagged(x, 2.0)),
}


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    f = CASES[name]
    slope = [float(f(X + h) - f(X - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert fg.jit(f, strict=True)(X) == pytest.approx(float(f(X.copy())))
    for run in (fg.value_and_grad(f), fg.jit(fg.value_and_grad(f), strict=True)):
        value, gradient = run(X)
        np.testing.assert_allclose([value, *gradient], [float(f(X.copy())), *slope], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("f", [likelihood, skipping])
def test_a_loop_over_masked_items_is_compiled_once(f):
    assert "compiled once" in str(fg.jit(f).explain(X))


def test_a_write_through_a_row_at_a_traced_position_is_seen():
    def f(x):
        table = Tagged(np.outer(np.arange(20.0), x))
        for k in range(20):
            row = table[k]
            row[0] = row[1] * k
        return table.total()

    assert fg.jit(f)(X) == pytest.approx(f(X))


def test_text_of_a_traced_instance(capsys):
    def f(x):
        print(f"{masked(x)}", repr(Tagged(x)))
        return x.sum()

    printed = []
    for run in (f, fg.grad(f), fg.jit(f, strict=True)):
        run(X)
        printed.append(capsys.readouterr().out)
    assert len(set(printed)) == 1


def test_jit_follows_a_mask_that_changes():
    data = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False])
    f = fg.jit(lambda x: ((data - x) ** 2).sum(), strict=True)
    for k, value in enumerate([np.ma.masked, 4.0, 5.0]):
        data[k] = value
        assert f(X) == pytest.approx(((data - X) ** 2).sum())


def test_one_array_in_two_places_is_one_after_a_branch():
    """As a new mask is, in ``numpy.ma``."""

    def f(x):
        total = 0.0
        for k in range(100):
            if x[k % 3] > 1:
                first = second = 2 * x
            else:
                first = second = 3 * x
            first[0] = k
            total += second.sum()
        return total

    compiled = fg.jit(f, strict=True)
    assert compiled(X) == pytest.approx(f(X))
    assert "compiled once" in str(compiled.explain(X))


def test_a_function_without_source_that_only_forwards_takes_instances():
    scope = {"target": lambda y, weight: weight * y.total()}
    exec("def forward(y, weight=2.0): return target(y, weight=weight)", scope)
    f = fg.jit(fg.grad(lambda x: scope["forward"](Tagged(x, 3.0))), strict=True)
    np.testing.assert_allclose(f(X), 6.0)
    scope["target"] = lambda y, weight: y.total()
    np.testing.assert_allclose(f(X), 3.0)


def test_jit_follows_what_an_attribute_of_an_outer_instance_holds():
    class Unit:
        factor = 2.0

    data = Tagged(X, Unit())
    f = fg.jit(lambda x: (data * x).scale.factor * x.sum(), strict=True)
    for owner, factor in [(Unit, 2.0), (Unit, 3.0), (data.scale, 4.0)]:
        owner.factor = factor
        assert f(X) == pytest.approx(factor * X.sum())
