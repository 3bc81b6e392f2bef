"""A call fails where NumPy's fails, with an error of the same class, and else gives NumPy's result or is refused."""

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.numpy import validation

X = np.array([[3.0, 1.0, 2.0], [0.5, 4.0, 1.5]])
WAYS = {
    "jvp": lambda f, x: fg.jvp(f, (x,), (x,))[0],
    "without hooks": lambda f, x: fg.jvp(fg.as_is(f), (x,), (x,))[0],
    "jit": lambda f, x: fg.jit(f, strict=True)(x),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)

INVALID = [
    lambda x: np.clip(x, 2),
    lambda x: np.clip(x, 1, 2, min=0),
    lambda x: np.sum(x, 0, out=np.zeros_like(x)),
    lambda x: np.add.reduce(x, 0, out=np.zeros_like(x), keepdims=True),
    lambda x: np.argmax(x, 1, out=np.zeros_like(x, int), keepdims=True),
    lambda x: np.concatenate([x, x], out=np.zeros_like(x, shape=(4, 3)), dtype=float),
    lambda x: np.nanmean(x, dtype=int),
    lambda x: np.pad(x, 1, "maximum", stat_length=-2),
    lambda x: np.delete(x, np.zeros(0)),
    lambda x: np.searchsorted(x[0], 1, sorter=[0, 1]),
    lambda x: np.searchsorted(x[0], 1, sorter=[-1, 0, 1]),
    lambda x: np.reshape(x, (True, -1)),
    lambda x: np.convolve(x[0], x[1], None),
    lambda x: np.linalg.matrix_power(x @ x.T, 1.5),
    lambda x: np.fft.fft(x, out=""),
    lambda x: np.add(x.astype("f4"), 3, casting="equiv"),
    lambda x: np.equal(x, 3, casting="equiv"),
    lambda x: np.einsum(x, [-1, 0], [0]),
    lambda x: np.histogram(x * np.inf),
    lambda x: x.sort(axis=None),
    lambda x: np.bincount(x[0].astype(int), minlength=-1),
]
if np.lib.NumpyVersion(np.__version__) >= "2.2.0":
    INVALID.append(lambda x: np.histogram(1 + x * 1e-16, 10))


@pytest.mark.parametrize("way", [WAYS["jvp"], WAYS["without hooks"], lambda f, x: fg.jit(f)(x)], ids=WAYS)
@pytest.mark.parametrize("f", INVALID)
def test_an_invalid_call_raises_numpys_error(f, way):
    with pytest.raises(Exception) as expected:
        f(X.copy())
    for _ in range(2):
        with pytest.raises(expected.type) as found:
            way(f, X.copy())
        assert not isinstance(found.value, fg.TraceError)


@pytest.mark.parametrize("way", ["jvp", "jit"])
def test_an_array_is_checked_for_being_finite(way):
    assert_same(WAYS[way](lambda x: np.asarray_chkfinite(x), X), X)
    with pytest.raises(ValueError, match="infs or NaNs"):
        WAYS[way](lambda x: np.asarray_chkfinite(x * np.inf), X)


VALID = [
    lambda x: np.sum(x, 0, None, None, True),
    lambda x: np.sort(x, -1, None, None),
    lambda x: np.std(x, keepdims=np._NoValue, where=np._NoValue),
    lambda x: np.quantile(x, 0.5, weights=None),
    lambda x: np.zeros_like(x, subok=False),
    lambda x: np.add(x, 1, subok=False, where=True),
    lambda x: np.linspace(x[0], x[1], 3, device="cpu"),
    lambda x: np.concatenate([x, x], out=np.zeros_like(x, int, shape=(4, 3)), casting="unsafe"),
    lambda x: np.concatenate([x.astype("f4"), 1.0], axis=None),
    lambda x: (x.clip(2), x.clip(max=2), x.flatten("f"), x.astype("f4", "F", "same_kind")),
    lambda x: x.astype(np.dtypes.Int32DType),
    lambda x: np.convolve(x[0], x[1], 2),
    lambda x: np.isin(x, [1.0, 2.0], kind="sort"),
    lambda x: np.ix_(x[0], x[1]),
    lambda x: np.histogramdd((x[0], x[1], x[0]), 2)[0],
    lambda x: np.histogram(x, [2, x[0, 0], 5])[0],
    lambda x: np.histogram(x, 2, (2, x[0, 0]))[0],
    lambda x: np.digitize(x, [2, x[0, 0], 5]),
    lambda x: np.median(x[:0], axis=0),
    lambda x: np.ravel_multi_index((x[0, 1].astype(int), x[0].astype(int)), (2, 5)),
    lambda x: [np.less(x.astype(dtype), n) for dtype in ("u2", "u8", "i8") for n in (-1, 2, 2**63, 2**64, -(2**70))],
    lambda x: np.interp(x[1, 0], [0, 1], x[0, :2] * np.inf),
    lambda x: (np.nansum(X, where=x > 1), np.nanmax(X, where=x > 1, initial=0), np.add.reduce(X, where=x > 1)),
    lambda x: np.linspace(0, x[0, 0] * 1e-323, 30, endpoint=False) * 1e300,
    lambda x: np.geomspace(x[0, 1], 1000, 4, dtype=int),
    lambda x: np.log(np.geomspace(x[0, 0] * 1e-300, 1e300, 4)),
    lambda x: np.piecewise(x[0, :2], [True, False], [2, 3]),
    lambda x: [x.flags[key] for key in ("C", "F_CONTIGUOUS", "A", "FORC")],
]


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_way
@pytest.mark.parametrize("f", VALID)
def test_a_valid_call_gives_numpys_result(f, way):
    assert_same(way(f, X), f(X))


