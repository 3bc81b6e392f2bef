"""Each test starts this file under mpiexec, which then runs one of the functions below on both ranks."""

import os
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import scipy.sparse

import flatgrad as fg
from flatgrad import mpi, optim
from flatgrad.training.mpi import from_root

X = np.random.default_rng(0).normal(size=(11, 3))
DATA = X, np.sin(X).sum(axis=1)
START = fg.ComponentArray(w=np.ones(3), b=0.0)
SHARDS = [np.arange(8), np.arange(8, 11)]


def rows(index):
    return DATA[0][index], DATA[1][index]


def loss(p, state, batch):
    x, y = batch
    error = x @ p.w + p.b - y
    return np.mean(error**2), {"x": 0.5 * state["x"] + 0.5 * x.mean(axis=0)}, {"bias": np.mean(error)}


def train(data, validation, params=START, **options):
    return fg.fit(loss, params, optim.adam(0.1), data, state={"x": np.zeros(3)}, validation=validation, **options)


def training(comm):
    own = SHARDS[comm.rank]
    data = fg.batches(rows(own), 3, shuffle=False)  # three batches on rank 0, one on rank 1
    first = train(
        data,
        rows(own),
        START + comm.rank,
        epochs=9,
        comm=comm,
        path="run",
        callback=lambda run: comm.rank == 1 and run.epoch == 2,
    )
    assert (first.stopped, first.epoch) == ("callback", 2)
    fg.save(f"rank{comm.rank}", train(data, rows(own), epochs=4, comm=comm, path="run", resume=True))

    @fg.jit
    def gradient(p, batch):
        return mpi.mean(fg.grad(lambda p: loss(p, {"x": 0}, batch)[0])(p), comm, len(batch[0]))

    expected = fg.grad(lambda p: loss(p, {"x": 0}, DATA)[0])(START)
    np.testing.assert_allclose(gradient(START, mpi.shard(DATA, comm)), expected, rtol=1e-12)
    with pytest.raises(TypeError, match="differentiates through an all-reduce"):
        fg.grad(lambda x: mpi.sum(x, comm))(1.0)
    total = mpi.sum({"z": np.complex64([1j]), "x": 0.5, "n": np.int32(16777217), "name": "a"}, comm)
    assert repr(total) == repr({"z": np.complex64([2j]), "x": 1.0, "n": np.int32(33554434), "name": "a"})
    assert mpi.sum(2**60 + comm.rank, comm) == 2**61 + 1 and mpi.mean(comm.rank, comm) == 0.5
    assert mpi.mean(np.nan if comm.rank else 3.0, comm, weight=1 - comm.rank) == 3
    assert fg.vmap(lambda x: mpi.sum(x, comm))(np.arange(2.0)).tolist() == [0, 2]


def line_search(comm):
    def error(p, state, batch):
        return loss(p, {"x": 0}, batch)[0]

    run = fg.fit(error, START, optim.lbfgs(), rows(SHARDS[comm.rank]), epochs=15, comm=comm)
    np.testing.assert_allclose(run.params, np.linalg.lstsq(np.c_[X, np.ones(11)], DATA[1])[0], atol=1e-7)


