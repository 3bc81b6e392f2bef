"""What the table cannot show: errors, removable singularities, and calls by SciPy's own names."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import scipy
from scipy import interpolate, linalg, ndimage, sparse, special, stats
from scipy.spatial.distance import cdist

import flatgrad as fg
from flatgrad.scipy import dispatch
from flatgrad.scipy.inlined import is_listed

X = np.array([1.0, 2.0, 4.0])
modes = pytest.mark.parametrize("mode", [lambda f: f, fg.jit], ids=["plain", "jit"])
LinAlgError = np.linalg.LinAlgError


def test_the_manual_lists_only_what_is_covered():
    page = (Path(__file__).parents[3] / "docs/scipy.md").read_text()
    rows = re.findall(r"^\| `([a-z.]+)` \| (.*)", page.partition("## What is covered")[2].partition("\n## ")[0], re.M)
    assert len(rows) > 10
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            function = functools.reduce(getattr, [*module.split("."), name], scipy)
            assert dispatch.dispatcher(function) and (function in dispatch.FUNCTIONS or is_listed(function)), name


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: stats.tukeylambda.pdf(x, 1), "scipy.stats.tukeylambda.pdf"),
        (lambda x: stats.poisson(x[0]).ppf(0.5), "scipy.stats.poisson.ppf"),
        (lambda x: stats.gamma.rvs(x), "scipy.stats.gamma.rvs in a shape"),
        (lambda x: interpolate.barycentric_interpolate(X, X, x), "barycentric_interpolate"),
        (lambda x: interpolate.UnivariateSpline(X, x, k=1)(x), "smoothing"),
        (lambda x: interpolate.CubicSpline(X, x).roots(), "CubicSpline.roots"),
        (lambda x: linalg.qr(np.diag(x), pivoting=True)[0], "pivoting"),
        (lambda x: cdist(x[None], x[None], "hamming"), "metric='hamming'"),
    ],
)
def test_refusals_name_the_cause_and_the_line(f, message):
    with pytest.raises(fg.TraceError, match=rf"test_edges.py:\d+.*{message}"):
        fg.grad(lambda x: np.sum(f(x)))(X)


def test_a_traced_sigma_with_no_radius_is_specialised():
    compiled = fg.jit(lambda x: ndimage.gaussian_filter(x, x[0]), strict=True)
    for x in (X, X / 2):
        np.testing.assert_allclose(compiled(x), ndimage.gaussian_filter(x, x[0]))


FAILURES = [
    (lambda x: interpolate.interp1d(X, X)(2 * x), ValueError, "interpolation range"),
    (lambda x: interpolate.CubicSpline(-x, X)(1.0), ValueError, "strictly increasing"),
    (lambda x: linalg.solve(np.diag(x), x + np.inf), ValueError, "infs or NaNs"),
    (lambda x: linalg.solve_banded((0, 0), x[None] - 1, x), LinAlgError, "singular"),
    (lambda x: linalg.sqrtm(np.diag(x - 1)), LinAlgError, "no derivative at a singular"),
    (lambda x: np.linalg.eigvals(np.eye(2) + np.eye(2, k=1) * x[0]).real, LinAlgError, "repeated"),
    (lambda x: np.roots(x - 1).real, ValueError, "leading coefficient"),
    (lambda x: sparse.linalg.gmres(sparse.diags(x - 1), x, maxiter=2)[0], LinAlgError, "gmres did not converge"),
]


@pytest.mark.parametrize("mode", [lambda f: f, pytest.param(fg.jit, marks=pytest.mark.slow)], ids=["plain", "jit"])
@pytest.mark.parametrize(("f", "kind", "message"), FAILURES)
@pytest.mark.filterwarnings("ignore:Matrix is singular")
def test_failures_at_run_time(mode, f, kind, message):
    with pytest.raises(kind, match=message):
        mode(fg.grad(lambda x: np.sum(f(x))))(X)


@modes
def test_a_simple_eigenvalue_beside_defective_ones(mode):
    def growth(fertility):
        leslie = np.diag([0.5, 0.5, 0.5], -1)
        leslie[0, :2] = fertility
        return np.max(np.abs(np.linalg.eigvals(leslie)))

    np.testing.assert_allclose(mode(fg.grad(growth))(np.array([1.0, 4.0])), [2 / 3, 1 / 6])


def test_eigenvalues_of_a_badly_scaled_matrix():
    slope = fg.grad(lambda k: np.linalg.eig(np.array([[0, 1], [-k, 0]]))[0].imag.max())(1e16)
    np.testing.assert_allclose(slope, 0.5e-8)


@pytest.mark.parametrize("a", [1e-3, 0.4, 7.0, 5e3])
@pytest.mark.parametrize("q", [1e-12, 0.3, 0.9])
def test_incomplete_functions_in_their_parameters(a, q):
    step = 1e-3 * min(a, a**0.5)
    for f, inverse, others in [
        (special.gammainc, special.gammaincinv, ()),
        (special.betainc, special.betaincinv, (3.0,)),
    ]:
        x = max(inverse(a, *others, q), 1e-200)
        differences = [f(a + k * step, *others, x) - f(a - k * step, *others, x) for k in (1, 2, 3)]
        np.testing.assert_allclose(fg.grad(f)(a, *others, x), np.dot([45, -9, 1], differences) / (60 * step), rtol=1e-8)


def test_coincident_points_have_a_gradient():
    points = np.array([[0.0, 0.0], [3.0, 4.0]])
    np.testing.assert_allclose(fg.grad(lambda p: cdist(p, p).sum())(points), [[-1.2, -1.6], [1.2, 1.6]])


def test_a_frozen_distribution_keeps_the_parameters_that_it_was_given():
    def f(x):
        dist = stats.norm(x)
        x[:] = 0
        return dist.mean().sum() * isinstance(interpolate.CubicSpline(X, x), interpolate.PPoly)

    assert fg.grad(f)(X).tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["linear", "previous", "zero"])
def test_an_ode_sees_the_jumps_of_an_interpolant(kind):
    """u(T) is the integral of the table up to a T, over a."""
    table = interpolate.interp1d([0.0, 1, 2, 3], [1.0, 3, 0, 2], kind)

    def end(a):
        solution = fg.ode.solve(lambda t, u, a: table(a * t) + 0 * u, np.zeros(1), (0.0, 2.5), a, rtol=1e-9, atol=1e-11)
        return solution.u[-1, 0]

    area = scipy.integrate.quad(table, 0, 2.5, points=[1, 2])[0]
    np.testing.assert_allclose(fg.grad(end)(1.0), 2.5 * table(2.5) - area, rtol=1e-5)


@modes
def test_the_wasserstein_distance_where_the_samples_share_values(mode):
    """Every value has to move up, so the distance is the difference of the means."""
    slopes = mode(fg.grad(stats.wasserstein_distance, (0, 1)))(np.arange(3.0), np.array([3.0, 1.0, 2.0]))
    np.testing.assert_allclose(slopes, np.repeat([[-1 / 3], [1 / 3]], 3, 1))
    distance = mode(lambda w: fg.jvp(lambda w: stats.wasserstein_distance(X, [2, 9], w, [3, 1]), (w,), (w,))[0])
    assert distance(X) == pytest.approx(stats.wasserstein_distance(X, [2, 9], X, [3, 1]))
    with pytest.raises(ValueError, match="non-negative"):
        distance(X - 1.5)


def test_a_loguniform_distribution_over_the_range_of_floats():
    def f(x):
        wide = stats.loguniform(1e-200, 1e200)
        return wide.cdf(x), wide.pdf(x), wide.ppf(x / 5), wide.isf(x / 5)

    np.testing.assert_allclose(fg.jit(f, strict=True)(X), f(X), rtol=1e-11)


@pytest.mark.parametrize("family", [stats.gamma, stats.wrapcauchy, stats.vonmises])
def test_draws_with_a_traced_location(family):
    def f(loc, rng):
        return family.rvs(0.5, loc, 2.0, 5, random_state=rng)

    found, expected = (g(-100.0, np.random.default_rng(0)) for g in (fg.jit(f, strict=True), f))
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("kind", ["linear", "previous", "quadratic"])
@pytest.mark.parametrize("dtypes", ["fff", "ffd", "dff", "fdf", "fFf"])
def test_the_dtype_of_interp1d(kind, dtypes):
    def f(x, y, at):
        return interpolate.interp1d(x, y, kind)(at)

    args = [X.astype(dtype) for dtype in dtypes]
    assert fg.jit(f, strict=True)(*args).dtype == f(*args).dtype
