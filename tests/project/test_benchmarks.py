"""The benchmark harness, on toy shapes and the CPU: it must catch wrong results, outlive peers and report truly."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from paths import ROOT

import jax_cutlass as jc
from benchmarks import decoding, finetuning, models, ratios, report, roofline, suites, timing, worker
from benchmarks.backends.jax import Trial
from benchmarks.case import COLD_BYTES, Tuning
from benchmarks.contenders import OURS, ours_blocks, ours_serving
from benchmarks.suites import inference
from benchmarks.tuning import TunedTrial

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
        rounded = result["suite"] in ("fp8", "int4", "fp4", "conversions", "w4a8-dense") or result["variant"].endswith(
            "fp8"
        )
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
    assert failures["Tokamax (untuned)", "up"].startswith("WrongResult")
    assert "status 3" in failures["Tokamax (untuned)", "forward"]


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

    assert Trial(tiny_case("decode-blocks", "bf16"), decode).load()[0] > 0.1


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
    kinds = "summary", "chart Grouped GEMM", "gains Grouped GEMM; Training a layer", "tables grouped"
    sections = (f"<!-- results: {kind} -->\nstale\n<!-- /results -->\n" for kind in kinds)
    (tmp_path / report.CHART).parent.mkdir()
    page.write_text("prose\n".join(sections))
    text = report.fill_in(page, [run])
    assert "stale" not in text and text.count("prose") == 3
    assert "| a | up | 100.0 | 110.0 | 10 TFLOP/s | 300.0 | 200.0 | 2.00 |" in text
    assert "Not timed: DeepGEMM, b, up" in text
    assert "| Grouped GEMM, against the best of DeepGEMM and PyTorch | `grouped` | 2 (1 failed) | 1.15 | 0.73 |" in text
    assert "- Grouped GEMM: **1.15 times as fast** as the best of DeepGEMM and PyTorch.\n<!--" in text
    assert ">1.15<" in (tmp_path / report.CHART).read_text()


def test_a_headline_is_by_the_wall_clock_against_the_fastest_library():
    ours, jax_peers = ("a", OURS.name, 10, 100), [("a", "Tokamax (tuned)", 60, 150), ("a", "Pallas (tuned)", 40, 170)]

    def headlines(pytorch_us):
        run = made_up_run(ours, ("a", "PyTorch", 50, pytorch_us), *jax_peers)
        return {t.comparison.headline: (round(t.mean, 2), t.rivals) for t in ratios.headlines([*ratios.tables([run])])}

    among_jax = {"Grouped GEMM among JAX's kernels": (1.5, "Tokamax")}
    assert headlines(300) == {"Grouped GEMM": (1.5, "Tokamax")} | among_jax
    assert headlines(120) == {"Grouped GEMM": (1.2, "PyTorch")} | among_jax


def test_a_tuned_peer_gets_its_fastest_tuning_that_is_right(monkeypatch):
    @Tuning(lambda case: [{"kind": kind} for kind in ("slow", "wrong", "unfit", "fast", "slower")])
    def product(x, w, sizes, kind):
        if kind == "unfit":
            raise ValueError("too large a tile")
        return jax.lax.ragged_dot(x, w, sizes) * (2 if kind == "wrong" else 1)

    seconds = iter([2, 1, 3])
    monkeypatch.setattr(timing, "glance", lambda stream: next(seconds))
    case = tiny_case("grouped", "up")
    trial = TunedTrial(Trial, case, product)
    trial.finish_compiling()
    assert trial.load()[0] < case.tolerance
    assert trial.facts["tuning"] == "kind=fast"
    assert trial.facts["failed_tunings"].keys() == {"kind=wrong", "kind=unfit"}
    with pytest.raises(RuntimeError, match=r"no tuning works.*too large a tile"):
        TunedTrial(Trial, replace(case, tolerance=0), product).load()


def test_a_newer_run_replaces_an_older_one_unless_it_has_few_of_its_cases():
    def run(date, shapes, peer_us):
        sides = (OURS.name, 100, 100), ("PyTorch", peer_us, peer_us)
        return made_up_run(*((shape, *side) for shape in shapes for side in sides)) | {"date": date}

    (table,) = ratios.tables(
        [run("2026-02-01", "abc", 90), run("2026-01-01", "abcd", 200), run("2026-03-01", "a", 300)]
    )
    assert table.mean == pytest.approx(0.9)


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
    assert ">125<" in (tmp_path / report.MAP).read_text()


def stored_runs():
    return [json.loads(path.read_text()) for path in sorted(report.RESULTS.glob("*.json"))]


def test_the_stored_runs_are_of_one_card():
    assert len({run["device"] for run in stored_runs()}) == 1


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_pages_tables_and_pictures_are_those_of_the_stored_runs(page, tmp_path):
    text, copy = page.read_text(encoding="utf-8"), tmp_path / page.name
    copy.write_text(text, encoding="utf-8")
    (tmp_path / report.CHART).parent.mkdir()
    assert report.fill_in(copy, stored_runs()) == text, "run python -m benchmarks.report"

    def labels(picture):
        """Without the ticks, whose number depends on Matplotlib's version."""
        groups = ElementTree.parse(picture).iterfind(".//{*}g[@id='axes_1']/{*}g/{*}text")
        return [label.text for label in groups]

    for drawn in tmp_path.rglob("*.svg"):
        assert labels(drawn) == labels(page.parent / drawn.relative_to(tmp_path)) != []


def test_the_readme_names_headlines_that_exist():
    sections = report.SECTION.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    named = {name.strip() for _, _, names, _ in sections for name in names.split(";")}
    assert named and named <= {comparison.headline for comparison in suites.comparisons()}


def test_headlines_put_the_layers_first_and_then_the_greater_ratios():
    headlines = ratios.headlines(list(ratios.tables(stored_runs())))
    layers = [table.mean for table in headlines if "layer" in table.comparison.headline]
    rest = [table.mean for table in headlines if "layer" not in table.comparison.headline]
    assert [table.mean for table in headlines] == sorted(layers, reverse=True) + sorted(rest, reverse=True)


def test_no_ratio_spans_two_runs():
    runs = [made_up_run(("a", OURS.name, 100, 110)), made_up_run(("a", "PyTorch", 300, 310))]
    assert not list(ratios.tables(runs))


def test_the_fine_tuning_cases_run(capsys):
    finetuning.main(["--tiny", "invariant, tiny, bf16"])
    assert "Invariant layers have" in capsys.readouterr().out
    for case in (case for case in finetuning.cases(tiny=True) if case.adapters):
        floats = [jax.eval_shape(functools.partial(*maker)) for maker in case.makers]
        assert jax.tree.leaves(jax.eval_shape(case.run, *floats, *case.routing))[0].shape == floats[0].shape


def test_the_decoding_table_has_a_row_for_each_case(capsys, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCKS", 2)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0.001)
    decoding.main(["--tiny", "--formats", "bfloat16", "--tokens", "2"])
    name, tokens, *times = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, tokens, len(times)) == ("bfloat16", "2", 2)
