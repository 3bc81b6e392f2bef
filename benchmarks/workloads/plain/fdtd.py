"""Maxwell's equations on a Yee grid of 32³ cells, in place: 60 steps."""

import numpy as np


def data(steps=60):
    return 1 + np.random.default_rng(0).random((32, 32, 32)), np.sin(0.4 * np.arange(steps))


def program(eps, source):
    Ex, Ey, Ez, Hx, Hy, Hz = (np.zeros(eps.shape) for _ in range(6))
    k, total = 0.5 / eps, 0.0
    for t in range(len(source)):
        Hx[:, :-1, :-1] -= 0.5 * (Ez[:, 1:, :-1] - Ez[:, :-1, :-1] - Ey[:, :-1, 1:] + Ey[:, :-1, :-1])
        Hy[:-1, :, :-1] -= 0.5 * (Ex[:-1, :, 1:] - Ex[:-1, :, :-1] - Ez[1:, :, :-1] + Ez[:-1, :, :-1])
        Hz[:-1, :-1, :] -= 0.5 * (Ey[1:, :-1, :] - Ey[:-1, :-1, :] - Ex[:-1, 1:, :] + Ex[:-1, :-1, :])
        Ex[:, 1:, 1:] += k[:, 1:, 1:] * (Hz[:, 1:, 1:] - Hz[:, :-1, 1:] - Hy[:, 1:, 1:] + Hy[:, 1:, :-1])
        Ey[1:, :, 1:] += k[1:, :, 1:] * (Hx[1:, :, 1:] - Hx[1:, :, :-1] - Hz[1:, :, 1:] + Hz[:-1, :, 1:])
        Ez[1:, 1:, :] += k[1:, 1:, :] * (Hy[1:, 1:, :] - Hy[:-1, 1:, :] - Hx[1:, 1:, :] + Hx[1:, :-1, :])
        Ez[12, 16, 16] += source[t]
        total += np.sum(Ez[22] ** 2)
    return total


def for_jax(jax, jnp):
    def add(A, new, widths):
        return A + jnp.pad(new, widths)

    def f(eps, source):
        k, o, a, b = 0.5 / eps, (0, 0), (0, 1), (1, 0)

        def step(fields, s):
            Ex, Ey, Ez, Hx, Hy, Hz = fields
            Hx = add(Hx, -0.5 * (Ez[:, 1:, :-1] - Ez[:, :-1, :-1] - Ey[:, :-1, 1:] + Ey[:, :-1, :-1]), (o, a, a))
            Hy = add(Hy, -0.5 * (Ex[:-1, :, 1:] - Ex[:-1, :, :-1] - Ez[1:, :, :-1] + Ez[:-1, :, :-1]), (a, o, a))
            Hz = add(Hz, -0.5 * (Ey[1:, :-1, :] - Ey[:-1, :-1, :] - Ex[:-1, 1:, :] + Ex[:-1, :-1, :]), (a, a, o))
            Ex = add(Ex, k[:, 1:, 1:] * (Hz[:, 1:, 1:] - Hz[:, :-1, 1:] - Hy[:, 1:, 1:] + Hy[:, 1:, :-1]), (o, b, b))
            Ey = add(Ey, k[1:, :, 1:] * (Hx[1:, :, 1:] - Hx[1:, :, :-1] - Hz[1:, :, 1:] + Hz[:-1, :, 1:]), (b, o, b))
            Ez = add(Ez, k[1:, 1:, :] * (Hy[1:, 1:, :] - Hy[:-1, 1:, :] - Hx[1:, 1:, :] + Hx[1:, :-1, :]), (b, b, o))
            Ez = Ez.at[12, 16, 16].add(s)
            return (Ex, Ey, Ez, Hx, Hy, Hz), jnp.sum(Ez[22] ** 2)

        return jax.lax.scan(step, (jnp.zeros(eps.shape),) * 6, source)[1].sum()

    return f
