"""What XLA's GPU compiler makes of programs: which buffers it shares, and which it copies. No card is needed.

The functions that are handed to `compiler` run in its own process.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from unittest import mock

import compiled_steps
import decoding
import exchange_costs
import gpu_compiler
import jax
import jax.numpy as jnp
import pytest
import time_gpt_oss
from gpu_compiler import compile_for_h100
from jax import ShapeDtypeStruct, lax
from program_steps import FAMILIES, QUANTIZERS, Step
from random_programs import Program
from shared_buffers import count_calls, unsafe_sharing

import jax_cutlass as jc
from jax_cutlass._core import bind
from jax_cutlass._product import WeightGradientOperands
from jax_cutlass._rules.products.grouped import WeightGradient

MIB = 2**20
FORCED = {"implementation": "cutlass"}


@contextlib.contextmanager
def without_barriers():
    """The library's calls as bare FFI calls, which shows what its barriers prevent and what they cost."""
    jax.clear_caches()
    with mock.patch("jax.lax.optimization_barrier", lambda operand: operand):
        yield
    jax.clear_caches()


def with_and_without_barriers(compile_program, *arguments):
    guarded = compile_program(*arguments)
    with without_barriers():
        return guarded, compile_program(*arguments)


def bf16(*shape):
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def int32(*shape):
    return ShapeDtypeStruct(shape, jnp.int32)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def compile_program(program):
    with FAMILIES[program.step.family].chosen():
        return compile_for_h100(program.compiled("cutlass"), *jax.eval_shape(lambda: program.draw(0, "cutlass")))


REPEATED, REWRITTEN = "is another operand too", "written into the array"
SLICED, STACKED = "because it is a slice", "because its result is an update"
HAZARDS = {
    Program(Step("grouped_matmul", "bf16", "large"), "scan", "xc", "carry"): REPEATED,
    Program(Step("matmul", "f16", "streamer"), "jit", "xc", "carry", donates=True): REPEATED,
    Program(Step("grouped_matmul", "Int4Array", "ampere", "dx"), "while_loop", "x", "same"): REWRITTEN,
    Program(Step("ragged_dot", "bf16", "large"), "fori_loop", "x", "same"): REWRITTEN,
    Program(Step("dot_general", "bf16", "odd-rows"), "scan", "w", "same"): REWRITTEN,
    Program(Step("ragged_dot", "bf16", "large", "dx"), "cond", "x", "same", donates=True): REWRITTEN,
    Program(Step("ragged_dot", "bf16", "large", "dw"), "fori_loop", "c", "same"): REWRITTEN,
    Program(Step("multi_matmul", "bf16", "large"), "scan", "x", "next"): REWRITTEN,
    Program(Step("atomic", "bf16", "streamer"), "map", "c", "stack"): SLICED,
    Program(Step("unique", "Fp8Array", "large"), "scan", "x", "stack"): STACKED,
    Program(Step("ragged_dot", "bf16", "streamer"), "checkpoint", "x", "same", trains=True): REWRITTEN,
}
"""Programs, and a fault that each has with bare calls."""


@pytest.mark.parametrize("program", HAZARDS, ids=str)
def test_no_buffer_is_shared_unsafely(program, compiler):
    guarded, bare = compiler(with_and_without_barriers, compile_program, program)
    assert count_calls(guarded.text) > 0
    assert unsafe_sharing(guarded.text) == []
    if HAZARDS[program] != REPEATED or jax.__version_info__ < (0, 12):  # Later ones leave such a call unfused.
        assert any(HAZARDS[program] in fault for fault in unsafe_sharing(bare.text)), "this program shows nothing"


def test_a_call_may_take_a_scanned_weight_and_a_slice_of_it(compiler):
    compiled = compiler(compile_program, Program(Step("two-token moe_block", "bf16", "streamer"), "scan", "xc", "same"))
    assert count_calls(compiled.text) > 0 and unsafe_sharing(compiled.text) == []


def compile_rewriting_weight_gradient():
    """Its result is larger than its operands, so they are the cheaper ones to copy."""

    def rewrite(i, s, w, sizes):
        rows = lax.dynamic_slice(s, (i, 0, 0, 0), (1, 1, 64, 1024))[0, 0]
        _, pull = jax.vjp(lambda w: jc.grouped_matmul(rows, w, sizes, **FORCED), w)
        return lax.dynamic_update_index_in_dim(s, pull(rows)[0], i, 0)

    program = jax.jit(lambda s, *more: lax.fori_loop(0, len(s), lambda i, s: rewrite(i, s, *more), s))
    return compile_for_h100(program, bf16(3, 4, 1024, 1024), bf16(4, 1024, 1024), int32(4))


