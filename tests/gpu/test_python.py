"""Python as written, on CuPy arrays."""

import math

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg


def branches(x):
    if x.sum() > 1 and not x[0] < 0:
        return math.sin(x[0]) * np.sum(x**2)
    return x.sum()


def a_while_loop(x):
    while x.sum() > 0.1:
        x = np.sin(x) / 2
    return x.sum()


def writes_into_numpys_array(x):
    y = np.zeros(4)
    for i in range(4):
        y[i] = x[i] * y[i - 1] + x[0]
    return np.array([y[1], y[3]]).sum()


def elements_that_are_overwritten(x):
    u = x * 1.0
    for j in range(1, 4):
        u[j] = u[j - 1] + np.sin(u[j] * x[2])
    return np.sum(u**2)


def a_mask(x):
    return np.sum(x[x > 0.4] ** 2)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])
@pytest.mark.parametrize("f", [branches, a_while_loop, writes_into_numpys_array, elements_that_are_overwritten, a_mask])
def test_it_gives_the_result_of_the_cpu(cupy, f, transform):
    x = np.array([0.5, 0.9, 0.3, 0.7])
    found = transform(fg.value_and_grad(f))(fg.to_gpu(x))
    assert_same(fg.to_cpu(found), fg.value_and_grad(f)(x))


def test_a_failed_assert_leaves_the_device_usable(cupy):
    @fg.jit
    def f(x):
        for _ in range(2000):
            x = x - 0.01
            assert x.min() > 0, "it has run out"
        return x

    with pytest.raises(AssertionError, match="it has run out"):
        f(fg.to_gpu(np.ones(5000)))
    np.testing.assert_allclose(f(fg.to_gpu(np.full(5000, 21.0))).get(), 1)


def a_recurrence(xp, x, table):
    y = xp.zeros(40)
    for i in range(1, 40):
        y[i] = 0.9 * y[i - 1] + x[i % 4] * table[i % 6]
    return xp.sum(y**2)


def views_and_aliases(xp, x, table):
    grid = xp.ones((3, 4))
    row, same, flat = grid[1], grid, grid.reshape(-1)
    row *= x
    same[2, ::-1] = xp.sin(grid.T[:, 1])
    flat[:2] += table[:2]
    grid.flat[::5] = x[1:]
    return (grid.sum(0) @ x) * row[-1] + grid.mean()


def functions_and_methods(xp, x, table):
    both = xp.concatenate([xp.stack([x[0], table[0]]), xp.asarray(x)])
    out = xp.empty(6)
    xp.multiply(both, table, out=out)
    out.fill(out.max())
    return table.dot(out) + xp.dot(both, xp.arange(6)) + table[xp.argmax(x)]


def writes_in_branches(xp, x, table):
    counts, total = xp.zeros(2), table.copy()
    for weight in table:
        if x.sum() * weight > 1.5:
            counts[0] += 1
            total += x[1] * weight
        else:
            counts[1] += weight
    while total.sum() > 3:
        total /= 2 + x[0]
    return counts @ x[:2] + total[2] if counts[0] else total[1]


def constants_only(xp, x, table):
    steps = xp.zeros(6)
    steps[1:] = np.diff(table)
    steps += 1
    first = earlier = steps[0]
    first += x[0]
    steps[0] = 7
    return first * earlier + float(steps.sum()) * x.sum() + sum(w * x[0] for w in reversed(table))


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])
@pytest.mark.parametrize(
    "f", [a_recurrence, views_and_aliases, functions_and_methods, writes_in_branches, constants_only]
)
def test_code_that_is_written_for_cupy(cupy, f, transform):
    x, table = np.array([0.5, 0.9, 0.3, 0.7]), np.linspace(0.2, 1.2, 6)
    moved = fg.to_gpu(table)
    value, gradient = fg.to_cpu(transform(fg.value_and_grad(lambda x: f(cupy, x, moved)))(fg.to_gpu(x)))
    assert_same([value, gradient], [f(np, x, table), fg.grad(lambda x: f(np, x, table))(x)])
    assert_same(moved.get(), table)


@pytest.mark.parametrize("f", [a_recurrence, writes_in_branches])
def test_its_loops_are_compiled_once(cupy, f):
    x, table = fg.to_gpu((np.ones(4), np.ones(60)))
    assert "unrolled" not in repr(fg.jit(lambda x: f(cupy, x, table)).explain(x))


def test_state_that_is_kept_in_a_cupy_array_is_written_once(cupy):
    memory = cupy.ones(3)

    def f(x):
        memory[:] = memory * x
        return memory.sum()

    assert_same(fg.grad(f)(2 * cupy.ones(3)).get(), np.ones(3))
    assert_same(memory.get(), np.full(3, 2.0))


def test_an_edit_of_an_objects_cupy_array_shows(cupy):
    class Model:
        def __init__(self):
            self.table = cupy.ones(3)

    f, model = fg.jit(lambda model, x: (x * model.table).sum()), Model()
    assert float(f(model, cupy.ones(3))) == 3
    model.table[0] = 5
    assert float(f(model, cupy.ones(3))) == 7


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])
def test_pythons_numbers_are_exact(cupy, transform):
    def f(x):
        return math.fsum(x) + math.fsum(x[x != 1]), round(float(x[1]), 2), math.ldexp(x[1], -1070), math.log(x[3], 2)

    x = np.array([1e16, 2.675, -1e16, 1])
    assert list(fg.to_cpu(transform(lambda x: fg.vjp(f, x)[0])(fg.to_gpu(x)))) == list(f(x))
