"""Differentiated numbers as the keys of caches. The oracle is the closed form of the function without its cache."""

import collections
import dataclasses
import functools
import hashlib
import types
import zlib

import numpy as np
import pytest
from ways import LOW

import flatgrad as fg


class Curve:
    def __init__(self, points):
        self.points = points

    def __hash__(self):
        return hash((hash(self.points.tobytes()), "linear"))


class Vertex:
    def __init__(self, x):
        self.at = np.array([x[0], x[1]])

    def __str__(self):
        return "%r, %r" % (float(self.at[0]), float(self.at[1]))  # noqa: UP031

    def __hash__(self):
        return hash(str(self))

    def __eq__(self, other):
        return isinstance(other, Vertex) and all(float(a) == float(b) for a, b in zip(self.at, other.at, strict=True))


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float


Pair = collections.namedtuple("Pair", "x y")


def in_parts(x):
    found = hashlib.sha256(b"version 2")
    for part in (x[:1], x[1:]):
        found.update(part.tobytes())
    return found.copy().digest()


KEYS = {
    "digest": lambda x: "v1" + hashlib.md5(x.tobytes(order="C")).hexdigest()[:12],
    "buffer": lambda x: int(hashlib.blake2b(x).hexdigest(), 16),
    "parts": in_parts,
    "checksum": lambda x: zlib.crc32(x.tobytes()),
    "text": lambda x: f"at {x[0]}, {x[1]}",
    "methods": Vertex,
    "hash of text": lambda x: hash(Vertex(x)),
    "dataclass": lambda x: Point(*x),
    "hash of a dataclass": lambda x: hash(Point(*x)),
    "named tuple": lambda x: Pair(*x),
    "tuple": tuple,
    "rounded": lambda x: tuple(np.round(x, 12)),
    "rounded by Python": lambda x: (round(float(x[0]), 9), round(x[1], 9)),
    "edited text": lambda x: str(x).replace(" ", ""),
    "digest of text": lambda x: hashlib.md5(str(x).encode()).hexdigest(),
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


def through_outer_keys(x, table={}):  # noqa: B006
    table[x[0]] = 1.0
    return sum(table)


@pytest.mark.parametrize(
    "f",
    [
        through_outer_keys,
        lambda x: np.frombuffer(x.tobytes()).sum(),
        lambda x: np.frombuffer(x.tobytes()[:8]).sum(),
        lambda x: x[0] * (int(hashlib.md5(x.tobytes()).hexdigest(), 16) % 7),
        lambda x: x[0] * fg.as_is(lambda h: h.digest()[0])(hashlib.md5(x)),
        lambda x: fg.as_is(lambda k: {hash(k): k}[hash(k)])(x[0]),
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


@pytest.mark.parametrize(
    "collect", [set, frozenset, dict.fromkeys, lambda xs: {x: -x for x in xs}, lambda xs: {+x for x in xs}]
)
def test_members_keep_their_derivatives(collect):
    def f(x):
        knots = sorted(collect([0.0, x[1], x[0], 1.0, x[0], x[1] + 0]))
        return np.sum(np.diff(knots) ** 2)

    np.testing.assert_allclose(fg.grad(f)(LOW), [2 * 0.3 - 2 * 0.4, 2 * 0.4 - 2 * 0.3])
    np.testing.assert_allclose(fg.hessian(f)(LOW), [[4, -2], [-2, 4]])
    with pytest.warns(fg.FallbackWarning, match="as a key"):
        np.testing.assert_allclose(fg.jit(fg.grad(f))(LOW), [-0.2, 0.2])


def test_members_that_are_equal_by_chance():
    def f(x):
        return np.sum(np.diff(sorted({0.0, x[0], x[1], 1.0})) ** 2) + x[0]

    np.testing.assert_allclose(fg.grad(f)(np.array([0.5, 0.5])), [1, 0], atol=1e-5)


@pytest.mark.parametrize("kind", [Vertex, lambda x: Point(*x)])
def test_objects_as_members_and_what_they_leave_behind(kind):
    model, methods = types.SimpleNamespace(), dict(vars(Vertex))

    def f(x):
        model.nodes, model.lengths = {kind(x), kind(2 * x), kind(x + 0)}, {x[0], x[1]}
        model.numbers = {node: 1 for node in model.nodes}  # noqa: C420
        return sum(np.sum(node.at if kind is Vertex else node.x + node.y) for node in model.numbers)

    np.testing.assert_allclose(fg.grad(f)(LOW), [3, 3])
    assert model.nodes == set(model.numbers) == {kind(LOW), kind(2 * LOW)}
    assert model.lengths == set(LOW) and set(map(type, model.lengths)) == {np.float64}
    assert dict(vars(Vertex)) == methods


def test_a_cache_that_compares_a_digest_with_the_last_one():
    last = types.SimpleNamespace(key=None)

    def f(x):
        if (key := hashlib.sha1(x.tobytes()).hexdigest()) != last.key:
            last.key, last.value = key, np.sum(x**3)
        return last.value

    for _ in range(2):
        np.testing.assert_allclose(fg.grad(f)(LOW), 3 * LOW**2, rtol=1e-5)
        assert last.key == hashlib.sha1(LOW.tobytes()).hexdigest()


def test_labels_with_numbers_in_them_stay_ordinary_keys():
    def f(x):
        results = {}
        for number in x:
            results[f"k = {number:.2f}"] = number**2
        return sum(results[label] for label in sorted(results))

    np.testing.assert_array_equal(fg.grad(f)(LOW), 2 * LOW)


def test_text_that_is_compared_or_kept_by_the_standard_library():
    latest, cache = {}, collections.UserDict()

    def f(x):
        if latest.get("key") != str(x):
            latest.update(key=str(x), value=np.sum(x**3))
        return latest["value"]

    for g in (f, lambda x: by_test(cache, str(x), x)):
        g(LOW)
        np.testing.assert_allclose(fg.grad(g)(LOW), 3 * LOW**2, rtol=1e-5)
