"""Load the published distilgpt2 (Hugging Face, Apache 2.0) into flatgrad layers, and fine-tune it on two sentences.

Needs huggingface_hub and tokenizers. The first run downloads 350 MB, and training takes 2.4 GB of memory.
"""

import json
from pathlib import Path

import numpy as np

import flatgrad as fg
from flatgrad import layers, losses, optim

NAME = "distilbert/distilgpt2"
PROMPT = "The gradient of a flat vector is"
TEXT = f"{PROMPT} another flat vector. It has the same names, so one pass over memory updates every weight."


class GPT2(layers.Layer):
    """From tokens (batch, time) to the logits of each next token (batch, time, vocab_size)."""

    def __init__(self, vocab_size, n_positions, n_embd, n_head, n_layer):
        attend = layers.Chain(norm=layers.LayerNorm(n_embd), mix=layers.MultiHeadAttention(n_embd, n_head, causal=True))
        think = layers.Chain(
            norm=layers.LayerNorm(n_embd),
            up=layers.Dense(n_embd, 4 * n_embd, layers.gelu),
            down=layers.Dense(4 * n_embd, n_embd),
        )
        block = layers.Chain(attention=layers.SkipConnection(attend), mlp=layers.SkipConnection(think))
        self.tokens = layers.Embedding(vocab_size, n_embd)
        self.positions = layers.Embedding(n_positions, n_embd)
        self.blocks = layers.Chain(*[block] * n_layer, norm=layers.LayerNorm(n_embd))

    def forward(self, tokens, params, state):
        x, state = self.apply("tokens", tokens, params, state)
        where, state = self.apply("positions", np.arange(x.shape[1]), params, state)
        x, state = self.apply("blocks", x + where, params, state)
        return x @ params["tokens"]["weight"].T, state  # the output layer is the embedding again


def from_checkpoint(tensors, n_layer):
    """The parameters of GPT2 from the checkpoint's arrays, whose matrices are (in, out) already."""

    def pair(name):
        return {key: tensors[f"transformer.{name}.{key}"] for key in ("weight", "bias")}

    def block(h):
        weights, biases = (np.split(array, 3, axis=-1) for array in pair(f"{h}.attn.c_attn").values())
        mix = {name: {"weight": weights[i], "bias": biases[i]} for i, name in enumerate(["query", "key", "value"])}
        attend = {"norm": pair(f"{h}.ln_1"), "mix": {**mix, "output": pair(f"{h}.attn.c_proj")}}
        think = {"norm": pair(f"{h}.ln_2"), "up": pair(f"{h}.mlp.c_fc"), "down": pair(f"{h}.mlp.c_proj")}
        return {"attention": {"layer": attend}, "mlp": {"layer": think}}

    return {
        "tokens": {"weight": tensors["transformer.wte.weight"]},
        "positions": {"weight": tensors["transformer.wpe.weight"]},
        "blocks": {**{f"layer_{i + 1}": block(f"h.{i}") for i in range(n_layer)}, "norm": pair("ln_f")},
    }


def pretrained():
    """The model, its published parameters, and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
    model = GPT2(*(config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")))
    params = from_checkpoint(fg.load(hf_hub_download(NAME, "model.safetensors")), config["n_layer"])
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    return model, fg.ComponentArray(params), tokenizer


def complete(model, params, tokenizer, count=12):
    tokens = tokenizer.encode(PROMPT).ids
    for _ in range(count):
        tokens.append(int(model([tokens], params, {})[0][0, -1].argmax()))
    return tokenizer.decode(tokens)


def main():
    model, params, tokenizer = pretrained()
    print(f"{layers.parameter_count(model):,} parameters\nbefore: {complete(model, params, tokenizer)!r}")
    opt = optim.adamw(1e-4)

    def loss(params, tokens):
        logits, _ = model(tokens[:, :-1], params, {})
        return losses.cross_entropy(logits, tokens[:, 1:])

    def step(params, opt_state, tokens):
        value, grads = fg.value_and_grad(loss)(params, tokens)
        updates, opt_state = opt.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, value

    step = fg.jit(step, donate_argnums=(0, 1))
    opt_state, tokens = opt.init(params), np.array([tokenizer.encode(TEXT).ids])
    for i in range(6):
        params, opt_state, value = step(params, opt_state, tokens)
        print(f"step {i + 1}: loss {value:.3f}")
    print(f"after: {complete(model, params, tokenizer)!r}")


if __name__ == "__main__":
    main()
