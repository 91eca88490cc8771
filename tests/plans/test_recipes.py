"""The table of recipes, and which of them a product permits and gets."""

import re

import jax
import jax.numpy as jnp
import pytest
from paths import ROOT
from product_lowering import bf16, int32

import jax_cutlass as jc
from jax_cutlass._cuda.plans import gpu, variants
from jax_cutlass._cuda.plans.gpu import H100, Gpu
from jax_cutlass._cuda.products import plan_of
from jax_cutlass._formats import format as formats
from jax_cutlass._formats.recipes import RECIPES, W4A8, WIDENED_W4A8, recipes_for
from jax_cutlass._product import Product, ProductOperands

WEIGHTS = {
    formats.FLOAT: lambda w: w,
    formats.WIDE_FLOAT: lambda w: w.astype(jnp.float32),
    formats.PLAIN_FP8: lambda w: w.astype(jnp.float8_e4m3fn),
    formats.BLOCK_FP8: jc.quantize_fp8,
    formats.CHANNEL_FP8: lambda w: jc.quantize_fp8(w, block=(1, None)),
    formats.INT4: lambda w: jc.quantize_int4(w, group_size=64),
    formats.MXFP4: jc.quantize_fp4,
    formats.NVFP4: lambda w: jc.quantize_fp4(w, format="nvfp4"),
    formats.COMPRESSED: lambda w: jax.tree.map(jnp.zeros_like, jc.CompressedArray.abstract(w.shape)),
}


def plan_for(rows, format, card=H100, k=4096, n=4096, dtype=jnp.bfloat16, quantize=None):
    w = jax.eval_shape(WEIGHTS[format], bf16(1, k, n))
    x = jax.ShapeDtypeStruct((rows, k), w.dtype if format in (formats.PLAIN_FP8, formats.WIDE_FLOAT) else dtype)
    return plan_of(Product(out_dtype=jnp.dtype(jnp.bfloat16), quantize=quantize), ProductOperands(x, w, None), card)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_each_recipe_is_planned_for_each_of_its_formats(recipe):
    options = {W4A8: {"quantize": "fp8"}, WIDENED_W4A8: {"quantize": "fp8", "card": Gpu.of(108, "8.0")}}.get(recipe, {})
    for format in recipe.weights:
        assert recipe in [plan_for(rows, format, **options).recipe for rows in (1, 4096)], format


def test_both_sides_of_the_call_have_the_same_recipes():
    header = ROOT / "cpp/kernels/formats/recipes.h"
    if not header.exists():
        pytest.skip("needs the C++ sources")
    names = re.findall(r"constexpr Recipe k(\w+)\{", header.read_text())
    assert sorted(names) == sorted(name.title().replace(" ", "") for name in RECIPES)
    assert {row.recipe for row in (*variants.STREAMER, *variants.WGMMA)} <= RECIPES.keys()


@pytest.mark.parametrize(
    ("x", "w", "quantize", "names"),
    [
        (formats.FLOAT, formats.FLOAT, None, ["w16a16"]),
        (formats.FLOAT, formats.WIDE_FLOAT, "fp8", ["w8a8"]),
        (formats.FLOAT, formats.BLOCK_FP8, None, ["w8a8", "w8a16"]),
        (formats.FLOAT, formats.CHANNEL_FP8, "fp8", ["w8a8"]),
        (formats.WIDE_FLOAT, formats.BLOCK_FP8, None, ["w8a8"]),
        (formats.ROW_FP8, formats.INT4, None, []),
        (formats.FLOAT, formats.INT4, None, ["w4a16"]),
        (formats.FLOAT, formats.INT4, "fp8", ["w4a8", "widened w4a8"]),
    ],
)
def test_permitted_recipes(x, w, quantize, names):
    assert [recipe.name for recipe in recipes_for(x, w, quantize)] == names


def test_plain_fp8_is_widened_where_no_kernel_takes_it():
    assert plan_for(4096, formats.PLAIN_FP8, Gpu.of(128, "8.9")).recipe.name == "w16a16"


def test_plans_use_the_cards_own_count_of_multiprocessors():
    """Twelve tiles leave an H100 five clusters for each, and an H20 three."""
    splits = [plan_for(768, formats.FLOAT, Gpu.of(count, "9.0"), k=32768, n=1024).splits for count in (132, 78)]
    assert splits == [5, 3]


def test_tracing_never_reads_the_card(monkeypatch):
    def step(x, w_in, w_out, ids, gates):
        return jax.vjp(lambda *floats: jc.moe(*floats, ids, gates, quantize="fp8"), x, w_in, w_out)[1](x)

    monkeypatch.setattr(gpu, "extension", None)
    traced = jax.jit(step).trace(bf16(4096, 512), bf16(2, 512, 8192), bf16(2, 4096, 512), int32(4096, 2), bf16(4096, 2))
    with pytest.raises(AttributeError, match="cuda_devices"):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("format", [formats.MXFP4, formats.NVFP4], ids=lambda format: format.name)
@pytest.mark.parametrize("rows", [1, 64, 2048])
def test_fp4_against_float16_runs_on_wgmma(format, rows):
    assert "wgmma" in str(plan_for(rows, format, dtype=jnp.float16))
