"""The benchmark of whole steps."""

import json

import pytest

from benchmarks import steps


@pytest.mark.usefixtures("standard_promotion")
def test_the_ways_that_it_times_compute_the_same(tmp_path, capsys):
    steps.main(["--tiny", f"--output={tmp_path / 'steps.json'}", "bf16 (cast once|accumulated)"])
    by_hand, accumulated = json.loads((tmp_path / "steps.json").read_text())["steps"]
    assert accumulated["loss"] == pytest.approx(by_hand["loss"], rel=0.01)
    assert accumulated["gradient_norm"] == pytest.approx(by_hand["gradient_norm"], rel=0.01)
    assert "| tiny | bf16 | accumulated |" in capsys.readouterr().out
