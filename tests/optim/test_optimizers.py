import functools
import pickle

import numpy as np
import pytest
from oracles import assert_same, check_derivatives

import flatgrad as fg
from flatgrad import optim, tree

MASK = {"body": {"w": True, "b": False}, "head": True, "gain": False}
LABELS = {"body": {"w": "slow", "b": "fast"}, "head": "slow", "gain": "fast"}

# A row builds one optimiser from either library. Optax's schedules run in float32, so the rates here are exact in it.
TABLE = {
    "sgd": lambda o: o.sgd(0.1),
    "momentum": lambda o: o.sgd(0.1, 0.9),
    "nesterov": lambda o: o.sgd(0.1, 0.9, nesterov=True),
    "adam": lambda o: o.adam(0.1),
    "adam options": lambda o: o.adam(o.linear_schedule(1 / 8, 1 / 64, 4), 0.8, 0.9, 1e-3, 1e-2),
    "adamw": lambda o: o.adamw(0.1),
    "adamw mask": lambda o: o.adamw(0.1, weight_decay=0.3, mask=MASK),
    "adamw mask function": lambda o: o.adamw(0.1, weight_decay=0.3, mask=lambda p: tree.map(lambda x: x.ndim > 1, p)),
    "nadam": lambda o: o.nadam(0.1),
    "radam": lambda o: o.radam(0.1),
    "radam nesterov": lambda o: o.radam(0.1, b2=0.9, nesterov=True),
    "adamax": lambda o: o.adamax(0.1),
    "amsgrad": lambda o: o.amsgrad(0.1),
    "amsgrad biased": lambda o: o.amsgrad(0.1, bias_correction_mu=False, bias_correction_nu=False),
    "adabelief": lambda o: o.adabelief(0.1),
    "adabelief decay": lambda o: o.adabelief(0.1, weight_decay=0.1, weight_decay_mask=MASK, nesterov=True),
    "adagrad": lambda o: o.adagrad(0.1),
    "rmsprop": lambda o: o.rmsprop(0.1),
    "rmsprop centered": lambda o: o.rmsprop(0.1, centered=True, momentum=0.5, initial_scale=1.0),
    "rmsprop corrected": lambda o: o.rmsprop(0.1, eps=0.1, eps_in_sqrt=False, bias_correction=True),
    "lion": lambda o: o.lion(0.1),
    "lamb": lambda o: o.lamb(0.1, weight_decay=0.01),
    "trust ratio": lambda o: o.chain(o.scale_by_trust_ratio(2.0, 0.5, 0.1), o.scale(-0.1)),
    "clip": lambda o: o.chain(o.clip(0.5), o.zero_nans(), o.sgd(0.1)),
    "global norm": lambda o: o.chain(o.clip_by_global_norm(5.0), o.sgd(0.1, 0.5), o.trace(0.1)),
    "block rms": lambda o: o.chain(o.clip_by_block_rms(1.0), o.identity(), o.scale_by_schedule(lambda s: (s - 9) / 64)),
    "ema": lambda o: o.chain(o.sgd(0.1), o.ema(0.8), o.ema(0.5, debias=False)),
    "masked": lambda o: o.chain(o.masked(o.chain(o.clip_by_global_norm(1.0), o.trace(0.5)), MASK), o.sgd(0.1)),
    "freeze": lambda o: o.chain(o.adamw(0.1), o.freeze(MASK)),
    "selective": lambda o: o.selective_transform(o.adamw(0.1, weight_decay=0.1), freeze_mask=MASK),
    "partition": lambda o: o.partition({"slow": o.lamb(0.01), "fast": o.sgd(0.2, 0.5)}, LABELS),
    "accumulate": lambda o: o.MultiSteps(o.adam(0.1), 3, **float64(o)),
    "accumulate sums": lambda o: o.MultiSteps(o.sgd(0.1), lambda step: step + 1, use_grad_mean=False, **float64(o)),
    "accumulate small": lambda o: o.MultiSteps(
        o.sgd(0.1), 2, True, functools.partial(o.skip_large_updates, max_squared_norm=45.0), np.float64
    ),
    "finite": lambda o: o.apply_if_finite(o.adam(0.1), 2),
}


def float64(o):
    return {} if o is optim else {"accumulator_dtype": np.float64}


def start(dtype=np.float64):
    rng = np.random.default_rng(0)
    values = {"body": {"w": rng.normal(size=(2, 3)), "b": np.zeros(3)}, "head": rng.normal(size=4), "gain": np.ones(())}
    return tree.map(lambda x: x.astype(dtype), values)


