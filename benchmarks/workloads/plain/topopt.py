"""The compliance of a beam of 60 × 30 elements: an element loop, then a sparse solve."""

import math

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.linalg import spsolve


def _element_stiffness(nu=0.3):
    D, KE = np.array([[1, nu, 0], [nu, 1, 0], [0, 0, (1 - nu) / 2]]) / (1 - nu**2), np.zeros((8, 8))
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    for s, t in corners / math.sqrt(3):
        dx, dy = corners[:, 0] * (1 + corners[:, 1] * t) / 2, corners[:, 1] * (1 + corners[:, 0] * s) / 2
        B = np.zeros((3, 8))
        B[0, ::2], B[1, 1::2], B[2, ::2], B[2, 1::2] = dx, dy, dy, dx
        KE += B.T @ D @ B / 4
    return KE


def _beam(elements):
    """Twice as long as it is high, clamped at one end and loaded at a corner of the other."""
    ny = math.isqrt(elements // 2)
    first = (np.arange(2 * ny)[:, None] * (ny + 1) + np.arange(ny)).ravel()
    nodes = first[:, None] + np.array([0, ny + 1, ny + 2, 1])
    load = np.zeros(2 * (2 * ny + 1) * (ny + 1))
    load[-1] = -1
    dofs, free = (2 * nodes[..., None] + np.arange(2)).reshape(-1, 8), np.arange(2 * (ny + 1), len(load))
    return _element_stiffness(), dofs, free, load, len(load)


def data(ny=30):
    return (np.random.default_rng(0).uniform(0.3, 1, 2 * ny * ny),)


def vary(density):
    """flatgrad keeps the factors of an unchanged matrix, which an optimiser never has."""
    density[0] += 1e-13


def make_program(density):
    KE, dofs, free, load, n = _beam(len(density))

    def program(density):
        rows, columns, values = np.zeros(64 * len(dofs), int), np.zeros(64 * len(dofs), int), np.zeros(64 * len(dofs))
        for e in range(len(dofs)):
            rows[64 * e : 64 * e + 64] = np.repeat(dofs[e], 8)
            columns[64 * e : 64 * e + 64] = np.tile(dofs[e], 8)
            values[64 * e : 64 * e + 64] = ((1e-3 + density[e] ** 3) * KE).ravel()
        K = coo_matrix((values, (rows, columns)), shape=(n, n)).tocsc()
        return load[free] @ spsolve(K[free][:, free], load[free])

    return program


def for_scipy(_, density):
    """With the textbook's sensitivities."""
    KE, dofs, free, load, n = _beam(len(density))
    rows, columns = np.repeat(dofs, 8, axis=1).ravel(), np.tile(dofs, 8).ravel()

    def call():
        vary(density)
        K = coo_matrix((np.outer(1e-3 + density**3, KE).ravel(), (rows, columns)), shape=(n, n)).tocsc()
        u = np.zeros(n)
        u[free] = spsolve(K[free][:, free], load[free])
        return load @ u, -3 * density**2 * ((u[dofs] @ KE) * u[dofs]).sum(1)

    return call
