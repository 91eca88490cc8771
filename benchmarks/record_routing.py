"""Records how Granite's trained router spreads real text over its experts, into results/granite-routing.csv.

Run it as `PYTHONPATH=examples python -m benchmarks.record_routing`. It downloads 2.7 GB, and needs no GPU.
"""

import inspect
import json.decoder
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import generate
import granite
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download

MODEL, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 256
TABLE = Path(__file__).parent / "results" / "granite-routing.csv"


def texts() -> list[str]:
    """Returns prose, legal text and code that every checkout has."""
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()
    prose = [topics[name] for name in ("exceptions", "import", "objects", "naming")] + [licence, licence[5000:]]
    return [" ".join(text.split()) for text in prose] + [inspect.getsource(m)[1000:] for m in (textwrap, json.decoder)]


@jax.jit
def run_block(block: granite.Block, x: jax.Array, cache: granite.LayerCache) -> tuple[jax.Array, jax.Array]:
    """Returns the block's result, and the router's logits."""
    layer, logits = block.moe, []

    def recorded(hidden: jax.Array) -> jax.Array:
        logits.append(hidden.astype(jnp.float32) @ layer.router.kernel[...].astype(jnp.float32))
        return layer(hidden)

    vars(block)["moe"] = recorded
    return block(x, cache, jnp.int32(0))[0], logits[0]


def main() -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    config, model = granite.read_config(folder), granite.load(folder)
    tokenizer = generate.read_tokenizer(folder)
    tokens = np.array([tokenizer.encode(text).ids[:TOKENS] for text in texts()])
    x = model.embedding_scale * model.embed.embedding[...][tokens].astype(jnp.float32)
    rows = []
    for block, cache in zip(model.blocks, model.empty_cache(*tokens.shape), strict=True):
        x, logits = run_block(block, x, cache)
        ids = np.asarray(jax.lax.top_k(logits, config.num_experts_per_tok)[1])
        rows += [np.bincount(text.ravel(), minlength=config.num_local_experts) for text in ids]
    header = (
        f"{MODEL}: the slots of each expert. A row for each of {len(tokens)} texts of {TOKENS} tokens, layer by layer."
    )
    np.savetxt(TABLE, rows, "%d", ",", header=header)


if __name__ == "__main__":
    main()
