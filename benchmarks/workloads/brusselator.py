"""A stiff reaction-diffusion system in float64: the Brusselator on a periodic square grid, from Hairer and Wanner's
second volume without its source, over (0, 11.5) at rtol 1e-5. With ``rows=1`` the grid is a ring, and the Jacobian is
banded but for its corners. SciPy is given the Jacobian's pattern; flatgrad finds it."""

import numpy as np

SPAN, TOLERANCES, PARAMETERS = (0, 11.5), {"rtol": 1e-5, "atol": 1e-7}, np.array([3.4, 1.0, 0.1])


def start(rows, columns):
    y, x = (np.arange(rows)[:, None] + 0.5) / rows, (np.arange(columns) + 0.5) / columns
    return np.stack(np.broadcast_arrays(22 * (y * (1 - y)) ** 1.5, 27 * (x * (1 - x)) ** 1.5))


def slope(t, state, p):
    (u, v), (a, b, diffusion) = state, p
    laplacian = sum(
        (np.roll(state, 1, axis) - 2 * state + np.roll(state, -1, axis)) * state.shape[axis] ** 2
        for axis in (1, 2)
        if state.shape[axis] > 1
    )
    return diffusion * laplacian + np.stack([b + u * u * v - (a + 1) * u, a * u - u * u * v])


def with_flatgrad(rows=32, columns=32, gradient=False, every=None):
    import flatgrad as fg

    def end(p):
        options = {"solver": fg.ode.Rodas4(), "adjoint": fg.ode.DiscreteAdjoint(every and fg.Periodic(every))}
        return fg.ode.solve(slope, start(rows, columns), SPAN, p, **options, **TOLERANCES).u_end

    if not gradient:
        solve = fg.jit(end)
        return lambda: [solve(PARAMETERS)]
    both = fg.jit(fg.value_and_grad(lambda p: (np.mean((u := end(p)) ** 2), u), has_aux=True))
    return lambda: [both(PARAMETERS)[0][1]]


def with_solve(rows=32, columns=32, gradient=False):
    """flatgrad's solve alone, as the measure of its gradient."""
    return with_flatgrad(rows, columns)


def with_ring(n):
    return with_flatgrad(1, n // 2, gradient=True, every=16)


def with_scipy(rows=32, columns=32):
    from scipy import sparse
    from scipy.integrate import solve_ivp

    def ring(n):
        return sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n) if n > 1 else sparse.eye_array(1)

    u0, neighbours = start(rows, columns), sparse.kronsum(ring(columns), ring(rows))
    pattern = sparse.kron(sparse.eye_array(2), neighbours + neighbours.T)
    pattern = pattern + sparse.kron(np.ones((2, 2)), sparse.eye_array(rows * columns))

    def f(t, u):
        return slope(t, u.reshape(u0.shape), PARAMETERS).ravel()

    def call():
        solution = solve_ivp(f, SPAN, u0.ravel(), "BDF", SPAN[1:], jac_sparsity=pattern, **TOLERANCES)
        return [solution.y.reshape(u0.shape)]

    return call
