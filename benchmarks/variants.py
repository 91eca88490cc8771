"""Times every compiled variant of the small-M kernel on a shape, under each partition, beside the one that is chosen.

A shape is MxNxK, or MxNxKxG for M rows dealt unevenly to G groups. Times are the kernels' own, with a cold L2.
"""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cutlass as jc
from benchmarks import fit_costs, models
from benchmarks.backends.jax import JaxArrays, Stream
from benchmarks.case import COLD_BYTES, MAX_COPIES
from benchmarks.checks import row_error
from jax_cutlass._core.extension import unavailable_reason
from jax_cutlass._cuda import multiply
from jax_cutlass._cuda.plans import streamer, wgmma_streamer
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import STREAMER, WGMMA
from jax_cutlass._formats.recipes import RECIPES, W4A8, W4A16, W8A8, WIDENED_W4A8
from jax_cutlass._product import Product, ProductOperands

REPEATS = 4
TOLERANCE = 0.01
_FORMATS = {format.name: format for format in W4A16.weights}

Operands = dict[str, Any]


def _shape(text: str) -> Sizes:
    numbers = [int(part) if part.isdecimal() else 0 for part in text.split("x")]
    if len(numbers) not in (3, 4) or not all(numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK or MxNxKxG with positive sizes")
    m, n, k, *groups = numbers
    return Sizes(m, k, n, *groups, *groups)


def _operand_sets(sizes: Sizes) -> list[Operands]:
    m, k, n, g = sizes[:4]
    rng = np.random.default_rng(0)
    shared = {"x": jnp.asarray((rng.standard_normal((m, k)) / math.sqrt(k)).astype(jnp.bfloat16))}
    if sizes.num_sizes:
        shared["group_sizes"] = jnp.asarray(models.group_sizes(models.Model(m, k, n, g, top_k=1)))
    if sizes.recipe == W8A8:
        shared["x"] = jc.quantize_fp8(shared["x"], block=(1, 128))
    first = _weight(0, sizes)
    copies = min(MAX_COPIES, COLD_BYTES // first.nbytes + 1)
    return [shared | {"w": _weight(seed, sizes)} for seed in range(copies)]


_QUANTIZERS: dict[str, Callable[..., Any]] = {
    "block fp8": jc.quantize_fp8,
    "compressed": jc.compress,
    "int4": jc.quantize_int4,
    **{name: functools.partial(jc.quantize_fp4, format=name) for name in ("mxfp4", "nvfp4")},
}


def _weight(seed: int, sizes: Sizes) -> Any:
    w = jax.random.normal(jax.random.key(seed), (sizes.groups, sizes.k, sizes.n), jnp.bfloat16)
    # W4A8 streams rounded weights at every size, and exact ones only at some.
    options = {"group_size": 32} if _option(sizes) and sizes.w.name == "int4" else {}
    w = _QUANTIZERS[sizes.w.name](w, **options) if sizes.is_quantized else w
    return w.mT if sizes.transpose_w else w


def _option(sizes: Sizes) -> Any:
    return "fp8" if sizes.recipe in (W4A8, WIDENED_W4A8) else None


def _checked_stream(plan: StreamerPlan, sizes: Sizes, sets: list[Operands], expected: Array) -> Stream:
    def calls(sets: list[Operands], _: object) -> list[Array]:
        product = Product(out_dtype=jnp.dtype(jnp.bfloat16), transpose_w=sizes.transpose_w, quantize=_option(sizes))
        return [multiply(product, ProductOperands(**{"group_sizes": None} | each), plan) for each in sets]

    stream = Stream(jax.jit(calls).lower(sets, [None]).compile(), sets, [None])
    stream.enqueue()
    if not (error := _error(stream.outputs[0], expected)) <= TOLERANCE:
        raise SystemExit(f"{plan} is wrong: a row's relative error is {error:.3g}")
    return stream


_error: Callable[[Array, Array], Array] = jax.jit(functools.partial(row_error, JaxArrays()))


def time_plans(sizes: Sizes, plans: list[StreamerPlan]) -> dict[StreamerPlan, float]:
    """Each plan's median microseconds, once its result has been checked."""
    sets = _operand_sets(sizes)
    first = {"group_sizes": jnp.array([sizes.m])} | sets[0]
    options = {"transpose_w": sizes.transpose_w, "out_dtype": jnp.float32, "implementation": "xla"}
    floats = {name: array.dequantize() if hasattr(array, "dequantize") else array for name, array in first.items()}
    floats |= {name: floats[name].astype(jnp.float32) for name in "xw"}
    expected = jc.grouped_matmul(**(first if _option(sizes) else floats), **options, quantize=_option(sizes))
    with ThreadPoolExecutor(8) as compilers:
        streams = list(compilers.map(lambda plan: _checked_stream(plan, sizes, sets, expected), plans))

    def run() -> None:
        for stream, _ in itertools.product(streams, range(REPEATS)):
            stream.enqueue()
            stream.wait()

    launches, calls = streams[0].profile(run), REPEATS * len(sets)
    launches = [(name, microseconds) for name, microseconds in launches if "round_rows" not in name]
    if len(launches) != calls * sum(plan.launches for plan in plans):
        raise SystemExit("the profiler lost some launches, so the rest cannot be told apart: run this again")
    times = (microseconds for _, microseconds in launches)
    return {
        plan: statistics.median(sum(itertools.islice(times, plan.launches)) for _ in range(calls)) for plan in plans
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.variants", description=__doc__)
    parser.add_argument("shapes", nargs="+", type=_shape, metavar="SHAPE")
    parser.add_argument("--recipe", choices=sorted({row.recipe for row in (*STREAMER, *WGMMA)}), default="w16a16")
    parser.add_argument("--format", choices=_FORMATS, help="of the weights, if it is not the recipe's first")
    parser.add_argument("--transpose-w", action="store_true", help="store 16-bit weights as [n, k]")
    parser.add_argument("--all", action="store_true", help="print every plan, not just the best and the chosen")
    parser.add_argument("--save", action="store_true", help="add the wgmma plans to those that the costs are fitted to")
    args = parser.parse_args()
    if reason := unavailable_reason():
        parser.error(reason)

    gpu = this_gpu()
    for sizes in args.shapes:
        sizes = sizes._replace(transpose_w=args.transpose_w).under(RECIPES[args.recipe], _FORMATS.get(args.format))
        plans: list[StreamerPlan] = [*streamer.all_plans(sizes, gpu)]
        has_wgmma = wgmma_streamer.takes(sizes, gpu)
        plans += wgmma_streamer.all_plans(sizes, gpu) if has_wgmma else []
        chosen = wgmma_streamer.plan(sizes, gpu) if has_wgmma else streamer.plan(sizes, gpu)
        times = time_plans(sizes, plans)
        card = jax.devices()[0].device_kind
        if args.save:
            fit_costs.save(card, sizes, {plan: time for plan, time in times.items() if plan.attributes["wgmma"]})
        ranked = sorted(times, key=times.__getitem__)
        print(f"m={sizes.m} n={sizes.n} k={sizes.k} groups={sizes.groups} on {card}")
        for plan in ranked:
            labels = ["best"] * (plan == ranked[0]) + ["chosen"] * (plan == chosen)
            if labels or args.all:
                print(f"{', '.join(labels):>14} {times[plan]:8.1f} us  {plan}", flush=True)


if __name__ == "__main__":
    main()