def gradient(params, step):
    """It depends on the parameters and the step, with the same formula for every element."""
    return tree.map(lambda p: 2 * p + np.sin(3 * p + step) + 0.5, params)


def advance(opt, params, state, step):
    updates, state = opt.update(gradient(params, step), state, params)
    return optim.apply_updates(params, updates), state


def descend(opt, params, steps=8):
    state = opt.init(params)
    for step in range(steps):
        params, state = advance(opt, params, state, step)
    return params


def flat(params):
    return params.data if isinstance(params, fg.ComponentArray) else fg.ComponentArray(params).data


@pytest.mark.oracle
@pytest.mark.parametrize("name", TABLE)
def test_follows_optax_on_dicts_and_flat_vectors(name):
    import jax
    import optax

    with jax.enable_x64():
        oracle, expected = TABLE[name](optax), start()
        state, update = oracle.init(expected), jax.jit(oracle.update)
        for step in range(8):
            updates, state = update(gradient(expected, step), state, expected)
            expected = tree.map(lambda p, u: p + np.asarray(u), expected, updates)
    for params in (start(), fg.ComponentArray(start())):
        np.testing.assert_allclose(flat(descend(TABLE[name](optim), params)), flat(expected), rtol=1e-10)


@pytest.mark.parametrize("wrap", [dict, fg.ComponentArray])
@pytest.mark.sampled
def test_compiled_steps_agree_and_keep_float32(wrap):
    opts = [row(optim) for row in TABLE.values()][:: 1 if wrap is fg.ComponentArray else 4]
    params = wrap(start(np.float32))
    step = fg.jit(lambda runs, i: [advance(opt, *run, i) for opt, run in zip(opts, runs, strict=True)])
    runs = [(params, opt.init(params)) for opt in opts]
    before = [(np.shape(x), x.dtype) for x in tree.leaves(runs)]
    for i in range(8):
        runs = step(runs, i)
    assert [(np.shape(x), x.dtype) for x in tree.leaves(runs)] == before
    assert_same([run[0] for run in runs], [descend(opt, params) for opt in opts], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", TABLE)
def test_complex_parameters_turn_with_their_gradient(name):
    """Rotating the parameters and the gradients in the complex plane rotates the result."""
    opt, turn = TABLE[name](optim), np.exp(0.7j)
    real, turned = start(), tree.map(lambda p: p * turn, start())
    real_state, turned_state = opt.init(real), opt.init(turned)
    for step in range(7):
        updates, turned_state = opt.update(tree.map(lambda g: g * turn, gradient(real, step)), turned_state, turned)
        turned = optim.apply_updates(turned, updates)
        real, real_state = advance(opt, real, real_state, step)
    np.testing.assert_allclose(flat(turned), flat(real) * turn, rtol=1e-9)


@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_known_steps(run):
    def one_step(opt, params, grads):
        return optim.apply_updates(params, opt.update(grads, opt.init(params), params)[0])

    def steps(z, params):
        decayed = optim.adamw(0.1, weight_decay=0.5, mask={"W": True, "b": False})
        both = [one_step(decayed, p, tree.map(np.zeros_like, p)) for p in (params, fg.ComponentArray(params))]
        return one_step(optim.adam(0.1), z, 3 + 4j), [flat(p) for p in both]

    z, decayed = run(steps)(1 + 1j, {"W": np.array([2.0, -4.0]), "b": np.array([3.0])})
    np.testing.assert_allclose(z, 0.94 + 0.92j)
    np.testing.assert_allclose(decayed, [[1.9, -3.8, 3]] * 2)


def test_adamw_on_a_flat_vector_has_four_state_leaves():
    opt = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))
    state = opt.init(fg.ComponentArray(start()))
    assert len(tree.leaves(state)) == 4 and state["nu"].body.w.shape == (2, 3)


def test_adjust_keeps_moments_and_compiles_nothing():
    opt, params = optim.chain(optim.freeze(["gain"]), optim.adamw(0.1)), fg.ComponentArray(start())
    step = fg.jit(lambda params, state: advance(opt, params, state, 0))
    params, state = step(params, opt.init(params))
    adjusted = optim.adjust(state, learning_rate=0.02, b1=np.float32(0.5))
    other = optim.chain(optim.freeze(["gain"]), optim.adamw(0.02, b1=0.5))
    assert_same(step(params, adjusted)[0], advance(other, params, state, 0)[0])
    assert optim.hyperparameters(step(params, adjusted)[1])["learning_rate"] == 0.02
    assert optim.hyperparameters(state)["learning_rate"] == 0.1
    assert step.compilations == 1


