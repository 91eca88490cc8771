"""FSDP gathers weights as the products read them, and gives one device's results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close, make_problem, specs_for, with_gradients
from moe_shards import place

import jax_cutlass as jc


def mesh_of(*shape):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], (AxisType.Explicit,) * len(shape), devices=jax.devices("cpu"))


def gathered(compiled):
    """The dtypes of the large all-gathers. XLA's CPU compiler sends FP8 as float16, and bfloat16 as float32."""
    found = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather\(", compiled.as_text())
    return {dtype for dtype, shape in found if np.prod(list(map(int, shape.split(",")))) >= 2**14}


def assert_like_one_device(got, want):
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        limit = 2e-5 if a.dtype == jnp.float32 else 6e-3
        assert a.dtype == b.dtype and np.linalg.norm(np.float64(a) - np.float64(b)) <= limit * np.linalg.norm(
            np.float64(b)
        )


@pytest.mark.parametrize(
    ("h", "options", "pair", "sent"),
    [
        (512, {}, False, {"u16"}),
        (512, {"quantize": "fp8"}, True, {"f16"}),
        (256, {"quantize": "fp8", "transpose_w": True}, False, {"f16"}),
    ],
    ids=["16 bits", "FP8", "shards inside blocks"],
)
def test_master_weights_are_rounded_before_they_are_gathered(h, options, pair, sent):
    problem = make_problem((16,), h, 128, 4, 2, pair=pair)
    specs, turned = specs_for(problem, tokens="a", features="a"), options.get("transpose_w")
    for name in "w_in", "w_out":
        problem.inputs[name] = jax.tree.map(
            lambda w: np.float32(w.mT if turned else w) * np.float32(1.001), problem.inputs[name]
        )
        specs[0][name] = jax.tree.map(lambda spec: P(spec[0], spec[2], spec[1]) if turned else spec, specs[0][name])
    step, arguments = jax.jit(with_gradients(problem.layer(**options))), place(problem, mesh_of(4), specs)
    compiled = step.lower(*arguments).compile()
    assert gathered(compiled) == sent
    assert_like_one_device(compiled(*arguments), step(*problem.arguments))


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_beside_an_exchange_s_rounds(quantize):
    problem = make_problem((16,), 256, 128, 4, 2)
    problem.expert_ids[:] %= 2
    problem.inputs["x"] = np.asarray(jc.quantize_fp8(problem.inputs["x"], block=(1, 128)).dequantize(jnp.bfloat16))
    problem.inputs |= {name: np.float32(problem.inputs[name]) for name in ("w_in", "w_out")}
    step = jax.jit(with_gradients(problem.layer(quantize=quantize, exchange="all_to_all")))
    arguments = place(problem, mesh_of(2, 2), specs_for(problem, tokens=("a", "b"), experts="b", features="a"))
    compiled = step.lower(*arguments).compile()
    assert gathered(compiled) == {"f16" if quantize else "u16"}
    assert_all_close(compiled(*arguments), step(*problem.arguments), jnp.bfloat16)


@pytest.mark.parametrize(
    ("operation", "quantize", "kind"),
    [
        ("grouped_matmul", None, AxisType.Explicit),
        ("grouped_matmul", "fp8", AxisType.Explicit),
        ("grouped_matmul", "fp8", AxisType.Auto),
        ("moe", "fp8", AxisType.Auto),
        ("moe_block", None, AxisType.Auto),
        ("moe_block", "fp8", AxisType.Explicit),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Auto axes")
def test_no_call_gathers_float32_masters(operation, quantize, kind):
    rng = np.random.default_rng(0)
    x, router = rng.standard_normal((6, 256)).astype(jnp.bfloat16), rng.standard_normal((256, 2), np.float32)
    w_in, w_out = (rng.standard_normal(shape, np.float32) / 16 for shape in ((2, 256, 128), (2, 128, 256)))
    options = {"activation": "relu", "quantize": quantize}

    def call(x, w_in, w_out):
        if operation == "moe":
            return jc.moe(x, w_in, w_out, np.int32([[0, 1]] * 6), np.ones((6, 2), np.float32), **options)
        if operation == "moe_block":
            return jc.moe_block(x, jc.Router(router, 2), w_in, w_out, residual=x, **options)
        return jc.grouped_matmul(x, w_in, np.int32([1, 5]), quantize=quantize)

    @jax.jit
    def step(*arguments):
        y, pull = jax.vjp(call, *arguments)
        return y, pull(y)

    with jax.set_mesh(jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu"))):
        arguments = jax.device_put((x, w_in, w_out), (P("a"), P(None, "a"), P(None, None, "a")))
        compiled = step.lower(*arguments).compile()
        got, calls = compiled(*arguments), jc.explain(call, *arguments)
    if quantize or kind == AxisType.Explicit:  # Otherwise it is bfloat16, which test_compiled_meshes.py can tell.
        assert gathered(compiled) == {"f16" if quantize else "u16"}
    assert_all_close(got, step(x, w_in, w_out), jnp.bfloat16)
    assert ("residual=" in calls[-1].shapes) == (operation == "moe_block"), "the combine adds it"
