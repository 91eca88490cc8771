"""Sums between devices and over an exchange's rounds have one device's range, and nearly its error."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from moe_oracle import Problem, assert_matches_oracle, make_problem, oracle, specs_for, with_gradients
from moe_shards import make_mesh, mapped_layer, place

import jax_cutlass as jc

pytestmark = pytest.mark.filterwarnings("ignore:.*Auto:UserWarning")

ALL_TO_ALL = {"exchange": "all_to_all"}
BOTH = "a", "b"
LAYOUTS = {
    "fsdp": ({"tokens": BOTH, "features": "a"}, {}),
    "tensor": ({"inner": BOTH}, {}),
    "experts": ({"experts": "a"}, {}),
    "all_gather": ({"tokens": "a", "experts": "a", "inner": "b"}, {"exchange": "all_gather"}),
    "all_to_all": ({"tokens": "a", "experts": "a", "inner": "b"}, ALL_TO_ALL),
    "rounds": ({"tokens": BOTH, "experts": "a"}, ALL_TO_ALL | {"capacity_factor": 0.25}),
}


def cancelling(across):
    """A float16 problem whose results fit that dtype, though their parts from each half of one axis do not."""

    def full(shape, value=1):
        return np.full(shape, value, np.float16)

    def signs(length):
        return np.repeat([12, -11], length // 2)

    w_in, w_out, dy = {
        "tokens": (1 / 8, 1 / 8, 512 * signs(64)[:, None]),
        "experts": (100, signs(2)[:, None, None], 1),
        "inner": (100, signs(8)[:, None], 1),
    }[across]
    inputs = {"x": full((64, 8)), "w_in": full((2, 8, 8), w_in), "w_out": full((2, 8, 8), w_out)}
    inputs |= {"bias_in": full((2, 8), 0), "bias_out": full((2, 8), 0)}
    inputs["gates"] = np.ones((64, 2), np.float32 if across == "experts" else np.float16)
    return Problem(inputs, np.tile(np.int32([0, 1]), (64, 1)), full((64, 8), dy), "relu")


def assert_exact(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.float64(a), b), got, want)


@pytest.mark.parametrize("layout", [*LAYOUTS, "auto", "shard_map", "function"])
def test_a_float16_layer_has_one_device_s_range(layout):
    axes, options = LAYOUTS.get(layout, ({"tokens": BOTH}, {}) if layout == "auto" else LAYOUTS["all_to_all"])
    mesh, step = make_mesh(AxisType.Auto if layout == "auto" else AxisType.Explicit), None
    for problem in map(cancelling, ("inner", "tokens", "experts")):
        if layout in ("shard_map", "function"):
            axes = {"tokens": BOTH, "experts": "a"}
        specs, layer = specs_for(problem, **axes), problem.layer(**options)
        if layout == "shard_map":
            layer = mapped_layer(problem, mesh, specs, axis_name="a")
        elif layout == "function":
            layer = dataclasses.replace(problem, activation=jax.nn.relu).layer()
        step = step or jax.jit(with_gradients(layer))
        assert_exact(step(*place(problem, mesh, specs)), oracle(problem))


def test_a_float16_layer_has_forward_mode_across_devices():
    problem = cancelling("experts")
    axes, options = LAYOUTS["rounds"]
    inputs, ids, _ = place(problem, make_mesh(), specs_for(problem, **axes))
    # The layer is of degree 1 in each of x, both weights and the gates.
    y, dy = jax.jit(lambda inputs: jax.jvp(lambda a: problem.layer(**options)(a, ids), [inputs], [inputs]))(inputs)
    assert_exact((y, dy), (6400, 4 * 6400))


@pytest.mark.gpu
@pytest.mark.simulated
def test_the_kernels_give_a_float16_layer_s_parts_in_float32():
    problem = make_problem((8,), bias=True, dtype=np.float16)
    layer = problem.layer(axis_name="a", exchange="all_to_all", capacity_factor=0.5, implementation="cutlass")

    def on_one_shard(inputs, ids):
        return jax.vmap(layer, axis_name="a")(*jax.tree.map(lambda a: a[None], (inputs, ids)))[0]

    assert_matches_oracle(problem, jax.jit(with_gradients(on_one_shard))(*problem.arguments), "one shard")


OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])
PRODUCTS = {
    "matmul": jc.matmul,
    "grouped": lambda x, w: jc.grouped_matmul(x, w[None], np.int32([8])),
    "contracted": lambda x, w: jc.ragged_dot_general(x, w, np.int32([8]), OVER_ROWS)[0],
    "multi": lambda x, w: jc.multi_matmul([x], [w])[0],
    "vmap": lambda x, w: jax.vmap(jc.matmul, (0, None))(x, w),
}


@pytest.mark.parametrize(
    ("product", "kind"),
    [
        *((name, "explicit") for name in ("grouped", "contracted", "vmap")),
        ("matmul", "shard_map"),
        ("multi", "auto"),
    ],
)
def test_a_float16_product_has_one_device_s_range(product, kind):
    mesh = make_mesh(AxisType.Auto if kind == "auto" else AxisType.Explicit)
    signs, small = 4 * np.repeat([12, -11], 4), np.full((8, 8), 1 / 64)
    by_row, large = signs[:, None] + 0 * small, 512 + 0 * small
    cases = {
        "m": ((large, small, by_row), (P("a"), P(), P("a"))),
        "n": ((small, large, by_row.T), (P(), P(None, "a"), P(None, "a"))),
        "k": ((large, by_row, small), (P(None, "a"), P("a"), P())),
    }
    for split, (arrays, specs) in cases.items():
        function = PRODUCTS[product]
        if kind == "shard_map":
            if split == "k":  # That sum is the caller's.
                continue
            function = jax.shard_map(function, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])

        def step(x, w, dy, function=function):
            y, pull = jax.vjp(function, x, w)
            return y, *pull(dy)

        x, w, dy = arrays
        placed = [jax.device_put(np.float16(a), NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]
        assert_exact(jax.jit(step)(*placed), (x @ w, dy @ w.T, x.T @ dy))


def error_ratios(problem, axes, options):
    """For `y` and each gradient, the error across devices over one device's."""
    sharded = jax.jit(with_gradients(problem.layer(**options)))(
        *place(problem, make_mesh(), specs_for(problem, **axes))
    )
    alone = jax.jit(with_gradients(problem.layer()))(*problem.arguments)

    def ratio(sharded, alone, want):
        return float(np.linalg.norm(np.float64(sharded) - want) / np.linalg.norm(np.float64(alone) - want))

    return jax.tree.map(ratio, sharded, alone, oracle(problem))


