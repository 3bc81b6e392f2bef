"""A physics-informed network for the heat equation u_t = k u_xx on the unit square, with u(x, 0) = sin(pi x).

The loss holds second derivatives of the network, and the step that differentiates it again is one native call.
"""

import numpy as np

import flatgrad as fg
from flatgrad import layers, optim

DIFFUSIVITY, STEPS = 0.2, 3000

model = layers.Chain(layers.Dense(2, 16, np.tanh), layers.Dense(16, 16, np.tanh), layers.Dense(16, 1))
params, state = model.init(0)
params = fg.ComponentArray(params)
optimizer = optim.adam(optim.cosine_decay_schedule(1e-2, STEPS))


def u(params, x, t):
    """The temperature at one point. This form meets the initial and boundary conditions for any network."""
    correction, _ = model(np.stack([x, t]), params, state)
    return np.sin(np.pi * x) + t * x * (1 - x) * correction[0]


def residual(params, x, t):
    u_t, u_xx = fg.grad(u, 2), fg.grad(fg.grad(u, 1), 1)
    return u_t(params, x, t) - DIFFUSIVITY * u_xx(params, x, t)


def loss(params, x, t):
    return np.mean(fg.vmap(residual, (None, 0, 0))(params, x, t) ** 2)


@fg.jit
def step(params, opt_state, x, t):
    value, grads = fg.value_and_grad(loss)(params, x, t)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optim.apply_updates(params, updates), opt_state, value


rng, opt_state = np.random.default_rng(0), optimizer.init(params)
for i in range(STEPS):
    params, opt_state, value = step(params, opt_state, *rng.random((2, 128), np.float32))
    if i % 500 == 0:
        print(f"step {i:4}: mean squared residual {value:.1e}")

x, t = np.mgrid[0:1:21j, 0:1:21j].reshape(2, -1).astype(np.float32)
exact = np.exp(-DIFFUSIVITY * np.pi**2 * t) * np.sin(np.pi * x)
error = np.abs(fg.vmap(u, (None, 0, 0))(params, x, t) - exact).max()
print(f"largest error against the exact solution: {error:.1e}")
assert error < 5e-3
