"""Seismic travel times on a grid of 200 × 200, by four sweeps of the fast sweeping method."""

import math

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme

FAR = 1e6
SWEEPS = (1, 1), (-1, 1), (-1, -1), (1, -1)


def data(n=200):
    rng, (z, x) = np.random.default_rng(0), np.indices((n, n)) / n
    speed = 2 + z + 0.4 * np.sin(7 * x) * np.cos(5 * z) + 0.05 * rng.random((n, n))
    return 1 / speed, rng.uniform(0.2, 0.4, (2, n))


def program(slowness, picks):
    n = len(slowness)
    T = np.full((n + 2, n + 2), FAR)
    T[n // 2, n // 3] = 0.0
    for down, right in SWEEPS:
        for i in range(1, n + 1) if down > 0 else range(n, 0, -1):
            for j in range(1, n + 1) if right > 0 else range(n, 0, -1):
                a, b = min(T[i - 1, j], T[i + 1, j]), min(T[i, j - 1], T[i, j + 1])
                step = slowness[i - 1, j - 1] / n
                if abs(a - b) >= step:  # noqa: SIM108
                    t = min(a, b) + step
                else:
                    t = (a + b + math.sqrt(2 * step**2 - (a - b) ** 2)) / 2
                if t < T[i, j]:
                    T[i, j] = t
    return np.sum((T[1, 1:-1] - picks[0]) ** 2) + np.sum((T[n, 1:-1] - picks[1]) ** 2)


def for_jax(jax, jnp):
    def diagonals(A, fill):
        n = len(A)
        return jnp.pad(A, ((0, 0), (0, n)), constant_values=fill).ravel()[:-n].reshape(n, -1).T

    def grid(D):
        n = D.shape[1]
        return jnp.pad(D.T.ravel(), (0, n)).reshape(n, -1)[:, :n]

    def diagonal(last, inputs):  # two neighbours are on the last antidiagonal, and two on the next
        old, below, right, step = inputs
        a, b = jnp.minimum(jnp.pad(last[:-1], (1, 0), constant_values=FAR), below), jnp.minimum(last, right)
        one_sided = jnp.abs(a - b) >= step
        root = jnp.sqrt(jnp.where(one_sided, 1, 2 * step**2 - (a - b) ** 2))
        t = jnp.where(one_sided, jnp.minimum(a, b) + step, (a + b + root) / 2)
        new = jnp.where(t < old, t, old)
        return new, new

    def f(slowness, picks):
        n = len(slowness)
        T = jnp.full((n, n), FAR).at[n // 2 - 1, n // 3 - 1].set(0)
        for down, right in SWEEPS:
            old, steps = diagonals(T[::down, ::right], FAR), diagonals(slowness[::down, ::right] / n, 10 * FAR)
            ahead = jnp.pad(old[1:], ((0, 1), (0, 1)), constant_values=FAR)
            new = jax.lax.scan(jax.checkpoint(diagonal), jnp.full(n, FAR), (old, ahead[:, 1:], ahead[:, :-1], steps))[1]
            T = grid(new)[::down, ::right]
        return jnp.sum((T[0] - picks[0]) ** 2) + jnp.sum((T[-1] - picks[1]) ** 2)

    return f


SOURCE = """
constexpr int n = LEN(slowness);
auto min = [](double a, double b) { return b < a ? b : a; };
double T[n + 2][n + 2];
FOR(i, 0, n + 2) FOR(j, 0, n + 2) T[i][j] = 1e6;
T[n / 2][n / 3] = 0;
FOR(sweep, 0, 4) FOR(row, 0, n) FOR(column, 0, n) {
  int i = sweep == 0 || sweep == 3 ? row + 1 : n - row, j = sweep < 2 ? column + 1 : n - column;
  double a = min(T[i - 1][j], T[i + 1][j]), b = min(T[i][j - 1], T[i][j + 1]), step = slowness[i - 1][j - 1] / n;
  double t = fabs(a - b) >= step ? min(a, b) + step : (a + b + sqrt(2 * step * step - (a - b) * (a - b))) / 2;
  if (t < T[i][j]) T[i][j] = t;
}
FOR(j, 0, n) {
  double top = T[1][j + 1] - picks[0][j], bottom = T[n][j + 1] - picks[1][j];
  total += top * top + bottom * bottom;
}
"""


def for_enzyme(jax, _):
    return enzyme(jax, "slowness picks", SOURCE)
