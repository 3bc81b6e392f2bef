"""Each pass alone: what it removes, and that the graph still gives NumPy's result."""

import numpy as np
import pytest
from oracles import assert_same, check_compiled

import flatgrad as fg
from flatgrad.ad.compiler.graph.simplify import simplify
from flatgrad.ad.compiler.kernels.buffers import Planner
from flatgrad.ad.compiler.kernels.fuse import fuse
from flatgrad.ad.compiler.kernels.lower import lower
from flatgrad.ad.compiler.kernels.program import Kernel, LoopStep, ProductStep, walk
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import stage
from flatgrad.ad.numpy.handle import unwrap, wrap

X = np.linspace(0.1, 1, 1000)


def record(f, *args):
    return stage(lambda *values: list(unwrap(f(*wrap(values)))), [type_of(a) for a in args])


def program(f, *args, donations=None):
    graph, captured = record(f, *args)
    return fuse(lower(simplify(graph), captured, donations or {}))


def names(graph):
    return [node.primitive.name for node in graph.walk()]


def test_simplify_merges_folds_and_drops():
    def f(x):
        np.cos(x)
        return [np.sin(x) + np.sin(x) * np.ones_like(x), fg.stop_gradient(x) ** 3]

    graph = record(f, X).graph
    assert names(simplify(graph)) == ["sin", "add", "multiply", "multiply"]
    assert_same(simplify(graph)(X), graph(X))


def test_simplify_keeps_effects_and_a_checkpoints_recomputation():
    def f(x):
        fg.debug.check(x > 0, "first")
        fg.debug.check(x < 9, "second")
        fg.debug.check(x > 0, "cannot fail after the first")
        return fg.value_and_grad(fg.checkpoint(lambda y: np.sum(np.exp(y))))(x)

    found = names(simplify(record(f, X).graph))
    assert (found.count("check"), found.count("exp")) == (2, 2)


def test_an_optimiser_update_is_one_kernel_in_place():
    def f(p, m, v, g, t):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        return p - m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8), m, v

    body = program(f, X, X, X, X, np.float64(1), donations={0: 0, 1: 1, 2: 2}).body
    assert [step.size for step in body.steps] == [1, 1000]
    assert Planner().plan(body).size == 0


def test_the_arena_reuses_dead_space():
    def f(x):
        for _ in range(30):
            x = np.sin(x[::-1]) * x
        return [x]

    assert Planner().plan(program(f, X).body).size < 2.1 * X.nbytes


def test_a_weights_gradient_is_added_by_its_product():
    gradient = fg.grad(lambda flat, x: np.sum(np.tanh(x @ flat[100:500].reshape(20, 20))))
    steps = program(lambda *a: [gradient(*a)], X, X.reshape(50, 20)).body.steps
    assert [step.add for step in steps if isinstance(step, ProductStep)] == [False, True]


def test_a_write_into_a_carry_takes_constant_time_in_both_directions():
    def body(i, out):
        def write(out):
            out[i + 1] = np.sin(out[i]) * out[0]
            return out

        return fg.cond(out[i] > 0, write, lambda out: out, out)

    steps = program(fg.value_and_grad(lambda x: fg.fori_loop(0, 999, body, x).sum()), X).body.steps
    loops = [step for step in steps if isinstance(step, LoopStep)]
    assert len(loops) == 2
    assert {step.size for step in walk(loops) if isinstance(step, Kernel)} == {1}


def test_a_loop_saves_only_what_its_backward_pass_reads():
    matrix = np.eye(20)
    gradient = fg.grad(lambda x: fg.fori_loop(0, 50, lambda i, y: np.tanh(matrix @ y + 1), x).sum())
    forward = next(s for s in program(lambda x: [gradient(x)], X[:20]).body.steps if isinstance(s, LoopStep))
    assert forward.record()[1] == X[:20].nbytes


def test_the_gradient_of_nested_names_needs_no_array_per_level():
    params = fg.ComponentArray({f"block_{i}": {f"w{j}": X[:100].copy() for j in range(20)} for i in range(2)})

    def loss(flat):
        return sum(np.sum(np.sin(params.like(flat)[block][f"w{j}"])) for block in params.keys() for j in range(20))  # noqa: SIM118

    assert Planner().plan(program(lambda flat: [fg.grad(loss)(flat)], params.data).body).size < params.data.nbytes / 4


def through_a_view(i, a):
    row = a[1, 1:]
    row[i] = np.sin(a[0][i])
    return a


def through_a_traced_row(i, a):
    a[i % 2][i] = np.sin(a[1][::-1][i]) * a[i % 2, 0]
    return a


def through_a_window(i, a):
    flat = a.reshape(-1)
    flat[i + np.array([0, 1, 1])] = np.sin(flat[i]) * np.arange(3)
    return a


@pytest.mark.parametrize("body", [through_a_view, through_a_traced_row, through_a_window])
def test_indirect_writes_take_constant_time_too(body):
    def f(a):
        return fg.fori_loop(0, 20, body, a)

    steps = program(fg.value_and_grad(lambda a: f(a).sum()), X.reshape(2, 500)).body.steps
    assert max(s.size for s in walk(s for s in steps if isinstance(s, LoopStep)) if isinstance(s, Kernel)) < 10
    check_compiled(f, (X.reshape(2, 500),))
