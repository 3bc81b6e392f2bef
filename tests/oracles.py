"""Checks of a function against plain NumPy and finite differences, under every transform."""

import numpy as np

import flatgrad as fg
from flatgrad import tree


def random_like(x, rng):
    x = np.asarray(x)
    if x.dtype.kind not in "fc":
        return None
    noise = rng.standard_normal(x.shape) + (1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else 0)
    return np.asarray(noise, x.dtype)[()]


def inner(a, b):
    """The real inner product of two trees, in which None is zero."""
    pairs = zip(tree.leaves(a, lambda x: x is None), tree.leaves(b, lambda x: x is None), strict=True)
    return sum(np.sum(np.real(np.conj(x) * y)) for x, y in pairs if x is not None and y is not None)


def copied(x):
    return tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, x)


def assert_same(found, expected, rtol=None, atol=None):
    """Two trees have the same shapes and dtypes, and values that differ only by rounding."""
    found, expected = tree.leaves(found), tree.leaves(expected)
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind in "fc":
            rounding = 200 * np.finfo(b.dtype).eps
            size = np.max(np.abs(b), initial=0, where=np.isfinite(b))
            np.testing.assert_allclose(a, b, rtol=rtol or rounding, atol=atol or rounding * size)
        else:
            np.testing.assert_array_equal(a, b)


def difference(f, args, direction, step=1e-4):
    """The fourth-order central difference of ``f`` along ``direction``; None for an integer result."""

    def at(h):
        return f(*tree.map(lambda x, d: x if d is None else x + h * d, copied(args), direction))

    def combine(a, b, c, d):
        return (8 * (a - b) - (c - d)) / (12 * step) if np.asarray(a).dtype.kind in "fc" else None

    return tree.map(combine, at(step), at(-step), at(2 * step), at(-2 * step))


def check_derivatives(f, args, order=1, rtol=1e-6, forward=True, seed=0):
    """Both modes agree with finite differences, up to this order. The arguments are float64 or complex128."""
    rng = np.random.default_rng(seed)
    direction = tree.map(lambda x: random_like(x, rng), args)
    value, pullback = fg.vjp(f, *args)
    assert_same(value, f(*copied(args)))
    weights = tree.map(lambda y: random_like(y, rng), value)
    expected = inner(weights, difference(f, args, direction))
    np.testing.assert_allclose(inner(pullback(weights), direction), expected, rtol=rtol, atol=rtol)
    if forward:
        np.testing.assert_allclose(inner(weights, fg.jvp(f, args, direction)[1]), expected, rtol=rtol, atol=rtol)
    if order > 1:
        check_derivatives(lambda *a: fg.vjp(f, *a)[1](weights), args, order - 1, rtol, forward, seed + 1)
        if forward:
            check_derivatives(lambda *a: fg.jvp(f, a, direction)[1], args, order - 1, rtol, forward, seed + 1)


def check_batched(f, args):
    """vmap gives what a loop over the members gives, with all arguments mapped and with each one alone."""
    members = [
        tree.map(lambda x, k=k: x * (1 - k / 64) if np.asarray(x).dtype.kind in "fc" else x, args) for k in range(3)
    ]
    everything = tuple(range(len(args)))
    for mapped in {everything, *((i,) for i in everything)}:
        own = [[m[i] if i in mapped else args[i] for i in everything] for m in members]
        stacked = [
            tree.map(lambda *x: np.stack(x), *(m[i] for m in own)) if i in mapped else args[i] for i in everything
        ]
        expected = tree.map(lambda *y: np.stack(y), *(f(*copied(m)) for m in own))
        assert_same(fg.vmap(f, tuple(0 if i in mapped else None for i in everything))(*stacked), expected)


def with_gradient(f, args):
    """A function that gives the value of ``f`` and one fixed product with its Jacobian."""
    rng = np.random.default_rng(0)
    weights = tree.map(lambda y: random_like(y, rng), f(*copied(args)))

    def both(*own):
        value, pullback = fg.vjp(f, *own)
        return value, pullback(weights)

    return both


def check_compiled(f, args, differentiable=True):
    """jit gives NumPy's value, and the uncompiled gradient."""
    g = with_gradient(f, args) if differentiable else f
    found = fg.jit(g)(*args)
    assert_same(found[0] if differentiable else found, f(*copied(args)))
    assert_same(found, g(*copied(args)))


def check_everything(f, *args, order=2, rtol=1e-6):
    check_derivatives(f, args, order, rtol)
    check_batched(f, args)
    check_compiled(f, args)
