"""`moe` on several CPU devices: right values and gradients, and only the collectives that it needs."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from moe_oracle import (
    interleaved_swiglu,
    make_problem,
    specs_for,
)
from moe_shards import check, make_mesh, mapped_layer, place

import jax_cutlass as jc

# Sizes at which every array, and every share of one, can be told by its number of entries.
T, H, I, E, K = 28, 20, 12, 8, 3  # noqa: E741
X, SLOTS, W = T * H, T * K, E * H * I


def sharded_problem(**options):
    return make_problem((T,), H, I, E, K, **{"dtype": np.float32} | options)


# Tokens go out (x, ids, gates) and y comes home; then dy goes out, and the gradients of x and gates come home.
EXCHANGE = {"all-gather": [X, SLOTS, SLOTS, X], "reduce-scatter": [X // 2, X // 2, SLOTS // 2]}
SUMMED = {"all-reduce": [X, X, SLOTS]}
LAYOUTS = {
    "replicated": ({}, {}),
    "data": ({"tokens": "a"}, {"all-reduce": [W] * 3}),
    "tensor": ({"inner": "a"}, SUMMED),
    "fsdp": ({"tokens": "a", "features": "a"}, {"all-gather": [W] * 3, "reduce-scatter": [W // 2] * 3}),
    "fsdp along i": ({"tokens": "a", "inner": "a"}, {"all-gather": [W] * 3, "reduce-scatter": [W // 2] * 3}),
    "expert": ({"tokens": "a", "experts": "a"}, EXCHANGE),
    "experts alone": ({"experts": "a"}, SUMMED),
    "fsdp and tensor": (
        {"tokens": "a", "features": "a", "inner": "b"},
        {"all-gather": [W // 2] * 3, "reduce-scatter": [W // 4] * 3, "all-reduce": [X // 2, X // 2, SLOTS // 2]},
    ),
}


@pytest.mark.parametrize(("layout", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_explicit_meshes_use_only_the_necessary_collectives(layout, expected):
    problem = sharded_problem(pair=True)
    check(problem, problem.layer(), make_mesh(), specs_for(problem, **layout), expected)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"tokens": "a", "experts": "a", "inner": "b"}, {"pair": True}),
        ({"tokens": ("a", "b"), "experts": "b", "features": "a"}, {"dtype": jax.numpy.bfloat16}),
        ({"tokens": ("a", "b"), "experts": ("b", "a")}, {"activation": interleaved_swiglu}),
        ({"tokens": "a", "experts": ("b", "a")}, {}),
        ({"tokens": "a", "inner": ("b", "a")}, {"activation": "gelu"}),
        ({"tokens": "a", "inner": ("a", "b")}, {"pair": True}),
        ({"x_features": "a", "features": "a"}, {}),
    ],
)
def test_mixed_layouts_with_biases(layout, options):
    problem, mesh = sharded_problem(bias=True, **options), make_mesh()
    with jax.set_mesh(mesh):
        check(problem, problem.layer(), mesh, specs_for(problem, **layout))


def test_a_joined_weight_cannot_be_split_between_its_halves():
    problem, mesh = sharded_problem(), make_mesh()
    inputs, ids, _ = place(problem, mesh, specs_for(problem, inner="a"))
    with pytest.raises(ValueError, match=r"Pass w_in as the pair \(w_gate, w_up\)"):
        jax.eval_shape(problem.layer(), inputs, ids)


@pytest.mark.filterwarnings("ignore:.*Auto axes")
def test_auto_sharding_is_right():
    problem = sharded_problem(bias=True)
    check(problem, problem.layer(), make_mesh(AxisType.Auto), specs_for(problem, tokens="a", experts="b"))


def test_expert_parallelism_exchanges_each_token_once():
    problem, mesh = sharded_problem(bias=True), make_mesh(AxisType.Auto)
    mesh = jax.sharding.Mesh(mesh.devices[0], ("a",))
    specs = specs_for(problem, tokens="a", experts="a")
    check(problem, mapped_layer(problem, mesh, specs, axis_name="a"), mesh, specs, EXCHANGE)


@pytest.mark.parametrize(
    ("tokens", "axis_name", "check_vma", "options"),
    [
        (("a", "b"), ("a", "b"), True, {"dtype": jax.numpy.bfloat16, "pair": True}),
        (("a", "b"), "b", True, {"activation": interleaved_swiglu}),
        (("a", "b"), "b", False, {}),
        ("a", None, True, {}),
    ],
    ids=["two axes", "with data parallelism", "unchecked", "replicated experts"],
)
def test_inside_shard_map(tokens, axis_name, check_vma, options):
    problem, mesh = sharded_problem(bias=True, **options), make_mesh()
    specs = specs_for(problem, tokens=tokens, experts=axis_name)
    check(problem, mapped_layer(problem, mesh, specs, check_vma, axis_name=axis_name), mesh, specs)


@pytest.mark.filterwarnings("ignore:.*Auto axes")
@pytest.mark.parametrize(
    ("other", "inner"), [(AxisType.Auto, "b"), (AxisType.Explicit, "b"), (AxisType.Explicit, None)]
)
def test_expert_parallelism_with_only_its_own_axis_manual(other, inner):
    problem, mesh = sharded_problem(pair=True, bias=True, dtype=jax.numpy.bfloat16), make_mesh(other)
    manual, specs = (specs_for(problem, tokens="a", experts="a", inner=axis) for axis in (None, inner))
    layer = jax.shard_map(problem.layer(axis_name="a"), in_specs=manual[:2], out_specs=manual[2], axis_names={"a"})
    with jax.set_mesh(mesh):
        check(problem, layer, mesh, specs)


def test_the_layer_is_a_scan_carry_inside_shard_map():
    problem, mesh = sharded_problem(), make_mesh()
    specs = specs_for(problem, tokens="a", experts="a")
    layer = jax.checkpoint(problem.layer(axis_name="a"))

    def scanned(inputs, ids):
        return lax.scan(lambda x, _: (layer(inputs | {"x": x}, ids), None), inputs["x"], length=1)[0]

    check(problem, jax.shard_map(scanned, mesh=mesh, in_specs=specs[:2], out_specs=specs[2]), mesh, specs)


@pytest.mark.parametrize("experts", [None, "b"])
def test_vmap_over_a_sharded_batch(experts):
    problem, mesh = make_problem((2, 6)), make_mesh()

    def layer(inputs, ids):
        one = lambda x, gates, ids: problem.layer()(inputs | {"x": x, "gates": gates}, ids)  # noqa: E731
        return jax.vmap(one)(inputs["x"], inputs["gates"], ids)

    with jax.set_mesh(mesh):
        check(problem, layer, mesh, specs_for(problem, tokens="a", experts=experts))


def test_route_on_an_explicit_mesh_sorts_globally():
    ids = sharded_problem().expert_ids
    routing = jc.route(jax.device_put(ids, NamedSharding(make_mesh(), P("a"))), E)
    np.testing.assert_array_equal(routing.order, np.argsort(ids.ravel(), kind="stable"))