@each_way
def test_a_failure_of_ours_alone_is_a_refusal(way):
    assert np.lexsort(X[0]) == 0
    with pytest.raises(fg.TraceError, match=r"test_validation.py:\d+ calls lexsort in a way"):
        way(lambda x: np.lexsort(x[0]), X)


def test_an_error_that_depends_on_the_batch_elements_values_stays_what_it_is():
    with pytest.raises(ValueError, match="batch element 1") as found:
        fg.vmap(lambda q: np.quantile(X, q))(np.array([0.5, 2.0]))
    assert not isinstance(found.value, fg.TraceError)


def test_numpy_is_asked_once_for_each_kind_of_call(monkeypatch):
    asked = []
    monkeypatch.setattr(validation, "_accepted", set())
    monkeypatch.setattr(validation, "untraced", lambda real=validation.untraced: asked.append(1) or real())
    fg.grad(lambda x: sum(np.sum(np.roll(x, k, axis=1)[0]) for k in range(100, 200)))(X)
    assert len(asked) == 1


def test_a_class_may_ask_for_the_first_word():
    class Scale:
        __array_ufunc__ = None

        def __rmul__(self, x):
            return 3 * x

    class Shift(np.lib.mixins.NDArrayOperatorsMixin):
        def __array_ufunc__(self, ufunc, method, x, _):
            return ufunc(x, 5.0)

    assert fg.grad(lambda x: np.sum(x * Scale() + np.multiply(x, Shift())))(np.ones(2)).tolist() == [8, 8]


def test_a_subclass_with_arithmetic_of_its_own_is_followed_but_refused_as_a_tangent():
    class Kilometres(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs):
            return ufunc(*(1000 * x.view(np.ndarray) if x is self else x for x in inputs))

    far = np.ones(2).view(Kilometres)
    assert fg.grad(lambda x: np.sum(x * far))(np.ones(2)).tolist() == [1000, 1000]
    with pytest.raises(fg.TraceError, match="Kilometres"):
        fg.jvp(np.sum, (np.ones(2),), (far,))


def test_a_dtype_that_is_given_as_a_class_keeps_the_derivative():
    assert fg.grad(lambda x: np.subtract(1, x, dtype=np.dtypes.Float64DType).sum())(np.ones(2)).tolist() == [-1, -1]
    with pytest.raises(fg.TraceError, match="object"):
        fg.grad(lambda x: np.subtract(1, x, dtype=object).sum())(np.ones(2))


SPECIAL = [0.0, 1.0, -2.0, np.inf, -np.inf, np.nan]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_complex_functions_at_infinities_and_the_ends_of_the_range():
    def f(z):
        ufuncs = np.sqrt, np.exp, np.log, np.sin, np.cos, np.sinh, np.cosh, np.tanh
        return [*(ufunc(z) for ufunc in ufuncs), z**0.5, z**-1, np.isclose(z, z) + 0j]

    parts = [*SPECIAL, 710.0, 1.5e308, 1e-307]
    z = np.array([complex(a, b) for a in parts for b in parts])
    for found, expected in zip(fg.jit(f, strict=True)(z), f(z), strict=True):
        is_signed = np.repeat(np.isfinite(z), 2)  # the standard leaves some signs open
        found, expected = (np.where(is_signed, y.view(float), abs(y.view(float))) for y in (found, expected))
        np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-300)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_way
def test_the_sign_of_complex_infinities(way):
    z = np.array([complex(a, b) for a in SPECIAL for b in SPECIAL])
    np.testing.assert_allclose(way(np.sign, z).view(float), np.sign(z).view(float), rtol=1e-15)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("unit", [1, 1j])
def test_interpolation_between_infinities(unit):
    compiled, x = fg.jit(np.interp, strict=True), np.array([-np.inf, -1, 0, 0.5, 1, 2, np.inf])
    for xp in ([0, 1], [-np.inf, 1], [0, np.inf], [-np.inf, np.inf]):
        for fp in np.array([(a, b) for a in SPECIAL for b in SPECIAL]):
            fp = fp if unit == 1 else np.stack([np.ones(2), fp], 1).view(complex)[:, 0]
            expected = np.interp(x, xp, fp)
            np.testing.assert_array_equal(compiled(x, np.array(xp, float), fp).view(float), expected.view(float))


def test_the_phase_of_a_complex_determinant():
    def phase(s):
        return np.angle(np.linalg.slogdet((s + 1j) * np.eye(2))[0])  # 2 arctan(1 / s)

    assert np.allclose([fg.grad(phase)(2.0), fg.jvp(phase, (2.0,), (1.0,))[1]], -0.4)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.5.0", reason="the option is new in NumPy 2.5")
@each_way
@pytest.mark.parametrize("dtype", ["f8", "u1", "?", "c16"])
def test_sorting_in_descending_order(dtype, way):
    def f(x):
        x = x.astype(dtype) if dtype[0] in "fc" else np.nan_to_num(x).astype(dtype)
        return np.sort(x, descending=True), np.argsort(x, descending=True, stable=True)

    x = np.array([1, np.nan, 0, 3, 1, 0])
    assert_same(way(f, x), f(x))
