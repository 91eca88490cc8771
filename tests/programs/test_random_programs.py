"""Each compiled program must give what its steps give one call at a time. `--soak` runs more of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from program_steps import FAMILIES, Step
from random_programs import THEMES, Program, describe_differences, random_program

from jax_cutlass._core.extension import cuda_devices

SOAKED = 500


def programs(seeds):
    return [pytest.param(seed, id=f"{seed}-{random_program(seed)}") for seed in seeds]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_a_program:
        metafunc.parametrize("seed", programs(range(SOAKED if metafunc.config.getoption("soak") else len(THEMES))))


def check(seed, implementation, prepare, *, toy, program=None):
    program = program or random_program(seed)
    with FAMILIES[program.step.family].chosen():
        state, layers = program.draw(seed, implementation, toy=toy)
        want = jax.device_get(program.one_call_at_a_time(implementation)(state, layers))
        result = want["result"].astype(np.float32)
        assert np.isfinite(result).all() and np.count_nonzero(result) > result.size / 10, "nothing worth comparing"
        compiled, tolerance = program.compiled(implementation), program.tolerance((state, layers), implementation)
        for _ in range(2):
            prepare()
            differences = describe_differences(compiled(jnp.copy(state), layers), want, tolerance)
            assert not differences, f"{program}\n{differences}"


@pytest.mark.gpu
@pytest.mark.not_simulated
def test_a_program(seed, poison_memory):
    check(seed, "cutlass", poison_memory, toy=False)


@pytest.mark.parametrize("seed", programs([19, 30]))
def test_a_toy_program_on_the_portable_path(seed, poison_memory):
    check(seed, "xla", poison_memory, toy=True)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("seed", programs([10, 12, 40, 48, 51, 53]))
def test_a_toy_program_on_the_kernels(seed, poison_memory):
    check(seed, "cutlass", poison_memory, toy=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "program",
    [
        Program(Step("moe", "Int4Array", "large", options=("adapter",)), "scan", "x", "next", donates=True),
        Program(Step("moe", "Fp8Array", "streamer", options=("adapter",)), "scan", "x", "same", donates=True),
        Program(Step("gather", "bf16", "streamer", options=("adapter",)), "fori_loop", "xc", "same", donates=True),
        Program(Step("scatter", "nvfp4", "large", options=("converted",)), "scan", "xc", "stack", donates=True),
        Program(
            Step("matmul", "Int4Array", "streamer", options=("converted",)), "fori_loop", "x", "same", donates=True
        ),
        Program(Step("moe", "Fp8Array", "large", options=("split",)), "scan", "x", "same", donates=True),
        Program(Step("unique", "nvfp4", "streamer", "dx", ("split",)), "fori_loop", "x", "next", donates=True),
    ],
    ids=str,
)
def test_a_program_with_adapters_or_split_or_converted_weights(program, poison_memory):
    check(0, "cutlass", poison_memory, toy=not cuda_devices(), program=program)


@pytest.mark.parametrize(("error", "tolerance"), [(2**-7, 0), (0.5, 0.015), (np.nan, 0.08)])
def test_one_wrong_element_is_found(error, tolerance):
    want = np.ones((3, 100, 64), jnp.bfloat16)
    got = want.copy()
    assert not describe_differences(got, want, tolerance)
    got[1, 7, 5] += error
    assert "1 of 300 rows are wrong, from [1, 7]" in describe_differences(got, want, tolerance)