def test_a_stacked_weight_gradient_is_neither_copied_nor_written_over_its_operands(compiler):
    guarded, bare = compiler(with_and_without_barriers, compile_rewriting_weight_gradient)
    assert unsafe_sharing(guarded.text) == []
    assert unsafe_sharing(bare.text), "this program shows nothing"
    assert guarded.temporary_bytes < nbytes(bf16(4, 1024, 1024)) / 4


def compile_added_gradients(stacked, family):
    """Three microbatches add to one sum, or to each of a stack. `alpha` is read from that sum, as no caller would."""
    op = WeightGradient(num_groups=8, out_dtype=jnp.dtype(jnp.float32), **FORCED)

    def program(sums, rows, sizes):
        def add(layer, sums, beta):
            c = sums[layer] if stacked else sums
            alpha = sums[(layer,) * sums.ndim]
            c = bind(op, WeightGradientOperands(rows, rows, sizes, alpha=alpha, c=c, beta=beta))
            return lax.dynamic_update_index_in_dim(sums, c, layer, 0) if stacked else c

        def microbatch(sums, beta):
            return lax.fori_loop(0, 4, lambda layer, sums: add(layer, sums, beta), sums), None

        return lax.scan(microbatch, sums, jnp.array([0.0, 1.0, 1.0]))[0]

    sums = ShapeDtypeStruct((4, 8, 1024, 1024)[1 - stacked :], jnp.float32)
    with FAMILIES[family].chosen():
        return compile_for_h100(jax.jit(program, donate_argnums=0), sums, bf16(512, 1024), int32(8))


@pytest.mark.parametrize(("stacked", "family"), [(True, "large"), (False, "large"), (True, "ampere")])
def test_a_gradient_is_added_with_no_copy_of_its_sum(stacked, family, compiler):
    compiled = compiler(compile_added_gradients, stacked, family)
    assert count_calls(compiled.text) == 1
    assert unsafe_sharing(compiled.text) == []
    assert compiled.temporary_bytes < MIB


ADDED, CAST = {(2, "weight_gradient", "f32"): 3}, {(0, "fusion", "bf16"): 3}
QUANTIZED, CLEARED = {(0, "quantize", "f8e4m3fn"): 6}, {(0, "fusion", "f32"): 3}
ALL_REDUCED, EXPERTS = {(0, "all-reduce", "f32"): 3}, {"shape": (2, 2), "experts": "model"}


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, CAST),
        ({"quantize": "fp8", "remat": False}, QUANTIZED),
        ({"shape": (2, 1)}, CAST | ALL_REDUCED),
        (EXPERTS | {"exchange": "all_to_all"}, CAST | CLEARED | ALL_REDUCED),
        (
            EXPERTS | {"exchange": "all_gather", "quantize": "fp8", "capacity_factor": 0.5},
            QUANTIZED | CLEARED | ALL_REDUCED,
        ),
    ],
    ids=["bf16", "fp8", "data", "all_to_all", "all_gather"],
)
def test_only_kernels_write_an_array_like_a_weight_in_an_accumulated_steps_loops(options, passes, compiler):
    text = compiler(compiled_steps.compile_step, **options).text
    held = compiled_steps.EXPERTS // (2 if "experts" in options else 1)
    assert compiled_steps.weight_passes(text, held) == ADDED | passes
    assert unsafe_sharing(text) == []


def test_a_master_weights_gradient_is_written_straight_into_its_stack(compiler):
    passes = compiled_steps.weight_passes(compiler(compiled_steps.compile_step, way="gradient").text)
    assert passes == {(1, "fusion", "bf16"): 6, (1, "weight_gradient", "f32"): 3}


@pytest.mark.parametrize(
    ("quantize", "prepared"), [(None, {(2, "fusion", "bf16"): 6}), ("fp8", {(2, "quantize", "f8e4m3fn"): 8})]
)
def test_a_plain_loop_over_microbatches_only_prepares_weights_and_adds_in_place(quantize, prepared, compiler):
    text = compiler(compiled_steps.compile_step, way="loop", quantize=quantize).text
    assert compiled_steps.weight_passes(text) == ADDED | CLEARED | prepared
    assert unsafe_sharing(text) == []


