"""Problems for `moe_block`, and the block in float64 NumPy."""

import jax
import jax.numpy as jnp
import moe_oracle
import numpy as np
import router_oracle
from quantized_problems import random_fp4, random_fp8, random_int4

import jax_cutlass as jc

FORMATS = {
    "float": lambda rng, w: (w, np.float64(w)),
    "fp8": lambda rng, w: random_fp8(rng, w, (128, 128), -2),
    "fp8 channels": lambda rng, w: random_fp8(rng, w, (1, None), -2),
    "int4": lambda rng, w: random_int4(rng, w, scale_dtype=w.dtype),
    "int4 zeros": lambda rng, w: random_int4(rng, w, 32, zeros=True, scale_dtype=np.float16),
    "mxfp4": lambda rng, w: random_fp4(rng, w, "mxfp4"),
    "nvfp4": lambda rng, w: random_fp4(rng, w, "nvfp4", apart=True),
}


def make_block(
    tokens=(5,),
    h=128,
    i=128,
    e=4,
    top_k=2,
    *,
    format="float",
    shared=None,
    shared_format=None,
    activation="swiglu",
    pair=False,
    bias=False,
    norm=True,
    shared_gate=False,
    residual=True,
    dtype=jnp.bfloat16,
    router_dtype=None,
    seed=0,
    **choice,
):
    """Returns `moe_block`'s array arguments by name, and the same in float64. `shared` is that expert's width."""
    rng = np.random.default_rng(seed)

    def normal(*shape, fan_in=1, dtype=dtype):
        return (rng.standard_normal(shape, np.float32) / np.sqrt(fan_in)).astype(dtype)

    def weights(format, i, *leading):
        width = i if pair or activation in ("gelu", "relu", "relu2", "silu") else 2 * i
        w_in = [FORMATS[format](rng, normal(*leading, h, width, fan_in=h)) for _ in range(1 + pair)]
        w_out = FORMATS[format](rng, normal(*leading, i, h, fan_in=i))
        return zip(zip(*w_in, strict=True) if pair else w_in[0], w_out, strict=True)

    if choice.get("bias_scale"):
        choice["bias"] = choice.pop("bias_scale") * normal(e, dtype=np.float32)
    weight = normal(h, e, fan_in=h, dtype=router_dtype or dtype)
    block = {
        "x": normal(*tokens, h),
        "router": jc.Router(weight, top_k, logit_bias=normal(e) if bias else None, **choice),
    }
    block |= {"norm": 1 + normal(h, fan_in=16)} if norm else {}
    block |= {"shared_gate": normal(h, fan_in=h)} if shared_gate else {}
    block |= {"residual": normal(*tokens, h, fan_in=16)} if residual else {}
    numbers = {}
    (block["w_in"], block["w_out"]), (numbers["w_in"], numbers["w_out"]) = weights(format, i, e)
    if bias:
        block |= {"bias_in": normal(e, block["w_in"].shape[-1] if not pair else 2 * i), "bias_out": normal(e, h)}
    if shared:
        block["shared"], numbers["shared"] = weights(shared_format or format, shared)
    return block, {name: numbers.get(name) if name in numbers else as_float64(a) for name, a in block.items()}


def as_float64(tree):
    return jax.tree.map(lambda a: np.asarray(a, np.float64), tree)


def oracle(numbers, dtype, activation="swiglu", epsilon=1e-6):
    """The block's result. Only the normalized rows are rounded, to `dtype`, as the contract has it."""
    shape, router = numbers["x"].shape, numbers["router"]
    h = numbers["x"].reshape(-1, shape[-1])
    if not h.size:
        return numbers["x"]
    if "norm" in numbers:
        h = np.float64((h / np.sqrt(np.mean(h**2, -1, keepdims=True) + epsilon) * numbers["norm"]).astype(dtype))
    rule = {name: value for name, value in router._rule if name != "implementation"}
    logits = h @ router.weight + (0 if router.logit_bias is None else router.logit_bias)
    given = None if router.expert_ids is None else np.int32(router.expert_ids)
    gates, ids = router_oracle.oracle(logits, bias=router.bias, ids=given, **rule)

    def layer(ids, gates, **experts):
        return moe_oracle.oracle(moe_oracle.Problem({"x": h, "gates": gates, **experts}, ids, h, activation))[0]

    y = layer(
        ids, gates, **{name: numbers[name] for name in ("w_in", "w_out", "bias_in", "bias_out") if name in numbers}
    )
    if "shared" in numbers:
        w_in, w_out = jax.tree.map(lambda w: w[None], numbers["shared"])
        s = 1 / (1 + np.exp(-h @ numbers["shared_gate"])) if "shared_gate" in numbers else np.ones(h.shape[:-1])
        y += layer(0 * ids[..., :1], np.asarray(s)[..., None], w_in=w_in, w_out=w_out)
    return y.reshape(shape) + numbers.get("residual", 0)


def assert_block_is_right(block, numbers, activation="swiglu", epsilons=3, **options):
    y = jax.jit(lambda block: jc.moe_block(**block, activation=activation, **options))(block)
    dtype = block["x"].dtype
    moe_oracle.assert_all_close(y, oracle(numbers, dtype, activation), dtype, epsilons=epsilons)
    return y
