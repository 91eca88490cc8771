"""An accumulated step must give the sum of its microbatches' own gradients. `--soak` runs more of them."""

import jax
import numpy as np
import pytest
from program_steps import FAMILIES
from random_programs import describe_differences
from random_steps import THEMES, random_accumulation

SOAKED = 100


def steps(seeds):
    return [pytest.param(seed, id=f"{seed}-{random_accumulation(seed)}") for seed in seeds]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_a_step:
        metafunc.parametrize("seed", steps(range(SOAKED if metafunc.config.getoption("soak") else len(THEMES))))


def check(seed, implementation, prepare, *, toy):
    program = random_accumulation(seed)
    with FAMILIES[program.step.family].chosen():
        arguments = program.draw(seed, implementation, toy=toy)
        want = jax.device_get(program.one_microbatch_at_a_time(implementation)(*arguments))
        assert all(np.isfinite(w).all() and w[0].any() for w in want.values()), "nothing worth comparing"
        compiled = program.compiled(implementation)
        prepare()
        first = jax.device_get(compiled(*arguments))
        # The steps cast their weights, so each microbatch's own gradient has been rounded to 16 bits.
        differences = describe_differences(first, want, 0.015)
        prepare()
        differences += describe_differences(compiled(*arguments), first, 0)
        assert not differences, f"{program}\n{differences}"


@pytest.mark.gpu
@pytest.mark.not_simulated
def test_a_step(seed, poison_memory):
    check(seed, "cutlass", poison_memory, toy=False)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("seed", steps([0, 3]))
def test_a_toy_step_on_the_kernels(seed, poison_memory):
    check(seed, "cutlass", poison_memory, toy=True)
