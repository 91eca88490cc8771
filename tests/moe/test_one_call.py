"""A layer of few tokens is one custom call, whose launches overlap."""

import re
import sys

import jax
import pytest
from product_lowering import bf16, custom_calls, int32, operations_of

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_capability

SETUP, ALL_BUT_ROWS = "1", "2"


def arguments_of(tokens, quantize=lambda w: w, h=2048, i=768):
    w_in, w_out = (jax.eval_shape(quantize, bf16(128, *shape)) for shape in ((h, 2 * i), (i, h)))
    return bf16(tokens, h), w_in, w_out, int32(tokens, 8), bf16(tokens, 8)


def calls(*sizes, **options):
    return custom_calls(lambda *arguments: jc.moe(*arguments, **options), *arguments_of(*sizes))


def overlaps(call):
    launches = re.findall(r"launch\d+ = \{(.*?)\}", call)
    return [(re.findall(r"overlap = (\d)", launch) or [None])[0] for launch in launches]


@pytest.mark.parametrize("quantize", [lambda w: w, jc.quantize_int4, jc.quantize_fp4])
def test_only_a_launch_that_does_not_follow_the_sort_reads_early(quantize):
    (call,) = calls(2, quantize)
    assert operations_of(call) == ["route", "streamed_product", "streamed_product", "combine"]
    assert overlaps(call) == [None, SETUP, ALL_BUT_ROWS, ALL_BUT_ROWS]


@pytest.mark.parametrize("quantize", [lambda w: w, jc.quantize_int4])
def test_one_token_is_not_sorted(quantize):
    (call,) = calls(1, quantize)
    assert operations_of(call) == ["streamed_product", "streamed_product", "combine"]
    assert overlaps(call) == [None, ALL_BUT_ROWS, ALL_BUT_ROWS]


def test_quantizing_x_is_part_of_the_call():
    (call,) = calls(1, jc.quantize_fp8)
    assert operations_of(call).count("quantize") == 2


def test_only_the_launch_between_the_products_releases_at_once():
    (call,) = calls(8, jc.quantize_fp8)
    launches = re.findall(r"launch\d+ = \{(.*?)\}", call)
    assert ["releases_at_once" in launch for launch in launches] == [False, False, False, True, False, False]


def test_one_large_fp8_expert_runs_on_wgmma():
    w_in, w_out = (jax.eval_shape(jc.quantize_fp8, bf16(1, *shape)) for shape in ((4096, 8192), (4096, 4096)))
    (call,) = custom_calls(jc.moe, bf16(8, 4096), w_in, w_out, int32(8, 1), bf16(8, 1))
    assert call.count("wgmma = 1") == 2


def test_nothing_overlaps_before_hopper():
    with forced_capability("8.6"):
        (call,) = calls(2)
    assert overlaps(call) == [None] * 4


def test_large_products_stay_apart():
    assert len(calls(8192)) == 4


def test_an_activation_that_xla_computes_splits_the_call():
    assert len(calls(1, activation=lambda pre: pre[..., ::2] * pre[..., 1::2])) == 4


@pytest.fixture
def explained(monkeypatch):
    monkeypatch.setattr(sys.modules["jax_cutlass._core.explain"], "_runs_on_cuda", lambda _: True)
    return lambda *sizes, **options: jc.explain(jc.moe, *arguments_of(*sizes, **options))


def test_explain_lists_the_launches_of_the_one_call(explained):
    rows = explained(1, jc.quantize_fp8)
    assert [row.op for row in rows] == ["quantize", "activated_product", "quantize", "grouped_product", "combine"]
    assert rows[1].reason == "launch 2 of 5 in the layer's one call" and "streamer wgmma fp8" in rows[1].kernel


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((8192,), {}, "a large kernel"),
        ((1,), {"h": 2044}, "h is no multiple of 8"),
        ((1, jc.quantize_int4), {"i": 760}, "XLA applies the activation"),
    ],
)
def test_explain_says_why_a_layer_is_several_calls(explained, sizes, options, reason):
    assert reason in explained(*sizes, **options)[0].reason
    assert len(custom_calls(jc.moe, *arguments_of(*sizes, **options))) > 1
