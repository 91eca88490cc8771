"""The benchmark harness, on toy shapes and the CPU: it must catch wrong results, outlive peers and report truly."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from paths import ROOT

import jax_cutlass as jc
from benchmarks import ratios, report, suites, timing
from benchmarks.backends.jax import Trial
from benchmarks.contenders import OURS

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
    assert {result["suite"] for result in run["results"]} == {case.suite for case, _ in suites.trials(tiny=True)}
    for result in run["results"]:
        assert result["wall_us"] > 0 and 0 < result["error"] < (0.6 if result["suite"] in ("fp8", "int4") else 0.02)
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
    text = report.fill_in(page, [table])
    assert "stale" not in text and text.count("prose") == 2
    assert "| a | up | 100.0 | 110.0 | 10 TFLOP/s | 300.0 | 200.0 | 2.00 |" in text
    assert "Not timed: DeepGEMM, b, up" in text
    assert "0.72" in (tmp_path / "page.svg").read_text()


def test_a_headline_is_by_the_wall_clock_against_the_fastest_library():
    run = made_up_run(("a", OURS.name, 10, 100), ("a", "PyTorch", 50, 300), ("a", "Tokamax Triton", 60, 150))
    (headline,) = ratios.headlines(list(ratios.tables([run])))
    assert headline.mean == pytest.approx(1.5)
    assert headline.comparison.title.endswith("against Tokamax Triton")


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
    assert report.fill_in(page, list(ratios.tables(runs))) == text, "run python -m benchmarks.report"


def test_no_ratio_spans_two_runs():
    runs = [made_up_run(("a", OURS.name, 100, 110)), made_up_run(("a", "PyTorch", 300, 310))]
    assert not list(ratios.tables(runs))
