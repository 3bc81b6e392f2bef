"""Every feature inside every other.

A *step* maps a state to one of the same layout. A state has one vector of numbers: it is an array, a ComponentArray
or a sparse array. A feature turns a step into another step, so any two features nest, and the inner one gets the kind
of state that the outer one makes. A feature that needs flatgrad has a twin in NumPy and SciPy that means the same.
"""

import itertools

import numpy as np
import pytest
from oracles import copied, difference, inner
from scipy.integrate import solve_ivp

import flatgrad as fg
from flatgrad import ode, sde, sparse, tree

X, DIRECTION, WEIGHTS = np.array([[0.3, -0.7, 0.5], [1.0, 0.4, -0.6], [0.8, -0.5, 1.1]])
SCALES = np.array([1.0, -0.5])


def numbers(state):
    (vector,) = tree.leaves(state)
    return vector


def like(state, vector):
    return tree.map(lambda _: vector, state)


def core(state):
    """The innermost step, which uses what is particular to its state."""
    if isinstance(state, fg.ComponentArray):
        return fg.ComponentArray(part=core(state.part) * np.cos(state.gain), gain=state.gain**2) + 0.1 * state
    if hasattr(state, "nnz"):
        return like(state, core(state @ np.linspace(1, 2, state.nnz) + state.T @ state.data))
    return np.sin(state) + 0.3 * np.roll(state, 1) * np.conj(state)


def components(f):
    def step(state):
        out = f(fg.ComponentArray(part=state, gain=numbers(state)[0]))
        return out.part * out.gain + out.part

    return step


def complex_numbers(f):
    def step(state):
        out = numbers(f(state * (0.8 + 0.6j)))
        return like(state, out.real + 0.5 * out.imag)

    return step


def sparse_arrays(f):
    def step(state):
        n = len(numbers(state))
        out = f(sparse.csr_array((numbers(state), (np.arange(n) + 1) % n, np.arange(n + 1)), shape=(n, n)))
        return like(state, out @ np.linspace(1, 0.5, n))

    return step


def mutation(f):
    def edit(state):
        if isinstance(state, fg.ComponentArray):
            state.gain *= 0.5
            edit(state.part)
        else:
            vector = state.data if hasattr(state, "nnz") else state
            tail = vector[1:]
            tail *= np.cos(vector[0])

    def step(state):
        edit(state)
        out = f(state)
        edit(out)
        return out

    return step


def goes_on(carry):
    return carry[0] < 1 + (numbers(carry[1])[0].real > 0)  # so members of a batch make different numbers of iterations


def loop(f):
    return lambda state: fg.while_loop(goes_on, lambda carry: (carry[0] + 1, f(carry[1])), (0, state))[1]


def plain_loop(f):
    def step(state):
        iterations = 0
        while goes_on((iterations, state)):
            iterations, state = iterations + 1, f(state)
        return state

    return step


def custom_vjp(f):
    step = fg.custom_vjp(lambda state: fg.stop_gradient(f(state)))  # without its rule it has no derivative
    step.defvjp(lambda state: (f(state.copy()), state), lambda state, g: fg.vjp(f, state)[1](g))
    return step


def custom_jvp(f):
    step = fg.custom_jvp(lambda state: fg.stop_gradient(f(state)))
    step.defjvp(lambda primals, tangents: fg.jvp(f, primals, tangents))
    return step


def arrival(t, vector):
    return t * (1 + abs(vector[0]) ** 2) - 0.04


def events(f):
    """Follow du/dt = f(u), apply f at a preset time, and end at a root."""

    def step(state):
        callbacks = [
            ode.PresetTimeCallback([0.01], lambda t, u, p: f(u)),
            ode.ContinuousCallback(lambda t, u, p: arrival(t, numbers(u)), terminate=True),
        ]
        return ode.solve(lambda t, u, p: f(u.copy()), state, (0, 0.05), callbacks=callbacks, dt0=0.05, rtol=1e-6).u_end

    return step


def plain_events(f):
    def step(state):
        def field(t, vector):
            return numbers(f(like(state, vector.copy())))

        options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-12, "first_step": 0.01}
        jumped = field(0.01, solve_ivp(field, (0, 0.01), numbers(state), **options).y[:, -1])
        return like(state, solve_ivp(field, (0.01, 0.05), jumped, events=arrival, **options).y_events[0][0])

    return step


def flow(f, state, length):
    """Where du/dt = f(u) leads."""
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-12, "first_step": length}
    end = solve_ivp(lambda t, vector: numbers(f(like(state, vector.copy()))), (0, length), numbers(state), **options)
    return like(state, end.y[:, -1])


def switches(f):
    """Follow du/dt = f(u), twice as fast from a time that depends on the start, and read the dense output."""

    def step(state):
        def field(t, u, when):
            return {"inner": f(u["inner"].copy()) * (1 if t < when else 2)}

        options = {"solver": ode.Dop853(), "dense": 16, "dt0": 0.05, "rtol": 1e-6}
        return ode.solve(field, {"inner": state}, (0, 0.05), switch_time(state), **options)(0.04)["inner"]

    return step


