"""On `Auto` axes, `moe` and the grouped products split their rows, and say once what becomes of the weights."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import product_oracle
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close, assert_matches_oracle, make_problem, oracle, specs_for, with_gradients
from moe_shards import check, collectives, make_mesh, place
from product_problems import Problem

import jax_cutlass as jc

pytestmark = pytest.mark.filterwarnings("ignore:.*Auto axes")


def auto_line():
    return jax.make_mesh((8,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:8])


def test_no_device_holds_every_token():
    problem, mesh = make_problem((56,), 20, 12, 4, 3, dtype=np.float32), auto_line()
    weights = [4 * 20 * 24, 4 * 12 * 20]
    check(problem, problem.layer(), mesh, specs_for(problem, tokens="a"), {"all-reduce": weights})
    calls = jc.explain(problem.layer(), *place(problem, mesh, specs_for(problem, tokens="a"))[:2])
    assert calls[0].shapes == "expert_ids=int32[7,3]"
    assert all("explicit_axes" in call.reason for call in calls)


def test_tokens_that_do_not_divide_are_split_too():
    problem = make_problem((3, 7), bias=True)
    with jax.set_mesh(auto_line()):
        assert_matches_oracle(problem, jax.jit(with_gradients(problem.layer()))(*problem.arguments))
        assert jc.explain(problem.layer(), *problem.arguments[:2])[0].shapes == "expert_ids=int32[3,2]"


def test_beside_an_explicit_expert_axis():
    problem = make_problem(dtype=np.float32)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")[:4])
    arguments = place(problem, mesh, specs_for(problem, tokens="a", experts="a"))
    assert_matches_oracle(problem, jax.jit(with_gradients(problem.layer()))(*arguments))
    assert jc.explain(problem.layer(), *arguments[:2])[0].shapes == "indices=int32[6,2]"


def test_an_axis_that_vmap_has_taken_is_left_to_it():
    problem = make_problem((2, 6), dtype=np.float32)

    def layer(inputs, ids):
        one = lambda x, gates, ids: problem.layer()(inputs | {"x": x, "gates": gates}, ids)  # noqa: E731
        return jax.vmap(one, spmd_axis_name="a")(inputs["x"], inputs["gates"], ids)

    with jax.set_mesh(make_mesh(AxisType.Auto)):
        assert_matches_oracle(problem, jax.jit(with_gradients(layer))(*problem.arguments))


def test_one_warning_names_the_remedy_and_export_works():
    problem, mesh = make_problem(dtype=np.float32), auto_line()
    inputs, ids, _ = place(problem, mesh, specs_for(problem, tokens="a"))

    def model(inputs, ids):
        return problem.layer()(inputs, ids), jc.grouped_matmul(inputs["x"], inputs["w_in"], np.full(4, 6))

    with warnings.catch_warnings(record=True, action="always") as caught:
        exported = jax.export.export(jax.jit(model))(inputs, ids)
    (warning,) = (str(each.message) for each in caught)
    assert "sharded weights are all-gathered" in warning and "jax.sharding.explicit_axes" in warning
    assert_all_close(exported.call(inputs, ids)[0], oracle(problem)[0], np.float32)


def test_a_mesh_that_tracing_cannot_see_is_warned_of():
    def product(x, w):
        return lax.with_sharding_constraint(
            jc.grouped_matmul(x, w, np.array([8, 8])), NamedSharding(auto_line(), P("a"))
        )

    with pytest.warns(UserWarning, match="jax.set_mesh"):
        traced = jax.jit(product).trace(np.ones((16, 8), jnp.bfloat16), np.ones((2, 8, 8), jnp.bfloat16))
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("options", ["row_scale c bias", "gather scatter c"])
def test_grouped_rows_that_do_not_divide(options):
    problem = Problem(45, 16, 24, 4, options)
    with jax.set_mesh(auto_line()):
        function = product_oracle.differentiated(**problem.options)
        for style in ("ragged", "wild"):
            arrays, dy = problem.draw(style)
            product_oracle.assert_matches_oracle(function(arrays, dy), arrays, dy, **problem.options)


@pytest.mark.parametrize("contracted", [False, True])
def test_ragged_products_gather_no_rows(contracted):
    rng, sizes = np.random.default_rng(0), np.array([5, 0, 30], np.int32)
    x, w = (np.float32(rng.integers(-3, 4, shape)) for shape in ((40, 4), (40, 6) if contracted else (3, 4, 6)))
    modes = ((([1], [1]), ([], [])), [0], [0]), ((([0], [0]), ([], [])), [0], [])
    options = {"group_sizes": sizes, "ragged_dot_dimension_numbers": lax.RaggedDotDimensionNumbers(*modes[contracted])}
    product = jax.jit(functools.partial(jc.ragged_dot_general, **options))
    with jax.set_mesh(auto_line()):
        placed = jax.device_put((x, w), (P("a"), P("a") if contracted else P()))
        compiled = product.lower(*placed).compile()
        assert "float32[5,4]" in jc.explain(product, *placed)[0].shapes
    assert collectives(compiled) == ({"all-reduce": [3 * 4 * 6]} if contracted else {})
    np.testing.assert_array_equal(compiled(*placed), lax.ragged_dot_general(x, w, **options))
