"""In code without hooks, each way out of a trace keeps the derivative, or is an error that names the line and a fix."""

import contextlib
import math
import pickle

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.special
from as_written import recorded
from oracles import assert_same, check_batched, check_compiled, check_derivatives
from ways import compiles, falls_back

import flatgrad as fg

X = np.array([0.3, 0.8, 0.5])
NEW_ARRAY, TO_STACK = r"like=x", r"np\.stack"

# Each is on one line, which the error must name.
# fmt: off
LOSSES = {
    "float": (lambda x: float(x[0]), "NumPy's functions"),
    "complex": (lambda x: complex(x[0]), "NumPy's functions"),
    "math": (lambda x: math.sin(x[0]), "NumPy's functions"),
    "item": (lambda x: x[0].item(), "has_aux"),
    "tolist": (lambda x: x.tolist(), "has_aux"),
    "tobytes": (lambda x: x.tobytes(), "has_aux"),
    "scalar type": (lambda x: np.float64(x[0]), "flatgrad"),
    "write an element": (lambda x: np.zeros(3).__setitem__(0, x[0]), NEW_ARRAY),
    "write a slice": (lambda x: np.zeros(3).__setitem__(slice(None), x), NEW_ARRAY),
    "write a list": (lambda x: np.zeros(2).__setitem__([0, 1], [x[0], 1]), NEW_ARRAY),
    "write through flat": (lambda x: np.zeros(3).flat.__setitem__(0, x[0]), NEW_ARRAY),
    "fill": (lambda x: np.zeros(3).fill(x[0]), NEW_ARRAY),
    "add in place": (lambda x: np.zeros(3).__iadd__(x), NEW_ARRAY),
    "add an object array in place": (lambda x: np.zeros(2).__iadd__(np.array([x[0], x[1]])), NEW_ARRAY),
    "out": (lambda x: np.sin(x, out=np.zeros(3)), NEW_ARRAY),
    "out of a function": (lambda x: np.dot(np.eye(3), x, out=np.zeros(3)), NEW_ARRAY),
    "add.at": (lambda x: np.add.at(np.zeros(3), [0, 0, 1], x), NEW_ARRAY),
    "maximum.at": (lambda x: np.maximum.at(np.zeros(3), [0, 0, 1], x), NEW_ARRAY),
    "copyto": (lambda x: np.copyto(np.zeros(3), x), NEW_ARRAY),
    "put": (lambda x: np.put(np.zeros(3), [0], x[0]), NEW_ARRAY),
    "putmask": (lambda x: np.putmask(np.zeros(3), X > 0.4, x), NEW_ARRAY),
    "fill_diagonal": (lambda x: np.fill_diagonal(np.eye(3), x), NEW_ARRAY),
    "full": (lambda x: np.full(3, x[0], float), NEW_ARRAY),
    "full_like": (lambda x: np.full_like(X, x[0]), NEW_ARRAY),
    "pad with": (lambda x: np.pad(X, 1, constant_values=x[0]), NEW_ARRAY),
    "array with a dtype": (lambda x: np.array([x[0], x[1]], dtype=float), "flatgrad.numpy"),
    "asarray with a dtype": (lambda x: np.asarray(x, float), TO_STACK),
    "astype of an object array": (lambda x: np.array([x[0], x[1]]).astype(float), "flatgrad.numpy"),
    "ufunc on a mixed object array": (lambda x: np.sin(np.array([x[0], 1.0])), TO_STACK),
    "mean of a list": (lambda x: np.mean([x[0], x[1]]), "flatgrad.numpy"),
    "solve on an object array": (lambda x: np.linalg.solve(np.array([[x[0]]]), [1.0]), TO_STACK),
    "complex array": (lambda x: np.array([x[0] * 1j]), TO_STACK),
    "object array made complex": (lambda x: (1j * np.exp(np.array([x[0], x[1]]))).imag, TO_STACK),
    "asarray made complex": (lambda x: (np.asarray(x) * np.array([1, 1j, 2])).real, TO_STACK),
    "fromiter": (lambda x: np.fromiter(x, float), "flatgrad.numpy"),
    "bytes as integers": (lambda x: x.view(np.int64), "astype"),
    "pickle": (lambda x: pickle.dumps(x), "return it"),
    "masked array": (lambda x: x + np.ma.masked_less(X, 0.4), r"np\.where"),
    "unknown function": (lambda x: np.setxor1d(x, x), "custom_vjp"),
    "unknown ufunc": (lambda x: scipy.special.struve(0, x), "custom_vjp"),
    "random draw": (lambda x: np.random.default_rng(0).normal(x), TO_STACK),
    "SciPy's linear algebra": (lambda x: scipy.linalg.lu(np.diag(x)), "docs/scipy.md"),
    "SciPy's quadrature": (lambda x: scipy.integrate.quad(lambda t: t * x[0], 0, 1), "custom_vjp"),
}
NEED_NUMBERS = {
    "if": lambda x: x if x[0] > 0 else -x,
    "int": lambda x: int(x[0]),
    "range": lambda x: range(x.argmax()),
    "slice bound": lambda x: x[: x.argmax()],
    "mask": lambda x: x[x > 0],
    "write of many under a mask": lambda x: x.__setitem__(x > 0, x),
    "nonzero": lambda x: np.nonzero(x),
    "plain table": lambda x: X[x.argmax()],
    "plain table and an array": lambda x: X[(x > 0.4) * 1],
    "take from a plain table": lambda x: np.take(X, x.argmax()),
    "list": lambda x: [1, 2, 3][x.argmax()],
    "shape": lambda x: np.zeros(x.argmax()),
}
# fmt: on
SPECIALISED = set(NEED_NUMBERS) - {"plain table and an array", "take from a plain table"}
TRANSFORMS = {
    "vjp": lambda f: fg.vjp(fg.as_is(f), X),
    "jvp": lambda f: fg.jvp(fg.as_is(f), (X,), (X,)),
    "vmap": lambda f: fg.vmap(fg.as_is(f))(X[None]),
    "jit": lambda f: fg.jit(fg.as_is(f))(X),
}


