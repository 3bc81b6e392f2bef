"""Syntax and functions that the oldest supported Python lacks, so each program is a text."""

import math
import sys

import numpy as np
import pytest
from oracles import check_derivatives
from ways import LOW, compiles

import flatgrad as fg

PROGRAMS = {
    (3, 12): [
        "def f(x):\n type V[T] = list[T]\n def g[T: Missing](a: T) -> V[T]: return a * a if a > 0.5 else a\n"
        " return g(x[0]) + g(x[1])",
        "def f(x): return math.sumprod(x, [x[1], 2.0]) + sum(a * b for a, b in itertools.batched([*x, *x], 2))",
    ],
    (3, 13): [
        "def f(x): return math.fma(x[0], x[1], x[0])",
        "@dataclasses.dataclass\nclass P: a: float\ndef f(x): return copy.replace(P(x[0]), a=x[1]).a * x[0]",
    ],
    (3, 14): [
        "def f(x): return t'{2 * x[0]:.2f} {x[1]!r}'.values[0] * x[1]",
        "def f(x):\n try: return {}[1]\n except KeyError, ValueError: return x[0]",
        "def f(x): return functools.reduce(operator.mul, x, initial=2.0)",
        "def f(x): return functools.partial(operator.sub, functools.Placeholder, x[0])(3 * x[1])",
        "def f(x):\n heap = []\n for v in x: heapq.heappush_max(heap, v)\n return heapq.heappop_max(heap)",
    ],
    (3, 15): [
        "lazy import cmath\nlazy from math import tau, erf\ndef f(x): return tau * erf(x[1]) + cmath.sin(x[0]).real",
        "def f(x): return sum([*(v, v * v) for v in x if v > 0.5]) + sum(*(v, 2 * v) for v in x)",
        "def f(x): return max(*(v, 2 * v) for v in x) + any(*(v > 0.8, v < 0) for v in x)",
        "def f(x): return sum({**{k % 2: x[k // 2]} for k in range(3)}.values()) * len({*(k, 1) for k in range(3)})",
        "def f(x):\n d = frozendict(a=x[0] if x[0] > 0.5 else x[1])\n return (d | {'b': 2.0})['a'] * d.get('a')",
        "def f(x): return math.fmax(*x) + 2 * math.fmin(x[0], math.nan) + x[1] * math.signbit(x[0] - 0.5)",
        "def f(x): return x[0] * math.isnormal(x[0] * 3e-308) + x[1] * math.issubnormal(x[1] * 4e-308)",
    ],
}


def since(version):
    return pytest.mark.skipif(sys.version_info < version, reason=f"needs Python {version[0]}.{version[1]}")


@pytest.mark.parametrize("text", [pytest.param(x, marks=since(new)) for new, some in PROGRAMS.items() for x in some])
def test_a_program(text, tmp_path):
    text = f"import copy, dataclasses, functools, heapq, itertools, math, operator\n{text}\n"
    (path := tmp_path / "program.py").write_text(text)
    exec(compile(text, str(path), "exec"), scope := {"__name__": __name__})
    compiles(scope["f"])
    compiles(fg.grad(scope["f"]))
    check_derivatives(scope["f"], (LOW,))


@since((3, 13))
def test_a_fused_product_keeps_what_rounding_would_lose():
    x = np.random.default_rng(0).normal(size=20).tolist()
    lost = fg.jit(lambda a: math.fma(a, a, -(a * a)), strict=True)
    assert list(map(lost, x)) == [math.fma(a, a, -(a * a)) for a in x]