@pytest.mark.parametrize("layout", ["fsdp", "all_gather", "rounds"])
def test_a_bfloat16_layer_has_nearly_one_device_s_error(layout):
    problem = make_problem((256,), 64, 32, 4, 4, pair=True, bias=True, gates_dtype=jnp.bfloat16)
    ratios = error_ratios(problem, *LAYOUTS[layout])
    assert max(jax.tree.leaves(ratios)) < 1.5, ratios


@pytest.mark.parametrize(("exchange", "factor"), [("all_to_all", 0.125), ("all_gather", 0.004)])
def test_error_does_not_build_up_over_rounds(exchange, factor):
    problem = make_problem((512,), 64, 32, 4, 2, bias=True)
    problem = dataclasses.replace(problem, expert_ids=0 * problem.expert_ids)
    ratios = error_ratios(problem, {"tokens": BOTH, "experts": BOTH}, {"exchange": exchange, "capacity_factor": factor})
    assert max(jax.tree.leaves(ratios)) < 1.5, ratios


def test_a_gradient_summed_over_two_kinds_of_axis_is_rounded_once():
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal((128, 128)).astype(jnp.bfloat16) for _ in range(3))
    gradient = jax.jit(lambda x, w, dy: jax.vjp(functools.partial(jc.matmul, x), w)[1](dy)[0])
    placed = jax.device_put((x, w, dy), tuple(NamedSharding(make_mesh(), P(axes)) for axes in (BOTH, "a", BOTH)))
    want = np.float64(x).T @ np.float64(dy)
    sharded, alone = (np.linalg.norm(np.float64(gradient(*each)) - want) for each in (placed, (x, w, dy)))
    assert sharded < 1.5 * alone


@pytest.mark.parametrize("weights", ["reduced", "fp8", "master", "int4"])
def test_other_kinds_of_weight_beside_float16_give_what_one_device_gives(weights):
    problem, mesh = make_problem((16,), 32, 32, dtype=np.float16), make_mesh()
    options = {"quantize": "fp8"} if weights in ("fp8", "master") else {}
    if weights == "master":
        problem.inputs["w_in"] = np.float32(problem.inputs["w_in"])

    def layer(inputs, ids):
        if weights == "int4":
            inputs = inputs | {"w_in": jc.quantize_int4(jax.lax.stop_gradient(inputs["w_in"]), group_size=32)}
        if weights == "reduced" and not jax.sharding.get_abstract_mesh().empty:
            inputs = inputs | {"w_out": jax.reshard(inputs["w_out"], P("a", reduced={"b"}))}
        return problem.layer(**options, **ALL_TO_ALL)(inputs, ids)

    step = jax.jit(with_gradients(layer))
    with jax.set_mesh(mesh):
        got = step(*place(problem, mesh, specs_for(problem, tokens=BOTH, experts="a")))
    for a, b in zip(*map(jax.tree.leaves, (got, step(*problem.arguments))), strict=True):
        assert a.dtype == b.dtype and np.linalg.norm(np.float64(a) - np.float64(b)) <= 2e-3 * np.linalg.norm(
            np.float64(b)
        )
