"""jit on the GPU against NumPy."""

import numpy as np
import pytest
import scipy.sparse
from oracles import assert_same, with_gradient
from primitives import CASES, UFUNCS, A, Z, check_awkward_values, has_loop, operands
from programs import PROGRAMS, W, X, counted

import flatgrad as fg
from flatgrad import layers, ode, optim
from flatgrad.ad.compiler.cuda.schedule import grids

rng = np.random.default_rng(0)


def on_gpu(f, **options):
    jitted = fg.jit(f, **options)
    return lambda *args: fg.to_cpu(jitted(*fg.to_gpu(args)))


def check(f, *args):
    g = with_gradient(f, args)
    assert_same(on_gpu(g)(*args), g(*args))


@pytest.mark.sampled
def test_the_table_of_primitives(cupy):
    check(
        lambda args: [f(*own) for (f, *_), own in zip(CASES.values(), args, strict=True)],
        [c[1:] for c in CASES.values()],
    )


@pytest.mark.sampled
@pytest.mark.parametrize("x", [np.tile(A, (3, 2)), Z], ids=["real", "complex"])
def test_elementwise_derivatives(cupy, x):
    ufuncs = [u for u in UFUNCS if has_loop(u, x.dtype)]
    check(lambda args: [u(*own) for u, own in zip(ufuncs, args, strict=True)], [operands(u, x) for u in ufuncs])


@pytest.mark.parametrize("dtype", ["?", "u2", "i8", "f4"])
def test_awkward_values(cupy, dtype):
    check_awkward_values(dtype, on_gpu)


