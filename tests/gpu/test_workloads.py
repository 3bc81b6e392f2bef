"""The models and simulations of the benchmarks, at sizes that take the same paths as the large ones."""

import numpy as np
import pytest

import flatgrad as fg
from benchmarks.rows import GPU_PROGRAMS, PROGRAMS
from benchmarks.workloads import lorenz, models, plain, programs

SIZES = {
    "reduce": [300_000],
    "softmax_rows": [90],
    "mlp_mid": [64, 80],
    "transformer": [2, 48, 64, 4],
    "convnet": [2, 8],
    "recurrent": [5, 70, 64],
    "wave": [70],
    "heat_slices": [70],
    "spectral": [70],
    "pairs": [90],
    "gaussian_process": [200],
    "embedding": [100, 300],
    "node_batch": [160, 32],
    "node_members": [40],
    "paths": [5000],
    "lorenz": [300],
    "lorenz_many": [2000],
}
PLAIN_SIZES = {
    "rays": {"size": 12},
    "det_lu": {"n": 70},
    "dtw": {"n": 70},
    "hmm": {"steps": 100},
    "ba": {"n": 300},
    "runoff": {"days": 400},
    "md": {"side": 5},
    "fdtd": {"steps": 14},
    "lbm": {"n": 8},
    "resnet": {"batch": 2, "c": 4},
    "gnn": {"nodes": 100},
    "gpt": {"depth": 1, "tokens": 16},
    "mortgages": {"loans": 70},
    "garch": {"n": 200},
    "eikonal": {"n": 20},
    "levinson": {"n": 80},
    "plasma": {"n": 300},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*the host")
@pytest.mark.parametrize("name", SIZES)
def test_it_gives_the_result_of_the_cpu_in_two_launches_and_one_read(cupy, name):
    if name.startswith("lorenz"):
        loss, *args = lorenz.flatgrad_program(*SIZES[name])
    else:
        loss, *args = getattr(programs, name)(models.flatgrad_library(), *SIZES[name])
    both, moved, counts = fg.jit(fg.value_and_grad(loss)), fg.to_gpu(args), getattr(cupy, "counts", None)
    for a, b in zip(*map(fg.tree.leaves, (fg.to_cpu(both(*moved)), both(*args))), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())
    if counts is not None:
        for _ in range(4):
            counts.clear()
            both(*moved)
        assert counts["launches"] + counts["replays"] <= 2 and counts["reads"] <= 1 and counts["replays"] == 1
        assert set(counts) <= {"launches", "replays", "reads"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:(?!psi).*the host")  # garch takes the digamma of one number
@pytest.mark.parametrize("row", [row for row in PROGRAMS if row.name != "topopt"], ids=lambda row: row.name)
def test_a_plain_program_gives_the_result_of_the_cpu(cupy, row):
    """All but the one with a sparse solve."""
    found, expected = (plain.with_flatgrad(row.name, gpu=gpu, **PLAIN_SIZES[row.name])() for gpu in (True, False))
    assert isinstance(found[-1], cupy.ndarray)
    for a, b in zip(fg.to_cpu(found), expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=(1e-9 if b.dtype == float else row.rtol) * np.abs(b).max())


@pytest.mark.cuda
@pytest.mark.parametrize("row", GPU_PROGRAMS, ids=lambda row: row.name)
def test_a_plain_program_is_on_the_grid(row):
    """With a thread for each pixel, each observation, and each pair of atoms."""
    from benchmarks.counting import compiled_row, threads_of_heaviest

    assert threads_of_heaviest(compiled_row(row)) >= {"rays": 128 * 128, "ba": 30_000, "md": 40_000}[row.name]
