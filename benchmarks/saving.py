"""Times `save_checkpoint` from the default device into the page cache, and watches the host's memory.

    python -m benchmarks.saving [--gigabytes 4] [FORMAT...]

It saves random experts of Qwen3-30B-A3B's shapes, each under its own name and cut from its layer's stack, as a model's
are. Compiling is included. Host memory is the most that the resident set grows by. Linux only.
"""

import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from benchmarks.loading import parse_options, resident_bytes, start_device

FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "bf16": lambda w: w,
    "fp8": jc.quantize_fp8,
    "int4": functools.partial(jc.quantize_int4, group_size=32),
    "mxfp4": jc.quantize_fp4,
}
SHARD_BYTES = 10**9


class Experts(Mapping[str, Any]):
    """Gives each expert of a stack as `[n, k]`, under its name in each of `layers` layers."""

    def __init__(self, stack: Any, layers: int) -> None:
        self._stack = stack
        self._experts = {
            f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight": expert
            for layer in range(layers)
            for expert in range(stack.shape[0])
        }

    def __getitem__(self, name: str) -> Any:
        return self._stack[self._experts[name]].mT

    def __iter__(self) -> Iterator[str]:
        return iter(self._experts)

    def __len__(self) -> int:
        return len(self._experts)


def measure(stack: Any, gigabytes: float) -> str:
    layers = math.ceil(gigabytes * 1e9 / stack.nbytes)
    tensors = Experts(jax.block_until_ready(stack), layers)
    with tempfile.TemporaryDirectory() as folder:
        with resident_bytes() as resident:
            start = time.perf_counter()
            jc.save_checkpoint(folder, tensors, max_shard_bytes=SHARD_BYTES)
            seconds = time.perf_counter() - start
        *_, last = tensors
        pair = jc.load_checkpoint(folder)[last], tensors[last]
        np.testing.assert_array_equal(*(w.dequantize() if hasattr(w, "dequantize") else w for w in pair))
    saved = layers * stack.nbytes / 1e9
    return (
        f"{saved:.1f} GB in {len(tensors)} tensors, at {saved / seconds:.2f} GB/s. "
        f"Host memory {(max(resident) - resident[0]) / SHARD_BYTES:.2f} shards of 1 GB."
    )


def main() -> None:
    formats, gigabytes = parse_options(__doc__, FORMATS, 4)
    print(f"{start_device()}, JAX {jax.__version__}")
    floats = jax.random.normal(jax.random.key(0), (128, 2048, 768), jnp.bfloat16)
    for name in formats:
        print(f"{name}: {measure(FORMATS[name](floats), gigabytes)}", flush=True)


if __name__ == "__main__":
    main()
