"""Identity, membership, order and type survive where paths join and where a list becomes an array."""

import collections
import dataclasses
import importlib.util
import itertools
import sys

import numpy as np
from ways import LOW, compiles, falls_back, traces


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

    falls_back(f, LOW, match="no float can hold it")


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
