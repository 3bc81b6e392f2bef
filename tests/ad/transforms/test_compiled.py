"""When jit traces, what it takes, and what it gives back."""

import collections
import dataclasses
import inspect
import pickle
import sys

import numpy as np
import pytest
from as_written import recorded
from oracles import assert_same, check_everything
from ways import compiles, falls_back

import flatgrad as fg
from flatgrad.ad.core import graph

X = np.arange(6.0).reshape(2, 3)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    content: np.ndarray
    label: str


def test_python_numbers_are_run_time_values_that_promote_weakly():
    f = fg.jit(lambda x, a, n: (x * a + n, a / 2, n + 1))
    for a, n in [(0.5, 1), (0.25, 2), (-1.0, -(2**63))]:
        x, half, next_n = f(X.astype(np.float32), a, n)
        assert_same(x, X.astype(np.float32) * a + n)
        assert (half, next_n, type(half), type(next_n)) == (a / 2, n + 1, float, int)
    assert f.compilations == 1
    assert f(X.astype(np.float32), np.float64(2), 1)[0].dtype == np.float64


def test_each_kind_of_arguments_is_traced_once():
    def f(x, flag=True, *, n=2):
        return fg.tree.map(lambda a: a if isinstance(a, str) else a[:n] * (2 if flag else 3), x)

    jitted = fg.jit(f, static_argnames="n")
    trees = [
        X,
        X.T,
        X.astype(int),
        [X],
        (X,),
        Point(X, None),
        {"a": X, "b": -X},
        {"b": X, "a": -X},
        Box(X, "p"),
        Box(X, "q"),
    ]
    calls = [((x,), {}) for x in trees] + [((X, False), {}), ((X, True), {}), ((X,), {"n": 1}), ((X,), {"n": 0})]
    for args, kwargs in [call for call in calls * 2 for _ in range(2)]:
        assert repr(jitted(*args, **kwargs)) == repr(
            fg.tree.map(lambda a: a if isinstance(a, str) else a.copy(), f(*args, **kwargs))
        )
    assert jitted.compilations == len(calls)


def test_arrays_as_users_bring_them():
    f, frozen = fg.jit(lambda x: x @ x.T), X.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"." + X.tobytes(), offset=1).reshape(2, 3)
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    for x in [X, frozen, unaligned, strided, np.asfortranarray(X), X.astype(">f8"), pickle.loads(pickle.dumps(X))]:
        assert_same(f(x), X @ X.T)
    assert f.compilations == 1
    for dtype in ("l", "q", np.dtype("l").newbyteorder("<")):
        assert_same(f(X.astype(dtype)), (X @ X.T).astype(int))
    assert type(f(np.ma.array(np.eye(2)))) is np.ma.MaskedArray


def test_results_are_new_unless_they_are_arguments_that_were_written():
    def f(x, y):
        same = x.copy()
        x += 1
        return same, x, y, np.zeros(3)

    jitted, x, y = fg.jit(f), X.copy(), X.copy()
    for count in range(3):
        results = jitted(x, y)
        assert_same(results, (X + count, X + count + 1, X, np.zeros(3)))
        assert results[1] is x
        for result in (results[0], *results[2:]):
            result += 100


def test_donated_arrays_become_the_results():
    f = fg.jit(lambda pair, c: (pair[1] + c, pair[0][::-1]), donate_argnums=0)
    for _ in range(2):
        a, b = X.copy(), -X
        found = f((a, b), X)
        assert_same(found, (0 * X, X[::-1]))
        assert np.shares_memory(found[0], a) and np.shares_memory(found[1], b)
    shared, frozen = X.copy(), np.broadcast_to(X.copy(), X.shape)
    assert_same([f((shared, shared), shared), f((frozen, -X), X)], [(2 * X, X[::-1]), (0 * X, X[::-1])])


def test_tied_arguments_are_traced_apart_only_if_it_matters():
    plain, flat = fg.jit(lambda a, b: a + b), fg.jit(lambda a, b: fg.destructure([a, b])[0])
    for _ in range(2):
        assert [plain(X, X).sum(), plain(X, -X).sum(), flat(X, X).size, flat(X, -X).size] == [30, 0, 6, 12]
    assert (plain.compilations, flat.compilations) == (1, 2)


def test_jit_inside_other_transforms_sees_what_it_closes_over():
    class Model:
        @fg.jit
        def powers(self, x):
            return fg.fori_loop(0, 3, lambda i, y: np.sin(y) * self.weight, x)

    model = Model()

    def f(x, weight):
        model.weight = weight
        return fg.jit(lambda y: y * weight)(fg.jit(Model.powers.__wrapped__)(model, x))

    check_everything(f, X / 5, X / 7, order=1)
    model.weight = 2.0
    model.powers(X)
    assert fg.grad(lambda w: setattr(model, "weight", w) or model.powers(X).sum())(2.0) != 0