def compile_mapped_gradient():
    def loss(x, ids, gates, *weights):
        return jnp.square(jc.moe(x, *weights, ids, gates, **FORCED).astype(jnp.float32)).sum()

    program = jax.jit(jax.vmap(jax.grad(loss), (0, 0, 0, None, None)))
    return compile_for_h100(
        program, bf16(4, 512, 256), int32(4, 512, 2), bf16(4, 512, 2), bf16(4, 256, 512), bf16(4, 256, 256)
    )


def test_a_mapped_gradient_has_one_forward_pass(compiler):
    assert compiler(compile_mapped_gradient).text.count('operation = "product"') == 4


WEIGHTS = {"bf16": lambda w: w, **QUANTIZERS}
WEIGHTS["compressed"] = lambda w: jax.tree.map(jnp.zeros_like, jc.CompressedArray.abstract(w.shape))


def compile_scanned_weights(operation, format, family, *, copied=False):
    """The program, and the bytes of one layer's smallest weight. Everything else is small beside those."""
    m, side, groups, layers = 32, 4096, 8, 3
    w_in, w = (jax.eval_shape(WEIGHTS[format], bf16(layers, groups, side, n)) for n in (2 * side, side))

    def program(x, weights, sizes, ids):
        def layer(x, weights):
            w_in, w = lax.optimization_barrier(weights) if copied else weights
            if operation == "moe":
                return jc.moe(x, w_in, w, ids, jnp.ones(ids.shape), **FORCED), None
            return jc.grouped_matmul(x, w, sizes, c=x if operation == "residual" else None, **FORCED), None

        return lax.scan(layer, x, weights)[0]

    with FAMILIES[family].chosen():
        compiled = compile_for_h100(jax.jit(program), bf16(m, side), (w_in, w), int32(groups), int32(m, 2))
    return compiled, nbytes(w) // layers


@pytest.mark.parametrize("family", ["streamer", "large"])
@pytest.mark.parametrize(
    ("operation", "format"),
    [
        *itertools.product(["product", "residual", "moe"], ["bf16", "Fp8Array", "Int4Array"]),
        *itertools.product(["moe"], ["mxfp4", "nvfp4", "channel", "compressed"]),
    ],
)
def test_scanned_weights_are_not_copied(operation, format, family, compiler):
    compiled, weight_bytes = compiler(compile_scanned_weights, operation, format, family)
    assert compiled.temporary_bytes < weight_bytes / 8


def test_a_copy_of_scanned_weights_would_show(compiler):
    compiled, weight_bytes = compiler(compile_scanned_weights, "product", "Int4Array", "streamer", copied=True)
    assert compiled.temporary_bytes >= weight_bytes


def compile_accumulation(rows, donates):
    groups, k, n = 32, 256, 1280
    function = jax.jit(
        lambda c, x, w, sizes: jc.grouped_matmul(x, w, sizes, c=c, **FORCED), donate_argnums=(0,) if donates else ()
    )
    c = bf16(groups * rows, n)
    return compile_for_h100(function, c, bf16(groups * rows, k), bf16(groups, k, n), int32(groups)), nbytes(c)


@pytest.mark.parametrize("rows", [8, 5120])
def test_a_donated_c_is_updated_in_place(rows, compiler):
    compiled, c_bytes = compiler(compile_accumulation, rows, donates=True)
    assert compiled.reused_bytes == c_bytes
    assert compiled.temporary_bytes < c_bytes / 8
    assert "copy" not in compiled.text


def compile_scanned_training():
    tokens, h, i, experts, layers = 4096, 1024, 512, 32, 4

    def loss(x, weights, ids, gates):
        def layer(x, weights):
            return x + jc.moe(x, *weights, ids, gates, **FORCED), None

        return jnp.square(lax.scan(layer, x, weights)[0].astype(jnp.float32)).sum()

    weights = bf16(layers, experts, h, 2 * i), bf16(layers, experts, i, h)
    routing = int32(tokens, 2), ShapeDtypeStruct((tokens, 2), jnp.float32)
    return compile_for_h100(jax.jit(jax.grad(loss, (0, 1))), bf16(tokens, h), weights, *routing)


def test_barriers_add_little_to_a_scanned_gradient_of_moe(compiler):
    guarded, bare = compiler(with_and_without_barriers, compile_scanned_training)
    assert count_calls(guarded.text) == count_calls(bare.text)
    assert unsafe_sharing(guarded.text) == []
    assert guarded.temporary_bytes <= 1.1 * bare.temporary_bytes
    assert guarded.temporary_bytes <= 168 * MIB  # 96 of them are the four layers' inputs and pre-activations.


