"""The simulator notices the faults that it claims to: each of these edits to the PTX must fail a test."""

import os
import re
import subprocess
import sys

import jax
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


def test_no_kernel_that_waits_for_another_has_a_non_coherent_load():
    """ptxas may move one above the wait."""
    kernels = [kernel for file in simulation.PTX.glob("*/*.ptx") for kernel in file.read_text().split(".entry ")]
    waiting = [kernel for kernel in kernels if "griddepcontrol.wait" in kernel]
    assert waiting
    assert not [kernel.split("(")[0] for kernel in waiting if re.search(r"ld\.global[\w.:]*\.nc", kernel)]


@pytest.mark.parametrize("tokens", [1, 200])
def test_buffers_at_odd_addresses_give_the_same_bits(tokens):
    rng = np.random.default_rng(0)
    x, w, c = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in [(tokens, 64), (2, 64, 64), (tokens, 64)])
    ids = rng.integers(2, size=(tokens, 2), dtype=np.int32)

    @jax.jit
    def program(x, w, c):
        y = jc.moe(x, jc.quantize_int4(w), w, ids, np.ones(ids.shape), activation="relu", implementation="cutlass")
        return jc.grouped_matmul(y, w, np.int32([1, tokens - 1]), c=c, implementation="cutlass")

    with jax.default_device(jax.devices("cpu")[0]), simulation.simulating(hopper=True):
        want = np.asarray(program(x, w, c))
        with simulation.odd_addresses():
            np.testing.assert_array_equal(program(x, w, c), want)
