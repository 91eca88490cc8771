"""The products on several CPU devices: their values, their gradients and the collectives that they cost."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from product_lowering import custom_calls
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import Problem

import jax_cutlass as jc


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := make_mesh()):
        yield mesh


def place(mesh, array, spec):
    return jax.device_put(array, NamedSharding(mesh, spec))


def spec_of(array):
    return jax.typeof(array).sharding.spec


def collectives(compiled):
    """What a compiled program exchanges. Operands that share a collective are counted one by one."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    calls = re.findall(rf" ({kinds})(?:-start)?\(([^)]*)\)", compiled.as_text())
    return dict(collections.Counter(kind for kind, operands in calls for _ in range(operands.count("%"))))


def check_sharded(mesh, problem, specs, result, styles=("ragged", "wild"), **options):
    """Checks values, gradients and their shardings, and returns the executable."""
    function, compiled = differentiated(**problem.options, **options), None
    for style in styles:
        arrays, dy = problem.draw(style)
        placed = {name: place(mesh, array, specs.get(name, P())) for name, array in arrays.items()}
        arguments = placed, place(mesh, dy, result)
        compiled = compiled or function.lower(*arguments).compile()
        got = compiled(*arguments)
        assert_matches_oracle(got, arrays, dy, **problem.options)
        for name, value in got.items():
            assert jax.typeof(value).sharding == jax.typeof(placed.get(name, arguments[1])).sharding, name
    return compiled


ROWS, COLUMNS, BOTH, WHOLE = P("data", None), P(None, "model"), P("data", "model"), P(None, None)
# x, w, out_sharding, the result, and the collectives of the forward and backward passes together.
LAYOUTS = {
    "data": (ROWS, P(), None, ROWS, {"all-reduce": 1}),
    "columns": (P(), P(None, None, "model"), None, COLUMNS, {"all-reduce": 1}),
    "contraction": (COLUMNS, P(None, "model"), WHOLE, WHOLE, {"all-reduce": 1}),
    "contraction, scattered": (
        *(COLUMNS, P(None, "model"), P("model"), P("model", None)),
        {"reduce-scatter": 1, "all-gather": 1},
    ),
    "fsdp on k": (ROWS, P(None, "data"), None, ROWS, {"all-gather": 1, "reduce-scatter": 1}),
    "fsdp on n": (ROWS, P(None, None, "data"), None, ROWS, {"all-gather": 1, "reduce-scatter": 1}),
    "fsdp and tensor": (
        *(ROWS, P(None, "data", "model"), None, BOTH),
        {"all-gather": 1, "reduce-scatter": 1, "all-reduce": 1},
    ),
    "rows on both axes": (P(("data", "model")), P(), None, P(("data", "model"), None), {"all-reduce": 1}),
}
GROUP_LAYOUTS = {
    "fsdp on groups": (ROWS, P("data"), None, ROWS, {"all-gather": 1, "reduce-scatter": 1}),
    "experts": (P(), P("model"), None, WHOLE, {"all-reduce": 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS | GROUP_LAYOUTS)
def test_grouped_layouts(mesh, layout):
    x, w, out_sharding, result, expected = (LAYOUTS | GROUP_LAYOUTS)[layout]
    compiled = check_sharded(mesh, Problem(48, 16, 24, 4), {"x": x, "w": w}, result, out_sharding=out_sharding)
    assert collectives(compiled) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_layouts(mesh, layout):
    x_spec, w_spec, out_sharding, result, expected = LAYOUTS[layout]
    arrays, dy = Problem(48, 16, 24, 1).draw("full")

    def function(x, w, dy):
        y, pull = jax.vjp(functools.partial(jc.matmul, out_sharding=out_sharding), x, w)
        return y, *pull(dy)

    arguments = place(mesh, arrays["x"], x_spec), place(mesh, arrays["w"][0], P(*w_spec[1:])), place(mesh, dy, result)
    compiled = jax.jit(function).lower(*arguments).compile()
    y, dx, dw = compiled(*arguments)
    assert_matches_oracle({"y": y, "x": dx, "w": np.asarray(dw)[None]}, arrays, dy)
    assert spec_of(y) == result
    assert collectives(compiled) == expected


OPTIONS = "row_scale bias alpha c beta offset"


@pytest.mark.parametrize(
    ("features", "specs", "out_sharding", "result"),
    [
        (OPTIONS, {"x": BOTH, "w": P(None, "model"), "c": ROWS, "group_sizes": P()}, None, ROWS),
        (f"{OPTIONS} transposed", {"x": ROWS, "w": P("model"), "bias": P("model")}, BOTH, BOTH),
        (f"{OPTIONS} gather scatter", {"x": ROWS, "gather": P("data"), "w": P(None, None, "model")}, BOTH, BOTH),
        ("gather unique", {"x": ROWS, "scatter": P("model"), "group_sizes": P("data")}, None, WHOLE),
        ("gather bias", {"x": ROWS, "w": P(None, "model")}, ROWS, ROWS),
    ],
)
def test_every_option_on_a_mesh(mesh, features, specs, out_sharding, result):
    check_sharded(mesh, Problem(48, 16, 24, 4, features), specs, result, out_sharding=out_sharding)


@pytest.mark.parametrize(("x_spec", "w_spec"), [(ROWS, P(None, "data")), (P(), P())])
def test_eager_call_outside_set_mesh(x_spec, w_spec):
    mesh, (arrays, dy) = make_mesh(), Problem(48, 16, 24, 4).draw("ragged")
    x, w = place(mesh, arrays["x"], x_spec), place(mesh, arrays["w"], w_spec)
    assert_matches_oracle({"y": jc.grouped_matmul(x, w, arrays["group_sizes"])}, arrays, dy)
    y = jc.grouped_matmul(x, w, arrays["group_sizes"], out_sharding=NamedSharding(mesh, BOTH))
    assert_matches_oracle({"y": y}, arrays, dy)
    assert y.sharding.spec == BOTH


def test_leading_and_batch_dimensions_keep_their_shardings(mesh):
    x, w = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32) for shape in ((4, 6, 8), (4, 8, 2)))
    placed, mapped = place(mesh, x, BOTH), jax.vmap(jc.matmul)
    batched = functools.partial(jc.dot_general, dimension_numbers=(((2,), (1,)), ((0,), (0,))))
    for product, weight in ((jc.matmul, w[0]), (batched, w), (mapped, w)):
        arguments = placed, place(mesh, weight, P("data") if weight.ndim == 3 else P())
        compiled = jax.jit(product).lower(*arguments).compile()
        assert_close(compiled(*arguments), x @ weight)
        assert spec_of(compiled(*arguments)) == P("data", "model", None)
        # An older JAX gathers the axis of a vmap on the way into any shard_map.
        assert collectives(compiled) == {} or (product is mapped and jax.__version_info__ < (0, 11, 2))


