"""`Router` and `moe_block` against float64, under JAX's transformations, and on meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from block_oracle import FORMATS, as_float64, assert_block_is_right, make_block, oracle
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close

import jax_cutlass as jc

WHOLE = {"shared": 24, "shared_gate": True, "bias": True, "h": 16, "i": 8}


def run(block, **options):
    return jc.moe_block(**block, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format):
    assert_block_is_right(
        *make_block(format=format, shared=256, shared_gate=True), epsilons=12 if "fp8" in format else 3
    )


@pytest.mark.parametrize(
    "case",
    [
        {"tokens": (), "norm": False, "residual": False},
        {"tokens": (2, 3), "pair": True, "dtype": jnp.float16, "router_dtype": np.float32, **WHOLE},
        {"tokens": (0,), **WHOLE},
        {"e": 8, "score": "sigmoid", "bias_scale": 0.1, "num_groups": 4, "top_groups": 2, "scale": 2.5},
        {"activation": "relu2", "shared": 128, "shared_format": "int4", "score": "sqrtsoftplus", "normalize": False},
    ],
    ids=str,
)
def test_options(case):
    assert_block_is_right(*make_block(**case), case.get("activation", "swiglu"))


def test_transposed_weights_and_a_function_as_the_activation():
    block, numbers = make_block(**WHOLE)
    block |= jax.tree.map(lambda w: w.mT, {name: block[name] for name in ("w_in", "w_out", "shared")})
    y = run(
        block,
        transpose_w=True,
        activation=lambda pre: jax.nn.silu(pre[:, : pre.shape[1] // 2]) * pre[:, pre.shape[1] // 2 :],
    )
    assert_all_close(y, oracle(numbers, y.dtype), y.dtype)


def test_a_float32_residual_stays_float32():
    block, numbers = make_block(**WHOLE)
    y = run(block | {"residual": np.float32(block["residual"]) + 4096})
    assert y.dtype == jnp.float32
    assert_all_close(y - 4096, oracle(numbers, jnp.bfloat16), jnp.bfloat16)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_derivatives_are_float64s_differences(wrap):
    block, numbers = make_block(**WHOLE, dtype=np.float32)
    dy = np.random.default_rng(1).standard_normal(block["x"].shape, np.float32)
    gradients = jax.jit(jax.grad(wrap(lambda block: (run(block) * dy).sum())))(block)
    leaves, tree = jax.tree.flatten(numbers)
    steps, slopes = [np.random.default_rng(2).standard_normal(leaf.shape, np.float32) for leaf in leaves], []
    for moved, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        ends = [
            [a + (i == moved) * size * np.float64(steps[i]) for i, a in enumerate(leaves)] for size in (1e-6, -1e-6)
        ]
        slopes.append(np.subtract(*(oracle(tree.unflatten(end), np.float64) for end in ends)) / 2e-6)
        np.testing.assert_allclose(np.vdot(gradient, steps[moved]), np.vdot(slopes[-1], dy), 2e-3, err_msg=str(path))
    _, tangent = jax.jit(lambda *both: jax.jvp(wrap(run), both[:1], both[1:]))(block, tree.unflatten(steps))
    assert_all_close(tangent, sum(slopes), np.float32)


@pytest.mark.parametrize("size", [0, 1e-9, 1, 1e9])
def test_the_batch_invariant_norm_is_as_exact(size):
    block, _ = make_block(h=1000, i=8, residual=False, dtype=np.float32)
    block["x"] = np.float32(size * block["x"] ** 3)
    with jc.batch_invariant():
        y, tangent = jax.jit(lambda x: jax.jvp(lambda x: run(block | {"x": x}, epsilon=1e-24), [x], [x]))(block["x"])
    assert_all_close(y, oracle(as_float64(block), np.float32, epsilon=1e-24), np.float32)
    assert np.abs(tangent).max() <= 1e-4 * np.abs(y).max()  # The norm undoes any scaling of x.


def test_stacked_layers_scan_and_map():
    blocks, numbers = zip(*(make_block(**WHOLE, seed=seed) for seed in range(3)), strict=True)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *blocks)
    expected = np.stack([oracle(each, jnp.bfloat16) for each in numbers])
    assert_all_close(jax.jit(jax.vmap(run))(stacked), expected, jnp.bfloat16)
    assert_all_close(jax.lax.scan(lambda _, block: (None, run(block)), None, stacked)[1], expected, jnp.bfloat16)
    by_token = jax.vmap(lambda x, residual: run(blocks[0] | {"x": x, "residual": residual}))
    assert_all_close(jax.jit(by_token)(blocks[0]["x"], blocks[0]["residual"]), expected[0], jnp.bfloat16)


def test_mapped_gradients_through_frozen_experts_are_the_whole_batchs():
    block, _ = make_block((3, 2), **WHOLE, dtype=np.float32)
    gradient = jax.value_and_grad(lambda x: jnp.square(run(block | {"x": x, "residual": x})).sum())
    (total, expected), (losses, mapped) = jax.jit(gradient)(block["x"]), jax.jit(jax.vmap(gradient))(block["x"])
    assert_all_close((losses.sum(), mapped), as_float64((total, expected)), np.float32)


def specs_of(block, tokens=None, experts=None, inner=None, features=None):
    specs = {
        "x": P(tokens, features),
        "residual": P(tokens),
        "w_in": P(experts, None, inner),
        "w_out": P(experts, inner),
        "bias_in": P(experts),
        "bias_out": P(experts),
        "shared": (P(None, inner), P(inner)),
    }
    return jax.tree.broadcast({name: specs.get(name, P()) for name in block}, block)


def step(block, **options):
    y, pull = jax.vjp(lambda block: run(block, **options), block)
    return y, pull(y)[0]


@pytest.mark.parametrize(
    "axes",
    [{"tokens": ("a", "b")}, {"tokens": "a", "experts": "a", "inner": "b"}, {"experts": "a", "features": "b"}],
    ids=str,
)
def test_explicit_meshes(axes):
    block, numbers = make_block((8,), **WHOLE, pair=True, dtype=np.float32)
    expected = jax.jit(step)(block)[1]
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)):
        placed = jax.device_put(block, specs_of(block, **axes))
        y, gradients = jax.jit(step)(placed)
        assert jax.typeof(y) == jax.typeof(placed["x"])
    assert_all_close((y, gradients), (oracle(numbers, np.float32), as_float64(expected)), np.float32)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("Auto", jnp.bfloat16), ("Explicit", jnp.float16), ("Explicit", jnp.bfloat16)]
)
@pytest.mark.filterwarnings("ignore:jax_cutlass splits a call")
def test_gathered_weights_and_a_mapped_batch_on_a_mesh(kind, dtype):
    block, numbers = make_block((2, 3), **WHOLE, dtype=dtype, pair=True)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        placed = jax.device_put(block, specs_of(block, tokens="a", inner="a"))
        by_row = jax.vmap(lambda x, residual: run(block | {"x": x, "residual": residual}))
        results = jax.jit(run)(placed), jax.jit(by_row)(placed["x"], placed["residual"])
    assert_all_close(results, [oracle(numbers, dtype)] * 2, dtype)


@pytest.mark.parametrize("axis_name", [None, "a"])
def test_shard_map(axis_name):
    block, numbers = make_block((8,), **WHOLE)
    specs = specs_of(block, "a", axis_name)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))):
        mapped = jax.shard_map(lambda block: run(block, axis_name=axis_name), out_specs=P("a"))
        y = jax.jit(mapped)(jax.device_put(block, specs))
    assert_all_close(y, oracle(numbers, y.dtype), y.dtype)


def test_a_router_is_its_product_and_choose_experts():
    block, numbers = make_block(**WHOLE, score="sigmoid", bias_scale=0.1)
    router, x = block["router"], block["x"]
    logits = router.logits(x)
    np.testing.assert_allclose(
        logits, numbers["x"] @ numbers["router"].weight + numbers["router"].logit_bias, atol=1e-6
    )
    for ids in (None, np.array([[3, -1]] * 5)):
        expected = jc.choose_experts(logits, 2, score="sigmoid", bias=router.bias, expert_ids=ids)
        jax.tree.map(np.testing.assert_array_equal, router(x, ids), expected)
    assert repr(router).startswith("Router(weight=bfloat16[16, 4], logit_bias=bfloat16[4], bias=float32[4], top_k=2")


def test_a_router_that_holds_expert_ids_takes_those():
    ids = np.array([[3, 0]] * 5)
    block, numbers = make_block(**WHOLE, expert_ids=ids)
    y = jax.jit(run)(block)
    assert_all_close(y, oracle(numbers, y.dtype), y.dtype)


def test_an_exported_program_takes_a_router():
    block, numbers = make_block(**WHOLE, score="sigmoid", scale=2)
    exported = jax.export.export(jax.jit(run), platforms=["cpu"])(block)
    y = jax.export.deserialize(exported.serialize()).call(block)
    assert_all_close(y, oracle(numbers, y.dtype), y.dtype)


def test_explain_lists_the_parts():
    rows = jc.explain(run, make_block(**WHOLE)[0], implementation="xla")
    assert {"choose_experts", "activated_product", "combine"} <= {row.op for row in rows}
    assert all(row.reason == "requested" for row in rows)


def ones(*shape):
    return np.ones(shape, jnp.bfloat16)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"router": ones(16, 4)}, TypeError, "router must be a Router"),
        ({"router": jc.Router(ones(16, 5), 2)}, ValueError, "a column for each of the 4 experts"),
        ({"router": jc.Router(ones(8, 4), 2)}, ValueError, r"the router's weight \[h, e\]"),
        ({"router": jc.Router(ones(16, 4), 2, logit_bias=ones(3))}, ValueError, "logit_bias must have shape"),
        ({"router": jc.Router(ones(16, 4), 2, bias=ones(3))}, ValueError, "bias must have shape"),
        ({"norm": ones(8)}, ValueError, "norm must have shape"),
        ({"epsilon": -1}, ValueError, "epsilon must be finite"),
        ({"epsilon": ones()}, TypeError, "epsilon must be a Python number"),
        ({"residual": ones(16)}, ValueError, "residual must have shape"),
        ({"shared": None}, ValueError, "there is none"),
        ({"shared_gate": ones(16, 1)}, ValueError, "shared_gate must have shape"),
        ({"shared": ones(16, 8)}, TypeError, "shared must be the pair"),
        ({"shared": (ones(1, 16, 16), ones(1, 8, 16))}, ValueError, "no expert axis"),
        ({"shared": (ones(16, 8), ones(8, 16))}, ValueError, "in shared.*w_in must have shape"),
        ({"top_k": 2}, TypeError, "no option 'top_k'"),
    ],
)
def test_wrong_arguments(wrong, error, message):
    block = make_block(**WHOLE)[0] | wrong
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: run(block))


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (ones(4), {}, ValueError, r"\[h, e\]"),
        (ones(16, 1), {}, ValueError, "top_k must be at most"),
        (ones(16, 4), {"score": "tanh"}, ValueError, "score must be"),
        (ones(16, 4), {"groups": 2}, TypeError, "no option 'groups'"),
    ],
)
def test_wrong_routers(weight, options, error, message):
    with pytest.raises(error, match=message):
        jc.Router(weight, 2, **options)
