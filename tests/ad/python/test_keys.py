"""Differentiated numbers as the keys of caches. The oracle is the closed form of the function without its cache."""

import functools
import hashlib

import numpy as np
import pytest
from ways import LOW

import flatgrad as fg


class Curve:
    def __init__(self, points):
        self.points = points

    def __hash__(self):
        return hash((hash(self.points.tobytes()), "linear"))


KEYS = {
    "tuple": tuple,
    "bytes": lambda x: x.tobytes(),
    "hash": lambda x: hash((x[0], x[1], "a")),
    "object": lambda x: hash((Curve(x), 3)),
}


def by_test(cache, key, x):
    if key not in cache:
        cache[key] = np.sum(x**3)
    return cache[key]


def by_handler(cache, key, x):
    try:
        return cache[key]
    except KeyError:
        return cache.setdefault(key, np.sum(x**3))


def by_get(cache, key, x):
    if (found := cache.get(key)) is None:
        found = cache[key] = np.sum(x**3)
    return found


@pytest.mark.parametrize("look_up", [by_test, by_handler, by_get])
@pytest.mark.parametrize("key", KEYS)
def test_a_hit_from_an_earlier_call_keeps_the_derivative(key, look_up):
    cache, pythons = {}, {}
    look_up(pythons, KEYS[key](LOW), LOW)
    for _ in range(2):
        value, slope = fg.value_and_grad(lambda x: look_up(cache, KEYS[key](x), x))(LOW)
        assert value == np.sum(LOW**3) and cache == pythons
        np.testing.assert_allclose(slope, 3 * LOW**2, rtol=1e-5)


def cubes(*numbers):
    cache, total = {}, 0.0
    for weight, number in enumerate(numbers, 1):
        total += weight * by_test(cache, number, number)
    return total + len(cache)


def test_equal_keys_within_a_call_keep_their_own_derivatives():
    x = np.array([2.0, 2.0])
    np.testing.assert_allclose(fg.grad(lambda x: cubes(x[0], x[0], 3 * x[1]))(x), [36, 972])
    np.testing.assert_allclose(fg.hessian(lambda x: cubes(x[0], x[0], 3 * x[1]))(x), [[36, 0], [0, 972]])

    def shared(*numbers):
        cache = {}
        return sum(weight * by_test(cache, number, number) for weight, number in enumerate(numbers, 1))

    np.testing.assert_allclose(fg.grad(lambda x: shared(x[0], x[1]))(x), [12, 24], rtol=1e-5)
    np.testing.assert_allclose(fg.grad(lambda x: shared(x[0], 2.0))(x), [12, 0], rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(fg.grad(lambda x: shared(2.0, x[1]))(x), [0, 24], rtol=1e-5, atol=1e-8)


def test_a_dict_that_counts_gives_pythons_value():
    def f(x):
        counts = {}
        for number in (x[0], x[1], x[0] + 0):
            counts[number] = counts.get(number, 0) + 1
        return counts[x[0]] * x[0]

    assert fg.value_and_grad(f)(LOW)[0] == f(LOW)
    np.testing.assert_allclose(fg.grad(f)(LOW), [2, 0])


def test_a_cached_function_that_gives_an_object():
    make = functools.cache(lambda k: Curve(k * np.arange(3.0)))
    assert fg.grad(lambda k: make(k).points.sum() * make(k).points[1])(2.0) == 12


def test_jit_falls_back():
    cache = {}
    with pytest.warns(fg.FallbackWarning, match="as a key"):
        slope = fg.jit(fg.grad(lambda x: by_test(cache, x.tobytes(), x)))(LOW)
    np.testing.assert_allclose(slope, 3 * LOW**2)


def through_the_keys(x):
    table = {}
    table[x[0]] = 1.0
    return sum(table)


@pytest.mark.parametrize(
    "f",
    [
        through_the_keys,
        lambda x: np.frombuffer(x.tobytes()).sum(),
        lambda x: np.frombuffer(x.tobytes()[:8]).sum(),
        lambda x: x[0] * len(hashlib.md5(x.tobytes()).hexdigest()),
        lambda x: sum(sorted({x[0], x[1]})),
        lambda x: sum({x[0]: 1}),
        lambda x: sum(dict.fromkeys(x)),
    ],
)
def test_a_key_never_comes_back_as_a_plain_number(f):
    with pytest.raises(fg.TraceError):
        fg.grad(f)(LOW)


def test_the_hash_of_a_tuple_is_pythons():
    plain = (Curve(LOW), -1, 2**70, ("a", 0.5))
    seen = []
    fg.grad(lambda x: seen.append(hash(plain)) or x)(1.0)
    assert seen == [hash(plain)]
