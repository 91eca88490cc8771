"""The quantized Flax model whose state the release saved with Orbax."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_cutlass as jc

X = np.random.RandomState(0).standard_normal((6, 72)).astype(jnp.bfloat16)
GROUP_SIZES = np.array([2, 4], np.int32)


class Layers(nnx.Module):
    def __init__(self, rngs):
        options = {"use_bias": True, "bias_init": nnx.initializers.normal(0.3), "dtype": jnp.bfloat16, "rngs": rngs}
        self.linear = jc.flax.Linear(72, 136, **options)
        self.grouped = jc.flax.GroupedLinear(2, 72, 24, **options)
        self.moe = jc.flax.MoE(72, 16, 3, 2, shared_features=16, **options)
        self.plain = nnx.Linear(72, 8, **options)

    def __call__(self, x):
        outputs = self.linear(x), self.grouped(x, GROUP_SIZES), self.moe(x), self.plain(x)
        return dict(zip(("linear", "grouped", "moe", "plain"), outputs, strict=True))


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.int4 = jc.flax.quantize_model(Layers(rngs), "int4", group_size=32, symmetric=False)
        self.symmetric = jc.flax.quantize_model(Layers(rngs), "int4")
        self.fp8 = jc.flax.quantize_model(Layers(rngs), "fp8")

    def __call__(self, x):
        parts = {name: getattr(self, name)(x) for name in ("int4", "symmetric", "fp8")}
        return {f"{name}.{layer}": y for name, outputs in parts.items() for layer, y in outputs.items()}
