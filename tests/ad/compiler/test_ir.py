"""Each pass and each choice of the schedule shows in the printed IR, and the verifier refuses what is malformed."""

import re

import numpy as np
import pytest
from as_written import graph_of
from ways import falls_back

import flatgrad as fg
from flatgrad.ad.compiler.graph.simplify import simplify
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.passes.invariants import hoist_invariants
from flatgrad.ad.compiler.ir.passes.registers import keep_in_registers
from flatgrad.ad.compiler.ir.passes.unused import drop_unused
from flatgrad.ad.compiler.ir.printer import printed
from flatgrad.ad.compiler.ir.verifier import InvalidError, verify
from flatgrad.ad.core import graph
from flatgrad.ad.primitives.elementwise import TABLE

from .inspecting import ir_of

X, F64 = np.linspace(0.1, 1, 1000), np.dtype(float)
ZERO, TEN = ir.integer(0), ir.integer(10)


def lines(procedure):
    verify(procedure)
    return [line[2:] for line in printed(procedure).splitlines()[1:]]


def procedure(parameters, body):
    return ir.Procedure(parameters, body, ir.Style.KERNEL, frozenset(p for p in parameters if type(p) is ir.Pointer))


def test_an_invariant_leaves_its_loop_and_a_load_of_what_is_written_stays():
    out, x, i, a, b = ir.Pointer(F64), ir.Scalar(F64), ir.Scalar(ir.INT), ir.Scalar(F64), ir.Scalar(F64)
    body = [
        ir.Let(a, ir.Apply(TABLE["sin"], [x], F64)),
        ir.Let(b, ir.Load(out, ZERO)),
        ir.Store(out, i, ir.Apply(TABLE["add"], [a, b], F64)),
    ]
    assert lines(hoist_invariants(procedure([out, x], [ir.For(i, ZERO, TEN, body)]))) == [
        "t1: f64 = sin(t0)",
        "for i0 in 0..10 serial:",
        "  t2: f64 = p0[0]",
        "  p0[i0] = t1 + t2",
    ]


def test_a_cell_becomes_a_variable_and_what_is_unused_goes():
    out, cell, x = ir.Pointer(F64), ir.Pointer(F64), ir.Scalar(F64)
    unused = ir.Let(ir.Scalar(F64), ir.Apply(TABLE["exp"], [x], F64))
    body = [ir.Alloc(cell, 1), unused, ir.Store(cell, ZERO, x), ir.Store(out, ZERO, ir.Load(cell, ZERO))]
    text = "\n".join(lines(drop_unused(keep_in_registers(procedure([out, x], body)))))
    assert "alloc" not in text and "exp" not in text and "p1" not in text


@pytest.mark.parametrize("fault", ["unknown name", "stored amiss", "undeclared", "share a variable"])
def test_the_verifier(fault):
    out, x, i = ir.Pointer(F64), ir.Scalar(F64, mutable=True), ir.Scalar(ir.INT)
    one = ir.Const(np.float64(1))
    faulty = {
        "unknown name": procedure([out], [ir.Store(out, ZERO, x)]),
        "stored amiss": procedure([out], [ir.Store(out, ZERO, TEN)]),
        "undeclared": ir.Procedure([out], [ir.Store(out, ZERO, one)], ir.Style.KERNEL),
        "share a variable": procedure(
            [], [ir.Let(x, one), ir.For(i, ZERO, TEN, [ir.Assign(x, one)], ir.LoopKind.LANES)]
        ),
    }
    with pytest.raises(InvalidError, match=fault):
        verify(faulty[fault])


def scaled(x, y):
    for i in range(len(x)):
        y[i] += np.sin(x[0]) * x[i]
    return y


def running_sum(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1]
    return x


def lagged_product(x):
    total = 0.0
    for i in range(1, len(x)):
        total = 0.5 * total + x[i] * x[i - 1]
    return total


def test_a_loop_of_independent_trips_has_lanes_and_no_checks_or_invariants():
    before, inside = ir_of(scaled, X, X).split("for i0 in 0..1000 lanes:")
    assert "sin(" in before and "sin(" not in inside and "fail" not in before + inside and "within" not in inside


def test_a_recurrence_stays_serial_and_works_in_place():
    text = ir_of(running_sum, X)
    assert "for i0 in 0..999 serial:" in text and text.count("kernel0(") == 2 and "kernel1" not in text


def test_a_scalar_that_is_carried_lives_in_a_variable():
    text = ir_of(lagged_product, X)
    assert "var v0: f64" in text and "alloc" not in text


def test_a_check_that_may_fail_stays():
    def picked(x, n):
        total = 0.0
        for i in range(n):
            total += x[i]
        return total

    assert "fail" in ir_of(picked, X, np.int64(1000))
    with pytest.raises(IndexError, match="1000"):
        fg.jit(picked)(X, np.int64(1001))


def test_swapped_carries_take_turns_with_their_memory():
    def leapfrog(a, b):
        for _ in range(1001):
            a, b = b, 0.5 * b - a
        return a, b

    loop = re.search(r"serial:\n(.*?)\n  \S", ir_of(leapfrog, X, X[::-1].copy()), re.DOTALL)[1].split()
    assert sum(word.startswith("kernel") for word in loop) == 1 and "rotate" in loop


