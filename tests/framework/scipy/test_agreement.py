"""SciPy's own values, shapes and errors at the edges, where a formula of ours or the hooks could differ."""

import numpy as np
import pytest
import scipy.sparse.linalg as spl
from scipy import integrate, interpolate, linalg, ndimage, optimize, signal, sparse, special, stats

import flatgrad as fg
from flatgrad import tree

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.array([1.0, 2.0, 4.0])
ways = pytest.mark.parametrize(
    "traced",
    [
        lambda f, x: fg.jvp(f, (x,), (x,))[0],
        pytest.param(lambda f, x: fg.jit(f, strict=True)(x), marks=pytest.mark.slow),
    ],
    ids=["plain", "jit"],
)

SAME = {
    "shift at order four": (lambda a: ndimage.shift(a, (0, 1), order=4), np.arange(20.0).reshape(5, 4)),
    "an output array": (lambda a: ndimage.sobel(a, output=np.zeros(3, np.float32)), X),
    "several moments": (lambda a: stats.moment(a, [2, 3, 4]), X),
    "constant data": (lambda a: (stats.zscore(a), stats.skew(a), stats.kurtosis(a)), np.full(3, 0.1)),
    "missing data": (lambda a: stats.skew(a, nan_policy="omit"), np.append(X, np.nan)),
    "a whole result": (lambda a: stats.linregress(X, a**2).intercept_stderr, X),
    "a grid with one point": (
        lambda at: interpolate.RegularGridInterpolator(([0.0], [0.0, 1.0]), np.array([[1.0, 3.0]]))(at),
        np.array([0.0, 0.5]),
    ),
    "a NaN stays local": (lambda y: interpolate.interp1d([0, 1, 2, 3], y, "slinear")(0.5), np.append(X, np.nan)),
    "monotone columns": (lambda y: interpolate.PchipInterpolator(X, np.outer(y, [1, -1, 0]))(3.0), X),
    "overlap and add": (lambda a: signal.oaconvolve(np.sin(np.arange(200) * a[0]), a, "same"), X),
    "an array of widths": (lambda y: integrate.trapezoid(y, dx=X[:2, None], axis=0), np.arange(6.0).reshape(3, 2)),
    "binom of many trials": (lambda p: stats.binom.pmf(1, 1e15, p), 1e-15),
    "t of infinite df": (lambda x: stats.t.cdf(x, np.inf), 0.5),
    "boxcox of 0": (lambda x: special.boxcox(x, 0.0), 0.0),
    "truncnorm in a tail": (lambda q: stats.truncnorm.ppf(q, 39, 40), 0.5),
    "logsumexp near 0": (special.logsumexp, np.array([0.0, -40])),
    "cho_factor": (lambda a: linalg.cho_factor(np.outer(a, a) + np.eye(3))[0], X),
    "an infinite order": (lambda a: linalg.norm(a, np.inf), X),
    "an empty matrix": (lambda a: linalg.eigh(np.outer(a, a)[:0, :0]), X),
}


