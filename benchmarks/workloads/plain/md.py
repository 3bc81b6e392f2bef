"""Lennard-Jones dynamics of 1,000 atoms with a list of 40,000 pairs: 20 Verlet steps."""

import numpy as np


def data(side=10):
    from scipy.spatial import cKDTree

    rng = np.random.default_rng(0)
    x = (np.indices((side,) * 3).reshape(3, -1).T + 0.5) * 1.1 + 0.03 * rng.normal(size=(side**3, 3))
    pairs = cKDTree(x, boxsize=11).query_pairs(2.9, output_type="ndarray")
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return (
        (np.array([1.0, 1.0]), 0.5 * rng.normal(size=(side**3, 3))),
        np.ascontiguousarray(x),
        pairs[:, 0].copy(),
        pairs[:, 1].copy(),
    )


def _pair(xp, p, x, i, j):
    d = x[i] - x[j]
    d = d - 11.0 * xp.round(d / 11.0)
    r2 = xp.sum(d**2, axis=1)
    s6 = (p[1] ** 2 / r2) ** 3
    return xp.where(r2 < 2.5**2, 24 * p[0] * (2 * s6**2 - s6) / r2, 0.0)[:, None] * d


def forces(p, x, i, j):
    fij, F = _pair(np, p, x, i, j), np.zeros_like(x)
    np.add.at(F, i, fij)
    np.add.at(F, j, -fij)
    return F


def program(params, x, i, j):
    p, v = params
    for _ in range(20):
        v = v + 0.004 * forces(p, x, i, j)
        x = x + 0.004 * v
    return 0.5 * np.sum(v**2)


def for_jax(jax, jnp):
    def f(params, x, i, j):
        def step(carry, _):
            x, v = carry
            fij = _pair(jnp, params[0], x, i, j)
            v = v + 0.004 * jnp.zeros_like(x).at[i].add(fij).at[j].add(-fij)
            return (x + 0.004 * v, v), None

        return 0.5 * jnp.sum(jax.lax.scan(jax.checkpoint(step), (x, params[1]), length=20)[0][1] ** 2)

    return f


def for_warp(wp, params, x, i, j):
    real, vec = wp.float64, wp.vec3d

    @wp.kernel
    def forces(
        p: wp.array(dtype=real),
        x: wp.array(dtype=vec),
        first: wp.array(dtype=int),
        second: wp.array(dtype=int),
        F: wp.array(dtype=vec),
    ):
        k = wp.tid()
        e = x[first[k]] - x[second[k]]
        box = wp.float64(11.0)
        d = e - box * wp.vec3d(wp.round(e[0] / box), wp.round(e[1] / box), wp.round(e[2] / box))
        r2 = wp.dot(d, d)
        if r2 < wp.float64(6.25):
            s2 = p[1] * p[1] / r2
            s6 = s2 * s2 * s2
            fij = wp.float64(24.0) * p[0] * (wp.float64(2.0) * s6 * s6 - s6) / r2 * d
            wp.atomic_add(F, first[k], fij)
            wp.atomic_sub(F, second[k], fij)

    @wp.kernel
    def move(
        dt: real,
        x: wp.array(dtype=vec),
        v: wp.array(dtype=vec),
        F: wp.array(dtype=vec),
        x1: wp.array(dtype=vec),
        v1: wp.array(dtype=vec),
    ):
        k = wp.tid()
        new = v[k] + dt * F[k]
        v1[k] = new
        x1[k] = x[k] + dt * new

    @wp.kernel
    def energy(v: wp.array(dtype=vec), out: wp.array(dtype=real)):
        wp.atomic_add(out, 0, wp.float64(0.5) * wp.length_sq(v[wp.tid()]))

    def new(a, dtype=vec):
        return wp.array(a, dtype=dtype, requires_grad=True)

    p, out, first, second = new(params[0], real), new([0.0], real), wp.array(i, dtype=int), wp.array(j, dtype=int)
    xs, vs, Fs = ([new(a) for _ in range(21)] for a in (x, params[1], x))

    def call():
        out.zero_()
        with wp.Tape() as tape:
            for t in range(20):
                Fs[t].zero_()
                wp.launch(forces, len(i), [p, xs[t], first, second], [Fs[t]])
                wp.launch(move, len(x), [0.004, xs[t], vs[t], Fs[t]], [xs[t + 1], vs[t + 1]])
            wp.launch(energy, len(x), [vs[20]], [out])
        tape.backward(out)
        value, *gradients = [a.numpy().copy() for a in (out, p.grad, vs[0].grad)]
        tape.zero()
        return [value[0], *gradients]

    return call
