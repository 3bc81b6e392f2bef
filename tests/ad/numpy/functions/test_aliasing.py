"""Writes reach exactly the arrays that they reach in NumPy."""

import copy
import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracles import assert_same, check_batched, check_compiled, check_derivatives

import flatgrad as fg

X = np.arange(1.0, 25.0).reshape(2, 3, 4) / 7

STEPS = {
    "row": lambda a: a[-1],
    "stride": lambda a: a[..., ::2],
    "reverse": lambda a: a[::-1],
    "new axis": lambda a: a[:, None],
    "list": lambda a: a[[0, -1]],
    "inner list": lambda a: a[..., [0, -1]],
    "T": lambda a: a.T,
    "moveaxis": lambda a: np.moveaxis(a, 0, -1),
    "flat reshape": lambda a: a.reshape(-1),
    "split reshape": lambda a: a.reshape(2, -1),
    "F reshape": lambda a: a.reshape(-1, 2, order="F"),
    "reshape copy": lambda a: a.reshape(-1, copy=True),
    "ravel": np.ravel,
    "K ravel": lambda a: a.ravel("K"),
    "flatten": lambda a: a.flatten(),
    "copy": lambda a: a.copy(),
    "K copy": np.copy,
    "copy module": copy.copy,
    "astype": lambda a: a.astype(a.dtype),
    "astype no copy": lambda a: a.astype(a.dtype, copy=False),
    "ascontiguousarray": lambda a: np.ascontiguousarray(a, like=a),
    "asfortranarray": lambda a: np.asfortranarray(a, like=a),
    "arithmetic": lambda a: a + 0,
    "ufunc": np.fabs,
    "real": np.real,
    "conj": lambda a: a.conj(),
    "view": lambda a: a.view(),
    "squeeze": np.squeeze,
    "flip": np.flip,
    "rot90": np.rot90,
    "atleast_3d": np.atleast_3d,
    "split": lambda a: np.array_split(a, 2, -1)[0],
    "iteration": lambda a: next(iter(a)),
    "einsum": lambda a: np.einsum("i...->...i", a),
    "einsum diagonal": lambda a: np.einsum("ii...->i...", a[:2, :2]),
    "diagonal": np.diagonal,
    "broadcast_to": lambda a: np.broadcast_to(a, (2, *a.shape)),
    "windows": lambda a: sliding_window_view(a, 1, 0),
    "roll": lambda a: np.roll(a, 0),
    "tile": lambda a: np.tile(a, 1),
    "flat": lambda a: a.flat[:],
}


def write_through(first, second):
    """Write to a source and to what two steps make of it, and report everything that could have changed."""

    def f(x):
        source = x.copy()
        middle = first(source)
        end = second(middle)
        source[0] *= 3
        seen = end + 0
        if end.ndim and end.flags.writeable:
            end[...] = np.sin(end) + x[0, 0, 0]
        return source, middle, end, seen, np.shares_memory(source, end), end.ndim and end.flags.writeable

    return f


@pytest.mark.parametrize("first", STEPS)
def test_every_pair_of_steps_aliases_as_in_numpy(first):
    wrong = []
    for second in STEPS:
        f = write_through(STEPS[first], STEPS[second])
        try:
            expected = f(X)
        except (ValueError, IndexError):  # the second step needs more axes
            continue
        try:
            assert_same(fg.vjp(f, X)[0], expected)
        except AssertionError:
            wrong.append(second)
    assert wrong == []


UNCHANGED = {
    "matrix_power": lambda a, n: np.linalg.matrix_power(a, n + 1),
    "diff": lambda a, n: np.diff(a, n=n),
    "polyder": lambda a, n: np.polyder(a[0], n),
    "polyint": lambda a, n: np.polyint(a[0], n),
    "fftn": lambda a, n: np.fft.fftn(a, axes=range(n)).real,
    "squeeze": lambda a, n: np.squeeze(a[:, None] if n else a),
    "imag": lambda a, n: a.imag.copy() if n else a.imag,
}


@pytest.mark.parametrize("n", [0, 1])
@pytest.mark.parametrize("name", UNCHANGED)
def test_functions_with_nothing_to_do_alias_as_in_numpy(name, n):
    def f(x):
        source = x[0, :, :3].copy()
        result = UNCHANGED[name](source, n)
        source *= 2
        return result, result is source, np.shares_memory(result, source)

    assert_same(fg.vjp(f, X)[0], f(X))


def test_ix_gives_views():
    def f(rows):
        grid, _ = np.ix_(rows, [0, 1])
        rows += 1
        return grid

    assert_same(fg.jit(f)(np.arange(3)), f(np.arange(3)))


def overlapping_with_another_step(x):
    v = np.sin(np.arange(18) * x.sum())
    v[1:17:3] = v[1:12:2]
    v[13::-2] = v[6::-1]
    a, b = np.outer(v[:4], v[4:8]), np.outer(v[:4], v[4:8]).copy("F")
    a[0] = a[:, 2]
    a[:, 1] = a[0]
    b[3] = b[:, 0]
    b[:, 1] = b[0]
    return v[:16] + (a * b).ravel()


def overlapping_shift(x):
    x[1:] += x[:-1]
    x[..., :-1] = x[..., 1:]
    return x


def chained_index(x):
    x[0][1][2] = x[1, 1, 1] ** 2
    x[[0]][0] = 5  # a copy
    return x


