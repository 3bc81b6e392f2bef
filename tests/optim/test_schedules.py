import numpy as np
import pytest

import flatgrad as fg
from flatgrad import optim

STEPS = np.arange(45)
SHARED = {
    "constant": lambda o: o.constant_schedule(0.3),
    "linear": lambda o: o.linear_schedule(1.0, 0.1, 20, 3),
    "no transition": lambda o: o.linear_schedule(1.0, 0.1, 0),
    "polynomial": lambda o: o.polynomial_schedule(1.0, 0.1, 2.5, 16, 3),
    "exponential": lambda o: o.exponential_decay(1.0, 7, 0.5),
    "staircase": lambda o: o.exponential_decay(1.0, 7, 0.5, 3, staircase=True, end_value=0.1),
    "growth": lambda o: o.exponential_decay(1.0, 7, 1.5, end_value=4.0),
    "cosine": lambda o: o.cosine_decay_schedule(1.0, 30, 0.1, 2.0),
    "warm-up": lambda o: o.warmup_cosine_decay_schedule(0.0, 1.0, 5, 30, 0.01),
    "no warm-up": lambda o: o.warmup_cosine_decay_schedule(0.0, 1.0, 0, 30),
    "piecewise": lambda o: o.piecewise_constant_schedule(1.0, {20: 0.1, 5: 0.5}),
    "interpolated": lambda o: o.piecewise_interpolate_schedule("linear", 1.0, {20: 0.1, 5: 2.0}),
    "one cycle": lambda o: o.cosine_onecycle_schedule(40, 1.0),
    "linear one cycle": lambda o: o.linear_onecycle_schedule(40, 1.0),
    "joined": lambda o: o.join_schedules([o.linear_schedule(0, 1, 9), lambda s: 1 / (s + 1), lambda s: 0.5], [9, 20]),
}
ARCH = abs(np.sin(np.pi * STEPS / 8))
TENT = 2 / np.pi * abs(np.arcsin(np.sin(np.pi * STEPS / 8)))
CYCLES = {
    "sin": (optim.sin(1, 3, 8), ARCH),
    "sin_decay2": (optim.sin_decay2(1, 3, 8), ARCH / 2 ** (STEPS // 8)),
    "sin_exp": (optim.sin_exp(1, 3, 8, 0.9), ARCH * 0.9**STEPS),
    "triangle": (optim.triangle(1, 3, 8), TENT),
    "triangle_decay2": (optim.triangle_decay2(1, 3, 8), TENT / 2 ** (STEPS // 8)),
    "triangle_exp": (optim.triangle_exp(1, 3, 8, 0.9), TENT * 0.9**STEPS),
    "cosine_restarts": (optim.cosine_restarts(1, 3, 8), (1 + np.cos(np.pi * (STEPS % 8) / 8)) / 2),
}


@pytest.mark.oracle
@pytest.mark.parametrize("name", SHARED)
def test_follows_optax(name):
    import jax
    import optax

    with jax.enable_x64():
        expected = jax.jit(jax.vmap(SHARED[name](optax)))(STEPS)
    schedule = SHARED[name](optim)
    np.testing.assert_allclose(schedule(STEPS), expected, rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose([schedule(step) for step in range(45)], expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", CYCLES)
def test_cycles(name):
    schedule, shape = CYCLES[name]
    np.testing.assert_allclose(schedule(STEPS), 1 + 2 * shape)


def test_sin_exp_reference_values():
    values = optim.sin_exp(1e-5, 1e-3, period=20, decay=0.975)([0, 1, 5, 10, 20, 99])
    np.testing.assert_allclose(values, [1e-5, 1.6099836738e-4, 6.2679845225e-4, 7.7856632465e-4, 1e-5, 2.2630617696e-5])


def test_a_traced_step_gives_the_same_and_keeps_float32():
    schedules = [row(optim) for row in SHARED.values()] + [schedule for schedule, _ in CYCLES.values()]

    def scaled(step, x):
        return np.stack([schedule(step) * x for schedule in schedules])

    compiled = fg.jit(scaled)
    for step in (0, 5, 8, 21, 44):
        found = compiled(step, np.float32(1))
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, scaled(step, np.float32(1)), rtol=1e-6)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: optim.sin(0, 1, 0), "period must be positive"),
        (lambda: optim.linear_schedule(0, 1, -1), "transition_steps must be positive"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 10), "includes warmup_steps"),
        (lambda: optim.join_schedules([abs, abs, abs], [5, 2]), "2 rising boundaries"),
        (lambda: optim.piecewise_constant_schedule(1, {3: -1}), "must not be negative"),
        (lambda: optim.piecewise_interpolate_schedule("cubic", 1), "'linear' or 'cosine'"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
