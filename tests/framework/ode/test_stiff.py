"""Mass matrices, algebraic equations and large sparse systems.

The reference values of ROBER, HIRES and the Chemical Akzo Nobel problem are from the Test Set for IVP Solvers
(Mazzia and Magherini, University of Bari).
"""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm

import flatgrad as fg
from flatgrad import ode
from flatgrad.ad.extension import Entries, sparse_solver
from flatgrad.ode import linear

STIFF = {"solver": ode.Rodas4()}
INTERPOLATING = ode.InterpolatingAdjoint(checkpointing=False)


def robertson(t, y, k):
    return [-k[0] * y[0] + k[1] * y[1] * y[2], k[0] * y[0] - k[1] * y[1] * y[2] - k[2] * y[1] ** 2, y.sum() - 1]


def hires(t, y, k):
    bound = k[0] * y[5] * y[7]
    return [
        -k[1] * y[0] + 0.43 * y[1] + 8.32 * y[2] + k[2],
        k[1] * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -bound + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        bound - 1.81 * y[6],
        -bound + 1.81 * y[6],
    ]


def akzo(t, y, k):
    r1, r2, r3 = k[0] * y[0] ** 4 * np.sqrt(y[1]), k[1] * y[2] * y[3], k[1] / 34.4 * y[0] * y[4]
    r4, r5, inflow = 0.09 * y[0] * y[3] ** 2, 0.42 * y[5] ** 2 * np.sqrt(y[1]), 3.3 * (0.9 / 737 - y[1])
    return [
        -2 * r1 + r2 - r3 - r4,
        -r1 / 2 - r4 - r5 / 2 + inflow,
        r1 - r2 + r3,
        -r2 + r3 - 2 * r4,
        r2 - r3 + r5,
        k[2] * y[0] * y[3] - y[5],
    ]


# fmt: off
TEST_SET = {
    "ROBER": (robertson, [1, 0, 0], 1e11, [0.04, 1e4, 3e7], [1, 1, 0],
              [0.2083340149701255e-7, 0.8333360770334713e-13, 0.9999999791665050]),
    "HIRES": (hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], 321.8122, [280, 1.71, 0.0007], None,
              [0.7371312573325668e-3, 0.1442485726316185e-3, 0.5888729740967575e-4, 0.1175651343283149e-2,
               0.2386356198831331e-2, 0.6238968252742796e-2, 0.2849998395185769e-2, 0.2850001604814231e-2]),
    "Akzo": (akzo, [0.444, 0.00123, 0, 0.007, 0, 0], 180, [18.7, 0.58, 115.83], [1, 1, 1, 1, 1, 0],
             [0.1150794920661702, 0.1203831471567715e-2, 0.1611562887407974, 0.3656156421249283e-3,
              0.1708010885264404e-1, 0.4873531310307455e-2]),
}
# fmt: on


@pytest.mark.parametrize("name", ["ROBER", "HIRES", pytest.param("Akzo", marks=pytest.mark.slow)])
@pytest.mark.sampled
def test_published_values_and_their_gradients(name):
    f, y0, end, k, mass, expected = TEST_SET[name]

    def loss(log_k):
        y = ode.solve(f, y0, (0, end), np.exp(log_k), mass=mass, rtol=1e-9, atol=1e-15, **STIFF).u_end
        return np.log(y).sum(), y

    run, x = fg.jit(fg.value_and_grad(loss, has_aux=True)), np.log(k)
    (_, y), gradient = run(x)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    differences = [(run(x + step)[0][0] - run(x - step)[0][0]) / 2e-3 for step in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-4, atol=1e-4)


def constrained(t, u, a):
    """y' = -a z with z³ = y³ exp(3 t), so y = y0 exp(a (1 - exp(t)))."""
    return [-a * u[1], u[1] ** 3 - (u[0] * np.exp(t)) ** 3]


def test_the_order_on_a_dae():
    def error(h):
        options = {"mass": [1, 0], "dt0": h, "dtmax": h, "rtol": 1, "atol": 1, **STIFF}
        t, u, *_ = ode.solve(constrained, [1, 1], (0, 1), 1.0, saveat=np.linspace(0, 1, 9), **options)
        return np.max(np.abs(u.T - np.exp([1 - np.exp(t), 1 + t - np.exp(t)])), axis=1)

    differential, algebraic = np.log2(error(1 / 64) / error(1 / 128))
    assert differential == pytest.approx(4, abs=0.3)
    assert algebraic > 3.7


