"""Recover a conductivity field from noisy potentials, by differentiating the assembly and solve of
-div(k grad u) = f on the unit square, with u = 0 on its edge and 10,000 unknowns. Writes poisson.png."""

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import flatgrad as fg
from flatgrad import sparse

N = 102  # nodes along a side
x, y = np.meshgrid(*[np.linspace(0, 1, N)] * 2)
nodes = np.arange(N * N).reshape(N, N)
free = nodes[1:-1, 1:-1].ravel()
first = np.concatenate([nodes[:, :-1].ravel(), nodes[:-1].ravel()])  # the two ends of each link of the grid
second = np.concatenate([nodes[:, 1:].ravel(), nodes[1:].ravel()])
rows, columns = np.concatenate([first, second, first, second]), np.concatenate([first, second, second, first])


def bump(cx, cy, width):
    return np.exp(-((x - cx) ** 2 + (y - cy) ** 2) / (2 * width**2))


# Four experiments, each with its source near one corner.
sources = np.stack([bump(cx, cy, 0.1).ravel()[free] for cx in (0.2, 0.8) for cy in (0.2, 0.8)], axis=1)


def potentials(log_k):
    k = np.exp(log_k).ravel()
    link = 2 / (1 / k[first] + 1 / k[second]) * (N - 1) ** 2
    K = sparse.csr_array((np.concatenate([link, link, -link, -link]), (rows, columns)))  # duplicates add
    return sparse.spsolve(K[free][:, free], sources, permc_spec="MMD_AT_PLUS_A")


truth = bump(0.35, 0.6, 0.1) - bump(0.68, 0.35, 0.08)
exact = potentials(truth)
noise = 0.01 * exact.std()
measured = exact + noise * np.random.default_rng(0).standard_normal(exact.shape)

# The prior: the field is white noise, one number per node, blurred along both axes.
blur = np.exp(-(((x[0, :, None] - x[0]) / 0.1) ** 2))
blur /= np.linalg.norm(blur[N // 2])


def field(white):
    return 0.3 * blur @ white.reshape(N, N) @ blur


def loss(white):
    return (np.sum(((potentials(field(white)) - measured) / noise) ** 2) + np.sum(white**2)) / measured.size


objective = fg.jit(fg.value_and_grad(loss))
result = scipy.optimize.minimize(objective, np.zeros(N * N), jac=True, method="L-BFGS-B", options={"maxiter": 40})
recovered = field(result.x)
print(f"{len(free)} unknowns, {result.nfev} gradients: loss {loss(np.zeros(N * N)):.1f} -> {result.fun:.2f} (noise: 1)")
print(f"relative error of log k: {np.linalg.norm(recovered - truth) / np.linalg.norm(truth):.1%}")

figure, axes = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
for axis, title, log_k in zip(axes, ["true", "recovered"], [truth, recovered], strict=True):
    image = axis.imshow(log_k, origin="lower", extent=(0, 1, 0, 1), vmin=-1, vmax=1, cmap="RdBu_r")
    axis.set_title(title)
figure.colorbar(image, ax=axes, label="log conductivity")
figure.savefig("poisson.png")