@ways
@pytest.mark.parametrize("name", SAME)
def test_values(traced, name):
    f, x = SAME[name]
    for found, expected in zip(tree.leaves(traced(f, x)), tree.leaves(f(x)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9 * (name == "shift at order four"), strict=True)


@ways
@pytest.mark.parametrize(
    "f",
    [
        lambda y: optimize.curve_fit(lambda x, a, b: a * x + b, np.array([1, np.nan, 3]), y)[0],
        lambda y: signal.sosfilt(signal.butter(4, 0.3, output="sos"), y * np.ones((3, 3)), zi=np.ones((2, 2)))[0],
        lambda y: linalg.eigvalsh(np.diag(y), driver="gv"),
        lambda y: interpolate.RegularGridInterpolator([X], y, method="cubic")([2.0]),
    ],
)
def test_bad_input_raises(traced, f):
    with pytest.raises(ValueError) as expected:
        f(X)
    with pytest.raises(ValueError, match=str(expected.value)[:20]):
        traced(f, X)


def test_derivatives_far_out_take_no_longer():
    slope = fg.grad(lambda power: special.boxcox(np.array([0.0, 2.0]), power)[1])(-0.5)
    assert slope == pytest.approx(4 - 2**0.5 * (2 + np.log(2)))
    assert fg.grad(special.digamma)(-1e10 + 0.5) == pytest.approx(np.pi**2)


def test_a_complex_root_of_a_real_matrix():
    def root(x):
        return linalg.sqrtm(np.diag(-x))

    with pytest.raises(fg.TraceError, match="pass a complex matrix"):
        fg.jvp(root, (X,), (X,))
    with pytest.warns(fg.FallbackWarning):
        np.testing.assert_allclose(fg.jit(root)(X), root(X))


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_only_a_failed_search_depends_on_its_start(wrap):
    def end(start, most):
        return optimize.minimize(lambda v: np.sum(np.cosh(v - 1)), start, options={"maxiter": most}).x[0]

    assert not wrap(fg.grad(lambda start: end(start, 99)))(X).any()
    with pytest.raises(fg.ConvergenceError):
        wrap(fg.grad(lambda start: end(start, 2)))(X)


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_objects_made_outside(wrap):
    factors, shifts = spl.splu(sparse.csc_array(np.diag(X))), spl.aslinearoperator(np.diag(X))
    np.testing.assert_allclose(wrap(fg.grad(lambda b: np.sum(factors.solve(b) + shifts @ b)))(X), 1 / X + X)


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_arrays_that_scipy_may_write_or_reach(wrap):
    def f(x):
        a = np.eye(3)
        a[0] += x
        total = np.sum(spl.LinearOperator((3, 3), lambda v: a @ v, dtype=float) @ np.ones(3))
        if x[0] > 0:
            total += linalg.solveh_banded(x[None].copy(), np.ones(3), overwrite_ab=True).sum()
        stored = sparse.coo_matrix((x, ([0, 1, 2], [0, 1, 2])))
        stored.eliminate_zeros()
        return total + stored.sum()

    np.testing.assert_allclose(wrap(fg.grad(f))(X), 2 - 1 / X**2)


def test_a_function_in_c_fills_an_array_of_constants():
    def f(x):
        out = np.zeros(3, like=x)
        ndimage.median_filter(X, 3, output=out)
        return x @ out

    assert fg.grad(f)(X).tolist() == ndimage.median_filter(X, 3).tolist()


def test_a_leading_zero_keeps_its_derivative():
    assert fg.grad(lambda b: signal.tf2ss([b, 1], [1, 2, 3])[2].sum())(0.0) == 1


def test_scipys_handler_does_not_swallow_a_missing_derivative():
    def f(a):
        try:
            return np.linalg.eigvals(np.eye(2) + np.eye(2, k=1) * a).real.sum()
        except ValueError:
            return 0.0

    with pytest.raises(fg.TraceError, match="repeated"):
        fg.jvp(f, (1.0,), (1.0,))


def test_no_number_comes_of_what_has_no_derivative():
    with pytest.raises(fg.TraceError, match="repeated"):
        fg.grad(lambda d: spl.eigsh(sparse.diags(d), 1)[0][0])(np.array([1.0, 2, 3, 5, 5]))
    with pytest.warns(spl.MatrixRankWarning):
        assert np.isnan(fg.grad(lambda d: spl.spsolve(sparse.diags(d, format="csc"), X).sum())(X - 1)).all()


def test_a_loop_over_scipys_python_is_compiled_once():
    def total(x):
        found = 0.0
        for i in range(1000):
            y = np.sin(x * i + 1)
            found += stats.skew(y) + stats.pearsonr(X, y)[0] + stats.linregress(X, y).slope
        return found

    assert "unrolled 1000" not in str(fg.jit(total, strict=True).explain(X))


def test_an_operator_of_ones_own_that_holds_traced_values():
    class Scaling(spl.LinearOperator):
        def __init__(self, factors):
            super().__init__(float, (3, 3))
            self.factors = factors

        def _matvec(self, v):
            return self.factors * v

    slope = fg.grad(lambda x: spl.cg(Scaling(x), np.ones(3), rtol=1e-12)[0].sum())(X)
    np.testing.assert_allclose(slope, -1 / X**2)
