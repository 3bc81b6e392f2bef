"""D2Q9 lattice Boltzmann flow through a porous field: 96 × 48 cells, 100 steps."""

import numpy as np

C = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [-1, 1], [-1, -1], [1, -1]])
W = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]


def data(n=48):
    x, y = np.indices((2 * n, n)) * (48 / n)
    return (0.9 * np.exp(-((x - 30) ** 2 + (y - 22) ** 2) / 40),)


def equilibrium(rho, ux, uy):
    feq = np.zeros((9, *rho.shape))
    for i in range(9):
        cu = 3 * (C[i, 0] * ux + C[i, 1] * uy)
        feq[i] = rho * W[i] * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))
    return feq


def program(solid):
    F = equilibrium(np.ones(solid.shape), np.full(solid.shape, 0.05), np.zeros(solid.shape))
    for _ in range(100):
        rho = F.sum(axis=0)
        ux = np.sum(F * C[:, 0, None, None], axis=0) / rho
        uy = np.sum(F * C[:, 1, None, None], axis=0) / rho
        out = F - 1.6 * (F - equilibrium(rho, ux, uy))
        out = (1 - solid) * out + solid * F[OPPOSITE]
        for i in range(9):
            F[i] = np.roll(out[i], (C[i, 0], C[i, 1]), axis=(0, 1))
    return np.sum((F[1] - F[3]) ** 2)


def for_jax(jax, jnp):
    cx, cy, w = C[:, 0, None, None] * 1.0, C[:, 1, None, None] * 1.0, W[:, None, None]

    def equilibrium(rho, ux, uy):
        cu = 3 * (cx * ux + cy * uy)
        return rho * w * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))

    def f(solid):
        def step(F, _):
            rho = F.sum(0)
            out = F - 1.6 * (F - equilibrium(rho, (F * cx).sum(0) / rho, (F * cy).sum(0) / rho))
            out = (1 - solid) * out + solid * F[np.array(OPPOSITE)]
            return jnp.stack([jnp.roll(out[i], tuple(C[i]), (0, 1)) for i in range(9)]), None

        F = jax.lax.scan(jax.checkpoint(step), equilibrium(jnp.ones(solid.shape), 0.05, 0.0), length=100)[0]
        return jnp.sum((F[1] - F[3]) ** 2)

    return f
