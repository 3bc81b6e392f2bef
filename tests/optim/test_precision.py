import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import optim


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_the_scale_backs_off_and_grows(transform):
    opt = optim.with_loss_scaling(optim.sgd(1.0, momentum=0.5), 8, growth_interval=2, min_scale=4)
    update, state, rows = transform(opt.update), opt.init(np.zeros(1, np.float16)), []
    for gradient in (8, 8, 16, np.inf, np.nan, 4, np.inf):
        updates, state = update(np.float16([gradient]), state)
        rows.append((updates.item(), optim.loss_scale(state)))
    assert rows == [(-1, 8), (-1.5, 16), (-1.75, 16), (0, 8), (0, 4), (-1.875, 4), (-np.inf, 4)]
    assert state["total_notfinite"] == 3 and optim.loss_scale(state).dtype == np.float32


@pytest.mark.oracle
def test_the_scales_are_those_of_pytorch():
    import torch

    scaler, weight = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=3), torch.zeros(1, requires_grad=True)
    theirs, opt, params = torch.optim.Adam([weight], 0.1), optim.adam(0.1), np.zeros(1, np.float32)
    opt = optim.with_loss_scaling(opt, 64, growth_interval=3)
    state = opt.init(params)
    for slope in np.random.default_rng(0).choice(np.float32([1, -2, 3, np.inf]), 30):
        theirs.zero_grad()
        scaler.scale(weight.sum() * float(slope)).backward()
        scaler.step(theirs)
        scaler.update()
        updates, state = opt.update(np.float32([slope]) * optim.loss_scale(state), state)
        params = optim.apply_updates(params, updates)
        assert optim.loss_scale(state) == scaler.get_scale()
    assert_same(params, weight.detach().numpy())


def faint_loss(params, *_):
    return 1e-5 * np.sum((params["w"].astype(np.float16) * 1e-4).astype(np.float32))


@pytest.mark.parametrize("wrap", [dict, fg.ComponentArray])
def test_a_gradient_that_would_vanish_survives(wrap):
    def train(opt):
        @fg.jit(strict=True)
        def step(params, state):
            grads = fg.grad(lambda p: optim.loss_scale(state) * faint_loss(p))(params)
            updates, state = opt.update(grads, state, params)
            return optim.apply_updates(params, updates), state

        params = wrap(w=np.ones(2, np.float32), frozen=np.ones(1, np.float32))
        return step(*step(params, opt.init(params)))[0]["w"]

    assert np.all(train(optim.sgd(1e8)) == 1)
    scaled = optim.selective_transform(optim.with_loss_scaling(optim.sgd(1e8)), freeze_mask="frozen")
    np.testing.assert_allclose(train(scaled), 0.8, rtol=2e-3)


@pytest.mark.parametrize("wrap", [dict, fg.ComponentArray])
def test_fit_scales_the_loss_skips_an_overflow_and_resumes(wrap, tmp_path):
    def fit(epochs, **options):
        opt, params = optim.with_loss_scaling(optim.sgd(1e8), 2.0**33), wrap(w=np.ones(2, np.float32))
        return fg.fit(faint_loss, params, opt, epochs=epochs, progress=False, path=tmp_path / "run", **options)

    assert np.all(fit(1).params["w"] == 1)  # 2**33 * 1e-5 is too large for float16
    run = fit(3, resume=True)
    assert optim.loss_scale(run.opt_state) == 2.0**32 and run.history["learning_rate"][-1] == 1e8
    np.testing.assert_allclose(run.params["w"], 0.8, rtol=2e-3)
    np.testing.assert_allclose(run.history["loss"], [2e-9, 2e-9, 1.8e-9], rtol=2e-3)


def test_a_line_search_sees_the_loss_and_its_gradient_unscaled():
    def fit(opt):
        return fg.fit(lambda p, *_: np.sum(np.cosh(p - 2)), np.zeros(2), opt, epochs=3, progress=False).params

    assert_same(fit(optim.with_loss_scaling(optim.lbfgs())), fit(optim.lbfgs()))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: optim.with_loss_scaling(optim.sgd(1.0), 0), "min_scale <= initial_scale"),
        (lambda: optim.with_loss_scaling(optim.sgd(1.0), factor=0.5), "factor must be at least 1"),
        (lambda: optim.with_loss_scaling(1024), "takes an optimiser"),
        (
            lambda: optim.loss_scale(optim.chain(optim.clip(1.0), optim.with_loss_scaling(optim.sgd(1.0))).init(0.0)),
            "must enclose the whole optimiser",
        ),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
