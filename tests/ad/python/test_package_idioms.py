"""What packages do and scripts seldom do: generated code, registries, locks, parsers and numbers of other kinds."""

import collections.abc
import decimal
import fractions
import inspect
import itertools
import operator
import re
import threading
import typing

import numpy as np
import pytest
from oracles import check_derivatives
from ways import HIGH, LOW, compiles, differentiates

import flatgrad as fg
from flatgrad.ad.python.rewriting import missing_source


class Dispatcher:
    def __init__(self, x=None):
        self.total = x if x is None else self(x)

    def __call__(self, x):
        out = np.zeros(2)
        out[0] = float(x[1]) ** 2
        return out.sum()


def generated(text):
    scope = {"__name__": __name__, "__loader__": __loader__, "inner": Dispatcher(), "Dispatcher": Dispatcher}
    exec(compile(f"def f(x):\n    return {text}", "<decorator> compilation 1", "exec"), scope)
    return scope["f"]


@pytest.mark.parametrize("text", ["inner(x)", "Dispatcher(x).total"])
def test_an_object_or_a_class_that_generated_code_calls_has_hooks(text):
    np.testing.assert_allclose(fg.grad(generated(text))(LOW), [0, 1.4])
    assert missing_source(generated(text), False) == "f has no source"


def test_generated_code_gets_the_object_itself_for_any_other_use():
    assert fg.grad(generated("x[0] * isinstance(Dispatcher(), Dispatcher)"))(LOW)[0] == 1


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
@pytest.mark.parametrize("other", [fractions.Fraction(3, 10), fractions.Fraction(1, 10), decimal.Decimal("0.25")])
def test_a_comparison_with_an_exact_number(name, other):
    compare, near = getattr(operator, name), float(other)
    compiles(
        lambda x: (bool(compare(x, other)), bool(compare(other, x))),
        *map(float, (near, np.nextafter(near, 0), np.nextafter(near, 1))),
    )


class Metres:
    """Its methods fill plain arrays, which only hooks allow."""

    def __init__(self, numbers):
        self.numbers = np.zeros(np.shape(numbers))
        self.numbers[...] = numbers

    def __eq__(self, other):
        return float(self.numbers.sum()) == float(other.numbers.sum())

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return Metres(ufunc(*(getattr(x, "numbers", x) for x in inputs)))

    def __array_function__(self, function, types, args, kwargs):
        assert set(types) <= {Metres, np.ndarray}
        first = [x.numbers for x in args[0]] if isinstance(args[0], list) else args[0].numbers
        return Metres(function(first, *args[1:], **kwargs))


def test_numpys_protocols_and_inequality_have_hooks():
    def f(x):
        length = Metres(x)
        both = np.concatenate([np.sin(length), np.multiply(x, length)])
        return np.sum(both, axis=0).numbers * (2 if length != both else 3)

    differentiates(f)


LOCK, WORD = threading.RLock(), re.compile(r"[A-Z]\d*")


def parsed(x):
    with LOCK:
        first = WORD.match("D2O").group()
    return len(first + re.sub(r"\d", lambda found: 2 * found.group(), "H2O")) * x


def test_a_parser_under_a_lock_compiles_while_there_is_one_thread(monkeypatch):
    count = [1]
    monkeypatch.setattr(threading, "active_count", lambda: count[0])
    jitted = compiles(parsed)
    count[0] = 2
    with pytest.raises(fg.TraceError, match="RLock"):
        jitted(LOW)


def test_bound_arguments_are_not_looked_into():
    class Model:
        rate, serials = 2.0, itertools.count()

    def inner(model, x, *, power=2):
        return model.rate * x**power

    def f(x):
        bound = inspect.signature(inner).bind(model, x, power=3)
        return inner(*bound.args, **bound.kwargs)

    model = Model()
    compiles(f)


class Units(collections.abc.Mapping, typing.Generic[typing.AnyStr]):
    def __init__(self, **powers):
        self.powers = powers

    def __getitem__(self, name):
        return self.powers[name]

    def __iter__(self):
        return iter(self.powers)

    def __len__(self):
        return len(self.powers)


def test_a_registry_is_checked_only_where_it_is_read():
    table = {f"unit{k}": Units(m=k) for k in range(30_000)}
    registry, seen = collections.ChainMap({}, table), {}

    def f(x):
        if "unit2" not in seen or "inch" not in registry:
            seen["unit2"] = registry["km"] = Units(m=1)
        return x * sum(power for _, power in registry["unit2"].items())

    jitted = compiles(f, LOW, HIGH, LOW)
    count = jitted.compilations
    table["unit2"] = Units(m=2)
    np.testing.assert_array_equal(jitted(LOW), 2 * LOW)
    assert jitted.compilations == count
    table["unit2"].powers["s"] = 3
    np.testing.assert_array_equal(jitted(LOW), 5 * LOW)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.arange(1.0, stop=10.5 * x[0], step=1.0),
        lambda x: np.arange(9 * x[1]),
        lambda x: np.arange(x[0], 2, x[1] / 2),
        lambda x: np.arange(2, x[1], -x[0]),
        lambda x: np.arange(3, x[1]),
    ],
)
def test_a_range_of_traced_floats(make):
    check_derivatives(lambda x: np.sum(np.sin(make(x) * x[0])), (LOW,))
    np.testing.assert_array_equal(fg.jvp(make, (LOW,), (LOW,))[0], make(LOW))
    assert compiles(make, LOW, LOW * 1.001).compilations == 1


def test_a_number_among_the_labels_of_a_table():
    table = pytest.importorskip("pandas").DataFrame({0.9: [1.0], 10: [2.0]}, [0.4])

    def f(x):
        return x.sum() * (1 + (x[0] in table) + 2 * (x[1] in table[10]) + 4 * (x[1] in table.columns))

    np.testing.assert_array_equal(fg.grad(f)(LOW), [1, 1])
    compiles(f)


class Versor(np.ndarray):
    def __new__(cls, q):
        made = super().__new__(cls, q.shape, float, q)
        made.numbers = q
        return made


def test_a_subclass_that_is_made_on_a_buffer():
    def f(x):
        versor = Versor(2 * x)
        versor.numbers[0] = x[1] ** 2
        return np.sum(np.asarray(versor) ** 3) * isinstance(versor, Versor)

    differentiates(f)


def test_selections_in_nested_tuples_and_their_items():
    def f(x):
        y = x[x > 0.35]
        return np.concatenate(((y, y), (2 * y, y))).sum() + np.array([y, y]).sum() * y.item(np.argmin(y))

    compiles(f)
    np.testing.assert_allclose(fg.jit(fg.grad(f), strict=True)(HIGH), [5.8, 8.4])


def test_a_cache_that_compares_within_a_tolerance():
    last = {"k": None}

    def resistance(k):
        if last["k"] is None or not np.abs(k - last["k"]) / k < 1e-6:
            last.update(k=k, result=1 / k**2)
        return last["result"]

    resistance(2.0)
    np.testing.assert_allclose(fg.grad(resistance)(2.0), -0.25, rtol=1e-5)
