"""Learn the reaction term of a stiff reaction-diffusion system from five noisy pictures of it.

The system is du/dt = D Δu + r(u) on a periodic 16 by 16 grid. A small network stands for r, and D is fitted with it.
The stiff solver finds the Jacobian's pattern by itself, through the network too, and uses sparse factors.
"""

import numpy as np

import flatgrad as fg
from flatgrad import layers, ode

SIDE, TIMES, NOISE = 16, np.linspace(0.4, 2, 5), 0.01
rng = np.random.default_rng(0)
x = 2 * np.pi * np.arange(SIDE) / SIDE
start = 0.5 + 0.3 * np.sin(x) * np.cos(x[:, None]) + 0.2 * np.cos(2 * x[:, None])


def pictures(diffusion, reaction):
    def f(t, u, p):
        neighbours = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return diffusion * (neighbours - 4 * u) / x[1] ** 2 + reaction(u)

    return ode.solve(f, start, (0, TIMES[-1]), saveat=TIMES, solver=ode.Rodas4()).u


def bistable(u):
    return 4 * u * (1 - u) * (u - 0.4)


measured = pictures(0.1, bistable) + rng.normal(0, NOISE, (len(TIMES), SIDE, SIDE))
network = layers.Chain(layers.Dense(1, 6, np.tanh), layers.Dense(6, 1))
weights, state = network.init(0, np.float64)


def learned(p, u):
    return 0.1 * network(4 * u[..., None] - 2, p.network, state)[0][..., 0]


def loss(p):
    return fg.losses.mse(pictures(np.exp(p.log_diffusion), lambda u: learned(p, u)), measured) / NOISE**2


result = fg.minimize(loss, fg.ComponentArray(log_diffusion=np.log(0.3), network=weights), options={"maxiter": 150})
levels = np.linspace(0.1, 0.9, 9)
error = np.max(np.abs(learned(result.params, levels) - bistable(levels)))
print(f"{result.nfev} gradients, residual {NOISE * np.sqrt(result.fun):.4f} (noise: {NOISE})")
print(f"diffusion {np.exp(result.params.log_diffusion):.3f} (true: 0.1)")
print(
    f"the learned reaction is within {error:.3f} of the true one, whose largest value is {bistable(levels).max():.3f}"
)