@pytest.mark.parametrize(("x_spec", "w_spec"), [(P("data"), P()), (P(None, "data"), P()), (BOTH, P(None, "model"))])
def test_vmap_of_grad_on_a_mesh(mesh, x_spec, w_spec):
    x, w = place(mesh, np.ones((2, 8, 4), jnp.bfloat16), x_spec), place(mesh, np.ones((2, 4, 6), jnp.bfloat16), w_spec)
    gradient = jax.grad(lambda w, x: jc.grouped_matmul(x, w, np.array([3, 4])).sum())
    assert_close(jax.jit(jax.vmap(gradient, (None, 0)))(w, x), np.broadcast_to([[[3]], [[4]]], (2, 2, 4, 6)))


def test_gradient_of_gradient_on_a_mesh(mesh):
    x, w = place(mesh, np.ones((8, 4), np.float32), ROWS), place(mesh, np.ones((2, 4, 6), np.float32), P(None, "data"))
    gradient = jax.grad(lambda w, x: jc.grouped_matmul(x, w, np.array([3, 4])).sum())
    assert_close(jax.jit(jax.grad(lambda x: gradient(w, x).sum()))(x), np.repeat([[6]] * 7 + [[0]], 4, 1))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_replicated_weight_gets_its_psum(mesh, check_vma):
    x, w = place(mesh, np.ones((16, 8), jnp.bfloat16), ROWS), place(mesh, np.ones((1, 8, 8), jnp.bfloat16), P())

    @jax.shard_map(in_specs=(ROWS, P()), out_specs=ROWS, check_vma=check_vma)
    def product(x, w):
        return jc.grouped_matmul(x, w, np.array([8]))

    assert_close(jax.jit(jax.grad(lambda w: product(x, w).sum()))(w), 16)


