import subprocess
import sys

import numpy as np
import pytest
import scipy.special as sp
from oracles import assert_same, check_compiled, check_derivatives, check_everything

import flatgrad as fg
from flatgrad import special
from flatgrad.ad.numpy.exponentials import erf, expit
from flatgrad.ad.primitives.special import SPECIAL

X = np.random.default_rng(0).normal(size=(2, 3))
UNARY = [name for name in SPECIAL if getattr(getattr(sp, name), "nin", 0) == 1 and name not in ("wofz", "ndtri_exp")]


def test_scipy_is_not_imported_with_flatgrad():
    code = "import sys, flatgrad.special, flatgrad.linalg, flatgrad.random; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [None, -1, (0, 1)])
def test_values_are_scipys(name, axis):
    for x in (X, 1000 * X, X.astype(np.float32), X.tolist(), np.arange(6).reshape(2, 3)):
        assert_same(getattr(special, name)(x, axis=axis), getattr(sp, name)(np.asarray(x), axis=axis))


def test_weights_and_signs():
    b = np.array([1.0, -2.0, 0.0])
    options = {"axis": 1, "b": b, "keepdims": True, "return_sign": True}
    assert_same(special.logsumexp(X, **options), sp.logsumexp(X, **options))
    assert special.logsumexp([1.0, 1e4], b=[1.0, 0.0]) == 1
    check_derivatives(lambda x, b: special.logsumexp(x, 1, b, return_sign=True)[0], (X, b), 2)


def test_every_transform():
    functions = (special.logsumexp, special.softmax, special.log_softmax)
    check_everything(lambda x: [*(f(x, 1) for f in functions), erf(x), expit(x)], X)
    check_derivatives(special.logsumexp, (X + 1j * X[::-1],), 2)


def test_masked_entries_get_no_gradient():
    x = np.array([[0.0, -np.inf, 0.0], [-np.inf, -np.inf, -np.inf]])
    assert special.logsumexp(x, 1).tolist() == [np.log(2), -np.inf]
    assert fg.grad(lambda x: special.logsumexp(x, 1)[0])(x).tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
    assert special.logsumexp(np.zeros(0)) == -np.inf


@pytest.mark.parametrize("name", UNARY)
def test_fourth_derivatives(name):
    third = fg.grad(fg.grad(fg.grad(getattr(sp, name))))
    check_derivatives(third, (np.float64(0.6),))


def test_derivatives_in_the_tails_and_at_zero():
    np.testing.assert_allclose(fg.grad(sp.log_ndtr)(-1e6), 1e6 + 1e-6, rtol=1e-14)
    np.testing.assert_allclose(fg.grad(sp.expit)(50.0), np.exp(-50), rtol=1e-14)
    assert fg.grad(sp.log_ndtr)(50.0) == fg.grad(sp.expit)(-1000.0) == 0
    assert fg.grad(sp.j1)(0.0) == fg.grad(sp.i1)(0.0) == 0.5
    assert fg.grad(sp.xlogy, 1)(0.0, 0.0) == 0
    check_derivatives(sp.digamma, (np.array([-1.5, -0.3]),), 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_formulas_at_extremes(dtype):
    x = np.array([-np.inf, -800, -30, -2.5, -1, 0, 1e-20, 0.1, 0.5001, 0.99, 1, 20, 800, np.inf, np.nan], dtype)

    def everything(x):
        with_c = [getattr(sp, name) for name, row in SPECIAL.items() if row.c]
        return [f(x) if f.nin == 1 else f(x[:, None], x) for f in with_c]

    for found, expected in zip(fg.jit(everything)(x), everything(x), strict=True):
        info = np.finfo(dtype)
        np.testing.assert_allclose(found, expected, rtol=2000 * info.eps, atol=info.tiny, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scipys_own_c_gives_the_values_of_its_ufuncs(dtype):
    rng, ufuncs = np.random.default_rng(0), [getattr(sp, name) for name, row in SPECIAL.items() if not row.c]
    ufuncs = [f for f in ufuncs if isinstance(f, np.ufunc)]
    x = rng.permuted(np.tile([-3.5, -1, 0, 2, 40, np.nan, *rng.uniform(0, 1, 24)], (4, 1)), axis=1)

    def everything(x, n):
        plain = [f(*x[: f.nin]) for f in ufuncs if "d" * f.nin + "->d" in f.types or f is sp.wofz]
        with_degree = [f(n, *x[1 : f.nin]) for f in ufuncs if f.types[0][0] in "lp"]
        return [*plain, *with_degree, sp.jv(x[0, :5, None], x[1]), sp.i0(x[:0]), sp.zeta(2, x), sp.jv(2, 1j * x)]

    jitted, args = fg.jit(everything, strict=True), (x.astype(dtype), rng.integers(0, 9, (3, 1)))
    for found, expected in zip(jitted(*args), everything(*args), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert "back to Python" not in str(jitted.explain(*args))


def test_an_error_that_scipys_loop_raises():
    jitted = fg.jit(lambda x: sp.k0(x), strict=True)
    assert np.isnan(jitted(-np.ones(2))).all()
    with sp.errstate(all="raise"), pytest.raises(sp.SpecialFunctionError):
        jitted(-np.ones(2))


def test_special_functions_in_a_loop_and_on_threads():
    def f(x):
        total = 1.0
        for own in x[:50]:
            total = sp.gammaln(total + own) ** 2 + sp.i0e(total)
        return total + np.sum(sp.log_ndtr(x) + sp.voigt_profile(x, 1.0, 0.5))

    both, x = fg.jit(fg.value_and_grad(f), strict=True), np.linspace(0.1, 1, 100_003)
    assert_same(both(x), (f(x), fg.grad(f)(x)))
    assert "back to Python" not in str(both.explain(x))


def test_integers_and_weak_scalars_promote_as_in_scipy():
    check_compiled(lambda n, x: (sp.gammaln(n), sp.xlogy(2, x)), (np.arange(1, 4), X.astype(np.float32) ** 2), False)


def test_what_has_no_rule_is_refused():
    with pytest.raises(fg.TraceError, match="jv with respect to the order"):
        fg.grad(sp.jv)(1.0, 2.0)
    with pytest.raises(fg.TraceError, match="only real"):
        fg.grad(lambda z: abs(sp.ive(0, z)))(1j)
    with pytest.raises(fg.TraceError, match="cannot trace"):
        fg.grad(sp.spence)(1.0)