@pytest.mark.parametrize("transform", [fg.jit, fg.vmap], ids=["compiled", "plain"])
def test_integers_wrap_around(cupy, transform):
    def f(*arrays):
        return [(x * x < 0, x + x[0] > x, x - x[0], -x < 0, np.abs(x), np.square(x), x.sum(0, x.dtype)) for x in arrays]

    kinds = ["i1", "u2", "i4", "i8"] if transform is fg.jit else ["i4"]
    arrays = [np.array([[own.max, own.min, own.max // 3, 1]] * 2, own.dtype) for own in map(np.iinfo, kinds)]
    expected = f(*arrays) if transform is fg.jit else transform(f)(*arrays)
    assert_same(fg.to_cpu(transform(f)(*fg.to_gpu(arrays))), expected)


def test_large_reductions_gathers_and_scatters(cupy):
    def f(x, i):
        written, summed, counts = x[0].copy(), x[1] * 1j, np.zeros_like(i, dtype="i2")
        written[i] = x[2, i[::-1]] * np.arange(len(i))[:, None]
        np.add.at(summed, i, x[3, 0])
        np.add.at(counts, i, 1)
        sums = [(np.sin(x).sum(axes), x.max(axes)) for axes in (0, 1, 2, (0, 2), None)]
        return written, summed, counts, sums, (x > 3).any(1), (x * 1j).sum(2), x.argmax(2), np.sort(x), np.fft.rfft(x)

    check(f, rng.normal(size=(4, 45, 37)), rng.integers(-45, 45, 100))


def test_reductions_with_few_results_are_distributed(cupy):
    def f(x):
        y = np.sin(x)
        return y, y.sum(1), y.max(1), x.sum(0), x.T[:, 1:].min(1), (x * 1j).sum(0), x.reshape(-1, 3).sum(0), x.sum()

    x = rng.normal(size=(201, 1399))
    check(f, x)


@pytest.mark.cuda
@pytest.mark.parametrize(("shape", "axis"), [((2**20,), 0), ((4096, 300), 0), ((3, 2**18), 1), ((2**18, 3), 0)])
def test_a_large_reduction_keeps_the_device_busy(compiled_for_gpu, shape, axis):
    (first, second), *_ = compiled_for_gpu(lambda x: x.sum(axis), np.zeros(shape)).code.launches.values()
    assert first.threads >= 2**17 > second.threads


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_products_by_kernel_and_by_cublas(cupy, dtype):
    def f(flat, x):
        w = flat[5:].reshape(110, 90)
        return (x @ w) @ w.T, (w.T @ x.T).T, x[:9, :7] @ w[:7, :13], np.stack([x, -x]) @ np.stack([w, w]), flat @ flat

    check(f, rng.uniform(size=9905).astype(dtype), rng.uniform(size=(120, 110)).astype(dtype))


@pytest.mark.sampled
def test_loops_and_branches(cupy):
    policies = [fg.Periodic(3), fg.Binomial(2)]
    check(lambda x, w: [f(x, w) for f in PROGRAMS] + [counted(x, w, policy) for policy in policies], X, W)


def test_loops_too_wide_for_one_thread(cupy):
    def f(x, k):
        def body(i, y):
            y = fg.cond(y.sum() > 0, lambda: np.sin(y) - 0.5, lambda: y * x + 1)
            return y + fg.fori_loop(0, i, lambda j, z: np.cos(z), y[0])

        return fg.fori_loop(0, k, body, x), fg.vmap(lambda n: fg.fori_loop(0, n, body, x, fg.Periodic(2)))(
            np.stack([k, k - 2])
        )

    check(f, rng.normal(size=4200), np.int64(3))


def test_a_loop_of_run_time_length_with_a_branch(cupy):
    def f(x, k):
        def body(i, x):
            y = 0.99 * x
            return np.where(y.sum() < 1, y + 1, y)

        return fg.fori_loop(0, k, body, x, fg.Periodic(3)).sum()

    jitted, x = fg.jit(fg.value_and_grad(f)), fg.to_gpu(np.array([-4.0, 0, 1]))
    value, gradient = fg.to_cpu(jitted(x, 10))
    np.testing.assert_allclose([value, *gradient], [2.7956396007, *[0.99**10] * 3])
    np.testing.assert_allclose(fg.to_cpu(jitted(x, 3)[1]), 0.99**3)
    assert jitted.compilations == 1


def test_saved_values_that_outgrow_the_heap(cupy, capsys):
    def f(x, n):
        fg.debug.print("start {}", n)
        return fg.fori_loop(0, n, lambda i, y: np.sin(y), x).sum()

    args = rng.uniform(size=(40, 3)), rng.integers(1000, 1500, 40)
    found = on_gpu(fg.vmap(fg.grad(f)), donate_argnums=0)(*args)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"start {n}" for n in args[1])
    assert_same(found, fg.jit(fg.vmap(fg.grad(f)))(*args), rtol=1e-10)


def test_checks_give_the_errors_of_the_cpu(cupy):
    def f(x, i, n):
        return x[i].sum() + fg.vmap(lambda k: fg.fori_loop(0, k, lambda j, total: total + x[j], 0.0))(n)

    compiled, good = on_gpu(f), np.ones(70, int)
    bad = np.where(np.arange(70) % 9 == 8, np.arange(70), 1)
    for args, message in [((bad, bad), "index 8 is .* size 3$"), ((good, bad), r"index 3 is .* \(batch element 8")]:
        with pytest.raises(IndexError, match=message):
            compiled(X, *args)
    assert_same(compiled(X, good, good), np.full(70, 70 * X[1] + X[0]))


def training_step():
    model, opt = layers.Chain(layers.Dense(4, 16, np.tanh), layers.Dense(16, 2)), optim.adamw(1e-2)
    params, state = model.init(0)
    params, data = fg.ComponentArray(params), (rng.normal(size=(32, 4)).astype("f4"), np.ones((32, 2), "f4"))

    def step(params, opt_state, x, y, scale):
        value, grads = fg.value_and_grad(lambda p: scale * np.mean((model(x, p, state)[0] - y) ** 2))(params)
        updates, opt_state = opt.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, value

    return step, (params, opt.init(params)), data


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step(cupy, compiled):
    step, here, data = training_step()
    there, moved, run = fg.to_gpu(here), fg.to_gpu(data), fg.jit(step, donate_argnums=(0, 1)) if compiled else step
    for scale in (1.0, 0.5, 2.0, 3.0):
        *here, expected = step(*here, *data, scale)
        *there, found = run(*there, *moved, scale)
        assert isinstance(found, cupy.ndarray) and isinstance(there[0].data, cupy.ndarray)
        assert_same(fg.to_cpu([there, found]), [here, expected])


@pytest.mark.cuda
def test_a_step_is_replayed_and_reads_nothing_back(simulated):
    step, state, data = training_step()
    (state, data), jitted = fg.to_gpu((state, data)), fg.jit(lambda *a: step(*a)[:2], donate_argnums=(0, 1))
    for call in range(12):
        if call == 8:
            simulated.counts.clear()
        state = jitted(*state, *data, 1.0)
    assert simulated.counts == {"replays": 4, "writes": 4}  # the scale goes to the device


@pytest.mark.cuda
def test_adamw_on_a_flat_vector_is_one_kernel_over_it(simulated):
    opt, params = optim.adamw(1e-3), fg.to_gpu(fg.ComponentArray(a=np.ones(5000), b=np.ones((3, 3))))
    update = fg.jit(lambda p, s, g: (lambda u, s: (optim.apply_updates(p, u), s))(*opt.update(g, s, p)))
    assert update.source(params, opt.init(params), params).count("< 5009") == 1


def neural_ode(adjoint):
    model = layers.Chain(layers.Dense(4, 16, np.tanh), layers.Dense(16, 16, np.tanh), layers.Dense(16, 4))
    params, state = model.init(0, np.float64)

    def reset(t, u, p):
        u[:4] = 0

    def loss(p, u0):
        event = ode.PresetTimeCallback([274.0], reset)
        solution = ode.solve(
            lambda t, u, p: model(u, p, state)[0] / 50,
            u0,
            (0, 365),
            p,
            saveat=np.arange(366.0),
            callbacks=[event],
            adjoint=adjoint,
        )
        return np.mean(solution.u**2)

    return fg.value_and_grad(loss), (fg.ComponentArray(params), np.array([0.0, 8, 0, 12]))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "adjoint",
    [ode.DiscreteAdjoint(), pytest.param(ode.InterpolatingAdjoint(checkpointing=True), marks=pytest.mark.slow)],
    ids=["discrete", "interpolating"],
)
def test_a_neural_ode_with_an_event(cupy, adjoint):
    f, args = neural_ode(adjoint)
    jitted, moved = fg.jit(f), fg.to_gpu(args)
    found, counts = jitted(*moved), getattr(cupy, "counts", None)
    if counts is not None:
        for _ in range(3):
            counts.clear()
            jitted(*moved)
        assert counts["reads"] == 1 and counts["launches"] <= 3
    for a, b in zip(*map(fg.tree.leaves, (fg.to_cpu(found), jitted(*args))), strict=True):
        assert np.linalg.norm(a - b) < 1e-10 * np.linalg.norm(b)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])
