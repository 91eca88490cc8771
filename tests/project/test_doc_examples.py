"""The documentation's examples run, and those that compute the same layer agree."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from moe_oracle import assert_all_close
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


@pytest.mark.parametrize("page", ["products.md", "quantization.md", "serving.md"])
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
        ("training.md", {"y_ragged_dot": "y", "y_by_hand": "y", "y_function": "y_fused", "y_linen": "y_nnx"}),
        ("sharding.md", {"y_explicit": "y_one_device", "y_expert_parallel": "y_one_device"}),
    ],
    ids=["training", "sharding"],
)
def test_the_examples_run_and_agree(page, twins):
    names = run_examples(page)
    expected = {name: names[twin] for name, twin in twins.items()}
    assert_all_close({name: names[name] for name in twins}, expected, jnp.bfloat16)


def test_accumulated_gradients_are_the_whole_batchs():
    names = run_examples("training.md")
    whole = jax.jit(jax.grad(names["summed_loss"]))((names["w_in"], names["w_out"]), names["batch"])
    expected = dict(zip(("dw_in", "dw_out"), whole, strict=True))
    assert_all_close({name: names[name] for name in expected}, expected, jnp.bfloat16)


def test_the_trained_adapters_give_what_their_merged_weights_give():
    names = run_examples("training.md")
    y = jax.jit(names["lora_moe"])(names["adapters"], names["frozen"], *names["batch"])
    assert names["losses"][-1] < 0.8 * names["losses"][0]  # So the adapters matter to the comparison.
    assert_all_close({"y": y}, {"y": names["y_merged"]}, jnp.bfloat16)


def test_the_sharded_recipes_give_what_one_device_gives():
    names = run_examples("sharding.md")
    initial, x = names["initial"], jax.device_get(names["batch"])
    steps = jax.tree.map(jnp.subtract, initial, jax.device_get(names["trained"]))
    assert_all_close(steps, jax.jit(jax.grad(names["loss"]))(initial, x), jnp.bfloat16)

    def total(w_out):
        return jc.moe(x, names["w_in"], w_out, names["expert_ids"], names["gates"]).astype(jnp.float32).sum()

    assert_all_close(names["dw_accumulated"], jax.jit(jax.grad(total))(names["w_out"]), jnp.bfloat16)
