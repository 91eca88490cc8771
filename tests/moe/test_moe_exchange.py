"""The all-to-all exchange on several CPU devices: it drops nothing, and every transformation goes through it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from moe_oracle import (
    assert_all_close,
    assert_matches_oracle,
    assert_same_bits,
    interleaved_swiglu,
    make_problem,
    oracle,
    routings,
    specs_for,
    with_gradients,
)
from moe_shards import check, make_mesh, mapped_layer, place

import jax_cutlass as jc

ALL_TO_ALL = {"exchange": "all_to_all"}


def line(size):
    return jax.make_mesh((size,), ("a",), devices=jax.devices("cpu")[:size])


def small_problem(**options):
    return make_problem((24,), 16, 8, 8, 2, **{"dtype": np.float32} | options)


def skewed(problem):
    """Most slots go to one shard, so that further rounds run, and some are masked."""
    rng, ids = np.random.default_rng(2), problem.expert_ids
    ids = np.where(rng.random(ids.shape) < 0.6, ids % 2, np.where(rng.random(ids.shape) < 0.2, -1, ids))
    return dataclasses.replace(problem, expert_ids=ids.astype(np.int32))


def on_four(function, *in_specs, out_specs=P("a")):  # noqa: B008
    return jax.shard_map(function, mesh=line(4), in_specs=in_specs or P("a"), out_specs=out_specs)


def exchanged(problem, **options):
    return on_four(problem.layer(axis_name="a", **ALL_TO_ALL | options))


def placed(*arrays, spec=P("a")):  # noqa: B008
    return jax.device_put(arrays, jax.NamedSharding(line(4), spec))


@pytest.mark.parametrize(("factor", "dtype"), [(0.01, np.float32), (100, jnp.bfloat16)])
def test_eight_shards_drop_nothing_at_any_capacity(factor, dtype):
    problem, mesh = make_problem((40,), 16, 8, 16, 3, bias=True, dtype=dtype), line(8)
    specs = specs_for(problem, tokens="a", experts="a")
    check(problem, mapped_layer(problem, mesh, specs, axis_name="a", capacity_factor=factor, **ALL_TO_ALL), mesh, specs)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"tokens": "a", "experts": "a", "inner": "b"}, {"pair": True}),
        ({"tokens": ("a", "b"), "experts": ("b", "a")}, {"activation": interleaved_swiglu}),
        ({"tokens": "a", "experts": ("b", "a")}, {}),
    ],
    ids=["tensor", "two axes", "experts alone"],
)
def test_beside_other_axes_of_an_explicit_mesh(layout, options):
    problem = small_problem(**options)
    check(problem, problem.layer(**ALL_TO_ALL), make_mesh(), specs_for(problem, **layout))


def test_data_replicas_may_need_different_numbers_of_rounds():
    problem, mesh = small_problem(), make_mesh()
    problem.expert_ids[:12], problem.expert_ids[12:] = 0, [0, 7]
    specs = specs_for(problem, tokens=("a", "b"), experts="b")
    check(problem, mapped_layer(problem, mesh, specs, check_vma=False, axis_name="b", **ALL_TO_ALL), mesh, specs)


@pytest.mark.filterwarnings("ignore:.*Auto axes")
def test_with_only_its_own_axis_manual():
    problem, mesh = small_problem(pair=True, dtype=jnp.bfloat16), make_mesh(AxisType.Auto)
    manual, specs = (specs_for(problem, tokens="a", experts="a", inner=axis) for axis in (None, "b"))
    layer = problem.layer(axis_name="a", **ALL_TO_ALL)
    with jax.set_mesh(mesh):
        check(problem, jax.shard_map(layer, in_specs=manual[:2], out_specs=manual[2], axis_names={"a"}), mesh, specs)


def test_an_activation_s_own_parameter_gets_its_gradient():
    problem, mesh = small_problem(), make_mesh()
    problem.expert_ids[:12], problem.expert_ids[12:] = 0, [0, 7]  # Only one replica needs further rounds.
    specs = specs_for(problem, tokens=("a", "b"), experts="b")

    def layer(slope, inputs, ids, **options):
        return jc.moe(**inputs, expert_ids=ids, activation=lambda pre: interleaved_swiglu(slope * pre), **options)

    def sharded(*arguments):
        return layer(*arguments, axis_name="b", **ALL_TO_ALL)

    def gradient(layer, *arguments):
        return jax.jit(jax.grad(lambda *arguments: jnp.sum(layer(*arguments) ** 2)))(np.float32(0.7), *arguments)

    mapped = jax.shard_map(sharded, mesh=mesh, in_specs=(P(), *specs[:2]), out_specs=specs[2])
    with jax.set_mesh(mesh):
        actual = gradient(mapped, *place(problem, mesh, specs)[:2])
    np.testing.assert_allclose(actual, gradient(layer, *problem.arguments[:2]), rtol=1e-4)


def test_forward_mode_and_its_gradient():
    problem, direction = skewed(small_problem(activation="silu")), small_problem(activation="silu", seed=1).inputs

    def derivatives(layer, inputs, ids, direction):
        def tangent(x):
            d_y = jax.jvp(lambda inputs: layer(inputs, ids), (inputs | {"x": x},), (direction,))[1]
            return jnp.sum(d_y**2), d_y

        return jax.grad(tangent, has_aux=True)(inputs["x"])

    arguments, run = (*problem.arguments[:2], direction), jax.jit(derivatives, static_argnums=0)
    with jax.set_mesh(line(4)):
        actual = run(exchanged(problem), *placed(*arguments))
    assert_all_close(actual, run(problem.layer(), *arguments), np.float32, epsilons=10)


def test_a_scan_of_checkpointed_layers():
    problem = skewed(small_problem())

    def twice(layer):
        def scanned(inputs, ids):
            body = jax.checkpoint(lambda x, _: (layer(inputs | {"x": x}, ids), None), policy=jc.products_saveable)
            return lax.scan(body, inputs["x"], length=2)[0]

        return scanned

    sharded = on_four(twice(problem.layer(axis_name="a", **ALL_TO_ALL)))
    actual = jax.jit(with_gradients(sharded))(*placed(*problem.arguments))
    expected = jax.jit(with_gradients(twice(problem.layer())))(*problem.arguments)
    assert_all_close(actual, expected, np.float32, epsilons=10)


def test_vmap_over_routings_that_need_different_numbers_of_rounds():
    cases = list(routings(small_problem()).values())
    step = jax.vmap(with_gradients(exchanged(cases[0])), (None, 0, None))
    inputs, dy = placed(cases[0].inputs, cases[0].dy)
    results = jax.jit(step)(inputs, *placed(np.stack([case.expert_ids for case in cases]), spec=P(None, "a")), dy)
    for index, case in enumerate(cases):
        assert_matches_oracle(case, jax.tree.map(lambda a, index=index: np.asarray(a)[index], results))


def test_vmap_over_a_sharded_batch():
    problem, mesh = make_problem((2, 6), dtype=np.float32), make_mesh()
    inputs, _, _ = specs_for(problem, experts="b")
    specs = inputs | {"x": P("a", "b"), "gates": P("a", "b")}, P("a", "b"), P("a", "b")

    def layer(inputs, ids):
        one = lambda x, gates, ids: problem.layer(**ALL_TO_ALL)(inputs | {"x": x, "gates": gates}, ids)  # noqa: E731
        return jax.vmap(one)(inputs["x"], inputs["gates"], ids)

    with jax.set_mesh(mesh):
        check(problem, layer, mesh, specs)


def check_over_vmap(problem, shards, **options):
    split = jax.tree.map(lambda a: a.reshape(shards, len(a) // shards, *a.shape[1:]), problem.arguments)
    layer = jax.vmap(problem.layer(axis_name="a", **ALL_TO_ALL, **options), axis_name="a")
    result = jax.jit(with_gradients(layer))(*split)
    assert_matches_oracle(problem, jax.tree.map(np.concatenate, jax.device_get(result)))


@pytest.mark.parametrize(("tokens", "top_k"), [(24, 2), (0, 2)])
def test_the_axis_may_be_vmap_s(tokens, top_k):
    check_over_vmap(skewed(make_problem((tokens,), top_k=top_k, dtype=np.float32)), 4)


def test_an_export_repeats_bit_for_bit():
    problem = skewed(small_problem(dtype=jnp.bfloat16))
    arguments, step = placed(*problem.arguments), jax.jit(with_gradients(exchanged(problem)))
    exported = jax.export.export(step, disabled_checks=jc.export_checks())(*arguments)
    with jax.set_mesh(line(4)):
        first, second = (jax.jit(exported.call)(*arguments) for _ in range(2))
    assert_matches_oracle(problem, first)
    assert_same_bits(first, second)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_quantized_experts(format):
    problem = skewed(make_problem((24,), 128, 128, 4, 2))
    quantize = getattr(jc, f"quantize_{format}")
    weights = {name: jax.jit(quantize)(problem.inputs.pop(name)) for name in ("w_in", "w_out")}

    def step(weights, *arguments, **options):
        layer = problem.layer(**weights, **options)
        return with_gradients(layer)(*arguments)

    sharded = on_four(lambda *arguments: step(*arguments, axis_name="a", **ALL_TO_ALL))
    actual = jax.jit(sharded)(*placed(weights, *problem.arguments))
    assert_all_close(actual, jax.jit(step)(weights, *problem.arguments), jnp.bfloat16)


def test_outside_jit():
    problem = skewed(small_problem())
    y = problem.layer(**ALL_TO_ALL)(*placed(*problem.arguments[:2]))
    assert_all_close(y, oracle(problem)[0], np.float32)


@pytest.mark.gpu
@pytest.mark.simulated
def test_the_kernels_move_the_rows():
    check_over_vmap(skewed(small_problem(dtype=jnp.bfloat16)), 2, implementation="cutlass")


def test_the_first_round_is_fused_and_recomputes_nothing():
    problem = small_problem(dtype=jnp.bfloat16)
    alone = [call.op for call in jc.explain(with_gradients(problem.layer()), *problem.arguments)]
    sharded = [call.op for call in jc.explain(with_gradients(exchanged(problem)), *placed(*problem.arguments))]
    assert "activation_gradient" in alone
    assert sorted(op for op in sharded if op != "move_rows") == sorted([*alone, "exchange", "route"])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"exchange": "ragged"}, ValueError),
        ({"capacity_factor": 0}, ValueError),
        ({"capacity_factor": float("nan")}, ValueError),
        ({"capacity_factor": None}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    problem = small_problem()
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        problem.layer(**options)(*problem.arguments[:2])
