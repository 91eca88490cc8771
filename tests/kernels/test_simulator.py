"""The simulator notices the faults that it claims to: each of these edits to the PTX must fail a test."""

import os
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import simulation
from paths import ROOT

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_capability

pytestmark = pytest.mark.skipif(not simulation.SHARED_OBJECT.exists(), reason="no simulator: run `make build`")

WRONG_RESULT = r"AssertionError: d?\w+\[.*wrong"


@pytest.mark.parametrize(
    ("kernels", "pattern", "replacement", "fault"),
    [
        ("ampere", r"cp\.async\.wait_group \d", "cp.async.wait_group 3", WRONG_RESULT),
        ("ampere", r"bar\.sync\s+0", "bar.warp.sync -1", f"{WRONG_RESULT}|outside the|a deadlock"),
        ("ampere", r"(cp\.async\.cg.*, 16), %r\d+;", r"\1, 16;", "a read outside the operands"),
        ("hopper", r"(wgmma\.wait_group\.sync\.aligned) [01]", r"\1 2", "overwritten under wgmma"),
        ("hopper", r"cp\.async\.bulk\.wait_group\.read [1-9]", "cp.async.bulk.wait_group.read 9", WRONG_RESULT),
        ("hopper", r"mbarrier\.arrive\.shared::cluster\.b64[^;]*", "fence.proxy.async", "a deadlock"),
    ],
    ids=["wait", "barrier", "bounds", "wgmma", "store", "arrival"],
)
def test_a_broken_kernel_is_caught(kernels, pattern, replacement, fault, tmp_path):
    edits = 0
    for file in simulation.PTX.glob(f"{kernels}_kernels/*.ptx"):
        text, count = re.subn(pattern, replacement, file.read_text())
        (tmp_path / file.name).write_text(text)
        edits += count
    assert edits

    test = "tests/kernels/test_sanitizer.py::test_product[m330k392n136g5-c-beta]"
    command = [sys.executable, "-m", "pytest", "--tb=line", test, *["--capability=8.6"] * (kernels == "ampere")]
    environment = os.environ | {"SIMULATED_PTX": str(tmp_path), "JAX_PLATFORMS": "cpu", "COLUMNS": "500"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert re.search(fault, run.stdout), run.stdout


@pytest.mark.parametrize(("m", "quantize"), [(300, jnp.asarray), (4, jc.quantize_int4)], ids=["large", "streamer"])
def test_a_program_for_hopper_says_so_on_another_card(m, quantize):
    x, w = np.ones((m, 128), jnp.bfloat16), quantize(np.ones((128, 32), jnp.bfloat16))
    message = r"for a Hopper GPU .* has compute capability 8\.9: export it again"
    with simulation.simulating(hopper=False), forced_capability("9.0"), pytest.raises(Exception, match=message):
        jc.matmul(x, w, implementation="cutlass").block_until_ready()