def eventful(x, **options):
    """From a start that is not consistent, through a kick at the same time as a stop, to a root."""
    y0, a, when, floor = x
    callbacks = [
        ode.PresetTimeCallback([when], lambda t, u, a: [2 * u[0], u[1]]),
        ode.ContinuousCallback(lambda t, u, a: u[0] - floor, terminate=True),
    ]
    options = {"mass": [1, 0], "callbacks": callbacks, "tstops": [0.2], "rtol": 1e-6, **STIFF, **options}
    solution = ode.solve(constrained, [y0, 3], (0, 9), a, **options)
    return solution.t_end + solution.u_end[1]


def eventful_exactly(x):
    y0, a, _, floor = x
    growth = 1 + np.log(2 * y0 / floor) / a
    return np.log(growth) + floor * growth


@pytest.mark.parametrize(
    "adjoint", [ode.DiscreteAdjoint(), pytest.param(INTERPOLATING, marks=pytest.mark.slow)], ids=str
)
def test_a_dae_with_events(adjoint):
    x = np.array([1.0, 1.5, 0.2, 0.6])
    found, expected = fg.value_and_grad(eventful)(x, adjoint=adjoint), fg.value_and_grad(eventful_exactly)(x)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-5)


@pytest.mark.slow
def test_second_derivatives_of_a_batch_of_daes():
    xs = np.array([[1.0, 1.5, 0.2, 0.6], [1.2, 1.0, 0.1, 0.7]])
    found = fg.jit(fg.vmap(fg.hessian(lambda x: eventful(x, rtol=1e-9, atol=1e-9))))(xs)
    np.testing.assert_allclose(found, fg.vmap(fg.hessian(eventful_exactly))(xs), atol=1e-4)


def test_an_algebraic_variable_jumps_at_a_switch():
    def end(u0):
        def f(t, u, p):
            return [u[1], u[1] - np.where(u[0] < 1, 1, 0.25)]

        return ode.solve(f, [u0, 0], (0, 2), mass=[1, 0], **STIFF).u_end.sum()

    np.testing.assert_allclose(fg.value_and_grad(end)(0.5), [1.625, 0.25])


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, list], ids=["dense", "sparse", "list"])
def test_a_regular_mass_matrix(form):
    mass = [[2.0, 1.0], [0.5, 3.0]]
    found = ode.solve(lambda t, u, p: -u, [1, 2], (1, 0), mass=form(mass), rtol=1e-6, **STIFF).u_end
    np.testing.assert_allclose(found, expm(np.linalg.inv(mass)) @ [1, 2], rtol=1e-5)


@pytest.mark.parametrize("adjoint", [ode.DiscreteAdjoint(), INTERPOLATING], ids=str)
def test_a_singular_mass_with_no_row_of_zeros_has_derivatives(adjoint):
    def end(c):
        """A capacitor between two nodes, each with a resistor to the ground."""
        mass = c * np.array([[1, -1], [-1, 1]])
        return ode.solve(lambda t, u, p: -u, [2, 0], (0, 1), mass=mass, rtol=1e-5, adjoint=adjoint, **STIFF).u_end[0]

    np.testing.assert_allclose(fg.value_and_grad(end)(0.5), [1 / np.e, 2 / np.e], rtol=1e-4)


def pendulum(t, u, p):
    x, y, vx, vy, tension = u
    return [vx, vy, -tension * x, -tension * y - 1, x**2 + y**2 - 1]


FAILURES = [
    (pendulum, [1, 0, 0, 0, 0], "t = 0:.*index above 1"),
    (lambda t, u, p: [1, u[1] ** 2 + 1], [0, 0.3], "t = 0:.*does not meet the algebraic equations"),
    (lambda t, u, p: [-1, u[1] ** 2 - u[0]], [1, 1], r"t = (1|0\.9999\d*|1\.0000\d*):.*singular"),
]


@pytest.mark.parametrize(("f", "u0", "message"), FAILURES, ids=["index", "start", "step"])
def test_failures_name_their_cause(f, u0, message):
    with pytest.raises(ode.SolveError, match=message):
        ode.solve(f, u0, (0, 2), mass=[1] * (len(u0) - 1) + [0], **STIFF)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mass": [1, 0]}, "explicit.*Rodas4"),
        ({"mass": np.eye(3), **STIFF}, r"mass: expected a matrix of shape \(2, 2\)"),
        ({"mass": [1, 0, 0], **STIFF}, r"mass: expected a scalar or the state's shape \(2,\)"),
        ({"mass": [1, np.nan], **STIFF}, "mass must be finite"),
    ],
)
def test_a_mass_that_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ode.solve(lambda t, u, p: -u, [1, 2], (0, 1), **options)


