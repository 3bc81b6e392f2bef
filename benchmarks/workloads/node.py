"""The loss and gradient of a neural ODE in float32: a tanh network 4-16-16-4 over 365 days, saved daily, whose
state is set to zero on day 274. Tsit5 (Dopri5 in torchdiffeq) at rtol 1e-3, differentiated through its steps."""

import numpy as np

from benchmarks.workloads import training

SIZES, EVENT, END = [4, 16, 16, 4], 274, 365
U0, DAYS = np.array([0, 8, 0, 12], np.float32), np.arange(END + 1, dtype=np.float32)
TARGET = 10 * np.sin(DAYS[:, None] / 58 + np.arange(4, dtype=np.float32))
TOLERANCES = {"rtol": 1e-3, "atol": 1e-6}


def with_flatgrad(gpu=False):
    import flatgrad as fg

    apply = training.flatgrad_network(SIZES)
    reset = fg.ode.PresetTimeCallback([EVENT], lambda t, u, p: np.zeros_like(u))

    def loss(params, u0, target):
        options = {"saveat": DAYS, "callbacks": [reset], **TOLERANCES}
        return np.mean((fg.ode.solve(lambda t, u, p: apply(p, u), u0, (0, END), params, **options).u - target) ** 2)

    both, arguments = fg.jit(fg.value_and_grad(loss)), (fg.ComponentArray(training.network(SIZES)), U0, TARGET)
    arguments = fg.to_gpu(arguments) if gpu else arguments

    def call():
        value, grads = both(*arguments)
        return [float(value), fg.to_cpu(grads.data) if gpu else grads.data]

    return call


def with_diffrax(gpu=False):
    """The event splits the solve in two. With a checkpoint per step, the adjoint computes nothing twice."""
    import diffrax
    import jax
    import jax.numpy as jnp

    def solve(params, u0, start, days):
        term = diffrax.ODETerm(lambda t, u, p: training.forward(jnp, p, u))
        options = {
            "saveat": diffrax.SaveAt(ts=days),
            "stepsize_controller": diffrax.PIDController(**TOLERANCES),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=128),
            "max_steps": 128,
        }
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), start, days[-1], None, u0, params, **options).ys

    def loss(params, u0, target):
        before, after = solve(params, u0, 0, DAYS[: EVENT + 1]), solve(params, 0 * u0, EVENT, DAYS[EVENT + 1 :])
        return jnp.mean((jnp.concatenate([before, after]) - target) ** 2)

    @jax.jit
    def both(params, u0, target):
        value, grads = jax.value_and_grad(loss)(params, u0, target)
        return value, jnp.concatenate([layer[part].ravel() for layer in grads.values() for part in ("weight", "bias")])

    arguments = jax.device_put((training.network(SIZES), U0, TARGET))
    return lambda: jax.device_get(both(*arguments))


def with_torchdiffeq(gpu=False):
    import torch
    from torchdiffeq import odeint

    device = "cuda" if gpu else "cpu"
    model = training.torch_network(SIZES).to(device)
    u0, days, target = (torch.tensor(array, device=device) for array in (U0, DAYS, TARGET))

    def call():
        before = odeint(lambda t, u: model(u), u0, days[: EVENT + 1], **TOLERANCES)
        after = odeint(lambda t, u: model(u), 0 * u0, days[EVENT:], **TOLERANCES)[1:]
        value = torch.mean((torch.cat([before, after]) - target) ** 2)
        grads = torch.autograd.grad(value, list(model.parameters()))
        return [value.item(), torch.cat([g.t().ravel() for g in grads]).cpu().numpy()]

    return call
