"""Times float32 products, and FP4 ones against float16: `python -m benchmarks.dtypes`."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from benchmarks import models, timing

Case = tuple[str, Callable[..., Any], tuple[Any, ...], int]
"""A name, a function, its arguments, and how many calls it makes."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shape: tuple[int, ...], dtype: Any = jnp.float32, seed: int = 0) -> jax.Array:
    return (0.02 * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(dtype)


def float32_cases(model: models.Model) -> Iterator[Case]:
    def step(ids: Any, x: Any, w_in: Any, w_out: Any, gates: Any) -> Any:
        y, pull = jax.vjp(lambda *floats: jc.moe(*floats[:3], ids, floats[3]), x, w_in, w_out, gates)
        return y, pull(y)

    tokens, h, i, e, top_k, _ = model
    w_in, w_out = normal((e, h, 2 * i)), normal((e, i, h))
    for count in 16, tokens:
        ids = jnp.asarray(models.expert_ids(model._replace(tokens=count)))
        x, gates = normal((count, h)), normal((count, top_k))
        yield f"float32 layer, {count} tokens", jc.moe, (x, w_in, w_out, ids, gates), 1
    yield f"float32 step, {tokens} tokens", step, (ids, x, w_in, w_out, gates), 1
    sizes = jnp.asarray(np.full(e, model.rows // e, np.int32))
    yield "float32 grouped product", jc.grouped_matmul, (normal((model.rows, h)), w_in, sizes), 1


def fp4_cases(n: int, k: int, copies: int = 6) -> Iterator[Case]:
    """There are so many copies of a weight that L2 serves none."""
    for format in "mxfp4", "nvfp4":
        weights = [jc.quantize_fp4(normal((k, n), jnp.bfloat16, seed), format=format) for seed in range(copies)]
        for m in 64, 2048:
            arguments = normal((m, k), jnp.float16), weights
            yield (
                f"{format} against float16, {m}x{n}x{k}",
                lambda x, ws: [jc.matmul(x, w) for w in ws],
                arguments,
                copies,
            )


def microseconds(run: Callable[[], Any]) -> float:
    latest: dict[str, Any] = {}
    stream: Any = types.SimpleNamespace(
        enqueue=lambda: latest.update(result=run()), wait=lambda: jax.block_until_ready(latest)
    )
    return timing.wall_time(stream, timing.repeats_per_burst(stream, timing.BURST_SECONDS), 5, timing.BURST_SECONDS)


def main(tiny: bool = False) -> None:
    model = models.TINY_MODELS["tiny"] if tiny else models.MODELS["qwen3-30b-a3b"]._replace(tokens=4096)
    for cases in float32_cases(model), fp4_cases(32, 32, copies=1) if tiny else fp4_cases(12288, 4096):
        for name, function, arguments, calls in cases:
            print(
                f"{name}: {microseconds(functools.partial(jax.jit(function), *arguments)) / calls:.4g} us", flush=True
            )


if __name__ == "__main__":
    main()
