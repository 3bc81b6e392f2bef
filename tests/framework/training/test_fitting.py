import array
import errno
import os
import resource
import signal
import subprocess
import sys
import types

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, optim, tree


def square(p, state, target):
    return np.mean((p - target) ** 2)


def fit(loss=square, params=0.0, optimizer=optim.sgd(0.25), data=4.0, **options):  # noqa: B008
    return fg.fit(loss, params, optimizer, data, **{"epochs": 5, "progress": False} | options)


def test_history_and_progress_bar(capsys):
    run = fit(epochs=40, progress=True)
    assert list(run.history) == ["epoch", "loss", "learning_rate", "duration"]
    assert run.history["epoch"].tolist() == list(range(40)) and set(run.history["learning_rate"]) == {0.25}
    np.testing.assert_allclose(run.history["loss"], 16 / 4.0 ** np.arange(40))
    assert (run.stopped, run.epoch) == ("epochs", 40) and (run.history["duration"] > 0).all()
    assert "40/40" in capsys.readouterr().err


def test_the_best_parameters_are_those_that_gave_the_best_loss():
    run = fit(optimizer=optim.sgd(0.3, momentum=0.9), epochs=12)
    assert 0 < run.best_epoch < 11
    assert square(run.best_params, None, 4.0) == run.history["loss"].min() == run.best_loss


def test_a_ragged_batch_is_kept_and_weighted():
    def loss(p, state, x):
        return square(p, state, x), state + len(x), {"mean": np.mean(x), "range": np.stack([x.min(), x.max()])}

    x = np.arange(7.0)
    data = fg.batches(x, 3, shuffle=False)
    run = fit(loss, optimizer=optim.sgd(0.0), data=data, validation=data, state=0, epochs=2)
    assert run.state == 14 and run.history["range"].shape == (2, 2)
    for prefix in ("", "validation_"):
        np.testing.assert_allclose(run.history[f"{prefix}loss"], np.mean(x**2))
        np.testing.assert_allclose(run.history[f"{prefix}mean"], 3)


def test_validation_picks_the_best_and_patience_stops():
    run = fit(validation=3.0, patience=2, epochs=50)
    assert (run.stopped, run.epoch, run.best_epoch, run.best_params) == ("patience", 4, 1, 3.0)
    assert run.history["validation_loss"].tolist() == [1, 0, 0.25, 0.5625]


def test_the_callback_adjusts_and_stops_without_a_new_trace():
    schedule, traces = optim.sin_exp(0.1, 0.3, period=4, decay=0.9), []

    def loss(p, state, batch):
        fg.constant(traces.append)(None)
        return square(p, state, batch)

    def callback(run):
        run.opt_state = optim.adjust(run.opt_state, learning_rate=schedule(run.epoch))
        return run.history["epoch"][-1] == 3

    run = fit(loss, optimizer=optim.sgd(schedule(0)), callback=callback)
    assert (run.stopped, run.epoch) == ("callback", 4)
    assert run.history["learning_rate"].tolist() == schedule(np.arange(4)).tolist()
    assert run.params == pytest.approx(4 - 4 * np.prod(1 - 2 * schedule(np.arange(4))))
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize(("start", "epochs", "good"), [(2.0, 9, 2 - 0.5**0.5), (0.0, 1, 0.0)], ids=["loss", "update"])
def test_divergence_returns_the_last_good_result(start, epochs, good):
    with pytest.warns(RuntimeWarning, match="last good result"):
        run = fit(
            lambda p, *_: np.sqrt(p) + 0 * np.log(p - 0.5 * start + 1e-9), start, optim.sgd(2.0), None, epochs=epochs
        )
    assert (run.stopped, run.params) == ("non-finite", pytest.approx(good))
    assert np.isfinite(run.history["loss"]).all() and run.opt_state.count == run.epoch - 1


def test_ctrl_c_returns_the_run_so_far_and_saves_whole_epochs(tmp_path):
    def data(epoch):
        yield from (4.0, 4.0)
        if epoch == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.warns(RuntimeWarning, match="interrupted"):
        run = fit(data=data, path=tmp_path / "run")
    assert (run.stopped, run.epoch, run.params) == ("interrupted", 2, 4 - 4 / 2**6)
    assert fg.load(tmp_path / "run")["params"] == 4 - 4 / 2**4


def test_tied_arrays_stay_tied_and_arguments_stay_as_they_are():
    w = np.array([1.0, 2.0])
    run = fit(lambda p, *_: np.sum(p["a"] ** 2 + 5 * p["b"]), {"a": w, "b": w}, optim.sgd(1.0), epochs=1)
    assert run.params["a"] is run.params["b"] and run.params["a"].tolist() == [-6, -7]
    assert w.tolist() == [1, 2] and not np.shares_memory(run.best_params["a"], w)


