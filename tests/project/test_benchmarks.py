"""The benchmark harness, on toy shapes and the CPU: it must catch wrong results, outlive peers and report truly."""

import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from paths import ROOT

import jax_cutlass as jc
from benchmarks import models, ratios, report, roofline, suites, timing, worker
from benchmarks.backends.jax import Trial
from benchmarks.case import COLD_BYTES
from benchmarks.contenders import OURS, ours_blocks, ours_serving
from benchmarks.suites import inference

# Stands in for Tokamax: it dies in a layer's second product, and is wrong everywhere else.
BROKEN_PEER = """
import os, jax

def ragged_dot(x, w, sizes, implementation):
    if w.shape[1] < w.shape[2]:
        os._exit(3)
    return jax.lax.ragged_dot(x, w, sizes).at[-1].set(0)
"""


def run_benchmarks(folder, *options):
    output = folder / "run.json"
    command = [sys.executable, "-m", "benchmarks", "--output", output, "--lock", folder / "lock", *options]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(folder)}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert output.exists(), process.stdout + process.stderr
    return process, json.loads(output.read_text())


def test_a_tiny_run_checks_and_times_everything_of_ours(tmp_path):
    process, run = run_benchmarks(tmp_path, "--tiny", "--contender", OURS.name, "--variant", "^(?!down)")
    assert process.returncode == 0, process.stdout
    assert process.stdout.splitlines()[1].startswith("Compiled in")
    assert {result["suite"] for result in run["results"]} == {case.suite for case, _ in suites.trials(tiny=True)}
    for result in run["results"]:
        rounded = result["suite"] in ("fp8", "int4", "fp4") or result["variant"] == "fp8"
        assert result["wall_us"] > 0 and 0 < result["error"] < (0.2 if rounded else 0.02)
    (training,) = (result for result in run["results"] if "saved_bytes" in result and result["suite"] == "moe")
    x, preactivation = 48 * 64 * 2, 96 * 64 * 2
    assert x + preactivation <= training["saved_bytes"] < 2 * x + preactivation


def test_a_peer_that_is_wrong_or_dies_costs_only_its_own_results(tmp_path):
    (tmp_path / "tokamax.py").write_text(BROKEN_PEER)
    process, run = run_benchmarks(
        tmp_path, "--tiny", "--suite=^(grouped|moe)$", "--variant=^(up|forward)$", "--contender=tokamax|lax"
    )
    failures = {(result["contender"], result["variant"]): result.get("failure") for result in run["results"]}
    assert process.returncode == 1
    assert failures["lax.ragged_dot", "up"] is None
    assert failures["Tokamax Triton", "up"].startswith("WrongResult")
    assert "status 3" in failures["Tokamax Triton", "forward"]


def test_what_is_not_compiled_in_time_is_recorded_as_failed(tmp_path):
    process, run = run_benchmarks(tmp_path, "--tiny", "--contender=lax", "--compile-limit=0")
    assert process.returncode == 1
    assert {result["failure"] for result in run["results"]} == {"not run: no worker starts after --compile-limit"}


@pytest.mark.parametrize("now, seconds", [(0, worker.COMPILE_SECONDS), (1000, worker.GRACE_SECONDS), (2000, 1)])
def test_a_compilation_that_hangs_is_given_up_soon_after_the_limit(monkeypatch, now, seconds):
    monkeypatch.setattr(worker, "time", SimpleNamespace(time=lambda: now))
    assert worker.Job([], "", True, False, [], compile_by=1000).seconds_to_compile == seconds


def test_real_shapes_are_refused_without_a_gpu(tmp_path):
    process, run = run_benchmarks(tmp_path, "--contender=lax")
    assert process.returncode == 1
    assert "No GPU was found" in process.stdout
    assert not any("wall_us" in result for result in run["results"])


@pytest.mark.parametrize("spoiled", ["x", "w_in", "w_out", "gates"])
def test_the_layers_check_sees_a_wrong_gradient(spoiled):
    def layer(**operands):
        right = operands[spoiled]
        operands[spoiled] = 2 * right - jax.lax.stop_gradient(right)  # the same value, and twice the gradient
        return jc.moe(**operands, implementation="xla")

    case = next(case for case, _ in suites.trials(tiny=True) if case.cotangent)
    error, _ = Trial(case, layer).load()
    assert error == pytest.approx(1, abs=0.05)


def tiny_case(suite, variant):
    return next(case for case, _ in suites.trials(tiny=True) if (case.suite, case.variant) == (suite, variant))


