"""Where float32 runs in TF32: wherever `jnp.dot` would, and never in a router."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from product_lowering import custom_calls, int32

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_capability
from jax_cutlass.flax import MoE

Preset = lax.DotAlgorithmPreset


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def kernels(function, *arguments):
    """Each product's family, if it runs in TF32. A fallback's warning is an error here."""
    calls = custom_calls(function, *arguments)
    assert not any("bf16" in call or "f16>" in call for call in calls)
    return sorted(part.split('"')[0] for call in calls for part in call.split('family = "')[1:])


def ragged_step(precision, x, w, sizes):
    return jax.value_and_grad(lambda x, w: jc.ragged_dot(x, w, sizes, precision).sum(), (0, 1))(x, w)


RAGGED = f32(1024, 512), f32(2, 512, 512), int32(2)


@pytest.mark.parametrize(
    "precision",
    [None, "default", "high", "tensorfloat32", lax.Precision.HIGH, ("default", "high"), Preset.TF32_TF32_F32],
)
def test_the_precisions_that_allow_it(precision):
    assert kernels(functools.partial(ragged_step, precision), *RAGGED) == ["persistent", "persistent", "tiled"]


@pytest.mark.parametrize(
    "precision", ["highest", "float32", ("default", "highest"), Preset.F32_F32_F32, Preset.TF32_TF32_F32_X3]
)
def test_a_higher_precision_keeps_its_meaning(precision):
    with pytest.warns(jc.FallbackWarning, match="precision"):
        assert kernels(functools.partial(ragged_step, precision), *RAGGED) == []


@pytest.mark.parametrize(
    ("default", "given", "runs"), [("TF32_TF32_F32", None, 3), ("highest", "default", 3), ("float32", None, 0)]
)
@pytest.mark.filterwarnings("ignore::jax_cutlass.FallbackWarning")
def test_the_default_precision_counts_unless_one_is_given(default, given, runs):
    with jax.default_matmul_precision(default):
        assert len(kernels(functools.partial(ragged_step, given), *RAGGED)) == runs


@pytest.mark.parametrize(("rows", "side", "in_parts"), [(256, 2048, True), (256, 1024, False), (16, 4096, False)])
def test_only_large_weight_gradients_are_split_into_bfloat16(rows, side, in_parts):
    arguments = f32(8 * rows, side), f32(8, side, side), int32(8)
    gradient = custom_calls(functools.partial(ragged_step, None), *arguments)
    assert any("bf16" in call for call in gradient) == in_parts


def test_fp8_weights_count_as_float32_under_a_higher_precision():
    x, w, sizes = RAGGED
    operands = x, jax.eval_shape(jc.quantize_fp8, w), sizes
    assert kernels(functools.partial(jc.ragged_dot, precision="high"), *operands) == ["persistent"]
    with pytest.warns(jc.FallbackWarning, match="precision=highest"):
        assert kernels(functools.partial(jc.ragged_dot, precision="highest"), *operands) == []


def test_a_dense_product_goes_to_xla_without_a_warning():
    assert kernels(jax.grad(lambda x, w: jc.matmul(x, w).sum(), (0, 1)), f32(512, 512), f32(512, 512)) == []


def test_few_rows_stream_a_large_weight_which_a_scan_then_need_not_copy():
    assert [kernels(jc.matmul, f32(rows, 4096), f32(4096, 4096)) for rows in (16, 17)] == [["streamer"], []]


def block(params, x):
    return jc.moe_block(x, jc.Router(params["router"], 2), params["w_in"], params["w_out"], residual=x)


PARAMS = {"router": f32(256, 8), "w_in": f32(8, 256, 512), "w_out": f32(8, 256, 256)}


@pytest.mark.parametrize(
    ("tokens", "capability", "family"), [(4, None, "streamer"), (4096, None, "persistent"), (4096, "8.6", "tiled")]
)
def test_a_block_runs_its_experts_in_tf32_and_its_router_in_full(tokens, capability, family):
    with forced_capability(capability):
        assert kernels(block, PARAMS, f32(tokens, 256)) == [family] * 2
        text = jax.jit(block).trace(PARAMS, f32(tokens, 256)).lower(lowering_platforms=("cuda",)).as_text()
    (dot,) = (line for line in text.splitlines() if "dot_general" in line)
    assert "num_primitive_operations = 6" in dot


def test_an_accumulated_step_adds_in_the_kernels():
    step = jc.accumulate_gradients(lambda params, x: block(params, x).sum(), {name: "w_" in name for name in PARAMS})
    gradients = [call for call in custom_calls(step, PARAMS, f32(2, 512, 256)) if "weight_gradient" in call]
    assert gradients and all("output_operand_aliases" in call and "beta" in call for call in gradients)


def test_a_flax_layer_with_its_default_dtypes(standard_promotion):
    graph, state = nnx.split(nnx.eval_shape(lambda: MoE(256, 256, 8, 2, rngs=nnx.Rngs(0))))
    step = jax.grad(lambda state, x: nnx.merge(graph, state)(x).sum())
    assert "tiled" in kernels(step, state, f32(4096, 256))
