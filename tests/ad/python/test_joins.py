"""Identity, membership, order and type survive where paths join and where a list becomes an array."""

import collections
import contextlib
import dataclasses
import importlib.util
import itertools
import sys

import numpy as np
import pytest
from as_written import recorded, size_of
from ways import LOW, compiles, differentiates, falls_back, filled, traces

import flatgrad as fg


def test_is_between_the_items_of_a_list():
    def f(x):
        bodies = [x * k for k in range(5)]
        return sum(1 / np.sqrt(0.01 + np.sum((a - b) ** 2)) for a in bodies for b in bodies if a is not b)

    traces(f)


def test_objects_as_keys():
    @dataclasses.dataclass(eq=False)
    class Node:
        r: float

    def f(x):
        nodes = [Node(0.1 * k) for k in range(70)]
        load = {nodes[3]: 5.0}
        return sum(np.sin(n.r * x[0]) * load.get(n, 0.0) for n in nodes) + x[1]

    traces(f)


def test_the_truth_of_a_dict_filled_in_a_branch():
    def f(x):
        bad = {}
        if x[0] > 0.8:
            bad["rate"] = x[0]
        return 1e3 + x[0] if bad else x @ x

    compiles(f)


def test_the_order_of_keys_set_in_a_branch():
    def f(x):
        d = {}
        if x[0] > 0.5:
            d["a"], d["b"] = x
        else:
            d["b"], d["a"] = x
        return next(iter(d.values())), list(d.values())[-1]

    compiles(f)


def test_a_loop_reaches_the_items_appended_to_its_list():
    def f(x):
        todo, s = [0], 0.0
        for n in todo:
            s += x[0]
            if n < 63:
                todo += [2 * n + 1, 2 * n + 2]
        return s

    traces(f)


def test_false_as_a_sentinel():
    def hit(d):
        return False if d < 0 else np.sqrt(d)

    def f(x):
        t = hit(x[0] - 0.5)
        return 10 * x[1] if t is False else t

    compiles(f)


def test_a_defaultdict_updated_in_a_branch():
    def f(x):
        totals = collections.defaultdict(float)
        if x[0] > 0.5:
            totals["up"] += x[0]
        return totals["up"] + x[1]

    traces(f)


def test_a_defaultdict_that_numbers_its_keys():
    def f(x):
        ids = collections.defaultdict(itertools.count().__next__)
        return sum(x[0] * ids[i % 7] for i in range(100))

    traces(f)


def test_an_integer_that_no_float_holds():
    stamp = np.array([2**60 + 7, 2**60])

    def f(x):
        mark = 0.0
        if x[0] > 0:
            mark = stamp[0]
        return x[0] * (mark - stamp[1])

    compiles(f)


def test_no_exception_that_python_would_not_raise():
    def f(x):
        names = []
        if x[0] > 0.2:
            names.append("fast")
            names.append("faster")
        if not names:
            raise ValueError("no method applies")
        return 2 * x[0]

    compiles(f)


MODEL = """class P:
    def __init__(self, v):
        self.v = v

def f(x):
    a = P(1.0)
    c = a if x[0] > 0.5 else P(3.0)
    a.v = 100.0
    return c.v * x[0]
"""


def test_an_alias_in_a_module_whose_name_starts_like_a_librarys(tmp_path, monkeypatch):
    (path := tmp_path / "scipy_model.py").write_text(MODEL)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    compiles(module.f)


def int_or_float(x):
    return 2 if x[0] > 0.5 else 2.5


def written(a):
    a[0] = 0.5
    return a.sum()


@pytest.mark.parametrize(
    "use",
    [
        np.reciprocal,
        lambda y: np.reciprocal([y, y])[0],
        lambda y: written(np.full(3, y)),
        lambda y: written(np.array([y, y])),
        lambda y: written(np.arange(3) * y),
        lambda y: written(np.zeros_like(2 * np.array([y, 1])[::-1])),
        lambda y: written(np.array([y for _ in range(100)])),
        lambda y: np.full_like(np.full(2, y), 0.5).sum(),
        lambda y: np.full(2, y).dtype.kind == "i",
        lambda y: isinstance(np.full(2, y).sum(), np.integer),
        lambda y: isinstance(next(iter({y: 0})), int),
        lambda y: np.array([y, y]).sum() + np.full(3, y)[0],
    ],
)
def test_numpy_on_an_integer_or_a_float(use):
    compiles(lambda x: use(int_or_float(x)) * x[1])


def test_a_bool_or_an_integer_as_an_index():
    compiles(lambda x: np.sum(x[True if x[0] > 0.5 else 1]))


def test_the_root_of_a_complex_or_a_real_number():
    def f(x):
        with np.errstate(invalid="ignore"):
            return float(np.isnan(np.sqrt(1j if x[0] > 0.5 else -2.0))) + x[1]

    compiles(f)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sin(max(0, x[0] - 0.5)) * x + max(0, x[1] - 0.5) / 2,
        lambda x: written(np.array([max(0, x[0] - 0.5), x[1]])),
        lambda x: written(np.ones(2) * max(0, x[0] - 0.5)),
        lambda x: written(np.full(2, max(0, x[0] - 0.5), float)),
        lambda x: written(np.array([max(0, v - 0.5) for v in x]) / 2),
        lambda x: written(np.array([max(0, v - 0.5) for v in x]).astype(float)),
        lambda x: np.array([max(0, v - 0.5) for v in x]) @ x,
        lambda x: written(np.linspace(0, max(0, x[0] - 0.5), 3)),
        lambda x: np.clip(x, max(0, x[0] - 0.5), 1),
        lambda x: max(1e-6, np.float32(x[0] - 0.5)) * np.float32(x[1]),
    ],
)
def test_ordinary_uses_of_mixed_numbers_need_no_guard(f):
    traces(f)


