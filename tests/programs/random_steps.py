"""Seeded training steps, in which `accumulate_gradients` has kernels add to slices of a stack that a loop carries."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from program_steps import FAMILIES, Step, normal
from random_programs import CONSTRUCTS, LAYERS

import jax_cutlass as jc

MICROBATCHES = 3
_WEIGHTS = "w", "w_in"
_EXACT = {"xla_allow_excess_precision": False}


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """Each layer's result is the next one's `x`, and the loss is the last one's dot product with a fixed array."""

    step: Step
    construct: str
    shares: bool = False
    """Whether every layer takes the first one's weights."""

    def __str__(self):
        step = self.step
        words = step.operation, step.format, step.family, *step.options, self.construct, "shared" * self.shares
        return "-".join(filter(None, words))

    def draw(self, seed, implementation, *, toy=False):
        """The master weights, the microbatches, and the layers' other operands."""
        family, rng = FAMILIES[self.step.family], np.random.default_rng(seed)
        layers = self.step.draw(rng, LAYERS, family.toy_sizes if toy else family.sizes, implementation)
        masters = {name: layers.pop(name).astype(jnp.float32) for name in _WEIGHTS if name in layers}
        _, rows, side = layers["x"].shape
        return masters, jnp.asarray(normal(rng, (MICROBATCHES, rows, side), layers["x"].dtype, side**-0.5)), layers

    def _loss(self, implementation, masters, x, layers):
        def body(x, i, layer):
            first = {name: w[0] for name, w in masters.items()} if self.shares else {}
            return self.step(layer | first | {"x": x}, implementation)[0], None

        y, _ = CONSTRUCTS[self.construct](body, x, layers if self.shares else layers | masters)
        return (y.astype(jnp.float32) * layers["c"][0].astype(jnp.float32)).sum()

    def compiled(self, implementation):
        step = jc.accumulate_gradients(functools.partial(self._loss, implementation), True)
        return jax.jit(lambda *arguments: step(*arguments)[1], compiler_options=_EXACT)

    def one_microbatch_at_a_time(self, implementation):
        gradient = jax.jit(jax.grad(functools.partial(self._loss, implementation)), compiler_options=_EXACT)

        def run(masters, microbatches, layers):
            return jax.tree.map(lambda *terms: sum(terms), *(gradient(masters, x, layers) for x in microbatches))

        return run


CHOICES = {
    "family": tuple(FAMILIES),
    "operation": ("moe", "moe", "grouped_matmul", "matmul", "gather", "scatter", "ragged_dot"),
    "format": ("bf16", "bf16", "f16", "quantize"),
    "construct": ("checkpoint", "scan", "jit", "fori_loop"),
}
THEMES = [
    {"operation": "moe", "family": "large", "format": "bf16", "construct": "checkpoint"},
    {"operation": "moe", "family": "large", "format": "quantize", "construct": "checkpoint"},
    {"operation": "matmul", "family": "large", "construct": "jit"},
    {"family": "large", "construct": "fori_loop"},
    *({"family": family} for family in FAMILIES if family not in ("large", "ampere-streamer")),
]


def random_accumulation(seed):
    rng = random.Random(seed)
    while True:
        chosen = {name: rng.choice(values) for name, values in CHOICES.items()} | THEMES[seed % len(THEMES)]
        step = Step(*map(chosen.get, ("operation", "format", "family")))
        step = dataclasses.replace(step, options=tuple(name for name in step.possible_options if rng.random() < 0.35))
        if step.is_valid:
            return Accumulation(step, chosen["construct"], shares=seed > 1 and rng.random() < 0.25)