def test_the_served_layers_check_sees_a_wrong_expert():
    @functools.wraps(ours_serving.serve)
    def serve(expert_ids, **operands):
        return ours_serving.serve(expert_ids=expert_ids ^ 8, **operands)

    assert Trial(tiny_case("inference", "bf16"), serve).load()[0] > 1


def test_a_blocks_check_sees_a_wrong_router():
    @functools.wraps(ours_blocks.decode_bf16)
    def decode(router1, **operands):
        return ours_blocks.decode_bf16(router1=-router1, **operands)

    assert Trial(tiny_case("decode-blocks", "bf16"), decode).load()[0] == np.inf


@pytest.mark.parametrize("routing", models.ROUTINGS)
@pytest.mark.parametrize("tokens", [1, 4, 64])
def test_served_calls_keep_their_routing_and_cycle_through_more_than_l2_holds(tokens, routing):
    model = models.MODELS["qwen3-30b-a3b"]._replace(tokens=tokens)
    experts, ids = inference.experts_of(model, "fp8"), models.routed(model, routing)
    case = inference.served("inference", "qwen3", "fp8", experts, ids)
    calls = np.stack([case.inputs(copy)["expert_ids"] for copy in range(case.copies)])
    for moved in calls:
        np.testing.assert_array_equal(moved < 0, ids < 0)
        np.testing.assert_array_equal(moved.reshape(-1, 1) == moved.ravel(), ids.reshape(-1, 1) == ids.ravel())
    assert experts.bytes_read(calls) >= COLD_BYTES / 3


@pytest.mark.parametrize("routing", models.ROUTINGS)
def test_more_tokens_only_add_to_a_routing(routing):
    fewer, more = (models.routed(models.MODELS["qwen3-30b-a3b"]._replace(tokens=t), routing) for t in (16, 64))
    np.testing.assert_array_equal(more[:16], fewer)


def test_a_kernel_that_a_call_uses_twice_is_listed_twice():
    launches = [("product", 10.0), ("combine", 1.0), ("product", 20.0)] * 20
    assert timing.typical_call(launches, 20) == launches[:3]
    assert sum(us for _, us in timing.typical_call(launches[1:], 20)) == pytest.approx(31, abs=0.5)
    with pytest.raises(RuntimeError, match="profiler saw"):
        timing.typical_call(launches[:45], 20)


def made_up_run(*times):
    results = [
        {"suite": "grouped", "model": model, "variant": "up", "contender": contender, "clock": "kernels"}
        | {"flops": 10**9, "bytes": 0}
        | ({"kernel_us": kernels, "wall_us": wall} if wall else {"failure": "WrongResult"})
        for model, contender, kernels, wall in times
    ]
    return {"device": "card", "date": "today", "versions": {"jax": "1"}, "tiny": False, "results": results}


def test_the_report_holds_ours_against_the_best_peers_best_clock(tmp_path):
    run = made_up_run(
        ("a", OURS.name, 100, 110),
        ("a", "PyTorch", 300, 310),
        ("a", "DeepGEMM", 250, 200),
        ("b", OURS.name, 100, 110),
        ("b", "PyTorch", 72, 80),
        ("b", "DeepGEMM", None, None),
    )
    (table,) = ratios.tables([run])
    np.testing.assert_allclose([row.ratio for row in table.rows], [2, 0.72])
    assert "geometric mean 1.200 (meets 1.0), lowest 0.720 (MISSES 0.95)" in table.verdict()

    page = tmp_path / "page.md"
    sections = (
        f"<!-- results: {kind} -->\nstale\n<!-- /results -->\n" for kind in ("summary", "chart", "tables grouped")
    )
    page.write_text("prose\n".join(sections))
    text = report.fill_in(page, [run])
    assert "stale" not in text and text.count("prose") == 2
    assert "| a | up | 100.0 | 110.0 | 10 TFLOP/s | 300.0 | 200.0 | 2.00 |" in text
    assert "Not timed: DeepGEMM, b, up" in text
    assert "0.72" in (tmp_path / "page.svg").read_text()


def test_a_headline_is_by_the_wall_clock_against_the_fastest_library():
    run = made_up_run(("a", OURS.name, 10, 100), ("a", "PyTorch", 50, 300), ("a", "Tokamax Triton", 60, 150))
    (headline,) = ratios.headlines(list(ratios.tables([run])))
    assert headline.mean == pytest.approx(1.5)
    assert headline.comparison.title.endswith("against Tokamax Triton")