def test_an_all_to_all_s_memory_and_traffic_do_not_grow_with_the_shards(compiler):
    few, many = (compiler(exchange_costs.costs, shards, "all_to_all", **FORCED) for shards in (8, 64))
    for each in (few, many):
        assert each.temporary_bytes <= 4000 * MIB  # XLA's schedule moves this by a GiB from version to version.
        assert 1.25 <= each.sent_bytes / each.own_bytes <= 1.3
        # A pair at 1.4 shares has 0.15 left, which take two such rounds if they lie in two parts of the experts.
        assert 0.15 <= each.further_bytes / each.sent_bytes <= 0.35 / 2


@pytest.mark.parametrize(("shards", "most"), [(8, 4.5), (32, 12)])
def test_an_all_gather_s_work_buffers_are_for_a_shard_s_own_rows(compiler, shards, most):
    costs = compiler(exchange_costs.costs, shards, "all_gather", **FORCED)
    assert costs.temporary_bytes <= most * 1024 * MIB
    assert costs.further_bytes == 0
    # No pass outside the loops clears or adds an array of the gathered size.
    assert not re.search(rf"\[{shards * 4096},7168\]\S* (fusion|copy)\(", costs.text[costs.text.index("\nENTRY") :])


@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])
def test_rows_travel_in_fp8(compiler, exchange):
    fp8, plain = (compiler(exchange_costs.costs, 32, exchange, quantize=q, **FORCED) for q in ("fp8", None))
    x_in_16_bits = exchange_costs.sent_bytes(plain.text, 32, lambda line: "bf16" in line and "/while/" not in line) / 4
    assert 0.5 <= 1 - (plain.sent_bytes - fp8.sent_bytes) / x_in_16_bits <= 0.55


@pytest.mark.parametrize(
    ("dtype", "quantize", "sent"), [("bfloat16", None, "u16"), ("float32", None, "u16"), ("float32", "fp8", "f8e4m3fn")]
)
def test_fsdp_gathers_rounded_weights_and_transposes_none(compiler, dtype, quantize, sent):
    made = [
        (maker, found)
        for results, maker in re.findall(r" = (.*?) ([a-z-]+)\(", compiler(exchange_costs.fsdp_text, dtype, quantize))
        for found, shape in re.findall(r"(\w+)\[([\d,]+)\]", results)
        if math.prod(map(int, shape.split(","))) == 128 * 2048 * 768
    ]
    assert {found for maker, found in made if maker.startswith("all-gather")} == {sent}
    assert not {"copy", "transpose", "convert", "concatenate"} & {maker for maker, _ in made}


def test_an_auto_mesh_gathers_rounded_masters(compiler):
    text = compiler(exchange_costs.fsdp_text, "float32", None, "Auto")
    assert set(re.findall(r"(\w+)\[128,\d{3,},\d{3,}\]\S* all-gather(?:-done)?\(", text)) <= {"bf16", "u16"}
    assert re.search(r"16\[128,2048,768\]\S* all-gather", text)


