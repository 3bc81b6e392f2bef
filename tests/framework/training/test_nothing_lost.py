"""What fit does with the state of layers, and with its work when something goes wrong."""

import dataclasses
import pickle
import signal
import sys
import warnings

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, ode, optim, tree
from flatgrad.training import running

X = np.random.default_rng(0).normal(size=(12, 2))


class Counter(layers.Layer):
    def __init__(self):
        self.gain = layers.Parameter(2, layers.ones)

    def initial_state(self, rng, dtype):
        return {"calls": 0}

    def forward(self, x, params, state):
        return x * params["gain"], {"calls": state["calls"] + 1}


class OwnCall(Counter):
    def __call__(self, x, params, state):
        return self.forward(x, params, state)


class Peak:
    """A layer without the base class, whose state widens with its input."""

    def init(self, rng, dtype):
        return {}, {"peak": np.zeros(2, np.float32)}

    def __call__(self, x, params, state):
        return x, {"peak": np.maximum(state["peak"], fg.stop_gradient(x).max(0))}


class Forgetful(layers.Layer):
    def __init__(self):
        self.inner = layers.BatchNorm(2)

    def forward(self, x, params, state):
        return self.apply("inner", x, params, state)[0], state


STATEFUL = {
    "dropout": layers.Dropout(0.5),
    "batch norm": layers.BatchNorm(2),
    "spectral norm": layers.SpectralNorm(layers.Dense(2, 2)),
    "own": Counter(),
    "own, without the base class": Peak(),
    "neural ODE": ode.NeuralODE(layers.Chain(layers.Dense(2, 2), layers.Dropout(0.5)), (0, 0.1)),
}


def network(layer):
    model = layers.Chain(layers.Dense(2, 2), layer)
    return model, *model.init(0, np.float64)