def test_errors_name_the_cause():
    absolute = fg.as_is(lambda x: x if x > 0 else -x)
    with pytest.raises(fg.TraceError, match=r"test_compiled.py:\d+ .*cond"):
        recorded(absolute)(1.0)
    compiles(absolute, 1.0, -2.0)
    with pytest.raises(ValueError, match="'size'"):
        fg.jit(lambda x, n: x, static_argnames="size")


def test_an_unrolled_loop_gets_a_warning_with_its_line(monkeypatch):
    monkeypatch.setattr(graph, "UNROLL_WARNING", 200)

    def f(x):
        for _ in range(101):
            x = x * 0.5 + 1
        return x

    with pytest.warns(UserWarning, match=r"test_compiled.py:\d+ .*is unrolled"):
        assert fg.jit(fg.as_is(f))(0.0) == 2


def test_the_cause_of_unrolling_gives_its_line_once(monkeypatch):
    monkeypatch.setattr(graph, "UNROLL_WARNING", 50)
    names = [f"k{i}" for i in range(60)]

    def f(x):
        for i in range(len(names)):
            x = x * len(names[i])
        return x

    with pytest.warns(UserWarning, match=r"because it could not be recorded: test_compiled.py:\d+ takes an item"):
        assert fg.jit(f)(0.0) == 0


def test_the_repr_shows_the_function():
    assert repr(fg.jit(np.sum)) == f"jit({np.sum!r})"


def test_the_signature_shows_through():
    def f(x: np.ndarray, rate: float = 0.1):
        return x

    assert inspect.signature(fg.jit(fg.grad(f))) == inspect.signature(f)


def test_options_may_come_first_and_a_compiled_function_pickles():
    f = pickle.loads(pickle.dumps(fg.jit(static_argnums=1)(np.sum)))
    assert_same(f(X, 1), X.sum(1))


@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (lambda n: max(n, 0), "np.maximum"),
        (lambda n: np.zeros(n), "static_argnums"),
        (lambda n: range(int(n / 2)), "fori_loop"),
        (lambda n: fg.asarray(X)[n < X], r"np.where\(mask"),
    ],
)
def test_the_advice_fits_what_cannot_be_recorded(f, advice):
    with pytest.raises(TypeError, match=advice):
        recorded(fg.as_is(f))(3)
    compiles(fg.as_is(f), 3, 2)


def test_a_body_that_returns_nothing_is_told_so():
    with pytest.raises(TypeError, match="must return it"):
        fg.jit(fg.as_is(lambda n: fg.fori_loop(0, n, lambda i, x: x.fill(i), X)))(3)


def test_static_floats_are_told_apart_by_their_bits():
    f = fg.jit(lambda x, s: 1 / (x * s), static_argnums=1)
    found = [f(np.float32(1), np.float32(s)) for s in ("0", "-0", "nan", "nan")]
    np.testing.assert_array_equal(found, [np.inf, -np.inf, np.nan, np.nan])
    assert f.compilations == 3


def test_donation_follows_the_argument():
    x = X.copy()
    assert np.shares_memory(fg.jit(lambda x: -x, donate_argnums=0)(x=x), x)
    with pytest.raises(ValueError, match="donated argument 5"):
        fg.jit(lambda x: x, donate_argnums=5)


def test_a_python_integer_must_fit_a_small_dtype_as_in_numpy():
    small, add = np.array([1, 200], np.uint8), fg.jit(np.add)
    assert_same([add(small, 55), fg.jit(np.clip)(small, -5, 300)], [small + 55, small])
    assert_same(fg.jit(lambda x: np.clip(x, -5, 300))(small), small)
    with pytest.raises(OverflowError, match="300 out of bounds for uint8"):
        add(small, 300)


def test_a_long_list_of_numbers_is_not_compiled():
    numbers = [float(i) for i in range(10_000)]
    message = r"test_compiled.py:\d+ passes 10000 .*limit is 4096.*np.array"
    with pytest.raises(ValueError, match=message):
        fg.jit(sum, strict=True)(numbers)
    with pytest.warns(fg.FallbackWarning, match=message):
        assert fg.jit(sum)(numbers) == sum(numbers)


def nested(depth, x):
    return fg.cond(x > depth / 1000, lambda y: nested(depth - 1, 1.01 * y), lambda y: -y, x) if depth else x


def test_deeply_nested_branches():
    limit = sys.getrecursionlimit()
    try:
        assert fg.jit(fg.value_and_grad(lambda x: nested(100, x)))(1.0) == pytest.approx((1.01**100, 1.01**100))
        falls_back(lambda x: nested(130, x), 1.0, match=r"test_compiled.py:\d+ nests more than 128")
    finally:
        sys.setrecursionlimit(limit)
