"""One GPU's memory and traffic in DeepSeek-V3's layer, forward and backward, from XLA's GPU compiler.

Run as a script, it prints the tables of docs/performance.md.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import gpu_compiler
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._rules.sharding.links import Traffic

TOKENS, H, I, E, TOP_K = 4096, 7168, 2048, 256, 8  # noqa: E741
_ITEM_BYTES = {"bf16": 2, "f32": 4, "s32": 4, "u8": 1}


class Costs(NamedTuple):
    temporary_bytes: int
    sent_bytes: int
    """Outside any loop, so with even routing."""
    own_bytes: int
    """The rows of the GPU's slots that other GPUs' experts take, out and back in both passes."""
    text: str
    further_bytes: int
    """What a further round sends when the fullest pair has at most an eighth of a buffer left."""


def costs(shards, exchange, **options):
    """Call it in `gpu_compiler.compiler_process`."""
    split = NamedSharding(Mesh(gpu_compiler.h100s(shards), ("expert",)), P("expert"))

    @jax.shard_map(mesh=split.mesh, in_specs=split.spec, out_specs=split.spec)
    def step(x, w_in, w_out, gates, ids, dy):
        def layer(x, w_in, w_out, gates):
            return jc.moe(x, w_in, w_out, ids, gates, axis_name="expert", exchange=exchange, **options)

        y, pull = jax.vjp(layer, x, w_in, w_out, gates)
        return y, pull(dy)

    rows, slots = ((shards * TOKENS, H), jnp.bfloat16), (shards * TOKENS, TOP_K)
    weights = ((E, H, 2 * I), jnp.bfloat16), ((E, I, H), jnp.bfloat16)
    arguments = rows, *weights, (slots, jnp.float32), (slots, jnp.int32), rows
    compiled = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*each, sharding=split) for each in arguments)).compile()
    text, own_bytes = compiled.as_text(), 4 * TOKENS * TOP_K * H * 2 * (shards - 1) // shards
    first = sent_bytes(text, shards, lambda line: "/while/" not in line)
    further = sent_bytes(text, shards, lambda line: "/while/" in line and not re.search("branch_[1-9]", line))
    return Costs(compiled.memory_analysis().temp_size_in_bytes, first, own_bytes, text, further)


def fsdp_text(dtype, quantize, kind="Explicit"):
    """Compiles the gradient of a scan of Qwen3-30B-A3B's layers, with FSDP along `h` over eight GPUs."""
    mesh, (layers, e, h, i) = (
        Mesh(gpu_compiler.h100s(8), ("data",), axis_types=(AxisType[kind],)),
        (4, 128, 2048, 768),
    )

    def loss(weights, x, ids, gates):
        @jax.checkpoint
        def layer(x, own):
            return x + jc.moe(x, own[:2], own[2], ids, gates, quantize=quantize, implementation="cutlass"), None

        return jax.lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    w_in, w_out = (
        array((layers, e, h, i), dtype, None, None, "data"),
        array((layers, e, i, h), dtype, *[None] * 3, "data"),
    )
    tokens = (array((8 * TOKENS, n), own, "data") for n, own in ((h, jnp.bfloat16), (8, jnp.int32), (8, jnp.float32)))
    return jax.jit(jax.grad(loss)).lower((w_in, w_in, w_out), *tokens).compile().as_text()


def sent_bytes(text, shards, counts):
    """Each GPU sends all the parts but its own, of a collective's whole array. `counts` picks them by their text."""
    whole = 0
    for results, kind, start, line in re.findall(r"= (.*) (all-to-all|all-gather|reduce-scatter)(-start)?\((.*)", text):
        if counts(results + line):
            arrays = re.findall(r"(\w+)\[([\d,]+)\]", results)
            if start:  # An asynchronous one lists its operands first.
                arrays = arrays[len(arrays) // 2 :]
            size = sum(_ITEM_BYTES[dtype] * math.prod(map(int, shape.split(","))) for dtype, shape in arrays)
            whole += size * shards if kind == "reduce-scatter" else size
    return whole * (shards - 1) // shards


def print_model():
    """Prints Granite's recorded routing, and the times that the default compares for DeepSeek-V3's layer."""
    counts = np.loadtxt(Path(__file__).parents[2] / "benchmarks/results/granite-routing.csv", delimiter=",")
    print("| Shards | Granite's fullest pair | Its fullest shard | Fullest pair | all_gather | all_to_all |")
    for shards in (8, 16, 32, 64):
        recorded = ["", ""]
        if shards <= 32:
            loads = counts.reshape(-1, 8, shards, 32 // shards).mean(-1) / counts.mean()
            recorded = [f"{np.median(a):.2f} ({a.max():.2f})" for a in (loads.max((1, 2)), loads.mean(1).max(1))]
        sizes = {"tokens": TOKENS, "top_k": TOP_K, "row_bytes": 4 * H, "held": E // shards, "peers_on_host": 8}
        traffic, share = Traffic(**sizes, expert_shards=shards, peers=shards), TOKENS * TOP_K // shards
        times = (
            f"{1e3 * t:.1f} ms" for t in (traffic.all_gather_seconds(), traffic.all_to_all_seconds(share * 5 // 4))
        )
        print("", shards, *recorded, f"{traffic.fullest_pair() / share:.2f}", *times, "", sep=" | ")


if __name__ == "__main__":
    print_model()
    print("| Exchange | Shards | Temporaries | Sent | Over its own slots | A short further round |")
    with gpu_compiler.compiler_process() as process:
        for exchange in ("all_to_all", "all_gather"):
            for shards in (8, 32, 64):
                temporary, sent, own, _, further = process.submit(costs, shards, exchange).result()
                figures = (
                    f"{temporary / 2**30:.1f} GiB | {sent / 1e9:.2f} GB | {sent / own:.2f}x | {further / sent:.3f}x"
                )
                print(f"| {exchange} | {shards} | {figures} |")
