"""What `moe` launches and what it keeps, at a real model's size. Nothing here runs, so it needs no GPU."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct
from moe_oracle import Problem, specs_for, with_gradients

import jax_cutlass as jc

T, H, I, E, K = 8192, 2048, 768, 128, 8  # noqa: E741 (Qwen3-30B-A3B)
SLOTS = T * K


def arguments(*, pair=False, bias=False, t=T):
    def bf16(*shape):
        return ShapeDtypeStruct(shape, jnp.bfloat16)

    def halves(*shape):
        return (bf16(*shape, I),) * 2 if pair else bf16(*shape, 2 * I)

    inputs = {"x": bf16(t, H), "w_in": halves(E, H), "w_out": bf16(E, I, H), "gates": ShapeDtypeStruct((t, K), "f4")}
    if bias:
        inputs |= {"bias_in": halves(E), "bias_out": bf16(E, H)}
    return inputs, ShapeDtypeStruct((t, K), jnp.int32), bf16(t, H)


def layer(inputs, expert_ids):
    return jc.moe(**inputs, expert_ids=expert_ids, implementation="cutlass")


def ops(function, *args):
    return [call.op for call in jc.explain(function, *args)]


def cuda_program(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def result_shapes(program):
    """For each operation of a StableHLO program, its name and the shapes of its results."""
    for name, types in re.findall(r'= "?stablehlo\.(\w+).* : (.*)', program):
        shapes = re.findall(r"tensor<((?:\d+x)*)", types.split("->")[-1])
        yield name, [tuple(map(int, shape.split("x")[:-1])) for shape in shapes]


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


FORWARD = ["route", "activated_product", "grouped_product", "combine"]


def test_the_forward_pass_is_four_calls():
    assert ops(layer, *arguments()[:2]) == FORWARD


@pytest.mark.parametrize(("pair", "bias", "weight_gradients"), [(False, False, 2), (True, False, 3), (True, True, 3)])
def test_the_backward_pass_is_three_calls_and_one_for_each_parameter(pair, bias, weight_gradients):
    backward = ["activation_gradient", "grouped_product", "combine", *["weight_gradient"] * weight_gradients]
    backward += ["bias_gradient"] * 2 * bias
    calls = ops(with_gradients(layer), *arguments(pair=pair, bias=bias))
    assert collections.Counter(calls) == collections.Counter(FORWARD + backward)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("pair", [False, True])
def test_xla_neither_copies_weights_nor_touches_a_matrix_of_slots(pair, bias):
    operations = list(result_shapes(cuda_program(with_gradients(layer), *arguments(pair=pair, bias=bias))))
    large = {name for name, shapes in operations if any(math.prod(shape) > T * H for shape in shapes)}
    assert large == {"custom_call", "optimization_barrier"}


def test_only_differentiation_stores_the_preactivation():
    def stores_it(function, *args):
        return any((SLOTS, 2 * I) in shapes for _, shapes in result_shapes(cuda_program(function, *args)))

    assert stores_it(with_gradients(layer), *arguments())
    assert not stores_it(layer, *arguments()[:2])


@pytest.mark.parametrize("pair", [False, True])
def test_the_backward_pass_keeps_only_inputs_preactivation_and_routing(pair):
    inputs, ids, _ = arguments(pair=pair)
    residuals = jax.eval_shape(lambda inputs, ids: jax.vjp(lambda inputs: layer(inputs, ids), inputs)[1], inputs, ids)
    preactivation, routing = SLOTS * 2 * I * 2, (4 * SLOTS + E) * 4
    assert nbytes(inputs) + preactivation <= nbytes(residuals) <= nbytes(inputs) + preactivation + routing

    def unfused(inputs, ids):
        """The usual layer on `lax.ragged_dot`."""
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=E)
        w_in = jnp.concatenate(jax.tree.leaves(inputs["w_in"]), -1)
        gate, up = jnp.split(jax.lax.ragged_dot(inputs["x"][order // K], w_in, sizes), 2, -1)
        rows = jax.lax.ragged_dot(jax.nn.silu(gate) * up, inputs["w_out"], sizes)[jnp.argsort(order)]
        return (rows.reshape(T, K, H) * inputs["gates"][..., None].astype(rows.dtype)).sum(1)

    usual = jax.eval_shape(lambda inputs, ids: jax.vjp(lambda inputs: unfused(inputs, ids), inputs)[1], inputs, ids)
    weights = nbytes((inputs["w_in"], inputs["w_out"]))
    assert nbytes(residuals) - weights < (nbytes(usual) - weights) / 4


@pytest.mark.parametrize("mapped_weights", [False, True])
def test_a_mapped_layer_is_one_layer(mapped_weights):
    inputs, ids, _ = arguments(t=1)
    axes = {name: 0 if mapped_weights or name in ("x", "gates") else None for name in inputs}
    inputs = {name: a if axes[name] is None else ShapeDtypeStruct((4, *a.shape), a.dtype) for name, a in inputs.items()}
    mapped, ids = jax.vmap(layer, (axes, 0)), ShapeDtypeStruct((4, *ids.shape), ids.dtype)
    assert ops(mapped, inputs, ids) == FORWARD and "stablehlo.while" not in cuda_program(mapped, inputs, ids)
    assert len(ops(with_gradients(mapped), inputs, ids, inputs["x"])) == len(ops(with_gradients(layer), *arguments()))


def test_frozen_weights_get_no_gradient_kernel():
    def x_gradient(inputs, ids, dy):
        return with_gradients(layer)(inputs, ids, dy)[1]["x"]

    shapes = [shape for _, shapes in result_shapes(cuda_program(x_gradient, *arguments())) for shape in shapes]
    assert (T, H) in shapes and not {(E, H, 2 * I), (E, I, H)} & set(shapes)


POLICIES = {
    "recompute": (None, 2, 2),
    "save": (jc.products_saveable, 1, 1),
    "preactivation": (jax.checkpoint_policies.save_only_these_names("moe_preactivation"), 1, 2),
    "routing": (jax.checkpoint_policies.save_only_these_names("moe_routing"), 2, 1),
}


def test_the_policy_keeps_no_fp8_copy():
    inputs, ids, _ = arguments()

    def kept(**options):
        rematerialised = jax.checkpoint(
            lambda inputs, ids: jc.moe(**inputs, expert_ids=ids, **options), policy=jc.products_saveable
        )
        return nbytes(
            jax.eval_shape(
                lambda inputs, ids: jax.vjp(lambda inputs: rematerialised(inputs, ids), inputs)[1], inputs, ids
            )
        )

    assert kept(quantize="fp8") == kept()


@pytest.mark.parametrize(("policy", "up_products", "sorts"), POLICIES.values(), ids=POLICIES)
def test_remat_repeats_the_up_product_unless_the_policy_saves_it(policy, up_products, sorts):
    calls = ops(with_gradients(jax.checkpoint(layer, policy=policy)), *arguments())
    assert calls.count("activated_product") == up_products and calls.count("route") == sorts
    assert calls.count("grouped_product") == calls.count("combine") == 2


@jax.default_matmul_precision("highest")
def test_exact_float32_warns_on_a_cuda_device_and_raises_if_the_kernels_are_forced():
    inputs, ids, _ = arguments(t=16)
    inputs = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape, jnp.float32), inputs)
    with pytest.warns(jc.FallbackWarning, match="float32") as warnings:
        cuda_program(lambda inputs, ids: jc.moe(**inputs, expert_ids=ids), inputs, ids)
    assert len(warnings) == 1
    with pytest.raises(ValueError, match="float32"):
        jax.eval_shape(layer, inputs, ids)


def test_the_kernels_see_one_devices_share():
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:4])
    whole = arguments(pair=True, bias=True)
    specs = specs_for(Problem(*whole, "swiglu"), tokens="a", experts="a", inner="b")
    sharded = jax.tree.map(lambda a, spec: a.update(sharding=jax.NamedSharding(mesh, spec)), whole, specs)
    operations = result_shapes(cuda_program(with_gradients(layer), *sharded))
    shapes = {shape for name, shapes in operations if name == "custom_call" for shape in shapes}
    assert {(SLOTS, I // 2), (E // 2, H, I // 2), (E // 2, I // 2, H)} <= shapes