def compile_scanned_exchange(exchange, format, trains):
    """Each step of the scan has two layers, whose loops XLA may give one condition."""
    mesh = jax.sharding.Mesh(gpu_compiler.h100s(2), ("e",), axis_types=(jax.sharding.AxisType.Explicit,))

    def placed(tree, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    def loss(x, weights, ids, gates):
        def step(x, layers):
            for own in layers:
                x = jc.moe(x, *own, ids, gates, exchange=exchange, capacity_factor=0.25, **FORCED)
            return x, None

        return lax.scan(jax.checkpoint(step), x, weights)[0].astype(jnp.float32).sum()

    layer = [jax.eval_shape(WEIGHTS[format], bf16(3, 64, 2048, n)) for n in (4096, 2048)]
    x, ids, gates = placed((bf16(2048, 2048), int32(2048, 2), bf16(2048, 2)), "e")
    compiled = (
        jax.jit(jax.grad(loss) if trains else loss).lower(x, placed([layer] * 2, None, "e"), ids, gates).compile()
    )
    return compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, nbytes(layer) // 6


@pytest.mark.parametrize(
    ("exchange", "format", "trains"), [("all_gather", "bf16", True), ("all_to_all", "Fp8Array", False)]
)
def test_a_scan_copies_no_layer_for_the_further_rounds(compiler, exchange, format, trains):
    text, temporary_bytes, layer_bytes = compiler(compile_scanned_exchange, exchange, format, trains)
    assert "jax_cutlass_rounds/while" in text
    assert temporary_bytes < layer_bytes / 3  # That is the smaller weight. A round that runs copies its own eighth.
    assert unsafe_sharing(text) == []


def test_further_rounds_cost_no_pass_over_the_weights_unless_they_run(compiler):
    text = compiler(exchange_costs.costs, 32, "all_to_all", quantize="fp8", **FORCED).text
    outside_loops = text[text.index("\nENTRY") :]
    views = "parameter", "get-tuple-element", "bitcast", "tuple", "while", "opt-barrier"
    made = [
        (maker, dtype)
        for results, maker in re.findall(r" = (.*?) ([a-z-]+)\(", outside_loops)
        for dtype in re.findall(r"(bf16|f32|f8e4m3fn)\[8,\d{4},\d{4}\]", results)
        if maker not in views
    ]
    # Each of the two weights is quantized once along each axis, and has its gradient written once.
    assert sorted(made) == [("custom-call", "bf16")] * 2 + [("custom-call", "f8e4m3fn")] * 4


def compile_scanned_fp8_training():
    """Its experts have enough rows for `w_out` to be quantized beside the first product, from a slice of the stack."""

    def loss(weights, x, ids, gates):
        def layer(x, own):
            return jc.moe(x, *own, ids, gates, quantize="fp8", **FORCED), None

        return lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    def step(weights, *batch):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, *batch))

    weights = bf16(3, 4, 512, 2048), bf16(3, 4, 1024, 512)
    return compile_for_h100(jax.jit(step, donate_argnums=0), weights, bf16(1024, 512), int32(1024, 2), bf16(1024, 2))


def test_a_scanned_fp8_step_shares_no_buffer_unsafely(compiler):
    text = compiler(compile_scanned_fp8_training).text
    assert "runs_beside" in text
    assert unsafe_sharing(text) == []


def compile_wide_gradients_of_a_pair():
    def gradients(x, w_in, w_out, ids, gates):
        return jax.vjp(lambda w_in: jc.moe(x, w_in, w_out, ids, gates, **FORCED), w_in)[1](x)

    w_in = (bf16(2, 512, 4096),) * 2
    return compile_for_h100(
        jax.jit(gradients), bf16(1024, 512), w_in, bf16(2, 4096, 512), int32(1024, 2), bf16(1024, 2)
    )


def test_the_halves_of_a_pair_share_one_copy_of_the_gathered_rows(compiler):
    assert compiler(compile_wide_gradients_of_a_pair).text.count('operation = "combine"') == 1


def compile_gpt_oss_decoding():
    """Two layers of gpt-oss-20b, and the bytes of their cache."""
    config = dataclasses.replace(time_gpt_oss.CONFIG, layer_types=time_gpt_oss.CONFIG.layer_types[:2], vocab_size=1024)
    model = jax.eval_shape(lambda: time_gpt_oss.random_model(config))
    cache = jax.eval_shape(lambda: model.empty_cache(1, 2048))
    return compile_for_h100(decoding.next_burst, model, int32(1, 1), cache, int32()), nbytes(cache)


def test_decoding_gpt_oss_copies_neither_weights_nor_cache(compiler):
    compiled, cache_bytes = compiler(compile_gpt_oss_decoding)
    assert unsafe_sharing(compiled.text) == []
    assert compiled.reused_bytes == cache_bytes
    assert compiled.temporary_bytes < cache_bytes / 3  # The longer layer's keys are nearly half of it.


def dequantizing(format, shape):
    quantize = {"mxfp4": jc.quantize_fp4, "int4": jc.quantize_int4, "fp8": jc.quantize_fp8}[format]
    return compile_for_h100(jax.jit(lambda w: w.dequantize(jnp.bfloat16)), jax.eval_shape(quantize, bf16(*shape)))


@pytest.mark.parametrize("format", ["mxfp4", "int4", "fp8"])
@pytest.mark.parametrize("shape", [(8, 4096, 2048), (8, 4090, 2040)])
def test_dequantizing_needs_little_more_than_its_result(compiler, format, shape):
    assert compiler(dequantizing, format, shape).temporary_bytes <= 16 * MIB
