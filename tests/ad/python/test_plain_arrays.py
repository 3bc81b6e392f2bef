"""A plain array takes traced values and indices, and everything that shares its memory sees them."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from as_written import X, check
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracles import assert_same

import flatgrad as fg

VIEWS = {
    "itself": lambda a: a,
    "row": lambda a: a[1],
    "backwards": lambda a: a[::-1, ::-2],
    "transposed": lambda a: a.T[1:],
    "flat": lambda a: a.reshape(-1)[2:9:3],
    "reshaped": lambda a: a.reshape(2, 6)[:, 1:],
    "diagonal": lambda a: a.diagonal(),
    "new axis": lambda a: a[:, None, 2],
    "broadcast": lambda a: np.broadcast_to(a[0], (2, 4)),
    "windows": lambda a: sliding_window_view(a[1], 2),
    "strided": lambda a: as_strided(a, (2, 2), (a.itemsize, 5 * a.itemsize)),
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_from_before_the_write_sees_it(name, order):
    def f(x):
        a = np.array(np.arange(12.0).reshape(3, 4), order=order)
        view = VIEWS[name](a)
        a[1] = x
        a[0, ::2] += x[:2] ** 2
        if view.flags.writeable:
            view *= x[3]
        return np.sin(view).sum() + a

    check(f)


def into(write):
    def f(x):
        y = np.ones(4)
        write(y, x)
        return y * X

    return f


WRITES = {
    "list": lambda y, x: y.__setitem__([0, 2], [x[0], 2]),
    "flat": lambda y, x: y.flat.__setitem__(1, x[0]),
    "fill": lambda y, x: y.fill(x[0]),
    "in place": lambda y, x: y.__imul__(x),
    "out": lambda y, x: np.sin(x, out=y),
    "positional out": lambda y, x: np.add(x, y, y),
    "out of a function": lambda y, x: np.dot(np.eye(4), x, out=y),
    "add.at": lambda y, x: np.add.at(y, [0, 0, 1, 3], x),
    "copyto": lambda y, x: np.copyto(y, x),
    "put": lambda y, x: np.put(y, [0], x[0]),
    "putmask": lambda y, x: np.putmask(y, X > 0.4, x),
    "fill_diagonal": lambda y, x: np.fill_diagonal(y.reshape(2, 2), x[:2]),
    "traced index": lambda y, x: y.__setitem__(x.argmax(), 5),
    "traced mask": lambda y, x: y.__setitem__(x > 0.4, 5),
    "sort": lambda y, x: (np.copyto(y, x), y.sort()),
}


@pytest.mark.parametrize("name", WRITES)
def test_each_way_of_writing(name):
    check(into(WRITES[name]))


def readers(x):
    y = np.zeros(4)
    lazily = enumerate(y)
    y[:] = x
    a, b, *rest = y
    kept = {"y": [y]}
    return (
        np.sum([y, y]) + np.concatenate((y, y)).sum() + y.sum() + y.dot(y) + sum(y) + max(y) + a * b + rest[0],
        sum(k * v for k, v in lazily) + copy.deepcopy(kept)["y"][0][1] + list(y)[2] + y.tolist()[3] + X[::-1] @ y,
        fg.grad(lambda z: (z * y).sum() ** 2)(X),
        kept,
    )


def complex_parts(x):
    z = np.zeros(4, complex)
    part = z.imag
    z.real = x
    part += x**2
    return np.abs(z)


def sparse_data(x):
    matrix = scipy.sparse.csr_array(np.eye(4) + np.eye(4, k=1))
    matrix.data[0] = x[0]
    return matrix @ X


def components(x):
    p = fg.ComponentArray(a=np.ones(2), b=2.0)
    p.a[0] = x[0]
    p.b = x[1]
    return np.sum(p * p)


@pytest.mark.parametrize("f", [readers, complex_parts, sparse_data, components])
def test_whatever_reads_it_gets_the_traced_values(f):
    check(f)


def test_an_array_that_never_held_a_traced_value_stays_plain():
    def f(x):
        y = np.zeros(3)
        y[0] = 1
        first = y[x.argmax()]
        np.add(y, 1, out=y)
        return first + pickle.loads(pickle.dumps(y))[0] * x

    check(f)


def test_code_without_hooks_cannot_read_old_memory():
    def f(x):
        y = np.zeros(4)
        y[:] = x
        return fg.as_is(lambda box: box[0].sum())([y])

    with pytest.raises(fg.TraceError, match=r"test_plain_arrays.py:\d+ .*could reach"):
        fg.grad(f)(X)


class Model:
    def __init__(self):
        self.scratch, self.matrix, self.u = np.zeros(4), np.eye(2), np.ones(4)

    def fills(self, x):
        self.scratch[:2], self.scratch[2:] = x[:2], x[2:] ** 2
        self.matrix[0, 1] = x[0]
        return self.scratch.sum() + (self.matrix @ self.matrix).sum()

    def resets(self, x):
        self.u[:] = 1
        for _ in range(100):
            self.u += 0.01 * x * self.u
        return self.u.sum()

    def steps(self, x):
        self.u[:] = self.u * x
        return self.u.sum()

    def accumulates(self, x):
        for i in range(100):
            self.u[i % 4] += x[0]
        return self.u.sum()


@pytest.mark.parametrize("transform", [fg.value_and_grad, lambda f: fg.jit(fg.value_and_grad(f))])
@pytest.mark.parametrize("name", ["fills", "resets", "steps", "accumulates"])
def test_an_array_that_outlives_the_transform(transform, name):
    model, reference = Model(), Model()
    both = transform(getattr(model, name))
    for _ in range(3):
        slope = [
            (getattr(copy.deepcopy(reference), name)(X + h) - getattr(copy.deepcopy(reference), name)(X - h)) / 2e-6
            for h in 1e-6 * np.eye(4)
        ]
        value, gradient = both(X)
        np.testing.assert_allclose(gradient, slope, rtol=1e-6, atol=1e-7)
        assert_same((value, vars(model)), (getattr(reference, name)(X), vars(reference)))


def test_a_buffer_that_an_inner_transform_fills():
    buffer = np.zeros(4)

    def energy(x):
        buffer[:] = x**3
        return buffer.sum()

    assert_same(fg.grad(lambda x: fg.grad(energy)(fg.grad(energy)(x)).sum())(X), 108 * X**3)
    assert_same(fg.grad(lambda x: (fg.grad(energy)(x) * buffer).sum())(X), 15 * X**4)