def test_sparse_factors_match_dense_ones():
    rng, n = np.random.default_rng(0), 150
    patterns = [sparse.random_array((n, n), density=density, rng=rng).coords for density in (0.005, 0.03)]
    patterns.append((np.arange(n - 1), np.arange(1, n)))
    places = [[np.concatenate([axis, np.arange(n), [3]]).astype(int) for axis in coords] for coords in patterns]
    values = [np.concatenate([rng.uniform(-1, 1, len(coords[0])), np.full(n + 1, 4.0)]) for coords in patterns]

    def dense(matrix, n):
        full = np.zeros((n, n), like=matrix.values)
        np.add.at(full, (matrix.rows, matrix.columns), matrix.values)
        return lambda b: np.linalg.solve(full, b)

    def derivatives(solver):
        def loss(values, b):
            return sum(np.sum(np.sin(solver(Entries(*at, own), n)(b))) for at, own in zip(places, values, strict=True))

        return lambda *x: np.hstack(fg.tree.leaves([fg.grad(loss, (0, 1))(*x), fg.jvp(loss, x, x)]))

    b = rng.standard_normal(n)
    expected = derivatives(dense)(values, b)
    for transform in (lambda f: f, fg.jit):
        np.testing.assert_allclose(transform(derivatives(sparse_solver))(values, b), expected, atol=1e-12)


def reaction(t, u, p):
    laplacian = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
    return p[0] * laplacian + p[1] * u * (1 - u) + np.sin(t)


def spots(p, **options):
    u0 = np.sin(np.arange(64.0) ** 2).reshape(8, 8) ** 2
    return np.sum(ode.solve(reaction, u0, (0, 0.1), p, **options).u_end ** 3)


@pytest.mark.parametrize(
    "adjoint", [ode.DiscreteAdjoint(), pytest.param(INTERPOLATING, marks=pytest.mark.slow)], ids=str
)
def test_a_large_system_uses_sparse_factors(adjoint, monkeypatch):
    p = np.array([5.0, 2.0])
    expected = fg.value_and_grad(spots)(p, rtol=1e-8, atol=1e-8)
    monkeypatch.delattr(linear, "DenseJacobian")
    found = fg.jit(fg.value_and_grad(lambda p: spots(p, rtol=1e-6, adjoint=adjoint, **STIFF)))(p)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-5)
    assert spots(p, **STIFF) == pytest.approx(expected[0], rel=1e-3)


def test_a_large_dae_with_a_sparse_mass(monkeypatch):
    """Linear finite elements for the heat equation, whose two boundary values are algebraic."""
    n = 60
    x, inner = np.linspace(0, np.pi, n), sparse.diags_array(np.r_[0, np.ones(n - 2), 0])
    mass = inner @ sparse.diags_array([1 / 6, 2 / 3, 1 / 6], offsets=[-1, 0, 1], shape=(n, n))

    def f(t, u, p):
        return np.concatenate([u[:1], np.diff(u, 2) / x[1] ** 2, u[-1:]])

    monkeypatch.delattr(linear, "DenseJacobian")
    found = ode.solve(f, np.sin(x), (0, 1), mass=mass, **STIFF).u_end
    np.testing.assert_allclose(found, np.sin(x) / np.e, atol=1e-3)


@pytest.mark.parametrize("case", ["full", "asked", "no pivot"])
def test_dense_factors_where_sparse_ones_would_not_do(case, monkeypatch):
    monkeypatch.delattr(linear, "SparseJacobian")
    f, mass = {
        "full": (lambda t, u, p: -u + 1e-9 * u.sum(), None),
        "asked": (lambda t, u, p: -u, None),
        "no pivot": (lambda t, u, p: np.concatenate([-u[:-2], [u[-1] - u[0], u[-2] - u[0]]]), np.arange(50) < 48),
    }[case]
    found = ode.solve(f, np.ones(50), (0, 1), mass=mass, solver=ode.Rodas4(sparse=case != "asked")).u_end
    np.testing.assert_allclose(found, 1 / np.e, rtol=1e-3)
