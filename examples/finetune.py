"""Adapts Granite MoE to a text, and saves a folder that Transformers opens.

python examples/finetune.py book.txt tuned
python examples/generate.py --model tuned --perplexity book.txt

The experts are frozen in INT4 and gain adapters. As in reinforcement learning, a first pass records each token's
experts, and the training steps replay them.
"""

import argparse
import collections
import functools
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import decoder
import jax
import jax.numpy as jnp
import numpy as np
import optax
from generate import DEFAULT_MODEL, find_model, read_tokenizer
from transformer import DTYPE, norm, read_settings
from weights import Formats

import jax_cutlass as jc

Adapters = list[list[tuple[jax.Array, jax.Array]]]  # For each layer and weight, its a and b

DEFAULTS = {"steps": 100, "batch": 4, "window": 512, "rank": 16}

_BESIDE_THE_WEIGHTS = "*token*", "vocab.json", "merges.txt", "generation_config.json", "chat_template.*"


def expert_weights(layer: decoder.Layer) -> list[Any]:
    """Returns the gate, up and down projections, or two weights if the first two are joined."""
    w_in = layer.block["w_in"]
    return [*(w_in if isinstance(w_in, tuple) else [w_in]), layer.block["w_out"]]


def new_adapters(model: decoder.Decoder, rank: int) -> Adapters:
    """Each `b` starts at 0, so that the model starts as it was."""
    rng = np.random.default_rng(0)

    def new(experts: int, k: int, n: int) -> tuple[jax.Array, jax.Array]:
        return jnp.asarray(rng.normal(0, k**-0.5, (experts, k, rank)), jnp.float32), jnp.zeros((experts, rank, n))

    return [[new(*w.shape) for w in expert_weights(layer)] for layer in model.layers]


def adapted(layer: decoder.Layer, adapters: Any) -> list[jc.LowRank]:
    return [jc.LowRank(w, a, b) for w, (a, b) in zip(expert_weights(layer), adapters, strict=True)]


@jax.jit  # So that it is traced once.
def run_layer(config: decoder.Config, layer: decoder.Layer, adapters: Any, x: jax.Array, cache: Any, ids: Any) -> Any:
    x, _ = layer.attend(config, x, cache, jnp.int32(0))
    h, (*w_in, w_out) = norm(config, x, layer.block["norm"]), adapted(layer, adapters)
    gates, ids = layer.block["router"](h, expert_ids=ids)
    y = jc.moe(h, tuple(w_in) if len(w_in) == 2 else w_in[0], w_out, ids, gates)
    return x + config.residual_multiplier * y.astype(jnp.float32), ids


def forward(model: decoder.Decoder, adapters: Adapters, tokens: jax.Array, routing: Any = None) -> tuple[Any, Any]:
    """Returns the last hidden states, and the experts of each layer's tokens, which `routing` may give."""
    x, chosen = model.config.embedding_multiplier * model.embedding[tokens].astype(jnp.float32), []
    caches, routing = model.empty_cache(*tokens.shape), routing or [None] * len(adapters)
    for layer, own, cache, given in zip(model.layers, adapters, caches, routing, strict=True):
        x, ids = run_layer(model.config, layer, own, x, cache, given)
        chosen.append(ids)
    return norm(model.config, x, model.norm), chosen


@jax.jit
def record_routing(model: decoder.Decoder, adapters: Adapters, windows: jax.Array) -> list[jax.Array]:
    return forward(model, adapters, windows[:, :-1])[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def train_step(
    optimizer: Any, model: decoder.Decoder, adapters: Adapters, state: Any, windows: Any, routing: Any
) -> Any:
    def loss(adapters: Adapters) -> jax.Array:
        logits = model.logits(forward(model, adapters, windows[:, :-1], routing)[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(adapters)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(adapters, updates), state, value


def save(model: decoder.Decoder, adapters: Adapters, source: Path, folder: Path) -> None:
    """Writes the source's tensors, with the merged experts in place of its own."""
    checkpoint, experts = jc.load_checkpoint(source), {}
    for index, (layer, own) in enumerate(zip(model.layers, adapters, strict=True)):
        *w_in, w_out = (w.merge(DTYPE).mT for w in adapted(layer, own))
        name = f"model.layers.{index}.block_sparse_moe"
        experts |= {f"{name}.input_linear.weight": jnp.concatenate(w_in, 1), f"{name}.output_linear.weight": w_out}
    jc.save_checkpoint(folder, collections.ChainMap(experts, checkpoint), config=checkpoint.config)
    for file in {file for pattern in _BESIDE_THE_WEIGHTS for file in source.glob(pattern)}:
        shutil.copyfile(file, folder / file.name)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text to train on")
    parser.add_argument("folder", type=Path, help="a new folder for the result")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=2e-4, help="Adam's learning rate")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.window, options.rank) < 1:
        parser.error("--steps, --batch, --window and --rank must be at least 1")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)  # A bad folder should show before the training does.
        if any(options.folder.iterdir()):
            parser.error(f"{options.folder} must be a new or empty folder")
        source = find_model(options.model)
        read_settings(source, {"model_type": "granitemoe"})
        decoder.read_config(source)
        tokens = np.array(read_tokenizer(source).encode(options.text.read_text("utf-8-sig")).ids, np.int32)
    except (OSError, ValueError) as error:
        parser.error(" ".join(str(error).split()))
    if len(tokens) <= options.window:
        parser.error(f"the text has {len(tokens)} tokens, and needs more than --window, {options.window}")

    model, optimizer = decoder.load(source, Formats(experts="int4")), optax.adam(options.rate)
    adapters = new_adapters(model, options.rank)
    state = optimizer.init(adapters)
    every_window, rng = np.lib.stride_tricks.sliding_window_view(tokens, options.window + 1), np.random.default_rng(0)
    for step in range(options.steps):
        start, windows = time.perf_counter(), rng.choice(every_window, options.batch)
        routing = record_routing(model, adapters, windows)
        adapters, state, loss = train_step(optimizer, model, adapters, state, windows, routing)
        print(f"Step {step + 1}: loss {float(loss):.3f}, {time.perf_counter() - start:.2f} s", flush=True)
    save(model, adapters, source, options.folder)
    print(f'Saved. Open it with transformers.AutoModelForCausalLM.from_pretrained("{options.folder}").')


if __name__ == "__main__":
    main()
