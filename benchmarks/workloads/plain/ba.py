"""Bundle adjustment: residuals and their Jacobians for 30,000 observations."""

import numpy as np

from benchmarks.workloads.plain.foreign import casadi_call


def data(n=30_000):
    rng = np.random.default_rng(0)
    cams = rng.normal(size=(50, 11)) * 0.1 + np.array([0, 0, 0, 0, 0, -10, 500, 0, 0, 0, 0])
    return cams[rng.integers(50, size=n)], rng.normal(size=(n, 3)), rng.uniform(0.5, 1, n), rng.normal(size=(n, 2))


def program(cam, X, w, feature):
    rot, X = cam[:3], X - cam[3:6]
    theta2 = rot @ rot
    if theta2 > 0:
        theta = np.sqrt(theta2)
        k = rot / theta
        X = X * np.cos(theta) + np.cross(k, X) * np.sin(theta) + k * (k @ X) * (1 - np.cos(theta))
    else:
        X = X + np.cross(rot, X)
    p = X[:2] / X[2]
    r2 = p @ p
    return w * (p * (1 + cam[9] * r2 + cam[10] * r2**2) * cam[6] + cam[7:9] - feature)


def derive(lib, f):
    return lib.vmap(lambda *a: (f(*a), lib.jacobian(f, argnums=(0, 1, 2))(*a)))


def for_jax(jax, jnp):
    def residual(cam, X, w, feature):
        rot, X = cam[:3], X - cam[3:6]
        theta2 = (rot * rot).sum()
        theta = jnp.sqrt(jnp.where(theta2 > 0, theta2, 1))
        k, c = rot / theta, jnp.cos(theta)
        X = jnp.where(
            theta2 > 0, X * c + jnp.cross(k, X) * jnp.sin(theta) + k * (k * X).sum() * (1 - c), X + jnp.cross(rot, X)
        )
        p = X[:2] / X[2]
        r2 = (p * p).sum()
        return w * (p * (1 + cam[9] * r2 + cam[10] * r2**2) * cam[6] + cam[7:9] - feature)

    return residual


def for_casadi(ca, *values):
    sizes, n = (11, 3, 1, 2), len(values[0])
    cam, X0, w, feature = symbols = [ca.SX.sym("s", k) for k in sizes]
    rot, X = cam[:3], X0 - cam[3:6]
    theta2 = ca.dot(rot, rot)
    theta = ca.sqrt(theta2)
    k, c = rot / theta, ca.cos(theta)
    X = ca.if_else(
        theta2 > 0, X * c + ca.cross(k, X) * ca.sin(theta) + k * ca.dot(k, X) * (1 - c), X + ca.cross(rot, X)
    )
    p = X[:2] / X[2]
    r2 = ca.dot(p, p)
    r = w * (p * (1 + cam[9] * r2 + cam[10] * r2**2) * cam[6] + cam[7:9] - feature)
    J = ca.densify(ca.jacobian(r, ca.vertcat(cam, X0, w))).T
    one = ca.Function("one", symbols, [r, J[:11, :], J[11:14, :], J[14, :]], {"cse": True})
    inputs = [ca.MX.sym("m", k, n) for k in sizes]
    return casadi_call(ca, inputs, one.map(n)(*inputs), values, [(n, 2), (n, 2, 11), (n, 2, 3), (n, 2)])