def test_a_roll_is_read_in_place_with_its_edge_apart():
    text = ir_of(lambda u: np.roll(u, 1) - u, np.tile(X, 2))
    inside, edge = text.split("\nkernel")[1:]
    assert "0..1999 lanes" in inside and "where" not in inside and "where" in edge and "&p0" not in text


def test_the_adjoint_of_a_stencil_gathers():
    text = ir_of(fg.grad(lambda u: np.sum(np.sin(u[2:] - 2 * u[1:-1] + u[:-2]))), np.tile(X, 2))
    assert "0..1996 lanes" in text


def test_only_a_large_kernel_goes_to_threads():
    assert "threads" in ir_of(np.exp, np.tile(X, 200)) and "threads" not in ir_of(np.exp, X)


def test_only_a_large_product_goes_to_blas():
    a = np.random.default_rng(0).normal(size=(1400, 1400))
    assert "blas(" in ir_of(np.matmul, a, a) and "product(" in ir_of(np.matmul, a[:20, :20], a[:20, :20])


def test_a_sum_keeps_a_total_in_each_lane():
    assert "alloc f64[32]" in ir_of(np.sum, X)


def test_a_program_past_the_limit_is_not_compiled(monkeypatch):
    monkeypatch.setattr(graph, "MOST_NODES", 5)
    falls_back(lambda x: np.sin(x + 1) * np.cos(x + 2) - np.exp(x), X, match="limit of 5 operations")


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_many_shapes_share_their_code(dtype):
    rng = np.random.default_rng(0)
    sizes = [(1 + 5 * i % 13, 2 + 31 * i % 300, 3 + 7 * i % 37) for i in range(40)]
    pairs = [(rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(n, k)).astype(dtype)) for m, k, n in sizes]

    def products(pairs):
        return [a @ (b.T if len(a) % 2 else b.reshape(b.shape[::-1])) for a, b in pairs]

    assert "panels" in fg.jit(products).source(pairs).split("fg_panels")[-1]
    for found, expected in zip(fg.jit(products)(pairs), products(pairs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1000 * np.finfo(dtype).eps)


def test_kernels_of_many_lengths_share_their_code():
    def shrinking(x):
        totals = []
        while len(x) > 1:
            x = np.tanh(x[1:] + 0.5 * x[:-1])
            totals.append(np.sum(x * x))
        return np.stack(totals)

    x = np.linspace(-1, 1, 150)
    np.testing.assert_allclose(fg.jit(shrinking)(x), shrinking(x), rtol=1e-12)
    assert fg.jit(shrinking).source(x).count("\nFG_VECTORISED void") < 12


def test_threads_share_the_items_of_a_routine():
    def f(x, a):
        return (
            np.fft.rfft(x),
            np.argsort(x),
            np.cumsum(x, 1),
            x.argmax(1),
            np.linalg.det(a),
            np.linalg.solve(a, a[..., :1]),
        )

    rng = np.random.default_rng(0)
    x, a = rng.normal(size=(1003, 150)), rng.normal(size=(3001, 5, 5)) + 5 * np.eye(5)
    assert "threads" in ir_of(np.fft.rfft, x) and "threads" not in ir_of(np.fft.rfft, x[:9])
    for found, expected in zip(fg.jit(f)(x, a), f(x, a), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12)


def test_a_large_gather_is_made_again_for_the_gradient():
    def loss(table, i):
        return np.mean(np.sum(table[i] * table[i[::-1]], 1) ** 2)

    table, i = np.linspace(0, 1, 6400).reshape(100, 64), np.arange(5000) % 100
    gradient = fg.jit(fg.grad(loss))
    assert gradient.explain(table, i).memory < 5000 * 64 * 8
    np.testing.assert_allclose(gradient(table, i), table[::-1] * np.sum(table * table[::-1], 1, keepdims=True) / 25)


def simplified(f, *args):
    return list(simplify(graph_of(f, *args)[0].graph).walk())


@pytest.mark.parametrize("reads_first", [False, True])
def test_the_cotangent_of_an_addition_in_place_is_not_cleared(reads_first):
    def f(u):
        u = u * u
        if reads_first:
            u[1:-1] += np.sin(u[2:] - u[:-2])
        else:
            change = np.sin(u[2:] - u[:-2])
            u[1:-1] += change
        return np.sum(u**3)

    u = np.linspace(0, 1, 9)
    writes = [node.params["add"] for node in simplified(fg.grad(f), u) if node.primitive.name == "update"]
    assert writes.count(False) == 1  # the forward pass's own
    np.testing.assert_allclose(fg.jit(fg.grad(f))(u), fg.grad(f)(u), rtol=1e-13)


def test_the_two_cotangents_of_a_choice_become_one_choice():
    gradient, x = fg.grad(lambda x: np.sum(np.sin(np.where(x > 0.5, 3 * x, x + 1)))), np.linspace(0, 1, 9)
    assert "accumulate" not in [node.primitive.name for node in simplified(gradient, x)]
    np.testing.assert_allclose(fg.jit(gradient)(x), np.where(x > 0.5, 3 * np.cos(3 * x), np.cos(x + 1)), rtol=1e-13)
