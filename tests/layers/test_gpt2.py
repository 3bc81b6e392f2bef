"""The model of examples/finetune_gpt2.py, on a tiny random checkpoint, beside PyTorch's transformer layers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg

torch = pytest.importorskip("torch", reason="make test-oracles installs it")
F = torch.nn.functional
pytestmark = pytest.mark.oracle

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"))
VOCABULARY, POSITIONS, WIDTH, HEADS, DEPTH = 11, 7, 8, 2, 2

# A block's arrays: the checkpoint's name, PyTorch's name without "weight" or "bias", and the weight's shape.
BLOCK = [
    ("ln_1", "norm1.", (WIDTH,)),
    ("attn.c_attn", "self_attn.in_proj_", (WIDTH, 3 * WIDTH)),
    ("attn.c_proj", "self_attn.out_proj.", (WIDTH, WIDTH)),
    ("ln_2", "norm2.", (WIDTH,)),
    ("mlp.c_fc", "linear1.", (WIDTH, 4 * WIDTH)),
    ("mlp.c_proj", "linear2.", (4 * WIDTH, WIDTH)),
]


def random_checkpoint():
    weights = {f"h.{i}.{name}": shape for i in range(DEPTH) for name, _, shape in BLOCK} | {"ln_f": (WIDTH,)}
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {f"transformer.{k}": torch.tensor(rng.normal(0, 0.5, s), requires_grad=True) for k, s in shapes.items()}


def torch_logits(checkpoint, tokens):
    own = {name.removeprefix("transformer."): tensor for name, tensor in checkpoint.items()}
    block = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, 4 * WIDTH, 0.0, lambda x: F.gelu(x, approximate="tanh"), batch_first=True, norm_first=True
    )
    length = tokens.shape[1]
    x, future = own["wte.weight"][tokens] + own["wpe.weight"][:length], torch.ones(length, length).triu(1).bool()
    for i in range(DEPTH):
        arrays = {to + key: own[f"h.{i}.{name}.{key}"].t() for name, to, _ in BLOCK for key in ("weight", "bias")}
        x = torch.func.functional_call(block, arrays, (x, future))
    return F.layer_norm(x, (WIDTH,), own["ln_f.weight"], own["ln_f.bias"]) @ own["wte.weight"].T


def test_logits_and_gradient(tmp_path):
    from safetensors.torch import save_file

    checkpoint, tokens = random_checkpoint(), np.array([[3, 10, 3, 0, 7, 1], [5, 5, 2, 9, 4, 8]])
    save_file(checkpoint, tmp_path / "model.safetensors")
    logits = torch_logits(checkpoint, torch.tensor(tokens[:, :-1]))
    F.cross_entropy(logits.mT, torch.tensor(tokens[:, 1:])).backward()
    grads = EXAMPLE["from_checkpoint"]({name: tensor.grad.numpy() for name, tensor in checkpoint.items()}, DEPTH)

    model = EXAMPLE["GPT2"](VOCABULARY, POSITIONS, WIDTH, HEADS, DEPTH)
    params = fg.ComponentArray(EXAMPLE["from_checkpoint"](fg.load(tmp_path / "model.safetensors"), DEPTH))

    def loss(params, tokens):
        found, _ = model(tokens[:, :-1], params, {})
        return fg.losses.cross_entropy(found, tokens[:, 1:]), found

    run = fg.grad(loss, has_aux=True)
    for transformed in (run, fg.jit(run)):
        assert_same(transformed(params, tokens), (fg.ComponentArray(grads), logits.detach().numpy()))