def fit(loss, params, data=X, **options):
    return fg.fit(loss, params, optim.adam(0.1), data, **{"epochs": 3, "progress": False} | options)


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.sampled
def test_a_pair_carries_the_state_as_a_loop_by_hand_does(name):
    model, params, state = network(STATEFUL[name])

    def loss(params, state, x):
        y, state = model(x, params, state)
        return np.mean((y - x**2) ** 2), state

    run, opt = fit(loss, params, state=state), optim.adam(0.1)
    opt_state = opt.init(params)
    for _ in range(3):
        grads, state = fg.grad(loss, has_aux=True)(params, state, X)
        updates, opt_state = opt.update(grads, opt_state)
        params = optim.apply_updates(params, updates)
    assert_same((run.params, run.state), (params, state), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.sampled
def test_a_dropped_state_is_an_error(name):
    model, params, state = network(STATEFUL[name])
    for loss, given in [
        (lambda p, s, x: model(x, p, s)[0].sum(), state),
        (lambda p, s, x: (model(x, p, s)[0].sum(), s), state),
        (lambda p, s, x: (model(x, p, s)[0].sum(), None, {}), state),
        (lambda p, s, x: model(x, p, state)[0].sum(), None),
    ][:: 1 if name == "dropout" else 3]:
        with pytest.raises(ValueError, match=r"test_nothing_lost.py:\d+: .* changes state\..* drops the new state"):
            fit(loss, params, state=given)


def test_a_call_of_a_subclass_s_own_is_watched():
    params, state = (model := OwnCall()).init(0)
    assert fit(lambda p, s, x: (lambda y, s: (y.sum(), s))(*model(x, p, s)), params, state=state).state == {"calls": 3}
    with pytest.raises(ValueError, match=r"OwnCall\(\) changes state.calls"):
        fit(lambda p, s, x: model(x, p, state=s)[0].sum(), params, state=state)


def test_a_closed_over_state_is_not_the_one_that_fit_carries():
    model, params, state = network(layers.Dropout(0.5))

    def loss(params, carried, x):
        y, new = model(x, params, state)
        return y.sum(), new

    with pytest.raises(ValueError, match="on the loss's own state"):
        fit(loss, params, state=state)


def in_a_loop(model, p, s, x):
    for _ in range(50):
        x, s = model(x, p, s)
    return x, s


WAYS = {
    "loop": in_a_loop,
    "scan": lambda model, p, s, x: fg.scan(lambda c, _: (model(c[0], p, c[1]), None), (x, s), length=3)[0],
    "checkpoint": lambda model, p, s, x: fg.checkpoint(model)(x, p, s),
    "jit": lambda model, p, s, x: fg.jit(model)(x, p, s),
    "twice": lambda model, p, s, x: model(x, p, model(x, p, s)[1]),
    "siamese": lambda model, p, s, x: model(model(x, p, s)[0], p, s),
    "slope": lambda model, p, s, x: model(fg.grad(lambda x: np.sum(model(x, p, s)[0] ** 3))(x), p, s),
    "trainmode": lambda model, p, s, x: model(x, p, layers.trainmode(s)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled
def test_however_the_model_is_called(way):
    model, params, state = network(layers.BatchNorm(2))

    def loss(p, s, x):
        y, s = WAYS[way](model, p, s, x)
        return np.mean((y - x) ** 2), s

    assert np.all(fit(loss, params, state=state).state["layer_2"]["running_var"] != 1)
    with pytest.raises(ValueError, match="drops the new state"):
        fit(lambda *args: loss(*args)[0], params, state=state)
    if way in ("scan", "checkpoint"):  # they hand back other values with the same numbers
        assert fit(lambda *args: loss(*args)[0], params, state=layers.testmode(state)).epoch == 3


def test_an_ensemble_keeps_its_states_too():
    model = layers.Chain(layers.Dense(2, 2), layers.Dropout(0.5))
    params, state = fg.vmap(model.init)(np.arange(3))

    def loss(p, s, x):
        y, s = fg.vmap(model, (None, 0, 0))(x, p, s)
        return np.mean(y**2), s

    assert np.all(fit(loss, params, state=state).state["layer_2"]["key"] != state["layer_2"]["key"])
    with pytest.raises(ValueError, match="drops the new state"):
        fit(lambda *args: loss(*args)[0], params, state=state)
    assert fit(lambda *args: loss(*args)[0], params, state=layers.testmode(state)).epoch == 3


def test_a_part_of_the_state_cannot_be_dropped_either():
    model, params, state = network(layers.Dropout(0.5))

    def loss(p, s, x):
        y, first = model(x, p, s["first"])
        return model(y, p, s["second"])[0].sum(), {**s, "first": first}

    with pytest.raises(ValueError, match=r"Dropout\(0.5\) changes state.key"):
        fit(loss, params, state={"first": state, "second": model.init(1)[1]})
    model, params, state = network(Forgetful())
    with pytest.raises(ValueError, match=r"BatchNorm\(2\) changes state.running_mean"):
        fit(lambda p, s, x: (lambda y, s: (y.sum(), s))(*model(x, p, s)), params, state=state)


def test_a_state_that_does_not_change_need_not_be_returned():
    model, params, state = network(layers.Chain(layers.BatchNorm(2), layers.Dropout(0.5), STATEFUL["spectral norm"]))
    frozen = layers.testmode(state)
    first = fit(lambda p, s, x: np.mean(model(x, p, s)[0] ** 2), params, state=frozen)
    second = fit(lambda p, s, x: np.mean(model(x, p, frozen)[0] ** 2), params)
    third = fit(lambda p, s, x: np.mean(model(x, p, layers.testmode(s))[0] ** 2), params, state=state)
    assert_same((first.params, first.params), (second.params, third.params))


@pytest.mark.parametrize("state", [None, {"count": 0}, {"layer_1": {}}])
def test_metrics_are_not_taken_for_the_state(state):
    with pytest.raises(TypeError, match="second of its pair is not the state"):
        fit(lambda p, s, x: (p**2, {"size": abs(p)}), 1.0, state=state)


class Training:
    """A run with every kind of state, which fails once, at the given place and epoch."""

    def __init__(self, place=None, error=None):
        self.place, self.error = place, error
        self.model, self.params, self.state = network(layers.Chain(layers.BatchNorm(2), layers.Dropout(0.2), Peak()))

    def reach(self, place, epoch):
        if (place, epoch) == (self.place, 2):
            self.place = None
            raise self.error

    def data(self, epoch):
        for number, batch in enumerate(fg.batches(X, 4)(epoch)):
            self.reach(f"batch {number}", epoch)
            yield batch, self.place != "loss" or (epoch, number) != (2, 1)
        self.reach("end of the loader", epoch)

    def validation(self, epoch):
        self.reach("validation", epoch)
        return [(X, True)]

    def callback(self, run):
        run.opt_state = optim.adjust(run.opt_state, learning_rate=0.7 * run.history["learning_rate"][-1])
        self.reach("callback", run.epoch)

    def __call__(self, **options):
        model = self.model

        def loss(params, state, batch):
            assert batch[1], "a bad batch"
            y, state = model(batch[0], params, state)
            return np.mean((y - batch[0] ** 2) ** 2), state, {"mean": y.mean(0)}

        validation = None if options.pop("no_validation", False) else self.validation
        options |= {"state": self.state, "validation": validation, "callback": self.callback, "epochs": 4}
        return fit(loss, self.params, self.data, **options)


def bits(run):
    history = {name: column for name, column in run.history.items() if name != "duration"}
    return [np.asarray(leaf).tobytes() for leaf in tree.leaves(dataclasses.replace(run, history=history))]


@pytest.mark.parametrize(
    ("place", "steps"),
    [("batch 0", 6), ("batch 2", 8), ("end of the loader", 9), ("loss", 7), ("validation", 9), ("callback", 6)],
)
@pytest.mark.sampled
def test_an_exception_carries_a_run_that_resumes_to_the_same_bits(place, steps, tmp_path):
    with pytest.raises((OSError, AssertionError), match="attribute run is the run so far") as caught:
        Training(place, OSError("it failed"))(path=tmp_path / "own")
    run, whole = pickle.loads(pickle.dumps(caught.value)).run, bits(Training()())
    assert (run.stopped, run.epoch, len(run.history["loss"]), run.opt_state.count) == ("error", 2, 2, steps)
    fg.save(tmp_path / "saved", run)
    assert bits(Training()(resume=run)) == whole
    assert bits(Training()(path=tmp_path / "own", resume=True)) == whole
    assert bits(Training()(path=tmp_path / "saved", resume=True)) == whole


def test_the_best_parameters_survive_a_failure_after_the_last_step():
    with pytest.raises(SystemExit) as caught:
        Training("end of the loader", SystemExit())(no_validation=True)
    assert bits(Training()(resume=caught.value.run, no_validation=True)) == bits(Training()(no_validation=True))


def test_a_warning_that_is_made_an_error_carries_the_run():
    with warnings.catch_warnings(action="error", category=RuntimeWarning), pytest.raises(RuntimeWarning) as caught:
        Training("batch 1", KeyboardInterrupt())()
    assert caught.value.run.opt_state.count == 7


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:fit stopped")
def test_ctrl_c_at_any_line_of_an_epoch_leaves_a_run_that_resumes():
    def train(**options):
        def callback(run):
            run.params = run.params / 2

        data = fg.batches(np.arange(2.0), 1)
        return fit(lambda p, s, b: ((p - b[0]) ** 2, s + 1), 5.0, data, state=0, callback=callback, **options)

    def interrupted(line):
        def trace(frame, event, _):
            if event == "line" and frame.f_code.co_name != "__init__" and frame.f_locals.get("self"):
                seen.append(frame.f_lineno)
                if len(seen) == line:
                    signal.raise_signal(signal.SIGINT)
            return trace

        seen, watched = [], {"_train", "epoch", "call_back"}
        sys.settrace(lambda f, *_: trace if f.f_globals is vars(running) and f.f_code.co_name in watched else None)
        try:
            return train(epochs=2)
        finally:
            sys.settrace(None)

    whole = bits(train(epochs=2))
    for line in range(1, 48):
        run = interrupted(line)
        assert run.stopped == "interrupted" and bits(train(epochs=2, resume=run)) == whole, line


def test_a_finished_run_goes_on_and_is_left_as_it_was():
    def loss(p, s, x):
        return np.mean((p - x) ** 2)

    first = fit(loss, np.zeros(2))
    before = bits(first)
    assert bits(fit(loss, np.zeros(2), epochs=6, resume=first)) == bits(fit(loss, np.zeros(2), epochs=6))
    assert bits(first) == before
    with pytest.raises(ValueError, match=r"the run to resume: params: expected float64 of shape \(3,\)"):
        fit(loss, np.zeros(3), resume=first)


def test_validation_writes_to_neither_its_data_nor_the_state():
    def loss(p, state, x):
        x /= 2
        state["steps"] += 1
        return np.mean((p - x) ** 2), state

    x = X.copy()
    run = fit(loss, 0.0, x, state={"steps": np.zeros(1)}, validation=x)
    assert (x == X).all() and run.state["steps"] == 3
    assert run.history["validation_loss"][-1] == pytest.approx(np.mean((run.params - X / 2) ** 2))