def line_of(f):
    return rf"test_conversions\.py:{f.__code__.co_firstlineno} "


@pytest.mark.parametrize("name", LOSSES)
def test_losing_a_derivative_is_an_error(name):
    f, fix = LOSSES[name]
    for transform in ("vjp", "jvp"):
        with pytest.raises(fg.TraceError, match=f"{line_of(f)}.*{fix}"):
            TRANSFORMS[transform](f)


def outcome(f):
    """The leaves of the result, or what NumPy has against the call."""
    try:
        return fg.tree.leaves(f())
    except TypeError as error:
        assert not isinstance(error, fg.TraceError)
        return [str(error)]


def check_jit(name, f, message):
    with pytest.raises(fg.TraceError, match=message):
        (recorded if name in SPECIALISED else fg.jit(strict=True))(fg.as_is(f))(X)
    with contextlib.nullcontext() if name in SPECIALISED else pytest.warns(fg.FallbackWarning, match=message):
        assert_same(outcome(lambda: TRANSFORMS["jit"](f)), outcome(lambda: f(X.copy())))


def check_vmaps_loop(f, message):
    with pytest.warns(fg.FallbackWarning, match=message):
        found = outcome(lambda: TRANSFORMS["vmap"](f))
    assert_same([x[0] if isinstance(x, np.ndarray) else x for x in found], outcome(lambda: f(X.copy())))


@pytest.mark.parametrize("name", LOSSES)
def test_with_no_derivative_to_lose_the_result_is_pythons(name):
    f, fix = LOSSES[name]
    message = f"{line_of(f)}.*{fix}"
    check_jit(name, f, message)
    check_vmaps_loop(f, message)


