"""Times layers with adapters, or under `batch_invariant`, beside plain ones: `python -m benchmarks.finetuning`."""

import argparse
import contextlib
import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from benchmarks import models, timing
from benchmarks.contenders.ours_serving import QUANTIZERS
from benchmarks.models import Model
from benchmarks.suites import inference

_SAMPLES = 2  # So many experts are drawn and quantized, and the others repeat them.


def _normal(shape: tuple[int, ...], scale: float) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(sum(shape), impl="rbg"), shape)).astype(jnp.bfloat16)


def _sides(model: Model) -> list[tuple[int, int]]:
    return [(model.hidden, 2 * model.intermediate), (model.intermediate, model.hidden)]


def weights_of(model: Model, format: str) -> list[Any]:
    samples = [QUANTIZERS[format](_normal((_SAMPLES, k, n), k**-0.5)) for k, n in _sides(model)]
    repeated = jax.lax.optimization_barrier(np.arange(model.experts) % _SAMPLES)  # XLA would fold large constants.
    return jax.tree.map(lambda leaf: leaf[repeated], samples)


def adapters_of(model: Model, count: int, rank: int) -> list[Any]:
    leading = (model.experts,) if count == 1 else (count, model.experts)
    return [
        (_normal((*leading, k, rank), k**-0.5), _normal((*leading, rank, n), 0.02)) for k, n in _sides(model) if count
    ]


def rows_of(tokens: int, hidden: int) -> jax.Array:
    return _normal((tokens, hidden), 1)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: Model
    format: str
    calls: int = 0
    """So many layers run in a row, each on other experts to keep the weights cold. With 0 it is a training step."""
    adapters: int = 0
    rank: int = 16
    is_invariant: bool = False

    @property
    def plain(self) -> "Case":
        return Case("plain", self.model, self.format, self.calls)

    @property
    def makers(self) -> list[tuple[Any, ...]]:
        """A function with its arguments, for each of the floats that `run` takes."""
        shape = self.model._replace(tokens=0)
        rows = rows_of, self.model.tokens, self.model.hidden
        return [rows, (weights_of, shape, self.format), (adapters_of, shape, self.adapters, self.rank)]

    @property
    def routing(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Each call's experts, the gates, and each token's adapter."""
        ids, (tokens, *_, experts, top_k, _) = models.expert_ids(self.model), self.model
        active = np.unique(ids)
        order = np.concatenate([active, np.setdiff1d(np.arange(experts), active)]).astype(np.int32)
        moved = [order[(np.argsort(order)[ids] + call * len(active)) % experts] for call in range(self.calls or 1)]
        return (
            moved,
            np.full(ids.shape, 1 / top_k, np.float32),
            np.arange(tokens, dtype=np.int32) * self.adapters // tokens,
        )

    def run(self, x: Any, weights: Any, adapters: Any, ids: Any, gates: Any, who: Any) -> Any:
        def layer(ids: Any, x: Any, adapters: Any, gates: Any) -> Any:
            own = [jc.LowRank(w, *both) for w, both in zip(weights, adapters, strict=True)] if adapters else weights
            with jc.batch_invariant() if self.is_invariant else contextlib.nullcontext():
                return jc.moe(x, *own, ids, gates, adapter_ids=who if self.adapters > 1 else None)

        if self.calls:
            return functools.reduce(lambda x, ids: x + layer(ids, x, adapters, gates) / 64, ids, x)
        y, pull = jax.vjp(functools.partial(layer, ids[0]), x, adapters, gates)
        return y, pull(x)


def cases(tiny: bool = False) -> Iterator[Case]:
    served = inference.TINY_MODELS if tiny else inference.MODELS
    qwen = next(iter(served.values()))
    for format, counts in ("bf16", (1, 8)), ("int4-128", (1,)):
        for count in counts:
            yield Case(f"step, {format}, {count} adapters", qwen._replace(tokens=qwen.tokens or 8), format, 0, count)
    for count in 1, 8, 32:
        yield Case(f"decoding 32 tokens, fp8, {count} adapters", qwen._replace(tokens=32), "fp8", 12, count)
    for name, model in served.items():
        for format in QUANTIZERS:
            for tokens in inference.TOKENS[: 1 if tiny else None]:
                # A program must outlast its launch, and read more weights than L2 holds.
                calls = max(2, min(32, 2**26 // (tokens * model.hidden * model.intermediate)))
                title = f"invariant, {name}, {format}, t={tokens}"
                yield Case(title, model._replace(tokens=tokens), format, calls, is_invariant=True)


class _Stream:
    def __init__(self, run: Callable[[], Any]) -> None:
        self.run, self.result = run, None

    def enqueue(self) -> None:
        self.result = self.run()

    def wait(self) -> None:
        jax.block_until_ready(self.result)


@functools.lru_cache(maxsize=4)
def _made(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(functools.partial(function, *arguments))()


def microseconds(case: Case) -> float:
    arguments = *(_made(*maker) for maker in case.makers), *jax.device_put(case.routing)
    stream: Any = _Stream(functools.partial(jax.jit(case.run), *arguments))
    repeats = timing.repeats_per_burst(stream, timing.BURST_SECONDS)
    return timing.wall_time(stream, repeats, 5, timing.BURST_SECONDS) / (case.calls or 1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--tiny", action="store_true", help="toy shapes, to try it without a GPU")
    options, speeds = parser.parse_args(arguments), []
    for case in cases(options.tiny):
        if re.search(options.pattern, case.name):
            plain, own = microseconds(case.plain), microseconds(case)
            print(f"{case.name}: {own:.1f} us, {own / plain:.2f} of the plain layer's {plain:.1f}", flush=True)
            speeds += [plain / own] * case.is_invariant
    if speeds:
        print(f"Invariant layers have {statistics.geometric_mean(speeds):.2f} of the speed, at least {min(speeds):.2f}")


if __name__ == "__main__":
    main()
