"""Many Lorenz systems, each with parameters of its own, solved over (0, 1) in float32 at rtol 1e-5: the mean square
of their final states, and its gradient through the steps with respect to all the parameters."""

import numpy as np

U0, TOLERANCES = np.array([1, 0, 0], np.float32), {"rtol": 1e-5, "atol": 1e-6}


def _parameters(members):
    return np.linspace([10, 1, 8 / 3], [10, 28, 8 / 3], members, dtype=np.float32)


def _slope(xp, u, p):
    (x, y, z), (sigma, rho, beta) = u, p
    return xp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])


def flatgrad_program(members):
    """The loss and its argument."""
    import flatgrad as fg

    def end(p):
        return fg.ode.solve(lambda t, u, p: _slope(np, u, p), U0, (0, 1), p, **TOLERANCES).u_end

    return lambda p: np.mean(fg.vmap(end)(p) ** 2), _parameters(members)


def with_flatgrad(members, gpu=False):
    import flatgrad as fg

    loss, params = flatgrad_program(members)
    both, params = fg.jit(fg.value_and_grad(loss)), fg.to_gpu(params) if gpu else params
    return lambda: fg.to_cpu(both(params)) if gpu else both(params)


def with_diffrax(members, gpu=False):
    import diffrax
    import jax
    import jax.numpy as jnp

    def end(p):
        term = diffrax.ODETerm(lambda t, u, p: _slope(jnp, u, p))
        options = {
            "stepsize_controller": diffrax.PIDController(**TOLERANCES),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=64),
            "max_steps": 64,
        }
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, None, U0, p, **options).ys[0]

    both = jax.jit(jax.value_and_grad(lambda p: jnp.mean(jax.vmap(end)(p) ** 2)))
    params = jax.device_put(_parameters(members))
    return lambda: jax.device_get(both(params))


def with_torchdiffeq(members, gpu=False):
    """The members are one system, so they share their steps. The worst member sets them, to keep each one's rtol."""
    import torch
    from torchdiffeq import odeint

    device = "cuda" if gpu else "cpu"
    params = torch.tensor(_parameters(members).T.copy(), device=device, requires_grad=True)
    u0, span = torch.tensor(U0, device=device)[:, None].repeat(1, members), torch.tensor([0.0, 1.0], device=device)
    options = {"norm": lambda error: error.square().mean(0).max().sqrt()}

    def call():
        value = (
            odeint(lambda t, u: _slope(torch, u, params), u0, span, options=options, **TOLERANCES)[-1].square().mean()
        )
        return [value.item(), torch.autograd.grad(value, params)[0].T.cpu().numpy()]

    return call
