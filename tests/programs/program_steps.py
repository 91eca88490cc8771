"""One step of a program: an operation of the library, and the arrays that it takes.

A step maps `x`, `c` and `w` to an array like `x`, so that a program can feed its result back.
"""

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_capability, forced_family
from jax_cutlass._formats.splitting import Cut, share_of

TOP_K = 2


class Family(NamedTuple):
    """What brings a product to a family of kernels. Sizes are `(rows of the mean group, k and n, groups)`.

    At the full sizes, tiles finish at different times, and layers are multiples of 256 bytes, which XLA does not copy.
    """

    sizes: tuple[int, int, int]
    toy_sizes: tuple[int, int, int]
    forced: str | None = None
    capability: str | None = None

    @contextlib.contextmanager
    def chosen(self):
        capability = self.capability or forced_capability.value
        if capability == "8.9" and getattr(jax.devices()[0], "compute_capability", None) in ("8.0", "8.6"):
            capability = "8.0"  # This card has no FP8 instructions.
        with forced_family(self.forced), forced_capability(capability):
            yield


FAMILIES = {
    "streamer": Family((8, 2048, 4), (4, 32, 2)),
    "few-tiles": Family((64, 2048, 2), (36, 32, 2)),
    "large": Family((2048, 2048, 2), (32, 32, 2), forced="large"),
    "odd-rows": Family((252, 252, 8), (36, 36, 2)),
    "tiny-groups": Family((32, 32, 1280), (8, 8, 1025)),
    "ampere": Family((2048, 2048, 2), (32, 32, 2), forced="large", capability="8.6"),
    "ada": Family((2048, 2048, 2), (32, 32, 2), forced="large", capability="8.9"),
    "ampere-streamer": Family((8, 2048, 4), (4, 32, 2), capability="8.6"),
}
GROUPED = ("grouped_matmul", "gather", "scatter", "unique", "atomic", "route", "quantize_fp8")
OPERATIONS = ("matmul", *GROUPED, "dot_general", "ragged_dot", "multi_matmul", "moe")
BLOCKS = ("moe_block", "two-token moe_block")
QUANTIZERS = {
    "Fp8Array": jc.quantize_fp8,
    "channel": functools.partial(jc.quantize_fp8, block=(1, None)),
    "Int4Array": functools.partial(jc.quantize_int4, symmetric=False),
    "mxfp4": jc.quantize_fp4,
    "nvfp4": functools.partial(jc.quantize_fp4, format="nvfp4"),
    "int4 w4a8": jc.quantize_int4,
    "mxfp4 w4a8": jc.quantize_fp4,
}
FORMATS = ("bf16", "f16", "quantize", "e4m3", *QUANTIZERS)


