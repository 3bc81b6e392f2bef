"""Layers, fit and saving with everything on the GPU."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, optim

rng = np.random.default_rng(0)
IMAGES, TOKENS = rng.normal(size=(5, 6, 6, 2)), rng.integers(7, size=(3, 4))
MODELS = {
    "images": (
        layers.Chain(
            layers.Conv(2, 4, (3, 3), padding=1),
            layers.BatchNorm(4),
            layers.gelu,
            layers.MaxPool((2, 2)),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(36, 3),
        ),
        IMAGES,
    ),
    "resized": (
        layers.Chain(
            layers.Upsample(size=(4, 3)),
            layers.WeightNorm(layers.Conv(2, 2, (3, 3), padding="circular")),
            layers.Upsample(2, "linear"),
            layers.GlobalMeanPool(),
            layers.SpectralNorm(layers.Dense(2, 3)),
        ),
        IMAGES,
    ),
    "tokens": (
        layers.Chain(
            layers.Embedding(7, 4),
            layers.MultiHeadAttention(4, 2, causal=True),
            layers.LayerNorm(4),
            layers.Recurrence(layers.LSTMCell(4, 3)),
        ),
        TOKENS,
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_a_model_plain_and_its_gradient_compiled(cupy, name):
    model, x = MODELS[name]
    params, state = model.init(0, np.float64)
    args = (x, fg.ComponentArray(params), state)
    assert_same(fg.to_cpu(model(*fg.to_gpu(args))), model(*args))
    gradient = fg.grad(lambda *a: np.sum(model(*a)[0] ** 2), 1)
    assert_same(fg.to_cpu(fg.jit(gradient)(*fg.to_gpu(args))), gradient(*args))


def test_fit_and_resume(cupy, tmp_path):
    def run(params, data, **options):
        def loss(params, state, batch):
            return fg.losses.mse(batch[0] @ params.w, batch[1])

        def halve(run):
            run.opt_state = optim.adjust(run.opt_state, learning_rate=0.05)

        return fg.fit(loss, params, optim.adam(0.1), fg.batches(data, 4), callback=halve, progress=False, **options)

    args = fg.ComponentArray(w=np.ones(3)), (rng.normal(size=(8, 3)), rng.normal(size=8))
    run(*fg.to_gpu(args), epochs=2, path=tmp_path / "run")
    found = run(*fg.to_gpu(args), epochs=4, path=tmp_path / "run", resume=True)
    assert isinstance(found.params.data, cupy.ndarray)
    assert_same(fg.to_cpu(found.params), run(*args, epochs=4).params)


@pytest.mark.cuda
def test_an_example_takes_the_gpu_flag(simulated, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["complex_gradient.py", "--gpu"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "complex_gradient.py"), run_name="__main__")
    assert "[2.+4.j" in capsys.readouterr().out and simulated.counts["launches"]


def test_the_example_of_the_manual(cupy, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
    (tmp_path / "example.py").write_text(page.split("```py\n")[1].split("```")[0])
    assert isinstance(runpy.run_path(str(tmp_path / "example.py"))["w"], cupy.ndarray)
