"""`python -m jax_cutlass` tells the truth about the machine, and about its own result."""

import os
import re
import subprocess
import sys

import jax
import numpy as np

from jax_cutlass import _demo

SPEEDS = re.compile(r"^forward( and backward)? .* ms.* ms.*x$", re.MULTILINE)


def test_without_a_gpu_the_demo_says_why_it_takes_the_portable_path():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    demo = subprocess.run([sys.executable, "-m", "jax_cutlass"], env=environment, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "the portable path, because JAX sees no CUDA device" in demo.stdout
    assert ": correct" in demo.stdout
    assert len(SPEEDS.findall(demo.stdout)) == 2


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo"])
    monkeypatch.setattr(_demo, "GPU_SIZES", _demo.SMALL_SIZES)
    monkeypatch.setattr(_demo, "_with_jax_cutlass", lambda problem: _demo._with_ragged_dot(problem).at[-1].set(0))
    assert _demo.main() == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_demos_baseline_does_the_same_work():
    problem = _demo._make_problem(_demo.SMALL_SIZES._replace(tokens=128))
    results = jax.jit(_demo._forward_and_backward, static_argnums=0)(_demo._with_ragged_dot, problem)
    np.testing.assert_array_less(list(_demo._errors(problem, results).values()), _demo.TOLERANCE)