def train(path=None, **options):
    """A run with every kind of state: moments, a schedule, running statistics, a random key and shuffling."""
    model = layers.Chain(layers.Dense(3, 4, np.tanh), layers.BatchNorm(4), layers.Dropout(0.25), layers.Dense(4, 1))
    params, state = model.init(0)
    x = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)

    def loss(params, state, x):
        y, state = model(x, params, state)
        return fg.losses.mse(y[:, 0], x[:, 0] * x[:, 1]), state, None

    optimizer = optim.adamw(optim.cosine_decay_schedule(0.05, 18))
    options = {"state": state, "validation": x, "epochs": 6, "path": path, "resume": path is not None} | options
    run = fit(loss, fg.ComponentArray(params), optimizer, fg.batches(x, 8), **options)
    assert_same(run.best_loss, np.float64(loss(run.best_params, layers.testmode(run.best_state), x)[0]), rtol=1e-5)
    return run


def bits(run):
    del run.history["duration"]
    return [np.asarray(leaf).tobytes() for leaf in tree.leaves(run)]


# Dies in the third save, with half of the new file on disk.
KILLED = f"""
import os, runpy, signal, sys
import safetensors.numpy
from flatgrad.training import fitting

write, saves = safetensors.numpy.save_file, []

def dying_write(tensors, path, metadata):
    write(tensors, path, metadata)
    saves.append(path)
    if len(saves) == 3:
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

safetensors.numpy.save_file, fitting.SAVE_INTERVAL = dying_write, 0
sys.path.insert(0, {os.path.dirname(os.path.dirname(os.path.dirname(__file__)))!r})
runpy.run_path({__file__!r})["train"](sys.argv[1])
"""


def test_a_run_killed_during_a_save_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "run.safetensors"
    process = subprocess.run([sys.executable, "-c", KILLED, path], capture_output=True, text=True, timeout=200)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert fg.load(path)["epoch"] == 2
    assert len(os.listdir(tmp_path)) == 2
    assert bits(train(path)) == bits(train()) and os.listdir(tmp_path) == [path.name]


def test_an_existing_file_is_never_overwritten_unasked(tmp_path):
    path = tmp_path / "run"
    fit(path=path, epochs=2)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        fit(path=path)
    with pytest.raises(ValueError, match=r"run: params: expected float64 of shape \(2,\)"):
        fit(params=np.zeros(2), path=path, resume=True)
    assert fit(path=path, resume=True, epochs=1).epoch == 2 and path.read_bytes() == before
    assert fit(path=path, resume=True).history["loss"].tolist() == fit().history["loss"].tolist()
    fg.save(path, {"w": 1.0})
    with pytest.raises(ValueError, match="not written by fit"):
        fit(path=path, resume=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": lambda p, s, b: (p, s, p)}, TypeError, r"\(value, state, metrics\)"),
        ({"loss": lambda p, s, b: (p, s, {"loss": p})}, ValueError, "cannot be named 'loss'"),
        ({"loss": lambda p, s, b: p * np.ones(2)}, TypeError, r"one number, not an array of shape \(2,\)"),
        ({"data": iter([1.0])}, TypeError, "one batch or a function"),
        ({"data": lambda epoch: []}, ValueError, "no examples for epoch 0"),
        ({"callback": lambda run: run.opt_state}, TypeError, "run.opt_state = "),
        ({"params": 1}, TypeError, "params holds no floating-point"),
        ({"resume": True}, ValueError, "needs the path"),
        ({"path": "no/such/folder/run"}, FileNotFoundError, "does not exist"),
        ({"patience": 0}, ValueError, "patience must be positive"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": optim.adam}, "needs an optimiser such as"),
        ({"params": optim.adam(0.1), "optimizer": 0.0}, r"fit\(loss, params, optimizer\)"),
        ({"data": [(np.ones(2), np.ones(2))] * 3}, "looks like a list of batches"),
        ({"loss": lambda params: params**2}, r"fit calls loss\(params, state, batch\)"),
    ],
)
def test_arguments_of_the_wrong_kind_are_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        fit(**arguments)


def test_a_resumed_run_takes_the_new_rate_unless_one_was_adjusted(tmp_path):
    def adjust(run):
        run.opt_state = optim.adjust(run.opt_state, learning_rate=0.2)

    for name, callback, expected in [("plain", None, 0.1), ("adjusted", adjust, 0.2)]:
        fit(epochs=1, path=tmp_path / name, callback=callback)
        run = fit(optimizer=optim.sgd(0.1), epochs=2, path=tmp_path / name, resume=True)
        assert run.history["learning_rate"].tolist() == [0.25, expected]


def test_a_loader_may_refill_its_buffer():
    def loader(epoch):
        buffer = np.zeros(1)
        for buffer[0] in (1, 2, 3):
            yield buffer

    run = fit(lambda p, state, b: p * b[0], optimizer=optim.sgd(1.0), data=loader, validation=loader, epochs=1)
    assert run.params == -6 and run.history["validation_loss"] == -12