@pytest.mark.parametrize("name", NEED_NUMBERS)
def test_what_needs_the_numbers_is_specialised_or_runs_in_python(name):
    f = NEED_NUMBERS[name]
    message = rf"{line_of(f)}.*(np\.where|flatgrad\.asarray)"
    TRANSFORMS["vjp"](f)
    check_jit(name, f, message)
    check_vmaps_loop(f, message)


@pytest.mark.parametrize("use", [np.sin, float, bool, np.asarray, lambda y: fg.grad(lambda x: x * y)(1.0)])
def test_a_value_that_outlived_its_transform_in_a_generator(use):
    kept = []
    fg.vjp(lambda x: kept.append(x.sum() * k for k in (1, 2)) or x, X)
    with pytest.raises(fg.TraceError, match=r"test_conversions\.py:\d+ .*outlived.*has_aux"):
        use(next(kept[0]))


def test_asarray_cannot_hide_a_write():
    def write_to_the_original(x):
        converted = np.asarray(x)
        x[0] = 1
        return converted

    with pytest.raises(fg.TraceError, match="would not see the write"):
        fg.vjp(fg.as_is(write_to_the_original), X)
    with pytest.raises(ValueError, match="read-only"):
        fg.vjp(fg.as_is(lambda x: np.asarray(x).fill(0)), X)


def edited_copy(x):
    y = np.array(x)
    y[0] = y[1] * y[2]
    return y, x


def through_object_arrays(x):
    a, b, c = x
    rotation = np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]])
    return (
        rotation @ x[1:],
        rotation.T @ rotation @ [b, 1.0],
        np.exp(np.array([a, b])).prod(),
        np.linalg.norm([a, b, c]),
        np.asarray(x).sum(),
        np.full(2, c),
        np.zeros_like(np.array([a, b])) + x[:2],
        np.concatenate([[a, 1], x]),
        np.polynomial.polynomial.polyval(a, [1, b, c]),
        np.array(x.flat),
        edited_copy(x),
    )


@pytest.mark.parametrize("f", [through_object_arrays, fg.as_is(through_object_arrays)])
def test_arrays_built_from_traced_scalars_keep_their_derivatives(f):
    check_derivatives(f, (X,), order=2)
    check_batched(f, (X,))
    check_compiled(f, (X,))


def test_uses_whose_derivative_is_zero():
    def f(x):
        assert (int(x[0]), math.floor(x[1]), math.ceil(x[1]), math.trunc(x[1]), round(x[1])) == (0, 0, 1, 0, 1)
        assert (f"{x[0]:.2f}", 0.8 in x, x.argmax()) == ("0.30", True, 1)
        return max(x) * (2 if x[0] < x[1] else 3)

    assert_same(fg.grad(f)(X), np.array([0.0, 2.0, 0.0]))


def test_a_write_into_a_copied_constant_says_how_to_lift_it():
    def f(x):
        u = np.ones(2).copy()
        u += x

    with pytest.raises(fg.TraceError, match=r"u = flatgrad.asarray\(u\).*not for u.copy\(\)"):
        fg.grad(fg.as_is(f))(1.0)


def test_scipy_is_named_when_it_needs_the_numbers():
    f = fg.as_is(lambda x: scipy.optimize.ridder(np.sin, -1, np.sum(x)))
    message = "passes a traced value to SciPy's ridder"
    with pytest.raises(fg.TraceError, match=message):
        fg.grad(f)(X)
    falls_back(f, X, match=message)
    check_vmaps_loop(f, message)


def test_a_search_of_scipys_that_only_compares_is_specialised():
    f = fg.as_is(lambda x: scipy.optimize.golden(lambda y: (y - x) ** 2))
    with pytest.raises(fg.TraceError, match="passes a traced value to SciPy's golden"):
        recorded(f)(1.0)
    compiles(f, 0.3, 0.9)
