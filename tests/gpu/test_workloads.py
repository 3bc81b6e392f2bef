"""The models and simulations of the benchmarks, at sizes that take the same paths as the large ones."""

import numpy as np
import pytest

import flatgrad as fg
from benchmarks.workloads import lorenz, models, programs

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
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*the host")
@pytest.mark.parametrize("name", SIZES)
def test_it_gives_the_result_of_the_cpu_in_two_launches_and_one_read(cupy, name):
    if name == "lorenz":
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
