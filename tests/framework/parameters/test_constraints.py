import numpy as np
import pytest
import scipy.special
from oracles import assert_same, check_everything

import flatgrad as fg
from flatgrad.constraints import interval, ordered, positive, positive_definite, simplex

FREE = np.array([0.3, -1.2, 0.0, 2.0, -0.4, 0.9])
LOW, HIGH = np.array([-1, 0, -np.inf, -np.inf, 2, 5]), np.array([1, np.inf, 3, np.inf, 2.5, 50])

# The constraint, whether a value is in its set, and the numbers whose volume the Jacobian measures.
SETS = {
    "positive": (positive, lambda x: np.all(x > 0), np.ravel),
    "interval": (interval(LOW, HIGH), lambda x: np.all((x > LOW) & (x < HIGH)), np.ravel),
    "simplex": (simplex, lambda x: np.all(x > 0) and np.isclose(x.sum(), 1), lambda x: x[:-1]),
    "ordered": (ordered, lambda x: np.all(np.diff(x) > 0), np.ravel),
    "positive_definite": (
        positive_definite,
        lambda x: np.array_equal(x, x.T) and np.linalg.eigvalsh(x)[0] > 0,
        lambda x: x[np.tril_indices(3)],
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_the_set_the_inverse_and_the_jacobian_by_differences(name):
    constraint, holds, measured = SETS[name]
    for free in [FREE, np.zeros(6), *np.random.default_rng(0).normal(0, 2, (5, 6))]:
        assert holds(constraint(free))
        np.testing.assert_allclose(constraint.inverse(constraint(free)), free, atol=1e-8)
        rows = [measured(constraint(free + h)) - measured(constraint(free - h)) for h in 1e-5 * np.eye(6)]
        assert constraint.log_jacobian(free) == pytest.approx(np.linalg.slogdet(np.divide(rows, 2e-5))[1], abs=1e-5)


@pytest.mark.parametrize("name", SETS)
def test_batches_lists_and_dtypes(name):
    constraint, batch = SETS[name][0], np.stack([FREE, -FREE])
    assert_same(constraint(batch), np.stack([constraint(row) for row in batch]))
    assert constraint.log_jacobian(batch) == pytest.approx(sum(map(constraint.log_jacobian, batch)))
    assert_same(constraint([1, 0, 2, 0, 0, -1]), constraint(np.array([1.0, 0, 2, 0, 0, -1])))
    assert_same(constraint.inverse(constraint(batch).tolist()), batch, atol=1e-12)
    single = constraint(FREE.astype(np.float32))
    assert single.dtype == constraint.inverse(single).dtype == np.float32


@pytest.mark.sampled
@pytest.mark.parametrize("name", SETS)
def test_under_every_transform(name):
    c = SETS[name][0]
    check_everything(lambda free: (c(free), c.log_jacobian(free), c.inverse(c(free))), FREE)


def test_the_ends_of_an_interval_keep_their_digits_and_may_be_traced():
    np.testing.assert_allclose(interval(0, 1)([-700.0, -30.0]), scipy.special.expit([-700, -30]), rtol=1e-12)
    assert interval(-1, 0)(40.0) == pytest.approx(-np.exp(-40), rel=1e-12, abs=0)
    assert interval(0.1, 0.3)([-1e4, 1e4]).tolist() == [0.1, 0.3] and interval(0, 1).log_jacobian(-1e4) == -1e4
    assert fg.jit(fg.grad(lambda high: interval(1.0, high)(0.0)))(3.0) == pytest.approx(0.5)
    assert interval(0, 1) == interval(0.0, 1.0) != interval(0, 2)


@pytest.mark.parametrize(
    ("constraint", "value", "message"),
    [
        (positive, [1.0, -2.0], "k must be positive and finite, but has the value -2"),
        (positive, 0.0, "k must be positive"),
        (positive, np.nan, "k must be positive"),
        (interval(0, 1), 1.0, r"k must be strictly inside interval\(0.0, 1.0\)"),
        (interval(0, [1, 2]), [0.5] * 3, r"k has the shape \(3,\)"),
        (simplex, [0.5, 0.6], "k must be positive, with a sum of 1"),
        (simplex, 1.0, "k: expected a vector"),
        (ordered, [1.0, 1.0], "k must be finite and strictly increasing"),
        (positive_definite, [[1.0, 2.0], [2.0, 1.0]], "k must be symmetric and positive definite"),
        (positive_definite, [[1.0, 0.5], [0.0, 1.0]], "k must be symmetric"),
        (positive_definite, np.ones((2, 2)), "k must be symmetric and positive definite"),
        (positive_definite, -np.eye(2), "k must be symmetric and positive definite"),
        (positive_definite, np.ones((2, 3)), "k: expected a square matrix"),
    ],
)
@pytest.mark.parametrize("run", [lambda f: f, pytest.param(fg.jit, marks=pytest.mark.slow)], ids=["plain", "jit"])
def test_a_value_outside_the_set_is_named(constraint, value, message, run):
    with pytest.raises(ValueError, match=message):
        run(lambda x: constraint.inverse(x, "k"))(np.array(value))


def test_other_bad_input():
    with pytest.raises(ValueError, match="needs low < high"):
        interval(1, [2, 1])
    with pytest.raises(ValueError, match=r"n \(n \+ 1\) / 2 free numbers, not 4"):
        positive_definite(np.zeros(4))
    with pytest.raises(TypeError, match="real numbers"):
        positive(1j)