def test_a_complex_gradient(cupy, transform):
    z = Z.astype(np.complex64)
    for f in (lambda z: np.sum(np.abs(z) ** 2), lambda z: np.sum(np.real(z * np.conj(z)))):
        gradient = transform(fg.grad(f))(fg.to_gpu(z))
        assert isinstance(gradient, cupy.ndarray)
        assert_same(gradient.get(), 2 * z)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])
def test_sparse_products(cupy, transform):
    matrix, x = scipy.sparse.random_array((60, 50), density=0.03, format="csr", rng=rng), rng.normal(size=50)
    f = fg.value_and_grad(lambda a, x: np.sum((a @ x) ** 2), (0, 1))
    assert_same(fg.to_cpu(transform(f)(*fg.to_gpu((matrix, x)))), f(matrix, x))


@pytest.mark.cuda
def test_two_scatters_both_get_the_whole_device(simulated):
    def f(a, b, i):
        a[i], b[i] = np.sin(i), np.cos(i)
        return a, b

    assert fg.jit(f).source(*fg.to_gpu((np.ones(900), np.ones(900), np.arange(500)))).count("fg_atomic_maximum(&") >= 1


@pytest.mark.cuda
def test_a_loop_on_the_host_frees_the_tapes_of_each_trip(simulated):
    def body(i, x):
        return x + fg.grad(lambda y: fg.fori_loop(0, 20_000, lambda j, z: np.sin(z), y))(x[0])

    jitted, launches = fg.jit(lambda x, n: fg.fori_loop(0, n, body, x)), []
    for n in (1, 2, 20):  # a heap that grew would launch the earlier iterations again
        simulated.counts.clear()
        jitted(fg.to_gpu(np.ones(4200)), n)
        launches.append(simulated.counts["launches"])
    assert launches[2] <= 10 * launches[1]


def test_transposed_arrays_go_by_tiles(cupy, monkeypatch):
    def f(x, y):
        return np.sin(x.transpose(0, 2, 1)) * x[:, ::-1].reshape(3, 37, 21), y.T + y[::-1]

    tiled, original = [], grids._in_tiles
    monkeypatch.setattr(grids, "_in_tiles", lambda *args: tiled.append(args) or original(*args))
    check(f, rng.normal(size=(3, 21, 37)), rng.normal(size=(48, 48)))
    assert len(tiled) >= 2
