"""The training example."""

import re

import jax
import numpy as np
import pytest
import train_moe as example
from flax import nnx
from processes import PROCESSES, run_processes

SMALL = ["--steps=40", "--layers=1", "--features=64", "--context=16", "--experts=4"]

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_learns_a_text_file(tmp_path, capsys):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    example.main([*SMALL, f"--text={tmp_path / 'text'}"])
    output = capsys.readouterr()
    first, last = map(float, re.findall(r"\d+\.\d{3}", output.out))
    assert first > 5 and last < 1
    assert "40/40" in output.err


def test_two_processes_learn_as_one_device_does(capsys):
    short = [*SMALL, "--steps=10", "--microbatches=2"]
    example.main(short)
    expected = re.findall(r"\d+\.\d{3}", capsys.readouterr().out)

    def arguments(address, rank):
        cluster = ["--distributed", f"--coordinator={address}", f"--processes={PROCESSES}", f"--process-id={rank}"]
        return [example.__file__, *short, "--data-shards=2", "--expert-shards=2", "--exchange=all_gather", *cluster]

    first, second = run_processes(arguments)
    losses = re.search(r"([\d.]+) at the first step, ([\d.]+) at the last", first).groups()
    np.testing.assert_allclose(np.float32(losses), np.float32(expected), atol=0.02)
    assert "Loss" not in second


def test_a_mesh_needs_its_devices():
    with pytest.raises(SystemExit, match=f"is 1024, but there are {jax.device_count()} devices"):
        example.main(["--data-shards=1024", "--batch=1024"])


@pytest.mark.gpu
@pytest.mark.not_simulated
def test_the_kernels_loss_curve_matches_the_portable_paths():
    def create(implementation):
        options = example.parse_options([*SMALL, f"--implementation={implementation}"])
        return example.LanguageModel(options, nnx.Rngs(0)), options

    with jax.default_device(jax.devices("cpu")[0]):  # All this compiles much sooner for the CPU.
        expected = example.train(*create("xla"))
        model, options = create("cutlass")
    losses = example.train(jax.device_put(model, jax.devices()[0]), options)
    assert expected[-1] < expected[0] - 2
    np.testing.assert_allclose(losses, expected, atol=0.06)  # Losing one weight's gradient moves the curve by 0.18.


def test_fp8_ends_within_one_percent_of_bfloat16():
    def last_losses(*flags):
        options = example.parse_options([*SMALL, *flags])
        return np.mean(example.train(example.LanguageModel(options, nnx.Rngs(0)), options)[-10:])

    assert 0 < abs(last_losses("--fp8") / last_losses() - 1) < 0.01


@pytest.mark.parametrize(
    "argument",
    [
        "--text=no/such/file",
        "--top-k=9",
        "--features=40",
        "--steps=0",
        "--expert-shards=3",
        "--data-shards=3",
        "--microbatches=3",
        "--processes=2",
    ],
)
def test_bad_options_are_named(argument, capsys):
    with pytest.raises(SystemExit):
        example.parse_options([argument])
    assert argument.split("=")[0] in capsys.readouterr().err.splitlines()[-1]