@dataclasses.dataclass(frozen=True)
class Step:
    operation: str
    format: str
    family: str
    derivative: str = ""
    """With "dx" or "dw", the step is that gradient of the operation at `c`, and `x` is the cotangent."""
    options: tuple[str, ...] = ()
    """Any of `possible_options`, "adapter", and "converted", which takes `w` through floats first."""

    @property
    def possible_options(self):
        split = ("split",) * (self.format in ("Fp8Array", "nvfp4"))
        if self.is_layer:
            return ("bias", "swiglu", *split)
        if self.operation not in ("matmul", *GROUPED):
            return split
        return ("bias", *["row_scale"] * (self.operation in GROUPED), *["transpose_w"] * self.has_float_weights, *split)

    @property
    def is_layer(self):
        return self.operation in ("moe", *BLOCKS)

    @property
    def is_16_bit(self):
        return self.format in ("bf16", "f16")

    @property
    def is_plain(self):
        return self.is_16_bit or self.format == "f32"

    @property
    def has_fp8_scales(self):
        return self.format in ("Fp8Array", "channel")

    @property
    def has_4_bit_weights(self):
        return self.format in QUANTIZERS and not self.has_fp8_scales

    @property
    def is_w4a8(self):
        return self.format.endswith("w4a8")

    @property
    def has_float_weights(self):
        return self.is_plain or self.format == "quantize"

    @property
    def is_square(self):
        """Whether `x` has as many elements as `w`, so that either can stand for the other."""
        rows, side, _ = FAMILIES[self.family].sizes
        return rows == side

    @property
    def reads_c(self):
        if self.derivative:
            return self.derivative == "dw" or self.is_layer
        return self.operation in ("matmul", "multi_matmul", *GROUPED, *BLOCKS)

    @property
    def is_differentiable(self):
        return self.format != "e4m3" and self.operation != "quantize_fp8"

    @property
    def is_valid(self):
        operation = self.operation
        is_lax = operation in ("dot_general", "ragged_dot")
        needs_floats = (is_lax and self.format not in (*QUANTIZERS, "compressed")) or self.family in (
            "odd-rows",
            "tiny-groups",
        )
        return not (
            (needs_floats and not self.is_plain)
            or (operation == "multi_matmul" and not self.is_16_bit)
            or (operation in ("matmul", "multi_matmul") and self.family == "tiny-groups")
            or (is_lax and self.is_w4a8)
            or (self.is_layer and self.format == "e4m3")
            or (operation == "quantize_fp8" and not self.has_fp8_scales)
            or (self.derivative and not self.is_differentiable)
            or (self.derivative == "dw" and not (self.is_square and self.has_float_weights))
            or (self.derivative == "dw" and "swiglu" in self.options)
        )

    @property
    def dtype(self):
        return {"f16": jnp.float16, "f32": jnp.float32}.get(self.format, jnp.bfloat16)

    @property
    def result_dtype(self):
        """Atomic adds go straight to the result only if that is float32."""
        return jnp.float32 if self.operation == "atomic" else self.dtype

    def draw(self, rng, layers, sizes, implementation):
        """The operands by name, each stacked for `layers` steps. A product's result is about as large as its `x`."""
        rows, side, groups = sizes
        is_dense = self.operation in ("matmul", "multi_matmul")
        m, leading = (rows, ()) if is_dense else (rows * groups, (groups,))
        m = 2 if self.operation == "two-token moe_block" else m

        def floats(*shape, dtype=self.dtype, scale=side**-0.5):
            return normal(rng, (layers, *shape), dtype, scale)

        def integers(high, *shape):
            return rng.integers(high, size=(layers, *shape), dtype=np.int32)

        def weights(columns=side, **more):
            return self._in_format(floats(*leading, side, columns, **more), implementation)

        arrays = {name: floats(m, side, dtype=self.result_dtype) for name in ("x", "c")}
        if self.operation in BLOCKS:
            arrays |= {"norm": floats(side), "router": floats(side, groups, scale=1)}
        if self.is_layer:
            # A gated activation is quadratic, so its argument must be near 1.
            is_gated = "swiglu" in self.options
            arrays["w_in"] = weights(2 * side, scale=1) if is_gated else weights()
            arrays["w"] = weights(scale=1 / side) if is_gated else weights()
            arrays["gates"] = np.float32(rng.uniform(0.5, 1, (layers, m, TOP_K)))
        else:
            arrays["w"] = weights()
        if "split" in self.options:
            arrays |= {
                name: _as_share(arrays[name], axis) for name, axis in (("w_in", -2), ("w", -1)) if name in arrays
            }
        if self.operation == "multi_matmul":
            arrays["second_w"] = weights(side // 2)
        if self.operation in ("moe", "route"):
            arrays["expert_ids"] = integers(groups, m, TOP_K if self.operation == "moe" else 1)
        elif self.operation in ("ragged_dot", *GROUPED):
            arrays["group_sizes"] = np.int32(rng.multinomial(m, rng.dirichlet(np.full(groups, 8)), layers))
        if self.operation in ("gather", "atomic"):
            arrays["gather"] = integers(m, m)
        if self.operation in ("scatter", "atomic"):
            arrays["scatter"] = integers(m, m)
        if self.operation == "unique":
            arrays["scatter"] = np.int32([rng.permutation(m) for _ in range(layers)])
        if "adapter" in self.options:
            arrays |= {"a": floats(*leading, side, 8), "b": floats(*leading, 8, side, scale=0.1)}
        if "bias" in self.options:
            arrays["bias"] = floats(*leading, side, scale=0.25 * side**-0.5)
        if "row_scale" in self.options:
            arrays["row_scale"] = np.float32(rng.uniform(0.5, 1, (layers, m)))
        return jax.device_put(arrays)

    def _in_format(self, w, implementation):
        if self.format == "compressed":
            return jc.compress(w)
        if self.format in QUANTIZERS:
            return jax.jit(functools.partial(QUANTIZERS[self.format], implementation=implementation))(w)
        return w.astype(jnp.float8_e4m3fn) if self.format == "e4m3" else w

    def __call__(self, operands, implementation):
        """The result, and whatever else the operation gave."""
        if not self.derivative:
            return self._forward(implementation, **operands)
        name = self.derivative[1]
        point = operands | {"x": operands["c"], "c": jnp.zeros_like(operands["c"])}
        _, pull = jax.vjp(lambda value: self._forward(implementation, **point | {name: value})[0], point[name])
        (gradient,) = pull(operands["x"])
        return gradient.reshape(operands["x"].shape).astype(self.result_dtype), None

    def _forward(self, implementation, x, c, w, **more):
        if not isinstance(x, jc.Fp8Array):
            x = x.astype(jnp.float8_e4m3fn if self.format == "e4m3" else self.dtype)
        if self.has_float_weights:
            w = w.astype(self.dtype)
        if "adapter" in self.options:
            w = jc.LowRank(w, more.pop("a"), more.pop("b"))
        chosen = {"implementation": implementation}
        if "converted" in self.options:
            floats = w.dequantize(self.dtype, **chosen)
            w = QUANTIZERS[self.format](floats, **chosen).requantize(floats[::-1], **chosen)
        options = chosen | {"quantize": "fp8" if self.format == "quantize" or self.is_w4a8 else None}
        match self.operation:
            case "dot_general":
                batches = x.reshape(w.shape[0], -1, x.shape[1])
                return jc.dot_general(batches, w, (((2,), (1,)), ((0,), (0,))), **chosen).reshape(x.shape), None
            case "ragged_dot":
                return jc.ragged_dot(x, w, more["group_sizes"], **chosen), None
            case "multi_matmul":
                return tuple(jc.multi_matmul([x, c], [w, more["second_w"]], **chosen))
            case _ if self.is_layer:
                # Two compilations of a block's norm may differ in a last bit, which can cross ReLU's kink.
                ungated = "silu" if self.operation in BLOCKS else "relu"
                options |= {
                    "activation": "swiglu" if "swiglu" in self.options else ungated,
                    "bias_out": more.get("bias"),
                }
                if self.operation == "moe":
                    return jc.moe(x, more["w_in"], w, more["expert_ids"], more["gates"], **options), None
                options |= {"norm": more["norm"], "shared": (more["w_in"][1], w[1]), "shared_gate": more["norm"]}
                return jc.moe_block(x, jc.Router(more["router"], TOP_K), more["w_in"], w, residual=c, **options), None

        options |= {"c": c, "out_dtype": self.result_dtype, "transpose_w": "transpose_w" in self.options}
        other = None
        match self.operation:
            case "matmul":
                return jc.matmul(x, w, **more, **options), None
            case "route":
                other = jc.route(more.pop("expert_ids"), w.shape[0], **chosen)
                more |= {"group_sizes": other.group_sizes, "gather": other.tokens, "scatter": other.order}
            case "quantize_fp8":
                x = jc.quantize_fp8(x, block=(1, w.block[1]), contract_axis=-1, **chosen)
                other = x.to_parts()
        options |= {
            "unique_indices": self.operation in ("unique", "route"),
            "deterministic": self.operation != "atomic",
        }
        return jc.grouped_matmul(x, w, **more, **options), other


def _as_share(w, stored_axis):
    """The same numbers, as the first of two devices holds them once `jc.shard` has cut inside the blocks."""
    if not isinstance(w, jc.Fp8Array) and stored_axis == -2:  # NVFP4 is only ever cut along k.
        return w
    cut = Cut(stored_axis, 2, w.shape[-3 - stored_axis], None)
    return jax.jit(share_of, static_argnums=1)(w, cut, np.int32(0))


def normal(rng, shape, dtype, scale=1.0):
    """Normal numbers, which repeat after a prime count: that is quick, and no two tiles are alike."""
    count = math.prod(shape)
    period = (scale * rng.standard_normal(min(count, 262_139), np.float32)).astype(dtype)
    return np.resize(period.view(f"u{period.itemsize}"), shape).view(dtype)