def disagreeing(comm):
    def ordered(a, b):
        return {"b": b, "a": a} if comm.rank else {"a": a, "b": b}

    for run in (lambda f: f, fg.jit):
        assert run(lambda x: mpi.mean(x, comm))(ordered(1.0, 100.0)) == {"a": 1, "b": 100}
        for wrong, message in [
            ({"ab"[comm.rank]: 1.0}, r"tree.a is of shape \(\) on rank 0, but missing on rank 1"),
            (np.ones((1 + comm.rank, 2 - comm.rank)), r"tree is of shape \(1, 2\) on rank 0"),
            (np.ones(2, "fd"[comm.rank]), "the message is float32"),
            (fg.ComponentArray(ordered(1.0, 100.0)), r"tree.a is at \(0, 1\)"),
            (scipy.sparse.csr_array(np.eye(2)[:: 1 - 2 * comm.rank]), "with the pattern"),
        ]:
            with pytest.raises(ValueError, match=f"the ranks disagree: .*{message}"):
                run(lambda x: mpi.sum(x, comm))(wrong)
    own = ordered(1.0 + comm.rank, 100.0 + comm.rank)
    assert mpi.broadcast(own, comm) == {"a": 1, "b": 100}
    assert mpi.broadcast(fg.ComponentArray(own), comm, root=1).to_tree() == {"a": 2, "b": 101}
    with pytest.raises(ValueError, match="from rank 0 on rank 0, but a broadcast from rank 1"):
        mpi.broadcast(own, comm, root=comm.rank)

    def loader(epoch):
        buffer = np.zeros(1)
        for buffer[0] in (1, 2, 3):
            yield buffer

    only_first = {} if comm.rank else {"callback": lambda run: True, "path": "run"}
    run = fg.fit(lambda p, s, b: p["a"] * b[0], own, optim.sgd(1.0), loader, epochs=2, comm=comm, **only_first)
    assert (run.params, run.stopped) == ({"a": -5, "b": 100}, "callback")


def other_epochs(comm):
    train(DATA, None, epochs=2 + comm.rank, comm=comm)


def other_rate(comm):
    def adjust(run):
        run.opt_state = optim.adjust(run.opt_state, learning_rate=comm.rank)

    train(DATA, None, epochs=2, comm=comm, callback=adjust)


def large_broadcast(comm):
    large = np.zeros(2**31 + 8, np.uint8) if comm.rank == 0 else None  # untouched pages take no memory
    if comm.rank == 0:
        large[-1] = 7
    found = from_root({"w": large}, comm)["w"]
    assert (found.size, found[-1], found[-2]) == (2**31 + 8, 7, 0)


def failing_in_fit(comm):
    sys.excepthook = sys.__excepthook__
    train(lambda epoch: [DATA] if comm.rank == 0 else 1 / 0, None, epochs=2, comm=comm)


def failing_by_hand(comm):
    mpi.sum(1 / (1 - comm.rank), comm)


def launch(function, folder):
    mpiexec = next(file.locate() for file in metadata.files("mpich") if file.name == "mpiexec")
    command = [mpiexec, "-n", "2", sys.executable, __file__, function.__name__]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "150"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


@pytest.mark.sampled
def test_uneven_shards_give_the_single_process_result(tmp_path):
    process = launch(training, tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("0/9") == 1  # one progress bar
    together = [rows([0, 1, 2, 8, 9, 10]), rows([3, 4, 5]), rows([6, 7])]
    expected = train(lambda epoch: together, DATA, epochs=4, progress=False)
    first, second = fg.load(tmp_path / "rank0"), fg.load(tmp_path / "rank1")
    assert first["params"].data.tobytes() == second["params"].data.tobytes()
    np.testing.assert_allclose(first["params"], expected.params, rtol=1e-12)
    np.testing.assert_allclose(second["state"]["x"], expected.state["x"], rtol=1e-12)
    for name in ("loss", "bias", "validation_loss", "validation_bias"):
        np.testing.assert_allclose(second["history"][name], expected.history[name], rtol=1e-12)


@pytest.mark.parametrize("function", [failing_in_fit, failing_by_hand])
def test_an_error_on_one_rank_ends_the_job(tmp_path, function):
    process = launch(function, tmp_path)
    assert process.returncode != 0 and "TIMEOUT" not in process.stdout + process.stderr
    assert "Rank 1 of 2 failed" in process.stderr and "ZeroDivisionError" in process.stderr


@pytest.mark.sampled
@pytest.mark.parametrize("function", [disagreeing, line_search, pytest.param(large_broadcast, marks=pytest.mark.slow)])
def test_on_two_ranks(tmp_path, function):
    process = launch(function, tmp_path)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("function", "name"), [(other_epochs, "epochs is 2"), (other_rate, "learning_rate is [0.0]")])
def test_fit_refuses_ranks_that_disagree(tmp_path, function, name):
    process = launch(function, tmp_path)
    assert process.returncode != 0 and f"the ranks disagree: {name} on rank 0" in process.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]](mpi.world())