def switch_time(state):
    return 0.03 / (1 + abs(numbers(state)[0]) ** 2)


def plain_switches(f):
    return lambda state: flow(f, state, 0.08 - switch_time(state))


def constraints(f):
    """Follow 2 dy/dt = z with z = f(y), from a z that is not consistent."""

    def step(state):
        options = {"solver": ode.Rodas4(), "mass": (2, 0), "dt0": 0.01, "rtol": 1e-5, "atol": 1e-5}
        vector = numbers(state)

        def field(t, u, p):
            return u[1], u[1] - numbers(f(like(state, u[0].copy())))

        return like(state, ode.solve(field, (vector, 0 * vector), (0, 0.01), **options).u_end[1])

    return step


def plain_constraints(f):
    return lambda state: f(flow(f, state, 0.005))


KEY = fg.random.key(0)


def noise(f):
    """Two steps of du = f(u) dt + u dW."""

    def step(state):
        def drift(t, vector, p):
            return numbers(f(like(state, vector)))

        return like(state, sde.solve(drift, lambda t, u, p: u, numbers(state), (0, 0.1), key=KEY, dt=0.05).u_end)

    return step


def plain_noise(f):
    def step(state):
        start = np.zeros(numbers(state).shape)
        w = sde.solve(lambda t, u, p: start, lambda t, u, p: 1, start, (0, 0.1), key=KEY, dt=1, saveat=[0, 0.05, 0.1]).u
        for dw in np.diff(w, axis=0):
            state = like(state, numbers(state) * (1 + dw) + 0.05 * numbers(f(state.copy())))
        return state

    return step


def vmap(f):
    def step(state):
        members = fg.vmap(lambda scale: state * scale)(SCALES)
        return like(state, numbers(fg.vmap(f)(members)).mean(axis=0))

    return step


def plain_vmap(f):
    return lambda state: like(state, np.mean([numbers(f(state * scale)) for scale in SCALES], axis=0))


def energy(f):
    return lambda state: 0.1 * np.sum(abs(numbers(f(state))) ** 2)


def second_order(f):
    """A gradient, which the test differentiates again."""
    return fg.grad(energy(f))


def plain_second_order(f):
    def step(state):
        vector = numbers(state)
        units = [1, 1j] if np.iscomplexobj(vector) else [1]
        directions = [unit * row for unit in units for row in np.eye(len(vector))]
        return like(state, sum(d * difference(energy(f), (state,), (like(state, d),), 1e-3) for d in directions))

    return step


def unchanged(f):
    return f


FEATURES = {
    components: components,
    complex_numbers: complex_numbers,
    sparse_arrays: sparse_arrays,
    mutation: mutation,
    loop: plain_loop,
    custom_vjp: unchanged,
    custom_jvp: unchanged,
    events: plain_events,
    switches: plain_switches,
    constraints: plain_constraints,
    noise: plain_noise,
    vmap: plain_vmap,
    second_order: plain_second_order,
    fg.jit: unchanged,
}
# docs/sparse.md, Limits
REFUSED = {(sparse_arrays, solve): "a sparse array where a dense one is needed" for solve in (events, switches)}
COSTLY = {events, switches, constraints, noise}  # their pairs are slow tests, but for those inside vmap


def reverse(step):
    def both(x):
        value, pullback = fg.vjp(step, x)
        return value, inner(pullback(WEIGHTS), DIRECTION)

    return both


def marked(pair):
    return pytest.param(*pair, marks=[pytest.mark.slow] if COSTLY.intersection(pair) and pair[0] is not vmap else [])


@pytest.mark.sampled
@pytest.mark.parametrize(("outer", "inside"), list(map(marked, itertools.permutations(FEATURES, 2))))
def test_pair(outer, inside):
    step, twin = outer(inside(core)), FEATURES[outer](FEATURES[inside](core))
    if (outer, inside) in REFUSED:
        with pytest.raises(TypeError, match=REFUSED[outer, inside]):
            reverse(step)(X)
        return
    expected = twin(copied(X)), WEIGHTS @ difference(twin, (X,), (DIRECTION,), 1e-3)
    # checkpoint records the step as jit does, but needs no compiler.
    recorded = fg.jit(reverse(step)) if fg.jit in (outer, inside) else reverse(fg.checkpoint(step))
    results = [reverse(step)(X), recorded(X)]
    if custom_vjp in (outer, inside) and outer not in (second_order, custom_jvp, switches):
        with pytest.raises(fg.TraceError, match="custom_vjp"):  # docs/derivatives.md, Custom rules
            fg.jvp(step, (X,), (DIRECTION,))
    else:
        value, tangent = fg.jvp(step, (X,), (DIRECTION,))
        results.append((value, WEIGHTS @ tangent))
    for value, slope in results:
        np.testing.assert_allclose(value, expected[0], rtol=1e-6)
        np.testing.assert_allclose(slope, expected[1], rtol=1e-5)
    assert X.tolist() == [0.3, -0.7, 0.5]