@pytest.mark.parametrize(
    ("first", "second", "use"),
    [
        (np.float32(1), 0.1, lambda y: (float(y) - 0.1) * 1e9),
        (np.int32(2**30), 2**30, lambda n: n * 4),
        (np.uint32(1), 1, lambda n: n - 2),
        (np.uint8(200), np.int64(200), lambda n: n + n),
        (np.uint8(200), 200.0, lambda n: n + n),
    ],
)
def test_a_join_changes_no_number(first, second, use):
    def f(x):
        with np.errstate(over="ignore"):
            return float(use(first if x[0] > 0.5 else second)) * x[1]

    traces(f)


@pytest.mark.parametrize("start", [0, 0.0, 0.1])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_narrow_sum_from_a_python_number_compiles_once(start, dtype):
    def f(x, n):
        s, a = start, (10 * x).astype(dtype)
        for i in range(n):
            if a[i % 2] > 3:
                s += a[i % 2]
        return float(s)

    assert size_of(lambda x: f(x, 3000), LOW) <= size_of(lambda x: f(x, 300), LOW) + 2
    compiles(lambda x: f(x, 300))


def test_a_sum_of_results_of_or():
    def f(x):
        a, b = x[0] > 0.5 or False, x[1] > 0.5 and True
        return (a + b) * x[1] + (a + a)

    traces(f)
    compiles(lambda x: (b := x[1] > 0.5 and True) + b + x[0])


def test_a_refusal_tells_the_two_bools_apart():
    with pytest.raises(fg.TraceError, match=r"bool or numpy\.bool"):
        recorded(lambda x: (b := x[1] > 0.5 and True) + b)(LOW)


def transposed_or_not(x):
    a = np.outer(x, [1.0, 2.0])
    return (a * 2).T if x[0] > 0.5 else a * 3


def test_reading_needs_no_layout():
    traces(lambda x: transposed_or_not(x).ravel() + transposed_or_not(x).reshape(4))


def test_an_array_that_may_be_read_only():
    def f(x):
        a = np.broadcast_to(x[1], (2,)) if x[0] > 0.5 else x * 2
        with contextlib.suppress(ValueError):
            a[0] = 1.0
        return a.sum()

    compiles(f)


def test_a_poly1d_shares_its_coefficients():
    def f(x):
        p = np.poly1d(a := filled(x))
        a *= 2
        return p(0.5)

    differentiates(f)


def test_a_median_that_overwrites_its_input():
    def f(x):
        a = np.array([3.0, 1.0, 2.0])
        if x[0] > 0.5:
            np.median(a, overwrite_input=True)
        return a[:2] @ x

    compiles(f)
    differentiates(lambda x: np.median(filled(x), overwrite_input=True) + np.quantile(2 * x, 0.3, overwrite_input=True))


def test_whether_a_join_shares_memory():
    def f(x):
        a = np.zeros(2)
        return x[0] if np.shares_memory(a, a if x[0] > 0.5 else a + x) else x[1]

    compiles(f)


def test_the_flags_of_a_join():
    compiles(lambda x: x[0] * transposed_or_not(x).flags.c_contiguous)


def test_a_sum_of_results_of_and():
    traces(lambda x: (float(x[0]) > 0.5 and x[1] > 0.1) + (float(x[1]) > 0.1 and x[0] > 0.5) + x[0])


def test_a_list_of_integers_and_floats_from_a_loop():
    def f(x):
        found = []
        for i in range(300):
            found.append(max(0, x[i % 2] - 0.8))
        return written(np.array(found))

    falls_back(f, LOW, match="decisions")


def test_a_float32_carry_with_a_floor():
    def f(x):
        return fg.fori_loop(0, 3, lambda i, y: max(1e-6, y * y), np.float32(x[0]))

    compiles(f)


@pytest.mark.parametrize(
    "flat",
    [
        np.ravel,
        lambda v: v.reshape(-1),
        lambda v: v[0].ravel(),
        lambda v: (2 * v).ravel("K"),
        lambda v: np.copy(v).ravel("K"),
    ],
)
def test_whether_flattening_copies(flat):
    def f(x):
        v = transposed_or_not(x)
        (part := flat(v))[1] = 0.0
        return v, part

    compiles(f)


def writing_to_either(a, b):
    def f(c):
        chosen = a if c > 0 else b
        chosen += c
        return c * c

    return f


@pytest.mark.parametrize(
    "transform",
    [
        lambda a, b: fg.jit(writing_to_either(a, b), strict=True),
        lambda a, b: lambda c: fg.jit(lambda a, b, c: writing_to_either(a, b)(c), strict=True)(a, b, c),
        lambda a, b: fg.jit(fg.grad(writing_to_either(a, b)), strict=True),
    ],
    ids=["closure", "arguments", "under grad"],
)
def test_a_write_through_a_join_reaches_the_callers_array(transform):
    a, b = np.ones(3), np.zeros(3)
    f = transform(a, b)
    f(2.0)
    f(-3.0)
    np.testing.assert_array_equal([a, b], [[3.0] * 3, [-3.0] * 3])


def test_a_checkpoint_loses_no_write_through_a_join():
    a, b = np.ones(3), np.zeros(3)
    with pytest.warns(fg.FallbackWarning, match="may or may not be the caller's"):
        assert fg.grad(fg.checkpoint(writing_to_either(a, b)))(2.0) == 4.0
    np.testing.assert_array_equal([a, b], [[3.0] * 3, [0.0] * 3])
