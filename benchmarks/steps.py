"""Times whole training steps by the wall clock.

    python -m benchmarks.steps [--tiny] [--output FILE] [PATTERN]

A step takes four microbatches through four scanned blocks under `jax.checkpoint`, and updates float32 master weights
with clipped AdamW. A block is an RMS norm, `jc.flax.linen.MoE` and a residual. A shard's model has that shard's experts
and rows, and no exchange. The gradients are summed in one of three ways:

    loop          jax.value_and_grad in a scan
    cast once     the same, with the experts cast to bfloat16 before the scan
    accumulated   jc.accumulate_gradients
"""

import argparse
import functools
import itertools
import json
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from tqdm import tqdm

import jax_cutlass as jc
from benchmarks.models import MODELS, TINY_MODELS, Model

LAYERS = MICROBATCHES = 4
STEP_MODELS = {
    "qwen3-30b-a3b": MODELS["qwen3-30b-a3b"],
    "qwen3-30b-a3b/8": MODELS["qwen3-30b-a3b"]._replace(experts=16),
    "deepseek-v3/32": MODELS["deepseek-v3/8"]._replace(experts=8),
}
PRECISIONS = {"bf16": None, "fp8": "fp8"}
WAYS = "loop", "cast once", "accumulated"
IS_EXPERT = {"norm": False, "layer": {"router": False, "gate": True, "up": True, "down": True}}
# The rate is so low that the routing, and with it the work, stays the same from step to step.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-7))


def layer_of(model: Model, quantize: str | None = None) -> Any:
    sizes = model.hidden, model.intermediate, model.experts, model.top_k
    return jc.flax.linen.MoE(*sizes, dtype=jnp.bfloat16, quantize=quantize)


def new_problem(model: Model) -> tuple[Any, jax.Array]:
    """Returns the parameters with the optimizer's state, and the microbatches."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 5))
    x = jax.random.normal(next(keys), (MICROBATCHES, model.tokens, model.hidden), jnp.bfloat16)
    shapes = jax.eval_shape(layer_of(model).init, jax.random.key(0), x[0])["params"]
    layers = jax.tree.map(lambda w: jax.random.normal(next(keys), (LAYERS, *w.shape)) / w.shape[-2] ** 0.5, shapes)
    params = {"norm": jnp.ones((LAYERS, model.hidden)), "layer": layers}
    return (params, OPTIMIZER.init(params)), x


def loss_of(layer: Any, params: Any, x: jax.Array) -> jax.Array:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(x: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        rows = x.astype(jnp.float32)
        rows *= lax.rsqrt(jnp.mean(rows**2, -1, keepdims=True) + 1e-6) * own["norm"][None]
        y, record = layer.apply({"params": own["layer"]}, rows.astype(x.dtype), return_aux=True)
        return x + y, record.balance_loss

    y, balance_losses = lax.scan(block, x, params)
    return jnp.mean(y.astype(jnp.float32) ** 2) + 0.01 * balance_losses.sum()


def summed_in_a_scan(loss: Callable[..., jax.Array], params: Any, x: jax.Array, *, casts: bool) -> tuple[Any, Any]:
    def cast(is_expert: bool, tree: Any) -> Any:
        return optax.tree.cast(tree, jnp.bfloat16) if is_expert and casts else tree

    weights = jax.tree.map(cast, IS_EXPERT, params)

    def add(sums: Any, microbatch: jax.Array) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights, microbatch)
        return optax.tree.add(sums, optax.tree.cast_like(gradients, sums)), value

    sums, values = lax.scan(add, optax.tree.zeros_like(params), x)
    return values, sums


def training_step(model: Model, precision: str, way: str) -> Any:
    loss = functools.partial(loss_of, layer_of(model, PRECISIONS[precision]))
    by_hand = functools.partial(summed_in_a_scan, loss, casts=way == "cast once")
    gradients_of = jc.accumulate_gradients(loss, IS_EXPERT) if way == "accumulated" else by_hand

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        params, moments = state
        values, gradients = gradients_of(params, x)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), values.mean(), optax.tree.norm(gradients)

    return step


def measure(model: Model, cases: list[tuple[str, str]], progress: Any) -> list[dict[str, Any]]:
    """Returns a record for each `(precision, way)`. Its time is the median of three runs of three steps."""
    state, x = jax.jit(new_problem, static_argnums=0)(model)
    lowered = [training_step(model, *case).lower(state, x) for case in cases]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda each: each.compile(), lowered))
    records = []
    for (precision, way), program in zip(cases, programs, strict=True):
        runs = []
        for _ in range(4):  # The first one warms up.
            start = time.perf_counter()
            for _ in range(3):
                state, loss, norm = program(state, x)
            norm.block_until_ready()
            runs.append((time.perf_counter() - start) / 3)
        figures = {"ms": 1e3 * statistics.median(runs[1:]), "loss": float(loss), "gradient_norm": float(norm)}
        figures["temporary_gib"] = program.memory_analysis().temp_size_in_bytes / 2**30
        records.append({"precision": precision, "way": way, **figures})
        progress.update()
    return records


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help='picks from "MODEL PRECISION WAY"')
    parser.add_argument("--tiny", action="store_true", help="toy shapes, for a machine with no GPU")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    options = parser.parse_args(argv)
    models = TINY_MODELS if options.tiny else STEP_MODELS
    cases = {
        name: [case for case in itertools.product(PRECISIONS, WAYS) if options.pattern.search(" ".join((name, *case)))]
        for name in models
    }
    if not any(cases.values()):
        parser.error(f"the pattern matches no step: the models are {', '.join(models)}")
    setting = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    with tqdm(total=sum(map(len, cases.values())), unit="case") as progress:
        records = [
            {"model": name, **record}
            for name, own in cases.items()
            if own
            for record in measure(models[name], own, progress)
        ]
    print(f"{setting['device']}, JAX {setting['jax']}\n")
    print("| Model | Precision | Way | ms | Temporaries, GiB | Loss | Gradient norm |")
    print("| --- | --- | --- |" + " ---: |" * 4)
    row = "| {model} | {precision} | {way} | {ms:.1f} | {temporary_gib:.1f} | {loss:.4f} | {gradient_norm:.4g} |"
    print("\n".join(row.format(**record) for record in records))
    if options.output:
        options.output.write_text(json.dumps(setting | {"steps": records}, indent=1) + "\n")


if __name__ == "__main__":
    main()
