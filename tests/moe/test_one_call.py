"""A layer of few tokens is one custom call, whose launches overlap."""

import re

import jax
import pytest
from product_lowering import bf16, custom_calls, int32, operations_of

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_capability

SETUP, ALL_BUT_ROWS = "1", "2"


def calls(tokens, quantize=lambda w: w, **options):
    w_in, w_out = (jax.eval_shape(quantize, bf16(128, *shape)) for shape in ((2048, 1536), (768, 2048)))
    arguments = bf16(tokens, 2048), w_in, w_out, int32(tokens, 8), bf16(tokens, 8)
    return custom_calls(lambda *arguments: jc.moe(*arguments, **options), *arguments)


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


def test_rounding_x_is_part_of_the_call():
    (call,) = calls(1, jc.quantize_fp8)
    assert operations_of(call).count("quantize") == 2


def test_nothing_overlaps_before_hopper():
    with forced_capability("8.6"):
        (call,) = calls(2)
    assert overlaps(call) == [None] * 4


def test_large_products_stay_apart():
    assert len(calls(8192)) == 4


def test_an_activation_that_xla_computes_splits_the_call():
    assert len(calls(1, activation=lambda pre: pre[..., ::2] * pre[..., 1::2])) == 4