def swap_rows(x):
    x[0], x[1] = x[1], x[0]  # views, so both end as row 1
    x[0, 0, 0], x[0, 0, 1] = x[0, 0, 1], x[0, 0, 0]  # scalars, so they swap
    return x


def scalars_rebind(x):
    s = t = x[0, 0, 0]
    s += 1
    x[0, 0, 0] = 9
    return s * t * x


def names_share(x):
    y = z = x * 2
    y *= x
    y = y + 1
    y -= z
    return y, z


def out_arguments(x):
    y = np.zeros_like(x)
    np.multiply(x, x, out=y)
    np.sum(x, axis=0, out=y[0])
    np.divide(1, x - x[0, 0, 0], out=y[::-1], where=x > 1)
    np.matmul(x[0], x[1].T, out=y[1, :, :3])
    np.modf(x[0] + 0.05, out=(x[0], None))
    return np.add(y, x, y)


def repeated_indices(x):
    x[[0, 0, 1], [1, 1, 2]] += x[1]
    np.add.at(x, (0, [2, 2]), x[1, :2])
    np.maximum.at(x[0, 0], [1, 1, 3], x[1, 1, :3])
    np.negative.at(x, [0, 0, 1])
    return x


def masks(x):
    x[x > 2.05] = x[0, 0, 1]
    x[:, x[0, :, 0] < 0.5] = x[1, 0]
    x[0][X[0] > 1] **= 2
    return x


def parts_of_complex(x):
    z = x * (1 + 2j)
    re = z.real
    z.imag[0] = re[1] ** 2
    re[0] *= 2
    z[1].imag = 1
    z *= 1j
    return z, re


def loop_over_rows(x):
    for row in x.reshape(6, 4):
        row /= row.sum()
    return x


def shape_assignment(x):
    y = x[1]
    y.shape = (2, -1)
    y[1] = y[0] ** 2
    return x, y


def value_read_before_the_write(x):
    x[0, 0] = 1
    y = np.exp(x[0]) * x[0]
    x[0, 1] = 2
    x.T.fill(x[1, 1, 1])
    return x + y


def in_place_methods(x):
    x[0] = np.sin(5 * x[0])
    x[0].sort(0)
    x[1, :, :3] @= x[0, :, 1:]
    np.nan_to_num(x[1], copy=False)
    x[1].flat = x[0, 0, :3]
    return x


PROGRAMS = [
    overlapping_shift,
    overlapping_with_another_step,
    chained_index,
    swap_rows,
    scalars_rebind,
    names_share,
    out_arguments,
    repeated_indices,
    masks,
    parts_of_complex,
    loop_over_rows,
    shape_assignment,
    value_read_before_the_write,
    in_place_methods,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_that_write(program):
    x = X + 0.01
    check_derivatives(program, (x,), order=2)
    check_batched(program, (x,))
    assert_same(x, X + 0.01)


def test_programs_that_write_compiled():
    check_compiled(lambda x: [program(x.copy()) for program in PROGRAMS], (X + 0.01,))


def test_every_pair_of_index_forms_reads_and_writes_as_in_numpy():
    forms = [1, -1, slice(None), slice(None, 0, -1), slice(1, 1), None, ..., [1, 0], [[0], [1]], True, [], np.array(1)]

    def f(x, index):
        part = x[index]
        x[index] = 2 * part + np.arange(part.size).reshape(part.shape)
        return x, part

    for index in itertools.chain(itertools.product(forms, repeat=2), itertools.product(forms[1::2], repeat=3)):
        try:
            expected = f(X.copy(), index)
        except IndexError:
            with pytest.raises(IndexError):
                fg.vjp(lambda x, index=index: f(x, index), X)
        else:
            assert_same(fg.vjp(lambda x, index=index: f(x, index), X)[0], expected)


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x: np.broadcast_to(x, X.shape).fill(0), ValueError),
        (lambda x: x.diagonal().fill(0), ValueError),
        (lambda x: x.imag.fill(0), ValueError),
        (lambda x: x[0].__iadd__(x), ValueError),
        (lambda x: x.__imul__(1j), TypeError),
        (lambda x: x.__setitem__(0, x), ValueError),
        (lambda x: x.T.reshape(-1, copy=False), ValueError),
        (lambda x: setattr(x.T, "shape", -1), AttributeError),
    ],
)
def test_writes_that_numpy_refuses(write, error):
    for run in (lambda: write(X.copy()), lambda: fg.vjp(write, X)):
        with pytest.raises(error):
            run()


@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("order", "CF")
def test_a_row_that_takes_a_column_at_a_traced_position(order, way):
    def f(x, i, j):
        m = x.copy(order)
        m[i][1:][::way] = m[:, j][:-1][::way]
        m[:, j][::way] = m[i][::way]
        return m

    jitted, x = fg.jit(f), np.arange(16.0).reshape(4, 4)
    for i, j in np.indices((4, 4)).reshape(2, -1).T:
        np.testing.assert_array_equal(jitted(x, i, j), f(x, i, j))


def test_a_row_that_takes_its_own_column_compiles():
    def f(x, i):
        m = x.copy()
        m[i] = m[:, i]
        return m

    x = np.arange(16.0).reshape(4, 4)
    np.testing.assert_array_equal(fg.jit(f, strict=True)(x, np.int64(2)), f(x, 2))
