"""Programs with loops and branches, as functions of X and W."""

import numpy as np

import flatgrad as fg

X, W = np.array([0.3, -0.7, 1.1]), np.array([[0.5, -0.2, 0.1], [0.3, 0.8, -0.4], [-0.6, 0.2, 0.7]])


def counted(x, w, policy=None):
    return fg.fori_loop(0, 7, lambda i, y: np.tanh(w @ y) + x * i / 8, x, policy)


def until_large(x, w, policy=None):
    return fg.while_loop(
        lambda c: np.sum(c["y"] ** 2) < 40,
        lambda c: {"y": 1.3 * c["y"] + np.sin(w[0]), "n": c["n"] + 1},
        {"y": x, "n": np.int64(0)},
        policy,
    )


def scanned(x, w, policy=None):
    return fg.scan(lambda y, row: (np.sin(y * row) + x, {"dot": y @ row, "y": y}), x, w, checkpoint=policy)


def scanned_backwards(x, w):
    return fg.scan(lambda y, row: (y * row + 1, y), x, w, reverse=True)


def nested(x, w):
    def outer(i, y):
        return fg.fori_loop(0, i, lambda j, z: np.cos(z * w[j]) + y * 0.5, y) * x

    return fg.fori_loop(0, 4, outer, x)


def writes(x, w):
    def body(i, out):
        out[i + 1] = np.sin(out[i]) * x[i] + w[i, i]
        return out

    return fg.fori_loop(0, 3, body, np.ones(4))


def swaps(x, w):
    return fg.fori_loop(0, 3, lambda i, c: (c[1], c[2] * c[0], c[0]), (x, w[0], w[1]))


def reverses_its_carry(x, w):
    return fg.fori_loop(0, 3, lambda i, c: (c[0][::-1], c[1].T * c[0]), (x, w))


def branches(x, w):
    return [fg.cond(sign * x[0] > 0, lambda y: np.exp(w @ y), lambda y: y**3, x) for sign in (1, -1)]


def branch_in_loop(x, w):
    return fg.fori_loop(0, 5, lambda i, y: fg.cond(y.sum() > 0.5, lambda: np.sin(y) - w[0] ** 2, lambda: y * y + x), x)


def loop_in_branch(x, w):
    return fg.cond(x[0] > 0, lambda: counted(x, w), lambda: x)


def no_trips(x, w):
    return fg.fori_loop(3, 1, lambda i, y: y @ w, x), fg.while_loop(lambda y: y[0] > 5, lambda y: y @ w, x)


def checkpointed(x, w):
    return fg.checkpoint(lambda y: np.sin(w @ y) * counted(y, w))(np.exp(x))


def mapped_loops(x, w):
    return fg.vmap(lambda a: fg.while_loop(lambda y: y < 9, lambda y: y * (1.5 + a**2) + w[0, 0], a * a))(x)


PROGRAMS = [
    counted, until_large, scanned, scanned_backwards, nested, writes, swaps, reverses_its_carry, branches,
    branch_in_loop, loop_in_branch, no_trips, checkpointed, mapped_loops,
]  # fmt: skip