def test_every_replicated_operand_gets_its_psum(mesh):
    problem = Problem(48, 16, 24, 4, f"gather scatter {OPTIONS}")
    arrays, dy = problem.draw("wild")
    columns = {"w": P(None, None, "model"), "bias": COLUMNS, "c": COLUMNS}
    specs = {name: columns.get(name, P()) for name in arrays}
    results = {"y": COLUMNS} | {name: specs[name] for name in ("x", "w", "row_scale", "bias", "alpha", "c", "beta")}
    function = jax.shard_map(differentiated(**problem.options), in_specs=(specs, COLUMNS), out_specs=results)
    placed = jax.tree.map(functools.partial(place, mesh), (arrays, dy), (specs, COLUMNS))
    assert_matches_oracle(jax.jit(function)(*placed), arrays, dy)


def test_scan_carry_inside_shard_map(mesh):
    @jax.shard_map(in_specs=(ROWS, P()), out_specs=ROWS)
    def layers(x, weights):
        return jax.lax.scan(lambda x, w: (jc.grouped_matmul(x, w, np.array([8])), None), x, weights)[0]

    x, weights = place(mesh, np.ones((16, 4), np.float32), ROWS), place(mesh, np.ones((2, 1, 4, 4), np.float32), P())
    total, gradient = jax.jit(jax.value_and_grad(lambda weights: layers(x, weights).sum()))(weights)
    assert_close(total, 16 * 4 * 16)
    assert_close(gradient, 16 * 4)


def test_explicit_axis_inside_shard_map(mesh):
    @jax.shard_map(in_specs=(ROWS, P()), out_specs=ROWS, axis_names={"data"})
    def product(x, w):
        return jc.grouped_matmul(x, w, np.array([3, 4]))

    x, w = np.ones((16, 4), np.float32), np.ones((2, 4, 6), np.float32)
    x, w = place(mesh, x, ROWS), place(mesh, w, P(None, None, "model"))
    assert_close(jax.jit(jax.grad(lambda w: product(x, w).sum()))(w), np.broadcast_to([[[6]], [[8]]], w.shape))


@pytest.mark.filterwarnings("ignore:.*Auto axes")
def test_explicit_and_auto_axes_together():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        check_sharded(mesh, Problem(48, 16, 24, 4), {"x": ROWS, "w": P(None, "data", "model")}, ROWS)


def test_the_kernels_are_given_one_share(mesh):
    x, w = place(mesh, np.ones((64, 16), jnp.bfloat16), ROWS), np.ones((2, 16, 48), jnp.bfloat16)
    product = functools.partial(jc.grouped_matmul, implementation="cutlass")
    (call,) = custom_calls(product, x, place(mesh, w, P(None, "data", "model")), np.array([30, 30]))
    assert "tensor<32x16xbf16>, tensor<2x16x24xbf16>" in call


def test_xla_partitions_an_auto_sharded_dense_product():
    x, w = np.ones((4, 16, 2048), jnp.bfloat16), np.ones((4, 2048, 2048), jnp.bfloat16)
    assert len(custom_calls(jax.vmap(jc.matmul), x, w)) == 1
    assert custom_calls(jax.vmap(jc.matmul), place(make_mesh(AxisType.Auto), x, ROWS), w) == []


@pytest.mark.filterwarnings("ignore:.*Auto axes")
def test_an_auto_sharded_call_is_right_and_flagged():
    mesh, problem = make_mesh(AxisType.Auto), Problem(48, 16, 24, 4, "gather")
    arrays, dy = problem.draw("wild")
    placed = arrays | {"x": place(mesh, arrays["x"], ROWS), "w": place(mesh, arrays["w"], P("model"))}
    assert_matches_oracle(differentiated()(placed, dy), arrays, dy)
    assert "all-gather" in jc.explain(jc.grouped_matmul, **placed)[0].reason
    assert "all-gather" not in jc.explain(jc.grouped_matmul, **arrays)[0].reason


def test_explain_shows_one_share(mesh):
    x, w = place(mesh, np.ones((16, 4), np.float32), ROWS), place(mesh, np.ones((4, 6), np.float32), COLUMNS)
    (call,) = jc.explain(jc.matmul, x, w)
    assert call.shapes == "x=float32[8,4] w=float32[1,4,3]"
    assert "all-gather" not in call.reason