def test_a_newer_run_replaces_an_older_one_unless_it_has_few_of_its_cases():
    def run(date, shapes, peer_us):
        sides = (OURS.name, 100, 100), ("PyTorch", peer_us, peer_us)
        return made_up_run(*((shape, *side) for shape in shapes for side in sides)) | {"date": date}

    (table,) = ratios.tables(
        [run("2026-02-01", "abc", 90), run("2026-01-01", "abcd", 200), run("2026-03-01", "a", 300)]
    )
    assert table.mean == pytest.approx(0.9)


def test_each_table_and_bar_says_which_card_and_day_it_is_from(tmp_path):
    def run(variant, date, versions):
        made = made_up_run(("a", OURS.name, 100, 100), ("a", "Humming", 200, 200)) | {
            "date": date,
            "versions": versions,
        }
        return made | {"results": [result | {"suite": "int4", "variant": variant} for result in made["results"]]}

    page = tmp_path / "page.md"
    page.write_text("<!-- results: tables int4 -->\n<!-- /results -->\n<!-- results: overview -->\n<!-- /results -->")
    (tmp_path / report.OVERVIEW).parent.mkdir()
    small = run("m up to 64", "Monday", {"jax": "1"})
    text = report.fill_in(page, [small, run("larger m", "Monday", {"jax": "1", "torch": "2"})])
    assert text.count("Measured on") == text.count("Measured on card, Monday, with jax 1, torch 2.") == 2

    text = report.fill_in(page, [small, run("larger m", "Tuesday", {"jax": "2"})])
    assert text.index("m up to 64") < text.index("Monday, with jax 1.") < text.index("larger m") < text.index("Tuesday")
    assert all(f">card, {day}<" in (tmp_path / report.OVERVIEW).read_text() for day in ("Monday", "Tuesday"))


def test_the_ratio_at_the_power_limit_is_against_the_peer_that_is_best_there():
    run = made_up_run(("a", OURS.name, 100, 100), ("a", "PyTorch", 200, 200), ("a", "DeepGEMM", 210, 210))
    for result, us in zip(run["results"], (120, 240, 216), strict=True):
        result["sustained_us"] = us
    (table,) = ratios.tables([run])
    assert (table.rows[0].ratio, table.rows[0].sustained) == pytest.approx((2, 1.8))


def test_the_map_holds_each_time_against_the_nearer_limit(tmp_path):
    measurements = [
        ("limits", "read", 0, 3000, 1),
        ("limits", "product", 8000, 0, 1),
        ("m t=1", "bf16, even", 8000, 30000, 20),
        ("m t=64", "bf16, even", 800000, 30000, 125),
        ("m t=1", "fp8, even", 8000, 15000, 80),
        ("m t=64", "fp8, even", 800000, 15000, 64),
    ]
    fields = "model", "variant", "flops", "bytes", "wall_us"
    run = made_up_run() | {"results": [dict(zip(fields, each, strict=True), suite="roofline") for each in measurements]}
    run["results"] = [result | {"contender": OURS.name} for result in run["results"]]
    assert [cell.least_us for cell in roofline.cells(run)] == pytest.approx([10, 100, 5, 50])

    page = tmp_path / "page.md"
    page.write_text("<!-- results: map -->\n<!-- /results -->\n<!-- results: times roofline -->\n<!-- /results -->")
    text = report.fill_in(page, [run])
    assert "at least 0.80 of the time of fewer (m, fp8, even, t=64 against t=1)" in text
    assert "at least 0.25 times as fast as in bf16 (m, fp8, even, t=1)" in text
    assert "| m t=64 | fp8, even | 64.0 |" in text
    assert ">125<" in (tmp_path / "page-map.svg").read_text()


def test_the_readmes_chart_shows_the_stored_runs_headlines():
    runs = [json.loads(path.read_text()) for path in sorted(report.ROOT.glob("benchmarks/results/*.json"))]
    headlines = list(ratios.headlines(list(ratios.tables(runs))))
    texts = [text.text for text in ElementTree.parse(report.ROOT / report.OVERVIEW).iterfind(".//{*}text")]
    assert [text for text in texts if ", against" in text] == [table.comparison.title for table in headlines]
    assert {f"{table.mean:.2f}" for table in headlines} <= set(texts)


def test_the_performance_pages_tables_are_those_of_the_stored_runs(tmp_path):
    runs = [json.loads(path.read_text()) for path in sorted(report.ROOT.glob("benchmarks/results/*.json"))]
    text = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    page = tmp_path / "performance.md"
    page.write_text(text, encoding="utf-8")
    assert report.fill_in(page, runs) == text, "run python -m benchmarks.report"


def test_no_ratio_spans_two_runs():
    runs = [made_up_run(("a", OURS.name, 100, 110)), made_up_run(("a", "PyTorch", 300, 310))]
    assert not list(ratios.tables(runs))
