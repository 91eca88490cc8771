"""Says what jax_cutlass finds on this machine, then checks and times a routed product beside lax.ragged_dot."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from jax_cutlass._core import extension

TOLERANCE = 0.02  # a few roundings to bfloat16
SAMPLES = 64  # tokens, and columns of the weights' gradient, that are checked on the host


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    k: int
    n: int


GPU_SIZES = Sizes(tokens=8192, top_k=2, experts=8, k=2048, n=4096)
SMALL_SIZES = Sizes(tokens=1024, top_k=2, experts=8, k=256, n=256)


class Problem(NamedTuple):
    x: Any  # [tokens, k]
    w: Any  # [experts, k, n]
    gates: Any  # [tokens, top_k]
    expert_ids: Any  # [tokens, top_k]
    dy: Any  # [tokens, n]


@functools.partial(jax.jit, static_argnums=0)
def _make_problem(sizes: Sizes) -> Problem:
    keys = jax.random.split(jax.random.key(0), 4)
    scores, expert_ids = jax.lax.top_k(jax.random.normal(keys[0], (sizes.tokens, sizes.experts)), sizes.top_k)
    shapes = (sizes.tokens, sizes.k), (sizes.experts, sizes.k, sizes.n), (sizes.tokens, sizes.n)
    x, w, dy = (jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys[1:], shapes, strict=True))
    return Problem(x, w, jax.nn.softmax(scores), expert_ids, dy)


def _with_jax_cutlass(p: Problem) -> jax.Array:
    order, tokens, sizes = jc.route(p.expert_ids, len(p.w))
    scale = p.gates.ravel()[order]
    return jc.grouped_matmul(p.x, p.w, sizes, gather=tokens, row_scale=scale, scatter=tokens, num_rows=len(p.x))


def _with_ragged_dot(p: Problem) -> jax.Array:
    order = jnp.argsort(p.expert_ids.ravel())
    sizes = jnp.bincount(p.expert_ids.ravel(), length=len(p.w))
    rows = jax.lax.ragged_dot(p.x[order // p.gates.shape[1]], p.w, sizes)
    by_token = rows[jnp.argsort(order)].reshape(*p.gates.shape, -1)
    return (by_token.astype(jnp.float32) * p.gates[..., None]).sum(1).astype(p.x.dtype)


def _forward_and_backward(product: Callable[[Problem], jax.Array], p: Problem) -> dict[str, jax.Array]:
    y, pull_back = jax.vjp(lambda x, w, gates: product(p._replace(x=x, w=w, gates=gates)), p.x, p.w, p.gates)
    return dict(zip(("y", "dx", "dw", "dgates"), (y, *pull_back(p.dy)), strict=True))


def _errors(problem: Problem, results: dict[str, jax.Array]) -> dict[str, float]:
    """The worst relative error among the sampled rows of each result, against float64 NumPy."""
    p, actual = jax.device_get((problem, results))
    x, gates, dy = (array.astype(np.float64) for array in (p.x, p.gates, p.dy))
    tokens, columns = (np.linspace(0, size - 1, SAMPLES).astype(int) for size in dy.shape)
    y, dx, dgates, dw = np.zeros_like(dy[tokens]), np.zeros_like(x[tokens]), np.zeros_like(gates[tokens]), []
    for expert, w in enumerate(w.astype(np.float64) for w in p.w):
        chosen = p.expert_ids == expert
        gate = (gates * chosen).sum(1, keepdims=True)
        product = x[tokens] @ w
        y += gate[tokens] * product
        dx += gate[tokens] * dy[tokens] @ w.T
        dgates += chosen[tokens] * (product * dy[tokens]).sum(1, keepdims=True)
        dw.append(x.T @ (gate * dy[:, columns]))

    def worst(actual: np.ndarray, expected: np.ndarray) -> float:
        error = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
        return float(np.max(error / np.linalg.norm(expected, axis=-1)))

    return {
        "y": worst(actual["y"][tokens], y),
        "dx": worst(actual["dx"][tokens], dx),
        "dw": worst(actual["dw"][..., columns], np.stack(dw)),
        "dgates": worst(actual["dgates"][tokens].T, dgates.T),
    }


def _seconds(function: Callable[[Problem], Any], problem: Problem) -> float:
    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(problem)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    burst(1)  # compiles
    calls = max(1, round(0.02 / burst(1)))
    return statistics.median(burst(calls) for _ in range(5))


def _describe_machine() -> None:
    device, built = jax.devices()[0], extension.build_info()
    print(f"jax_cutlass {jc.__version__}, JAX {jax.__version__}")
    print(f"Device:     {device.device_kind}")
    if built:
        print(f"Extension:  CUDA {built['cuda']}, CUTLASS {built['cutlass']}, for {built['architectures']}")
    else:
        print(f"Extension:  none; {extension.register()}")
    reason = extension.unavailable_reason()
    print(f"Running on: {f'the portable path, because {reason}' if reason else 'the CUTLASS kernels'}")


def main() -> int:
    argparse.ArgumentParser(prog="python -m jax_cutlass", description=__doc__).parse_args()
    _describe_machine()
    sizes = SMALL_SIZES if extension.unavailable_reason() else GPU_SIZES
    problem = _make_problem(sizes)
    print(
        f"\n{sizes.tokens} tokens, each through {sizes.top_k} of {sizes.experts} bfloat16 {sizes.k}x{sizes.n} experts"
    )

    ours, theirs = (jax.jit(functools.partial(_forward_and_backward, f)) for f in (_with_jax_cutlass, _with_ragged_dot))
    errors = _errors(problem, ours(problem))
    correct = all(error <= TOLERANCE for error in errors.values())
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"Relative error against float64: {figures}: {'correct' if correct else 'WRONG'}", flush=True)
    if not correct:
        return 1

    flops = 2 * sizes.tokens * sizes.top_k * sizes.k * sizes.n
    unit, prefix = (1e9, "G") if sizes is SMALL_SIZES else (1e12, "T")
    print(f"\n{'Routing included':22}{'jax_cutlass':>27}{'lax.ragged_dot':>27}{'speed-up':>10}")
    for name, work, functions in (
        ("forward", flops, (jax.jit(_with_jax_cutlass), jax.jit(_with_ragged_dot))),
        ("forward and backward", 3 * flops, (ours, theirs)),
    ):
        times = [_seconds(function, problem) for function in functions]
        cells = "".join(
            f"{f'{seconds * 1e3:.2f} ms, {work / seconds / unit:.0f} {prefix}FLOP/s':>27}" for seconds in times
        )
        print(f"{name:22}{cells}{times[1] / times[0]:9.1f}x", flush=True)
    return 0
