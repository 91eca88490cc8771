"""Which products reach the streamer, how it is planned, and how many launches they take. Nothing here needs a GPU."""

import functools
import itertools
import statistics

import jax
import jax.numpy as jnp
import pytest
from product_lowering import bf16, int32, launches

import jax_cutlass as jc
from benchmarks import fit_costs
from jax_cutlass._cuda.plans import streamer, variants, wgmma_streamer
from jax_cutlass._cuda.plans.choose import MAX_UNEVEN_ROWS, choose_plan
from jax_cutlass._cuda.plans.gpu import H100, Gpu
from jax_cutlass._cuda.plans.hand_over import MAX_DENSE_ROWS
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.format import BLOCK_FP8, INT4, MXFP4
from jax_cutlass._formats.recipes import RECIPES, W4A8, W4A16, W8A8, W16A16

A100, RTX_4090 = Gpu.of(108, "8.0"), Gpu.of(128, "8.9")
KINDS = sorted({(variant.recipe, variant.transpose_w) for variant in variants.STREAMER})


@pytest.mark.parametrize("table", [variants.STREAMER, variants.WGMMA], ids=["mma", "wgmma"])
def test_a_recipe_and_a_tile_name_one_variant(table):
    assert len({(*row[:4], getattr(row, "transpose_w", None)) for row in table}) == len(table)


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 4096, 12288), (MAX_DENSE_ROWS, 12288, 4096), (8, 4096, 1024)])
def test_a_small_dense_product_is_one_launch(m, k, n, transpose_w):
    def layer(x, w, bias):
        return jc.matmul(x, w, bias=bias, transpose_w=transpose_w)

    assert launches(layer, bf16(m, k), bf16(n, k) if transpose_w else bf16(k, n), bf16(n)) == ["streamed_product"]


def test_the_next_size_goes_to_xla():
    assert "dot" in launches(lambda x, w, b: jc.matmul(x, w, bias=b), bf16(17, 4096), bf16(4096, 1024), bf16(1024))


@pytest.mark.parametrize(("m", "n", "launch"), [(1, 1024, "streamed_product"), (1, 128, "dot"), (2, 1024, "dot")])
def test_a_smaller_weight_with_no_epilogue_stays_only_for_one_row(m, n, launch):
    assert launches(jc.matmul, bf16(m, 4096), bf16(4096, n)) == [launch]


@pytest.mark.parametrize(("n", "rows"), [(4096, 32), (12288, 32)])
def test_a_large_weight_stays_longer_since_xla_would_copy_it_in_a_scan(n, rows):
    assert "dot" not in launches(jc.matmul, bf16(rows, 4096), bf16(4096, n))
    assert launches(jc.matmul, bf16(rows + 1, 4096), bf16(4096, n)) == ["dot"]


@pytest.mark.parametrize(
    ("m", "k", "groups", "streams"),
    [(256, 16, 1024, False), (256, 64, 256, False), (4, 16, 1024, True), (256, 512, 512, True)],
)
def test_many_shallow_groups_leave_the_streamer(m, k, groups, streams):
    found = launches(jc.grouped_matmul, bf16(m, k), bf16(groups, k, 2048), int32(groups))
    assert found == ["streamed_product" if streams else "product"]


def test_one_expert_is_planned_as_a_dense_product():
    sizes = Sizes(8, 4096, 12288).under(RECIPES["w8a16"], BLOCK_FP8)
    assert streamer.plan(sizes._replace(num_sizes=1), H100) == streamer.plan(sizes, H100)


def test_odd_sizes_cost_no_copy():
    assert launches(jc.grouped_matmul, bf16(9, 1001), bf16(4, 1001, 43), int32(4)) == ["streamed_product"]


@pytest.mark.parametrize("contracted", [1, 2], ids=["values", "keys"])
def test_decode_attention_is_one_launch(contracted):
    cache = bf16(64, 2048, 128)
    product = functools.partial(jc.dot_general, dimension_numbers=(((2,), (contracted,)), ((0,), (0,))))
    assert launches(product, bf16(64, 4, cache.shape[contracted]), cache) == ["streamed_product"]


def test_mapped_weights_are_one_launch():
    assert launches(jax.vmap(jc.matmul), bf16(12, 2, 2048), bf16(12, 2048, 1024)) == ["streamed_product"]


def test_a_unique_scatter_is_in_the_same_launch():
    def product(x, w, sizes, gather, scatter):
        return jc.grouped_matmul(x, w, sizes, gather=gather, scatter=scatter, num_rows=40, unique_indices=True)

    assert launches(product, bf16(4, 512), bf16(8, 512, 256), int32(8), int32(32), int32(32)) == ["streamed_product"]


@pytest.mark.parametrize(("t", "h", "i", "e"), [(32, 2048, 768, 128), (64, 7168, 2048, 32), (1, 16384, 64, 8)])
def test_a_decode_step_is_four_launches_or_three_for_one_token(t, h, i, e):
    gates = jax.ShapeDtypeStruct((t, 8), jnp.float32)
    found = launches(jc.moe, bf16(t, h), bf16(e, h, 2 * i), bf16(e, i, h), int32(t, 8), gates)
    assert sorted(found) == ["combine", *["route"] * (t > 1), "streamed_product", "streamed_product"]
    assert streamer.plan(Sizes(8 * t, h, 2 * i, e, e, gated=True), H100).launches == 1


