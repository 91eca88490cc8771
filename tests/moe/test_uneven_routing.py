"""Both exchanges under a trained router's routing: their results, what they send, and which is the default."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from moe_oracle import (
    assert_all_close,
    assert_matches_oracle,
    assert_same_bits,
    interleaved_swiglu,
    make_problem,
    routings,
    specs_for,
    with_gradients,
)
from moe_shards import check, collectives, make_mesh, place, real_routings, recorded_counts

import jax_cutlass as jc
from jax_cutlass._rules.sharding import links

# An all-gather's buffers have 8,192 rows for each unit of the factor, unless an even share is larger.
SMALL_GATHER = {"exchange": "all_gather", "capacity_factor": 8 / 8192}


def on_line(problem, size):
    return jax.make_mesh((size,), ("a",), devices=jax.devices("cpu")[:size]), specs_for(problem, "a", "a")


@pytest.mark.parametrize(
    "options", [{"exchange": "all_to_all"}, {"exchange": "all_gather", "capacity_factor": 80 / 8192}], ids=str
)
def test_eight_shards_are_right_under_any_routing(options):
    problem = make_problem((64,), 16, 32, 32, 8, bias=True)
    check(problem, problem.layer(**options), *on_line(problem, 8), more_routings=real_routings(problem))


def test_an_all_gather_s_further_rounds_send_nothing():
    problem = make_problem((24,), 16, 8, 8, 2, dtype=np.float32, activation=interleaved_swiglu)
    mesh, specs = make_mesh(), specs_for(problem, tokens=("a", "b"), experts="b")
    whole = jax.jit(with_gradients(problem.layer(exchange="all_gather"))).lower(*place(problem, mesh, specs)).compile()
    check(problem, problem.layer(**SMALL_GATHER), mesh, specs, collectives(whole))


@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("cutlass", marks=[pytest.mark.gpu, pytest.mark.simulated])]
)
def test_an_all_gather_s_rounds_under_vmap(implementation):
    problem = make_problem((32,), 16, 16, 4, 2)
    layer = jax.vmap(problem.layer(axis_name="a", implementation=implementation, **SMALL_GATHER), axis_name="a")
    step = jax.jit(with_gradients(layer))
    for name in ("sentinel ids", "all on one expert"):
        case = routings(problem)[name]
        result = step(*jax.tree.map(lambda a: a.reshape(2, len(a) // 2, *a.shape[1:]), case.arguments))
        assert_matches_oracle(case, jax.tree.map(np.concatenate, jax.device_get(result)), name)


def test_vmap_merges_the_buffers_of_frozen_experts():
    problem = make_problem((16,), 16, 8, 4, 2, dtype=np.float32)
    inputs, ids, dy = place(problem, *on_line(problem, 2))

    def steps(inputs, ids, dy, **options):
        step = with_gradients(lambda x, ids: problem.layer(**options)(inputs | {"x": x}, ids))
        return jax.vmap(step, (0, None, None))(jnp.stack([inputs["x"], -inputs["x"]]), ids, dy)

    got = jax.jit(lambda *arguments: steps(*arguments, **SMALL_GATHER))(inputs, ids, dy)
    assert_all_close(got, jax.jit(steps)(*problem.arguments), np.float32)


@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])
def test_rows_that_travel_in_fp8_give_one_device_s_result(exchange):
    problem = make_problem((16,), 192, 128, 2, 1)
    problem.inputs["x"] *= np.exp2(np.arange(-8, 8)).astype(jnp.bfloat16)[:, None]
    problem.expert_ids[:7] = 0
    step = jax.jit(with_gradients(problem.layer(quantize="fp8", exchange=exchange)))
    (y, gradients), (y_alone, alone) = step(*place(problem, *on_line(problem, 2))), step(*problem.arguments)
    assert_same_bits(y, y_alone)
    # The gradient of w_in is taken at the rounded rows, which are the ones that the forward pass multiplied.
    rounded = jc.quantize_fp8(problem.inputs["x"], block=(1, 128)).dequantize(jnp.bfloat16)
    alone["w_in"] = step(problem.inputs | {"x": rounded}, *problem.arguments[1:])[1]["w_in"]
    assert_all_close(gradients, alone, jnp.bfloat16)


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])
def test_a_policy_can_keep_the_received_rows(exchange, quantize):
    problem = make_problem((16,), 128, 128, 2, 1)

    def count_sends(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        layer = jax.checkpoint(problem.layer(exchange=exchange, quantize=quantize, capacity_factor=2), policy=policy)
        lowered = jax.jit(with_gradients(layer)).lower(*place(problem, *on_line(problem, 2)))
        return len(re.findall(rf"stablehlo.{exchange}.*x128x{'ui8' if quantize else 'bf16'}>", lowered.as_text()))

    assert count_sends("moe_received") < count_sends()


def exchange_row(shards, tokens, top_k=8, **options):
    """The row of `explain` for DeepSeek-V3's layer, on hosts of eight GPUs."""
    mesh = AbstractMesh((shards,), ("a",), (AxisType.Explicit,))
    rows, slots = (shards * tokens, 7168), (shards * tokens, top_k)
    shapes = [(rows, "bfloat16"), ((256, 7168, 4096), "bfloat16"), ((256, 2048, 7168), "bfloat16")]
    shapes += [(slots, "int32"), (slots, "float32")]
    arguments = [jax.ShapeDtypeStruct(*each, sharding=NamedSharding(mesh, P("a"))) for each in shapes]
    return jc.explain(jc.moe, *arguments, **options)[0]


