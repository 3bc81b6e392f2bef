"""How a call chooses between SciPy's code and ours."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from ways import falls_back

import flatgrad as fg
import flatgrad.scipy as sp
from flatgrad.scipy import dispatch
from flatgrad.scipy.dispatch import dispatcher

X = np.array([1.0, 2.0, 4.0])
modes = pytest.mark.parametrize("mode", [fg.grad, fg.jit], ids=["grad", "jit"])


def test_a_wrapper_passes_for_the_original():
    assert sp.special.erf is scipy.special.erf and sp.constants is scipy.constants
    assert sp.optimize.OptimizeWarning is scipy.optimize.OptimizeWarning
    assert inspect.signature(sp.optimize.golden) == inspect.signature(scipy.optimize.golden)
    assert isinstance(sp.optimize.minimize_scalar(lambda x: x * x), sp.optimize.OptimizeResult)
    assert pickle.loads(pickle.dumps(sp.special.logsumexp))(X) == scipy.special.logsumexp(X)
    assert dir(sp.special) == sorted(scipy.special.__all__)
    with pytest.raises(AttributeError, match=r"flatgrad\.scipy\.special.* 'logsumpexp'"):
        sp.special.logsumpexp  # noqa: B018


def test_only_scipy_has_dispatchers():
    assert [dispatcher(f) for f in (np.sum, len, [].append, X.sum, int, modes, lambda: 0, sp.special.softmax)] == [
        None
    ] * 8


def test_with_nothing_traced_in_reach_scipy_runs():
    def f(x):
        table = np.ones(3, like=x)  # an array that could hold traced values, and does not
        count = sp.optimize.ridder(lambda t: t - table.sum(), 0, 5) + sp.special.logsumexp(table - np.log(3))
        assert type(count) is np.float64
        return x * round(count)

    assert fg.grad(f)(1.0) == 4


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: sp.optimize.golden(lambda t: (t - x[0]) ** 2), "optimize.golden"),
        (lambda x: sp.optimize.golden(lambda t, a: (t - a) ** 2, args=(x[0],)), "optimize.golden"),
        (lambda x: sp.optimize.lsq_linear(np.eye(3), x).cost, "optimize.lsq_linear"),
        (lambda x: sp.ndimage.grey_dilation(X, structure=x)[0], "ndimage.grey_dilation"),
        (lambda x: sp.signal.medfilt(x)[0], "signal.medfilt"),
    ],
)
def test_what_is_not_covered_is_named(f, name):
    message = rf"test_dispatch.py:\d+ passes a traced value to scipy.{name},"
    with pytest.raises(fg.TraceError, match=message):
        fg.grad(f)(X)
    falls_back(f, X, match=message)


def test_options_and_closures(monkeypatch):
    override = dispatch.Override(lambda func, args=(): func(2.0, *args), frozenset(["tol"]))
    monkeypatch.setitem(dispatch.FUNCTIONS, scipy.optimize.golden, override)
    golden = dispatcher(scipy.optimize.golden)
    assert fg.grad(lambda a: golden(lambda t: t * a, (), None, 1e-3, maxiter=5000))(1.0) == 2
    with pytest.raises(fg.TraceError, match=r"test_dispatch.py:\d+ calls scipy.optimize.golden with the option brack"):
        fg.grad(lambda a: golden(lambda t: t * a, (), (0, 1)))(1.0)


def test_a_ufunc_takes_a_list():
    assert fg.grad(lambda a: dispatcher(scipy.special.expit)([a, 2 * a]).sum())(0.0) == 0.75
