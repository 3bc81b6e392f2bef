"""The two-stream instability by particle-in-cell: 20,000 electrons, 128 cells, 40 steps."""

import math

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme

CELLS, STEPS, DT = 128, 40, 0.2  # lengths are in cells, and times in inverse plasma frequencies


def data(n=20_000):
    rng = np.random.default_rng(0)
    return 6.0 * rng.choice([-1, 1], n) + rng.normal(size=n), rng.uniform(0, CELLS, n)


def _field(xp, density):
    charge = 1 - density
    field = xp.cumsum(charge) - charge / 2
    return field - field.mean()


def program(v, x):
    x, v, energy = x.copy(), v.copy(), 0.0
    weight = CELLS / len(x)
    for _ in range(STEPS):
        density = np.zeros(CELLS)
        for p in range(len(x)):
            cell = math.floor(x[p])
            share = x[p] - cell
            density[cell] += weight * (1 - share)
            density[(cell + 1) % CELLS] += weight * share
        field = _field(np, density)
        energy += np.sum(field**2)
        for p in range(len(x)):
            cell = math.floor(x[p])
            share = x[p] - cell
            v[p] -= DT * ((1 - share) * field[cell] + share * field[(cell + 1) % CELLS])
            x[p] += DT * v[p]
            if x[p] < 0:
                x[p] += CELLS
            elif x[p] >= CELLS:
                x[p] -= CELLS
    return energy


def for_jax(jax, jnp):
    def step(carry, _):
        (x, v), inside = carry, "promise_in_bounds"
        cell = jnp.floor(x).astype(np.int32)
        share, after = x - cell, (cell + 1) % CELLS
        counts = jnp.zeros(CELLS).at[cell].add(1 - share, mode=inside).at[after].add(share, mode=inside)
        field = _field(jnp, counts * (CELLS / len(x)))
        v = v - DT * ((1 - share) * field.at[cell].get(mode=inside) + share * field.at[after].get(mode=inside))
        x = x + DT * v
        return (x - CELLS * jnp.floor(x / CELLS), v), jnp.sum(field**2)

    return lambda v, x: jax.lax.scan(jax.checkpoint(step), (x, v), length=STEPS)[1].sum()


SOURCE = """
constexpr int n = LEN(x0);
double x[n], v[n], density[CELLS], field[CELLS], weight = (double)CELLS / n;
FOR(p, 0, n) x[p] = x0[p], v[p] = v0[p];
FOR(step, 0, STEPS) {
  FOR(c, 0, CELLS) density[c] = 0;
  FOR(p, 0, n) {
    int cell = x[p];
    double share = x[p] - cell;
    density[cell] += weight * (1 - share), density[(cell + 1) % CELLS] += weight * share;
  }
  double sum = 0, mean = 0;
  FOR(c, 0, CELLS) sum += 1 - density[c], field[c] = sum - (1 - density[c]) / 2, mean += field[c] / CELLS;
  FOR(c, 0, CELLS) field[c] -= mean, total += field[c] * field[c];
  FOR(p, 0, n) {
    int cell = x[p];
    double share = x[p] - cell;
    v[p] -= DT * ((1 - share) * field[cell] + share * field[(cell + 1) % CELLS]);
    x[p] += DT * v[p];
    if (x[p] < 0) x[p] += CELLS;
    else if (x[p] >= CELLS) x[p] -= CELLS;
  }
}
"""


def for_enzyme(jax, _):
    return enzyme(jax, "v0 x0", f"constexpr int CELLS = {CELLS}, STEPS = {STEPS}; constexpr double DT = {DT};{SOURCE}")
