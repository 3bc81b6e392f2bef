"""Each test starts this file under mpiexec, which then runs one of the functions below on both ranks."""

import os
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import mpi, optim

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


if __name__ == "__main__":
    globals()[sys.argv[1]](mpi.world())
