"""The log-determinant of a 120 × 120 matrix, by the textbook's pivoted elimination."""

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme


def data(n=120):
    return (np.random.default_rng(0).normal(size=(n, n)),)


def program(A):
    A, n, total = A.copy(), len(A), 0.0
    for k in range(n):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            row = A[k].copy()
            A[k] = A[p]
            A[p] = row
        total += np.log(abs(A[k, k]))
        for i in range(k + 1, n):
            factor = A[i, k] / A[k, k]
            for j in range(k + 1, n):
                A[i, j] -= factor * A[k, j]
    return total


def for_jax(jax, jnp):
    def f(A):
        index = jnp.arange(len(A))

        def step(A, k):
            p = jnp.argmax(jnp.where(index >= k, jnp.abs(A[:, k]), -1))
            row = A[p]
            A = A.at[p].set(A[k])
            return A - jnp.outer(jnp.where(index > k, A[:, k] / row[k], 0), row), row[k]

        return jnp.log(jnp.abs(jax.lax.scan(step, A, index)[1])).sum()

    return f


SOURCE = """
constexpr int n = LEN(M);
double A[n][n];
FOR(i, 0, n) FOR(j, 0, n) A[i][j] = M[i][j];
FOR(k, 0, n) {
  int p = k;
  FOR(i, k + 1, n) if (fabs(A[i][k]) > fabs(A[p][k])) p = i;
  if (p != k) FOR(j, 0, n) { double t = A[k][j]; A[k][j] = A[p][j]; A[p][j] = t; }
  total += log(fabs(A[k][k]));
  FOR(i, k + 1, n) { double c = A[i][k] / A[k][k]; FOR(j, k + 1, n) A[i][j] -= c * A[k][j]; }
}
"""


def for_enzyme(jax, _):
    return enzyme(jax, "M", SOURCE)
