"""The documentation's examples run, and those that compute the same layer agree."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import Problem, assert_all_close, oracle
from paths import ROOT

import jax_cutlass as jc

pytestmark = pytest.mark.usefixtures("standard_promotion")


@functools.cache
def run_examples(page):
    if jax.device_count() < 4:
        pytest.skip("the examples make meshes of four of the default devices")
    text, names = (ROOT / "docs" / page).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


@pytest.mark.parametrize("page", ["compression.md", "products.md", "quantization.md", "saving.md", "serving.md"])
def test_the_examples_pass_their_own_assertions(page):
    assert jnp.isfinite(run_examples(page)["y"]).all()


def test_explicit_axes_is_the_remedy_that_explain_names_and_gathers_nothing():
    names = run_examples("sharding.md")
    operands = names["x"], names["w"], names["sizes"]
    with jax.set_mesh(names["x"].sharding.mesh):
        assert "jax.sharding.explicit_axes" in jc.explain(jc.grouped_matmul, *operands)[0].reason
        assert "all-gather" not in jax.jit(names["by_rows"]).lower(*operands).compile().as_text()
    assert "auto-sharded" not in names["call"].reason
    assert (names["y"] == 32).all()


@pytest.mark.parametrize(
    ("page", "twins"),
    [
        ("training.md", {"y_ragged_dot": "y", "y_function": "y_fused"}),
        ("recipes.md", {"y_by_hand": "y"}),
        ("finetuning.md", {"y_merged": "y"}),
        ("flax.md", {"y_linen": "y_nnx"}),
        ("sharding.md", {"y_explicit": "y_one_device", "y_expert_parallel": "y_one_device"}),
    ],
    ids=["training", "recipes", "finetuning", "flax", "sharding"],
)
def test_the_examples_run_and_agree(page, twins):
    names = run_examples(page)
    expected = {name: names[twin] for name, twin in twins.items()}
    assert_all_close({name: names[name] for name in twins}, expected, jnp.bfloat16)


def test_accumulated_gradients_are_the_whole_batchs():
    names = run_examples("training.md")
    whole = jax.jit(jax.grad(lambda params: 4 * names["loss"](params, names["x"])))(names["params"])
    assert_all_close(names["gradients"], whole, jnp.bfloat16)


def test_the_sharded_recipes_give_what_one_device_gives():
    names = run_examples("sharding.md")
    initial, x = names["initial"], jax.device_get(names["batch"])
    steps = jax.tree.map(jnp.subtract, initial, jax.device_get(names["trained"]))
    assert_all_close(steps, jax.jit(jax.grad(names["loss"]))(initial, x), jnp.bfloat16)

    def total(w_out):
        return jc.moe(x, names["w_in"], w_out, names["expert_ids"], names["gates"]).astype(jnp.float32).sum()

    assert_all_close(names["dw_accumulated"], jax.jit(jax.grad(total))(names["w_out"]), jnp.bfloat16)


def test_tensor_parallelism_inside_shard_map_counts_the_bias_once():
    names = run_examples("sharding.md")
    inputs = {name: names[name] for name in ("w_in", "w_out", "gates", "bias_out")}
    inputs["x"] = x = jax.device_get(names["batch"])
    want, _ = oracle(Problem(inputs, np.asarray(names["expert_ids"]), x, "swiglu"))
    assert_all_close(names["y_tensor_parallel"], want, jnp.bfloat16)


def test_llama_4_s_gate_goes_before_its_expert():
    names, logits = run_examples("training.md"), np.random.default_rng(0).standard_normal((64, 8), np.float32)
    x, weights = np.float64(names["x"]), {name: names[name] for name in ("w_in", "w_out")}
    inputs = weights | {"x": x / (1 + np.exp(-logits.max(1, keepdims=True))), "gates": np.ones((64, 1))}
    want, _ = oracle(Problem(inputs, logits.argmax(1)[:, None], x, "swiglu"))
    assert_all_close(jax.jit(names["llama4_experts"])(names["x"], **weights, logits=logits), want, jnp.bfloat16)


def test_the_options_for_deepseek_v2_rank_a_group_by_its_best_expert():
    row = re.search(r"\| DeepSeek-V2 \| `(.*?)` \|", (ROOT / "docs/training.md").read_text(encoding="utf-8"))
    logits = np.random.default_rng(0).standard_normal((64, 160), np.float32)
    gates, ids = jc.choose_experts(logits, 6, **eval(f"dict({row[1]})"))
    scores = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum(1, keepdims=True)
    best = scores.reshape(64, 8, 20).max(2)
    scores *= np.repeat(best >= np.sort(best)[:, -3:-2], 20, 1)
    np.testing.assert_array_equal(ids, np.argsort(-scores)[:, :6])
    np.testing.assert_allclose(gates, 16 * np.take_along_axis(scores, np.asarray(ids), 1), rtol=1e-5)


def test_alternating_columns_go_in_as_pairs():
    names, rng = run_examples("training.md"), np.random.default_rng(0)
    pair = re.search(r"their bias, as `(.*?)`", (ROOT / "docs/training.md").read_text(encoding="utf-8"))[1]
    alternating = {"w_in": names["w_in"], "bias_in": rng.standard_normal((8, 192), np.float32)}
    others = {name: names[name] for name in ("x", "w_out", "expert_ids", "gates")}
    pairs = {name: eval(pair, {"a": a}) for name, a in alternating.items()}
    y = jc.moe(**others, **pairs, activation=jc.SwiGLU(7, 1.702, 1))

    def gpt_oss(pre):
        gate, up = jnp.minimum(pre[:, ::2], 7), jnp.clip(pre[:, 1::2], -7, 7)
        return (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)

    assert_all_close(y, jc.moe(**others, **alternating, activation=gpt_oss), jnp.bfloat16)
