"""The documentation's examples run, and those that compute the same layer agree."""

import re

import jax
import jax.numpy as jnp
import pytest
from moe_oracle import assert_all_close
from paths import ROOT

import jax_cutlass as jc

pytestmark = pytest.mark.usefixtures("standard_promotion")


def run_examples(page):
    if jax.device_count() < 4:
        pytest.skip("the examples make meshes of four of the default devices")
    text, names = (ROOT / "docs" / page).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


@pytest.mark.parametrize("page", ["api.md", "sharding.md", "quantized.md", "irregular.md"])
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
    ("page", "variants"),
    [("moe.md", ["y_ragged_dot", "y_by_hand", "y_explicit", "y_expert_parallel"]), ("flax.md", ["y_linen"])],
    ids=["moe", "flax"],
)
def test_the_examples_run_and_agree(page, variants):
    names = run_examples(page)
    assert_all_close({name: names[name] for name in variants}, [names["y"]] * len(variants), jnp.bfloat16)