@pytest.mark.parametrize(("extra_rows", "kernel"), [(0, "streamed_product"), (1, "product")])
def test_the_crossover_counts_every_devices_groups(extra_rows, kernel):
    def shard(x, w, sizes, offset):
        return jc.grouped_matmul(x, w, sizes, group_offset=offset)

    x = bf16(16 * MAX_UNEVEN_ROWS[W16A16] + extra_rows, 512)
    assert kernel in launches(shard, x, bf16(2, 512, 8192), int32(16), int32())


@pytest.mark.parametrize("gpu", [H100, A100, RTX_4090], ids=["H100", "A100", "RTX 4090"])
def test_plans_fit_their_gpu_and_fill_it(gpu):
    for m, n, k, (recipe, transpose_w) in itertools.product([1, 32], [64, 1000, 4097, 20000], [32768, 65537], KINDS):
        plan = streamer.plan(Sizes(m, k, n, transpose_w=transpose_w).under(RECIPES[recipe]), gpu)
        assert plan.recipe.name == recipe and plan.variant.tokens >= m
        assert plan.split == 1 or gpu == H100
        blocks = plan.stream_blocks or plan.split * -(-n // plan.variant.channels)
        assert blocks >= 0.45 * gpu.multiprocessors, (m, n, k, plan)


@pytest.mark.parametrize("quantize", [jc.quantize_fp8, jc.quantize_int4])
@pytest.mark.parametrize(
    ("m", "n", "kernel"),
    [
        (128, 32768, "streamed_product"),
        (129, 32768, "product"),
        (2048, 1024, "streamed_product"),
        (4096, 1024, "product"),
    ],
)
def test_quantized_products_stream_until_the_large_tiles_fill_the_card(quantize, m, n, kernel):
    *_, last = launches(jc.matmul, bf16(m, 4096), jax.eval_shape(quantize, bf16(4096, n)))
    assert last == kernel


def test_wgmma_plans_fill_the_card_with_clusters_that_fit():
    for m, n, recipe in itertools.product([1, 32, 100], [2048, 4096, 7168, 12288], [W8A8, W4A16]):
        plan = wgmma_streamer.plan(Sizes(m, 16384, n).under(recipe), H100)
        blocks = plan.stream_blocks or plan.split * -(-n // plan.variant.channels) * -(-m // plan.variant.tokens)
        assert 0.6 * H100.multiprocessors <= blocks <= plan.variant.resident_blocks * H100.multiprocessors, (m, n, plan)


def test_the_cost_model_picks_fast_plans_among_those_that_were_timed():
    losses = fit_costs.losses(fit_costs.timed_cases(), wgmma_streamer.COSTS, wgmma_streamer.COMMON)
    assert len(losses) > 200 and statistics.geometric_mean(losses) < 1.025 and max(losses) < 1.3


@pytest.mark.parametrize(("n", "kernel"), [(12288, "streamed_product"), (16384, "product")])
def test_4_bit_weights_go_to_the_family_whose_tiles_fill_the_card(n, kernel):
    assert launches(jc.matmul, bf16(256, 4096), jax.eval_shape(jc.quantize_int4, bf16(4096, n)))[-1] == kernel


@pytest.mark.parametrize(("tokens", "is_narrow"), [(1, True), (2, False)])
def test_one_token_meets_small_compressed_experts_in_one_wave(tokens, is_narrow):
    for k, n in (2048, 1536), (768, 2048):
        plan = choose_plan([Sizes(8 * tokens, k, n, 128, 128).under(RECIPES["w12a16"])], H100)
        assert (plan.variant == variants.ONE_WAVE) == is_narrow


@pytest.mark.parametrize(
    ("format", "sizes", "family", "recipe"),
    [
        (INT4, Sizes(64, 2048, 1536, 128, 128), "streamer", W4A16),
        (INT4, Sizes(1024, 2048, 1536, 128, 128), "streamer", W4A8),
        (MXFP4, Sizes(1024, 2048, 1536, 128, 128), "streamer", W4A16),
        (INT4, Sizes(16384, 2048, 1536, 128, 128), "persistent", W4A8),
        (MXFP4, Sizes(256, 4096, 12288), "persistent", W4A8),
        (INT4, Sizes(256, 4096, 12288), "streamer", W4A16),  # Its shorter tiles would need a second wave.
        (MXFP4, Sizes(512, 14336, 4096), "persistent", W4A8),
        (MXFP4, Sizes(512, 14336, 512), "streamer", W4A16),
    ],
)
def test_exact_weights_take_w4a8s_kernels_where_those_are_faster(format, sizes, family, recipe):
    plan = choose_plan([sizes.under(each, format) for each in (W4A8, W4A16)], H100)
    assert (plan.family, plan.recipe) == (family, recipe)