def test_derivative_with_respect_to_the_rate():
    def constructed(rate):
        return flat(descend(optim.adam(rate), start(), 3))

    def adjusted(rate):
        opt = optim.adam(1.0)
        return flat(advance(opt, start(), optim.adjust(opt.init(start()), learning_rate=rate), 0)[0])

    check_derivatives(constructed, (np.float64(0.1),))
    check_derivatives(adjusted, (np.float64(0.1),))


def test_an_ensemble_trains_under_vmap():
    def run(rate):
        return descend(optim.apply_if_finite(optim.lamb(rate), 1), fg.ComponentArray(start()), 2)

    assert_same(fg.vmap(run)(np.array([0.1, 0.2])), np.stack([run(0.1), run(0.2)]))


def test_leaves_without_a_gradient_are_left_alone():
    params = {"w": np.float32([1, 2]), "x": 1.0, "n": np.arange(2), "f": np.tanh}
    grads = fg.grad(lambda p: np.sum(p["f"](p["w"] * p["x"])))(params)
    for opt in (
        optim.lamb(0.1, mask=["w"]),
        optim.MultiSteps(optim.selective_transform(optim.adam(0.1), freeze_mask="w"), 1),
    ):
        new = optim.apply_updates(params, opt.update(grads, opt.init(params), params)[0])
        assert (new["w"].dtype, type(new["x"]), new["n"].tolist(), new["f"]) == (np.float32, float, [0, 1], np.tanh)
        assert new["x"] == pytest.approx(0.9)


def test_frozen_names_have_no_moments_and_masks_nest():
    params = fg.ComponentArray(start())
    opt = optim.selective_transform(optim.adamw(0.1, weight_decay=1.0, mask=["head"]), freeze_mask=["body.w", "gain"])
    assert opt.init(params)["mu"].size == 7
    end = descend(opt, params)
    assert_same((end.body.w, end.gain), (params.body.w, params.gain), rtol=1e-30, atol=1e-30)
    assert_same(end.data, flat(descend(opt, start())))


@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_non_finite_gradients_are_skipped_until_there_are_too_many(run):
    opt = optim.apply_if_finite(optim.sgd(1.0, 0.5), 2)
    state, update, found = opt.init(np.zeros(1)), run(opt.update), []
    for g in (1, np.nan, np.inf, 1, np.nan, np.nan, np.nan):
        updates, state = update(np.array([g], float), state)
        found.append(updates[0])
    np.testing.assert_array_equal(found, [-1, 0, 0, -1.5, 0, 0, np.nan])
    assert (state["total_notfinite"], state["notfinite_count"], state["last_finite"]) == (5, 3, False)


def test_moments_keep_their_dtype():
    opt, params = optim.adam(0.1, mu_dtype=np.float16), np.float32([1, 2])
    updates, state = opt.update(np.array([3, 4]), opt.init(params))
    assert (state["mu"].dtype, state["nu"].dtype) == (np.float16, np.float32)
    assert_same(optim.apply_updates(params, updates), np.float32([0.9, 1.9]))


def test_float16_parameters_get_float32_moments():
    opt, params = optim.adam(0.5), np.float16([1, 1, 1])
    updates, _ = opt.update(np.float16([0, 1e-4, 1000]), opt.init(params))
    assert_same(optim.apply_updates(params, updates), np.float16([1, 0.5, 0.5]), rtol=1e-3, atol=1e-3)


def update_with(opt, grads=None, params=start()):  # noqa: B008
    return opt.update(start() if grads is None else grads, opt.init(start()), params)


