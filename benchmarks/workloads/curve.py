"""A Levenberg-Marquardt fit of a damped oscillation, five parameters to 100 points in float64, to about 1e-8."""

import numpy as np

T, START = np.linspace(0, 5, 100), np.array([1.0, 1.0, 2.5, 0.0, 0.0])


def _model(xp, t, height, rate, frequency, phase, level):
    return height * xp.exp(-rate * t) * xp.cos(frequency * t + phase) + level


def _measured():
    return _model(np, T, 2.0, 0.6, 3.0, 0.4, 0.3) + np.random.default_rng(0).normal(0, 0.05, T.size)


def with_flatgrad():
    import flatgrad as fg

    fit, y = fg.jit(lambda start, y: fg.least_squares(lambda p: _model(np, T, *p) - y, start).params), _measured()
    return lambda: [fit(START, y)]


def with_optimistix():
    import jax
    import jax.numpy as jnp
    import optimistix

    jax.config.update("jax_enable_x64", True)
    solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    fit = jax.jit(
        lambda start, y: optimistix.least_squares(lambda p, y: _model(jnp, T, *p) - y, solver, start, y).value
    )
    given = jax.device_put((START, _measured()))
    return lambda: [np.asarray(fit(*given))]


def with_scipy():
    from scipy.optimize import curve_fit

    y = _measured()
    return lambda: [curve_fit(lambda t, *p: _model(np, t, *p), T, y, START)[0]]
