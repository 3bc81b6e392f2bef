"""When events fire, and what is saved around them."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import ode


def rest(t, u, p):
    return 0 * u


def fall(t, u, p):
    return [u[1], -p]


def append_digit(t, u, p, digit):
    return 10 * u + digit


def bounce(restitution):
    def reverse(t, u, p):
        u[1] *= -restitution

    return ode.ContinuousCallback(lambda t, u, p: u[0], reverse)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_the_order_of_preset_events(transform):
    def run(times, t0, t1, saves):
        first = ode.PresetTimeCallback(times, append_digit, values=[1, 2, 3, 4, 5, 6, 7])
        second = ode.PresetTimeCallback([1], append_digit, values=[8])
        return ode.solve(rest, 0.0, (t0, t1), saveat=saves, callbacks=[first, second], tstops=[1, 1.5])

    run, times = transform(run), np.array([2, 1, 0, 1, -1, 3, np.inf])
    forwards = run(times, 0.0, 2.0, np.array([0, 1, 1.5, 2]))
    np.testing.assert_array_equal(forwards.u, [0, 3, 3248, 3248])
    assert (forwards.u_end, forwards.stats["events"]) == (32481, 5)
    backwards = run(times, 2.0, 0.0, np.array([2, 1.5, 1, 0]))
    np.testing.assert_array_equal(backwards.u, [0, 1, 1, 1248])
    assert backwards.u_end == 12483


def test_effects_edit_in_place_and_get_a_row_of_each_value():
    def dose(t, u, p, given):
        u[given["compartment"]] += given["amount"] * t * p

    doses = ode.PresetTimeCallback([1, 2], dose, values={"compartment": [1, 0], "amount": [3.0, 4.0]})
    u0 = np.zeros(2)
    np.testing.assert_array_equal(ode.solve(rest, u0, (0, 3), 10.0, callbacks=[doses]).u_end, [80, 30])
    assert not u0.any()
    assert fg.grad(lambda p: ode.solve(rest, u0, (0, 3), p, callbacks=[doses]).u_end[0])(10.0) == 8


def test_a_scalar_state_is_edited_in_place_too():
    def double(t, u, p):
        u *= 2

    def end(u0):
        return ode.solve(rest, u0, (0, 2), callbacks=[ode.PresetTimeCallback(1, double)]).u_end

    assert end(3.0) == 6
    assert fg.value_and_grad(end)(3.0) == (6, 2)


def test_an_effect_cannot_change_the_parameters():
    def cheat(t, u, p):
        p[0] = 0

    with pytest.raises(ValueError, match="read-only"):
        ode.solve(rest, 1.0, (0, 2), np.ones(1), callbacks=[ode.PresetTimeCallback([1], cheat)])


def test_values_must_match_the_times():
    with pytest.raises(ValueError, match=r"each of the 2 times, found shape \(3,\)"):
        ode.solve(rest, 1.0, (0, 2), callbacks=[ode.PresetTimeCallback([1, 2], append_digit, [1, 2, 3])])


@pytest.mark.parametrize("before", [np.less, np.less_equal])
@pytest.mark.parametrize("at", [0.0, 0.3, np.float32(0.3)])
def test_f_may_jump_at_a_stop(before, at):
    solution = ode.solve(lambda t, u, p: np.where(before(t, at), 1.0, -1.0), 0.0, (-1, 1), tstops=[at])
    assert solution.u_end == pytest.approx(2 * float(at), abs=1e-12)
    assert solution.stats["rejected"] == 0


def test_stops_at_the_ends_keep_f_inside_the_span():
    def f(t, u, rates):
        return rates[int(np.floor(t))] + 0 * np.sqrt(t)

    assert ode.solve(f, 0.0, (0, 3), [1.0, 10.0, 100.0], tstops=[0, 1, 2, 3]).u_end == pytest.approx(111)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-3)])
def test_a_ball_bounces_once_per_landing(dtype, tolerance):
    peaks = 2 + 4 * np.cumsum(0.8 ** np.arange(1, 9)) - 2 * 0.8 ** np.arange(1, 9)
    solution = ode.solve(fall, np.array([8, 0], dtype), (0, peaks[-1]), 4.0, saveat=peaks, callbacks=[bounce(0.8)])
    np.testing.assert_allclose(solution.u[:, 0], 8 * 0.64 ** np.arange(1, 9), rtol=tolerance)
    assert solution.stats["events"] == 8


def test_accumulating_events_are_an_error():
    with pytest.raises(ode.SolveError, match=r"t = 5\.9999.*ever closer"):
        ode.solve(fall, [8, 0], (0, 10), 4.0, callbacks=[bounce(0.5)])


def test_a_condition_does_not_fire_where_it_starts():
    landing = ode.ContinuousCallback(lambda t, u, p: u[0], terminate=True)
    solution = ode.solve(fall, [0, 1], (0, np.inf), 4.0, dt0=100, saveat=[0.25, 1], callbacks=[landing])
    assert solution.t_end == pytest.approx(0.5)
    assert solution.ok
    np.testing.assert_allclose(solution.u, [[0.125, 0], [np.nan, np.nan]], atol=1e-12)


def test_termination_saves_the_state_before_the_effect():
    landing = ode.ContinuousCallback(lambda t, u, p: u[0], lambda t, u, p: -u, terminate=True)
    solution = ode.solve(fall, [8, 0], (0, 10), 4.0, callbacks=[landing])
    np.testing.assert_allclose(solution.t, [2])
    np.testing.assert_allclose([solution.u[0], solution.u_end], [[0, -8], [0, 8]], atol=1e-12)


def test_an_infinite_span_that_never_terminates_is_an_error():
    never = ode.ContinuousCallback(lambda t, u, p: u, terminate=True)
    with pytest.raises(ode.SolveError, match="no callback has terminated"):
        ode.solve(rest, 1.0, (0, np.inf), dt0=1e290, callbacks=[never])


def test_both_directions_fire():
    counter = ode.ContinuousCallback(lambda t, u, p: u[0] - 0.5)
    assert ode.solve(lambda t, u, p: [u[1], -u[0]], [0, 1], (0, 4 * np.pi), callbacks=[counter]).stats["events"] == 4


def test_crossings_fire_in_the_order_of_time_and_together_in_the_order_given():
    def at(time, digit):
        return ode.ContinuousCallback(lambda t, u, p: t - time, lambda t, u, p: 10 * u + digit)

    callbacks = [at(0.7, 1), at(0.69, 2), at(0.7, 3), ode.PresetTimeCallback([0.7], append_digit, [4]), at(1, 5)]
    assert ode.solve(rest, 0.0, (0, 1), dt0=1, callbacks=callbacks).u_end == 21345


def test_a_condition_must_be_a_real_number():
    with pytest.raises(TypeError, match="passes through zero"):
        ode.solve(fall, [8, 0], (0, 3), 4.0, callbacks=[ode.ContinuousCallback(lambda t, u, p: u[0] < 0)])