def test_arrays_of_another_library_are_data():
    w, target = array.array("d", [0, 0]), array.array("d", [4, 8])

    def refill(run):
        target[0] = 0

    run = fit(
        lambda p, s, b: 2 * square(p["w"], s, b), {"w": w}, data=lambda epoch: [target], epochs=2, callback=refill
    )
    assert run.params["w"].tolist() == [1, 6] and w.tolist() == [0, 0]
    assert fg.minimize(lambda p: square(p["w"], None, 1), {"w": w}).params["w"] == pytest.approx(1)


def test_weights_in_an_object_that_is_no_tree_get_a_warning():
    params = {"p": 0.0, "model": types.SimpleNamespace(w=np.ones(2))}
    with pytest.warns(UserWarning, match=r"not a tree stay fixed \(params\.model\)"):
        fit(lambda p, s, b: p["p"] ** 2, params, epochs=0)


def test_a_run_resumes_only_with_its_own_kind_of_optimiser(tmp_path):
    fit(optimizer=optim.adam(0.1), path=tmp_path / "run", epochs=1)
    for other in (optim.adabelief(0.1), optim.radam(0.1), optim.sgd(0.1)):
        with pytest.raises(ValueError, match=r"run: opt_state: expected .* found .*scale_by_adam"):
            fit(optimizer=other, path=tmp_path / "run", resume=True)
    assert fit(optimizer=optim.chain(optim.zero_nans(), optim.adam(0.2)), path=tmp_path / "run", resume=True).epoch == 5


def test_a_full_disk_is_an_error_that_carries_the_run(tmp_path):
    path, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(run):
        if run.epoch == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    try:
        with pytest.raises(OSError, match="the run so far") as caught:
            fit(path=path, callback=fill_the_disk, epochs=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = caught.value
    assert (error.errno, error.filename, error.run.epoch, error.run.params) == (errno.EFBIG, str(path), 3, 3.5)
    assert os.listdir(tmp_path) == ["run"] and fit(path=path, resume=True, epochs=3).params == 3.5


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"epochs": 1e2}, "epochs must be an integer, not 100.0"),
        ({"epochs": 1, "patience": 0.5}, "patience must be an integer"),
        ({"epochs": 1, "resume": "old", "path": "new"}, "pass path='old', resume=True"),
    ],
)
def test_an_option_of_the_wrong_type_is_named(options, match):
    with pytest.raises(TypeError, match=match):
        fg.fit(square, np.ones(2), optim.sgd(0.1), 0.0, progress=False, **options)


def test_a_hidden_bar_does_not_import_the_notebook_widgets(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    assert fg.fit(square, np.ones(2), optim.sgd(0.1), 0.0, epochs=1, progress=False).epoch == 1


def test_a_fallback_names_the_solver():
    def loss(p, *rest):
        with open(os.devnull, "w"):
            return np.sum(p**2)

    with pytest.warns(fg.FallbackWarning, match="^fit's training step runs uncompiled"):
        fg.fit(loss, np.ones(2), optim.sgd(0.1), epochs=1, progress=False)
    with pytest.warns(fg.FallbackWarning, match="^minimize's function runs uncompiled"):
        fg.minimize(loss, np.ones(2))


def test_loading_a_run_as_parameters_points_to_its_field(tmp_path):
    params, path = {"body": np.ones(2), "head": np.ones(2)}, tmp_path / "run.safetensors"
    run = fg.fit(lambda p, *_: p["body"] @ p["head"], params, optim.sgd(0.1), epochs=2, path=path, progress=False)
    for skip in ((), "head"):
        with pytest.raises(ValueError, match=r"holds a whole run of fit.*best_params"):
            fg.load(path, like=params, skip=skip)
    assert_same(fg.load(path)["best_params"], run.best_params)
    with pytest.raises(ValueError, match=r"params.body: expected"):
        fg.load(path, like=fg.load(path) | {"params": params | {"body": np.ones(3)}})


def test_a_run_of_another_length_is_a_template_for_a_checkpoint(tmp_path):
    def trained(size=2, **options):
        params = fg.ComponentArray(w=np.ones(size))
        return fg.fit(lambda p, *_: np.sum(p.w**2), params, optim.adam(0.1), progress=False, **options)

    run = trained(epochs=5, path=(path := tmp_path / "run.safetensors"))
    loaded = fg.load(path, like=trained(epochs=1))
    assert type(loaded) is type(run) and loaded.epoch == 5
    assert_same([loaded.params, loaded.history["loss"]], [run.params, run.history["loss"]])
    assert_same(trained(epochs=7, resume=loaded).params, trained(epochs=7).params)
    with pytest.raises(ValueError, match=r"params.w: expected"):
        fg.load(path, like=trained(size=3, epochs=1))