TIED = fg.ComponentArray(dict.fromkeys("ab", np.ones(2)))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (
            lambda: optim.adjust(optim.adam(0.1).init(1.0), lr=1.0),
            ValueError,
            "no hyperparameter 'lr'; it has .*learning_rate",
        ),
        (
            lambda: optim.adjust(optim.sgd(optim.sin(0, 1, 9)).init(1.0), learning_rate=1.0),
            ValueError,
            "follows a schedule",
        ),
        (lambda: optim.adjust(optim.sgd(0.1).init(1.0), learning_rate=np.nan), ValueError, "must be a number"),
        (lambda: optim.adam("0.1"), TypeError, "learning_rate must be a real number"),
        (lambda: optim.adam(0.1, b2=1.0), ValueError, r"b2 must be in \[0, 1\)"),
        (lambda: optim.sgd(0.1, nesterov=True), ValueError, "need a momentum"),
        (lambda: optim.chain(optim.adam), TypeError, "chain takes optimisers"),
        (lambda: optim.MultiSteps(optim.sgd(0.1), 0), ValueError, "positive integer"),
        (lambda: optim.adam(0.1).update(1.0, optim.sgd(0.1).init(1.0)), ValueError, "expected the state of"),
        (lambda: optim.adabelief(0.1).update(1.0, optim.adam(0.1).init(1.0)), ValueError, "scale_by_belief"),
        (lambda: update_with(optim.MultiSteps(optim.sgd(1), 2, True, lambda *_: (1.0, ()))), TypeError, "one boolean"),
        (lambda: update_with(optim.adamw(0.1), params=None), ValueError, "needs the parameters"),
        (
            lambda: update_with(optim.adam(0.1), start() | {"head": np.ones(1)}),
            ValueError,
            r"head: expected shape \(4,\)",
        ),
        (lambda: update_with(optim.adam(0.1), {"head": np.ones(4)}), ValueError, "differ from the gradient"),
        (lambda: update_with(optim.freeze(["body.x"])), ValueError, "no parameter is named 'body.x'"),
        (lambda: update_with(optim.freeze({"body": True})), ValueError, "mask: expected the keys"),
        (
            lambda: update_with(optim.partition({"slow": optim.sgd(1)}, LABELS)),
            ValueError,
            "body.b has the label 'fast'",
        ),
        (lambda: optim.freeze(["a"]).init(TIED), ValueError, "a and b are one array"),
        (lambda: optim.freeze(TIED > 0).init(TIED), TypeError, "one boolean, string or integer for each array"),
        (lambda: optim.apply_updates(np.ones(2), np.ones(2, complex)), TypeError, "complex128"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_slips_in_a_training_step_are_named():
    params, opt = {"w": np.ones(2)}, optim.adam(0.1)
    state = opt.init(params)
    with pytest.raises(ValueError, match=r"call update\(grads, opt_state, params\)"):
        opt.update(state, params)
    with pytest.raises(ValueError, match="unpack the pair"):
        opt.update((1.0, params), state)
    with pytest.raises(ValueError, match="unpack the pair"):
        optim.apply_updates(params, opt.update(params, state))
    with pytest.raises(TypeError, match="the gradient: expected numbers, found function"):
        opt.update(fg.grad(np.sum), state)
    with pytest.raises(TypeError, match="expected numbers, found function"):
        optim.apply_updates(params, fg.grad(np.sum))


@pytest.mark.parametrize(
    "name", [name for name in TABLE if name not in ("adamw mask function", "block rms", "accumulate sums")]
)
def test_an_optimiser_pickles(name):
    opt = TABLE[name](optim)
    again = pickle.loads(pickle.dumps(opt))
    assert type(again) is type(opt) and repr(again.init(start())) == repr(opt.init(start()))
    assert_same(descend(again, start(), 3), descend(opt, start(), 3))


@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_a_skipped_gradient_is_not_accumulated(run):
    inner = optim.sgd(1.0)
    opt = optim.MultiSteps(inner, 2, should_skip_update_fn=optim.skip_not_finite, accumulator_dtype=np.float64)
    state, update, rows = opt.init(np.float32([0])), run(opt.gradient_transformation().update), []
    for g in (np.nan, 1, np.inf, 3, 5):
        updates, state = update(np.float32([g]), state)
        rows.append((updates[0], opt.has_updated(state), state["skip_state"]["num_not_finite"]))
    assert rows == [(0, False, 1), (0, False, 0), (0, False, 1), (-2, True, 0), (0, False, 0)]
    assert (updates.dtype, state["acc_grads"].dtype) == (np.float32, np.float64) and opt.inner_opt is inner


def test_a_schedule_of_ones_own_may_branch():
    def rate(step):
        if step < 1:
            return 1.0
        return 0.5

    for schedule in (rate, optim.join_schedules([rate], [])):
        opt = optim.sgd(schedule)
        first, state = fg.jit(opt.update)(1.0, opt.init(0.0))
        assert (first, fg.jit(opt.update)(1.0, state)[0]) == (-1, -0.5)
