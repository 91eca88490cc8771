"""Problems with quantized factors, whose numbers the float64 oracle gets without this library's help."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from product_oracle import DIFFERENTIABLE, assert_matches_oracle
from product_problems import Problem

import jax_cutlass as jc

FP8_EPSILON = 1e-3  # The tensor cores sum a block's products with few bits.


def spread(per_block, sides, shape):
    """Repeats each entry over its block of the last two axes."""
    return per_block.repeat(sides[0], -2).repeat(sides[1], -1)[..., : shape[-2], : shape[-1]]


def block_counts(shape, sides):
    return (*shape[:-2], *(-(-length // side) for length, side in zip(shape[-2:], sides, strict=True)))


def exact_in_fp8(rng, like, sides=(1, 128), scale=1 / 8):
    """Numbers that quantizing leaves as they are, however the blocks lie: 7 times powers of two. NaN stays."""
    powers = spread(rng.integers(-2, 3, block_counts(like.shape, sides)), sides, like.shape)
    values = 7 * scale * rng.choice([-1, 1], like.shape) * 2.0 ** (powers - rng.integers(3, size=like.shape))
    return np.where(np.isnan(like), np.nan, values).astype(like.dtype)


def random_fp8(rng, like, block, contract_axis):
    """An `Fp8Array` shaped like `like`, with NaN where that has it, and its numbers."""
    sides = block if contract_axis == -1 else block[::-1]
    values = np.where(np.isnan(like), np.nan, rng.standard_normal(like.shape) * 40).astype(jnp.float8_e4m3fn)
    scales = (2 ** rng.uniform(-11, -7, block_counts(like.shape, sides))).astype(np.float32)
    build = functools.partial(jc.Fp8Array.from_parts, block=block, contract_axis=contract_axis)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(build)(values, scales)), np.float64(values) * spread(scales, sides, like.shape)


def random_int4(rng, like, group_size=128, *, zeros=False, order=False, scale_dtype=jnp.bfloat16):
    """The same for an `Int4Array` of `[..., k, n]`. Scales have either sign, and a matrix with NaN has NaN scales."""
    *leading, k, n = like.shape
    size = group_size or max(k, 1)
    shape = (*leading, -(-k // size) if group_size else 1, n)
    values, zero_points = rng.integers(16, size=like.shape), rng.integers(16, size=shape) if zeros else None
    scales = rng.choice([-1, 1], shape) * 2 ** rng.uniform(-8, -5, shape)
    scales = np.where(np.isnan(like).any((-2, -1), keepdims=True), np.nan, scales).astype(scale_dtype)
    groups = np.broadcast_to(np.arange(k) // size, (*leading, k))
    groups = rng.permuted(groups, axis=-1) if order else groups

    def per_row(per_group):
        return np.take_along_axis(np.float64(per_group), groups[..., None], -2)

    build = functools.partial(jc.Int4Array.from_parts, group_size=group_size, g_idx=groups if order else None)
    with jax.default_device(jax.devices("cpu")[0]):
        array = jax.device_get(jax.jit(build)(values, scales, zero_points))
    return array, (values - (per_row(zero_points) if zeros else 8)) * per_row(scales)


def random_weight(rng, like, features):
    """A `[..., k, n]` weight in the format that the words of `features` name, and its numbers."""
    words = features.split()
    if "int4" in words:
        size = next((int(word[1:]) or None for word in words if word[0] == "g" and word[1:].isdigit()), 128)
        dtype = np.float32 if "scales32" in words else np.float16 if "scales16" in words else jnp.bfloat16
        return random_int4(rng, like, size, zeros="zeros" in words, order="order" in words, scale_dtype=dtype)
    if "fp8" in words:
        return random_fp8(rng, like, (128, 128), -2)
    values = exact_in_fp8(rng, like, (128, 128), 1 / 128)
    return values, values


@dataclasses.dataclass(frozen=True)
class QuantizedProblem(Problem):
    """Its features name a format: "fp8", with "x8" or "x128" for a quantized `x`; "int4"; "train"; or "plain"."""

    @property
    def options(self):
        return super().options | {"quantize": "fp8" if self.has("train") else None}

    def draw_quantized(self, style):
        """The arguments of the call, the same for the oracle, and `dy`."""
        arrays, dy = self.draw(style)
        rng = np.random.default_rng([self.m, self.k, self.n])
        turn = (lambda w: w.mT) if self.has("transposed") else (lambda w: w)
        w, w_numbers = map(turn, random_weight(rng, turn(arrays["w"]), self.features))
        x = x_numbers = arrays["x"]
        if self.has("x8", "x128"):
            x, x_numbers = random_fp8(rng, x, (1 if self.has("x8") else 128, 128), -1)
        elif not self.has("int4"):
            x = x_numbers = exact_in_fp8(rng, x)
            dy = exact_in_fp8(rng, dy)
        if self.has("plain"):
            x = x.astype(jnp.float8_e5m2 if self.has("x5") else jnp.float8_e4m3fn)
            w = (w * 64).astype(jnp.float8_e5m2 if self.has("w5") else jnp.float8_e4m3fn)
            x_numbers, w_numbers = x.astype(self.dtype), w.astype(self.dtype)
        return arrays | {"x": x, "w": w}, arrays | {"x": x_numbers, "w": w_numbers}, dy

    def differentiated(self, **options):
        """A jitted `(arguments, dy) -> results`, for the arguments that have a gradient."""
        frozen = () if self.has("train") else ("w", "x") if self.has("x8", "x128", "plain") else ("w",)

        def function(arguments, dy):
            floats = {name: arguments[name] for name in DIFFERENTIABLE if name in arguments and name not in frozen}
            y, pull = jax.vjp(lambda floats: jc.grouped_matmul(**arguments | floats, **self.options | options), floats)
            return {"y": y} | pull(dy)[0]

        return jax.jit(function)

    def assert_right(self, got, numbers, dy, **context):
        # The large INT4 kernel rounds each weight to 16 bits, and so does any sum of rows.
        rounds = self.has("int4", "scatter") or len(got) > 1
        # With an FP8 x the result's dtype decides that of the cotangents, and float32 makes them bfloat16.
        element = jnp.bfloat16 if self.has("x8", "x128", "plain") and self.has("out32") else self.dtype
        epsilon = max(FP8_EPSILON, float(jnp.finfo(element).eps) if rounds else 0)
        assert_matches_oracle(got, numbers, dy, **self.options, epsilon=epsilon, **context)
