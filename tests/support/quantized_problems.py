"""Problems with quantized factors, whose numbers the float64 oracle gets without this library's help."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from compressed_layout import random_compressed
from product_oracle import DIFFERENTIABLE, assert_matches_oracle
from product_problems import Problem

import jax_cutlass as jc

FOUR_BITS = "int4", "mxfp4", "nvfp4"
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


def random_fp8(rng, like, block, contract_axis, *, whole=False):
    """An `Fp8Array` shaped like `like`, with NaN where that has it, and its numbers. A `whole` matrix has one scale."""
    sides = block[0], block[1] or max(like.shape[contract_axis], 1)
    sides = sides if contract_axis == -1 else sides[::-1]
    values = np.where(np.isnan(like), np.nan, rng.standard_normal(like.shape) * 40).astype(jnp.float8_e4m3fn)
    counts = list(block_counts(like.shape, sides))
    counts[contract_axis] = counts[contract_axis] if block[1] else 1
    if whole:
        sides, counts[-2:] = [max(length, 1) for length in like.shape[-2:]], (1, 1)
    scales = (2 ** rng.uniform(-11, -7, counts)).astype(np.float32)
    build = functools.partial(jc.Fp8Array.from_parts, block=block, contract_axis=contract_axis)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(build)(values, scales)), np.float64(values) * spread(scales, sides, like.shape)


def powers(rng, low, high, shape, whole):
    """W4A8 need not round weights whose scales have `whole` exponents, times 1.5 in NVFP4."""
    exponents = rng.uniform(low, high, shape)
    return 2 ** (np.round(exponents) if whole else exponents)


def random_int4(rng, like, group_size=128, *, zeros=False, order=False, scale_dtype=jnp.bfloat16, whole=False):
    """The same for an `Int4Array` of `[..., k, n]`. Scales have either sign, and a matrix with NaN has NaN scales."""
    *leading, k, n = like.shape
    size = group_size or max(k, 1)
    shape = (*leading, -(-k // size) if group_size else 1, n)
    values, zero_points = rng.integers(16, size=like.shape), rng.integers(16, size=shape) if zeros else None
    scales = rng.choice([-1, 1], shape) * powers(rng, -8, -5, shape, whole)
    scales = np.where(np.isnan(like).any((-2, -1), keepdims=True), np.nan, scales).astype(scale_dtype)
    groups = np.broadcast_to(np.arange(k) // size, (*leading, k))
    groups = rng.permuted(groups, axis=-1) if order else groups

    def per_row(per_group):
        return np.take_along_axis(np.float64(per_group), groups[..., None], -2)

    build = functools.partial(jc.Int4Array.from_parts, group_size=group_size, g_idx=groups if order else None)
    with jax.default_device(jax.devices("cpu")[0]):
        array = jax.device_get(jax.jit(build)(values, scales, zero_points))
    return array, (values - (per_row(zero_points) if zeros else 8)) * per_row(scales)


def fp4_numbers(codes, scales, global_scale=1.0):
    """What `Fp4Array.from_parts` is given stands for, by ml_dtypes. A global scale broadcasts to the result."""
    sides = 32 if scales.dtype == jnp.float8_e8m0fnu else 16, 1
    values = np.uint8(codes).view(jnp.float4_e2m1fn).astype(np.float64)
    return values * spread(scales.astype(np.float64), sides, codes.shape) * global_scale


def random_fp4(rng, like, format, *, apart=False, whole=False):
    """The same for an `Fp4Array`. NVFP4's scales have either sign, and `apart` gives each channel a global scale."""
    *leading, k, n = like.shape
    codes, shape = rng.integers(16, size=like.shape), (*leading, -(-k // (32 if format == "mxfp4" else 16)), n)
    if format == "mxfp4":
        scales, dtype, overall = 2.0 ** rng.integers(-7, -3, shape), jnp.float8_e8m0fnu, None
    else:
        scales, dtype = (
            rng.choice([-1, 1], shape) * powers(rng, 5, 8, shape, whole) * (1.5 if whole else 1),
            jnp.float8_e4m3fn,
        )
        overall = np.float32(2 ** rng.uniform(-13, -11, (*leading, n if apart else 1)))
    scales = np.where(np.isnan(like).any((-2, -1), keepdims=True), np.nan, scales).astype(dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        array = jax.device_get(jax.jit(jc.Fp4Array.from_parts)(codes, scales, overall))
    return array, fp4_numbers(codes, scales, 1.0 if overall is None else overall[..., None, :])


def random_weight(rng, like, features):
    """A `[..., k, n]` weight in the format that the words of `features` name, and its numbers."""
    words = features.split()
    if "int4" in words:
        size = next((int(word[1:]) or None for word in words if word[0] == "g" and word[1:].isdigit()), 128)
        dtype = np.float32 if "scales32" in words else np.float16 if "scales16" in words else jnp.bfloat16
        return random_int4(
            rng, like, size, zeros="zeros" in words, order="order" in words, scale_dtype=dtype, whole="a8" in words
        )
    if "mxfp4" in words or "nvfp4" in words:
        return random_fp4(
            rng, like, "mxfp4" if "mxfp4" in words else "nvfp4", apart="apart" in words, whole="a8" in words
        )
    if "compressed" in words:
        return random_compressed(rng, like)
    if "fp8" in words:
        block = (1, None) if "channel" in words or "tensor" in words else (128, 128)
        return random_fp8(rng, like, block, -2, whole="tensor" in words)
    values = exact_in_fp8(rng, like, (128, 128), 1 / 128)
    return values, values


@dataclasses.dataclass(frozen=True)
class QuantizedProblem(Problem):
    """Its features name a format: "fp8", "fp8 channel", "fp8 tensor", "compressed", `FOUR_BITS`, "train" or "plain".

    With "fp8", "x8" or "x128" makes `x` quantized too, and "token" beside "x8" gives it one scale for each row.
    With 4 bits, "a8" is W4A8, on numbers that it need not round.
    """

    @property
    def options(self):
        return super().options | {"quantize": "fp8" if self.has("train", "a8") else None}

    def draw_quantized(self, style):
        """The arguments of the call, the same for the oracle, and `dy`."""
        arrays, dy = self.draw(style)
        rng = np.random.default_rng([self.m, self.k, self.n])
        turn = (lambda w: w.mT) if self.has("transposed") else (lambda w: w)
        w, w_numbers = map(turn, random_weight(rng, turn(arrays["w"]), self.features))
        x = x_numbers = arrays["x"]
        if self.has("x8", "x128"):
            block = 1 if self.has("x8") else 128, None if self.has("token") else 128
            x, x_numbers = random_fp8(rng, x, block, -1)
        elif self.has("a8") or not self.has(*FOUR_BITS, "compressed"):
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
        # A 4-bit kernel may round each weight to 16 bits, as does any sum of rows.
        rounds = self.has(*FOUR_BITS, "scatter") or len(got) > 1
        # With an FP8 x the result's dtype decides that of the cotangents, and float32 makes them bfloat16.
        element = jnp.bfloat16 if self.has("x8", "x128", "plain") and self.has("out32") else self.dtype
        epsilon = max(FP8_EPSILON, float(jnp.finfo(element).eps) if rounds else 0)
        epsilon = max(epsilon, 4 * FP8_EPSILON * self.has("a8"))  # Its sums stay in the tensor cores for 1,024 of k.
        assert_matches_oracle(got, numbers, dy, **self.options, epsilon=epsilon, **context)