@pytest.mark.parametrize(
    ("shards", "tokens", "expected"),
    [
        *((shards, 4096, "all_gather") for shards in (2, 8, 16, 32)),
        *((shards, 4, "all_gather") for shards in (8, 32, 128)),
        (128, 4096, "all_to_all"),
    ],
)
def test_the_default_on_hosts_of_eight(shards, tokens, expected):
    row = exchange_row(shards, tokens)
    assert row.kernel.split()[0] == expected, row
    assert re.search(r"with [28] of the shards on each host: all_gather \d+ us|would hold 7.0 GiB", row.reason)


def test_the_default_depends_on_the_links(monkeypatch):
    assert exchange_row(8, 4096, top_k=2).kernel.startswith("all_to_all")
    monkeypatch.setattr(links, "_USUAL_HOST", 64)
    assert exchange_row(64, 2048).kernel.startswith("all_to_all")
    monkeypatch.undo()
    assert exchange_row(64, 2049).kernel.startswith("all_gather")  # Another size, so that no cached trace serves.


def test_the_default_has_no_loop_where_the_weights_outweigh_the_buffers():
    rows = [exchange_row(shards, 4096, exchange=name) for shards, name in ((8, None), (8, "all_gather"), (32, None))]
    assert [int(re.search(r"works on (\d+)", row.kernel)[1]) for row in rows] == [8 * 32768, 81920, 81920]


def test_decoding_has_no_loop_and_fp8_rows_are_smaller():
    assert "works on 8192 rows" in exchange_row(32, 32).kernel
    sent = [int(re.search(r"sends (\d+)", exchange_row(8, 64, quantize=q).kernel)[1]) for q in (None, "fp8")]
    assert sent == [7 * 64 * (out + 2 * 7168 + 8 * 8) for out in (2 * 7168, 7168 + 4 * 56)]


def test_the_model_of_the_fullest_pair_fits_the_recorded_routing():
    loads = recorded_counts() / 64
    assert round(float(loads.mean(1).std()), 2) == links.EXPERT_SPREAD
    assert round(float((loads - loads.mean(1, keepdims=True)).std()), 2) == links.SENDER_SPREAD
    one_host = links.Traffic(tokens=256, top_k=8, row_bytes=1, held=32, expert_shards=1, peers=1, peers_on_host=1)
    for shards in (4, 8, 16, 32):
        fullest = recorded_counts().reshape(-1, 8, shards, 32 // shards).sum(-1).max((1, 2))
        traffic = dataclasses.replace(one_host, held=32 // shards, expert_shards=shards, peers=shards)
        assert traffic.fullest_pair() == pytest.approx(np.median(fullest), rel=0.15)


@pytest.mark.parametrize(("options", "collapsed"), [({"exchange": "all_to_all"}, 3), (SMALL_GATHER, 2), ({}, 1)])
def test_moe_rounds_counts_them(options, collapsed):
    """A shard has 4 slots: 2 fit an all-to-all's first round, and 1 each further one. An all-gather takes 8 and 4."""
    problem = make_problem((16,), 16, 1, 4, 1)
    count = jax.jit(lambda inputs, ids: jc.moe_rounds(**inputs, expert_ids=ids, **options))
    for ids, expected in (np.arange(16) % 4, 1), (np.arange(16) // 12 * 3, collapsed):
        problem.expert_ids[:, 0] = ids
        assert count(*place(problem, *on_line(problem, 4))[:2]) == expected
    assert count(*problem.arguments[:2]) == 1
