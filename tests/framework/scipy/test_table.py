"""Each covered function against SciPy's value and finite differences: plain, under vmap and under jit."""

import contextlib
import functools
import importlib
from pathlib import Path

import numpy as np
import pytest
import scipy
from oracles import copied, difference, inner, random_like

import flatgrad as fg
import flatgrad.scipy
from flatgrad import tree

ROWS_PER_COMPILATION = 8
FILES = sorted(path.stem for path in Path(__file__).parent.glob("*_rows.py"))
ROWS = {file: importlib.import_module(f".{file}", __package__).ROWS for file in FILES}


def each(slow):
    return [
        pytest.param(row, id=f"{file.removesuffix('_rows')}-{row.name}", marks=[pytest.mark.slow] * slow(row))
        for file, rows in ROWS.items()
        for row in rows
    ]


def groups():
    for file, rows in ROWS.items():
        name = file.removesuffix("_rows")
        if chosen := [row for row in rows if row.compiled]:
            yield pytest.param(chosen, id=name)
        rest = [row for row in rows if not row.compiled]
        for i in range(0, len(rest), ROWS_PER_COMPILATION):
            yield pytest.param(rest[i : i + ROWS_PER_COMPILATION], id=f"{name}-{i}", marks=pytest.mark.slow)


def theirs(row):
    return lambda *args: row.f(scipy, *copied(args))


def ours(row):
    return functools.partial(row.f, flatgrad.scipy)


def assert_close(found, expected, rtol, name=""):
    for a, b in zip(map(np.asarray, tree.leaves(found)), map(np.asarray, tree.leaves(expected)), strict=True):
        assert (a.shape, a.dtype.kind) == (b.shape, b.dtype.kind), name
        size = np.max(np.abs(b * 1.0), initial=0, where=np.isfinite(b))
        np.testing.assert_allclose(a * 1.0, b * 1.0, rtol=rtol, atol=rtol * size, err_msg=name)


def finite(values):
    """Outside a distribution's support or an interpolant's range there is nothing to differentiate."""
    return tree.map(lambda y: np.where(np.isfinite(y), y, 0), values)


def check_derivatives(f, oracle, row, order):
    rng = np.random.default_rng(order)
    direction = tree.map(lambda x: random_like(x, rng), row.args)
    value, pullback = fg.vjp(f, *row.args)
    weights = tree.map(lambda y: random_like(y, rng), value)
    expected = inner(weights, difference(oracle, row.args, direction, row.step))
    found = inner(pullback(weights), direction), inner(weights, fg.jvp(f, row.args, direction)[1])
    np.testing.assert_allclose(found, expected, rtol=row.slope, atol=row.slope)
    if order > 1:
        for slope in (lambda *a: fg.vjp(f, *a)[1](weights), lambda *a: fg.jvp(f, a, direction)[1]):
            check_derivatives(slope, slope, row, order - 1)


def with_gradient(row):
    rng = np.random.default_rng(0)
    weights = tree.map(lambda y: random_like(y, rng), theirs(row)(*row.args))

    def both(*args):
        value, pullback = fg.vjp(ours(row), *args)
        return value, pullback(weights)

    return both


def check_batched(row):
    batch = [tree.map(lambda x, k=k: x * (1 - k / 64) if x.dtype.kind in "fc" else x, row.args) for k in range(2)]
    with pytest.warns(fg.FallbackWarning) if row.loops else contextlib.nullcontext():
        value, gradient = fg.vmap(with_gradient(row))(*tree.map(lambda *x: np.stack(x), *batch))
    for found, single, rtol in [
        (value, theirs(row), row.rtol),
        (gradient, lambda *args: with_gradient(row)(*args)[1], row.slope),
    ]:
        assert_close(found, tree.map(lambda *y: np.stack(y), *(single(*element) for element in batch)), rtol)


@pytest.mark.sampled
@pytest.mark.parametrize("row", each(lambda row: row.slow))
def test_value_and_first_derivatives(row):
    assert_close(fg.vjp(ours(row), *row.args)[0], theirs(row)(*row.args), row.rtol)
    check_derivatives(lambda *a: finite(ours(row)(*a)), lambda *a: finite(theirs(row)(*a)), row, 1)


@pytest.mark.parametrize("row", each(lambda row: row.slow or not row.compiled))
@pytest.mark.sampled
def test_vmap_and_higher_derivatives(row):
    check_batched(row)
    check_derivatives(lambda *a: finite(ours(row)(*a)), lambda *a: finite(theirs(row)(*a)), row, row.order)


@pytest.mark.parametrize("rows", list(groups()))
@pytest.mark.sampled
def test_compiled(rows):
    functions = [with_gradient(row) for row in rows]
    together = fg.jit(lambda every: [f(*args) for f, args in zip(functions, every, strict=True)])
    for row, f, (value, gradient) in zip(rows, functions, together([row.args for row in rows]), strict=True):
        assert_close(value, theirs(row)(*row.args), row.rtol, row.name)
        assert_close(gradient, f(*row.args)[1], row.slope, row.name)
