"""Random problems, replays, threads and huge arrays. They are small unless pytest is given `--soak`."""

import functools
import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import moe_oracle
import numpy as np
import pytest
from product_oracle import assert_close
from product_problems import STYLES
from random_problems import CHECKS

import jax_cutlass as jc
from jax_cutlass._core.extension import cuda_devices
from jax_cutlass._cuda.plans.gpu import forced_capability, forced_family, this_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

PROBLEMS, REPLAYS = 2000, 10_000
LAYERS = {"decoding": {"tokens": (6,), "h": 64, "i": 40}, "training": {"tokens": (150,), "h": 72, "i": 40}}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize(
            "seed", range(PROBLEMS // len(STYLES) if metafunc.config.getoption("soak") else len(CHECKS))
        )


def test_a_random_problem(seed, poison_memory):
    rng = np.random.default_rng(seed)
    own = forced_capability.value
    with forced_capability(None):
        has_fp8 = this_gpu().has_fp8
    capability = [own, own, "8.6", "8.9" if has_fp8 else "8.0"][rng.integers(4)]
    with forced_capability(capability), forced_family([None, None, None, "large", "large"][rng.integers(5)]):
        CHECKS[seed % len(CHECKS)](rng, "cutlass", poison_memory)


@pytest.fixture(params=LAYERS)
def layer(request):
    """A compiled training step, and for each of several routings its arguments and its checked results."""
    problem = moe_oracle.make_problem(**LAYERS[request.param], e=4, top_k=2)
    step = jax.jit(moe_oracle.with_gradients(problem.layer(implementation="cutlass")))
    compiled = step.lower(*problem.arguments).compile({"xla_gpu_graph_min_graph_size": 1})
    cases = []
    for name, case in moe_oracle.routings(problem).items():
        arguments = jax.device_put(case.arguments)
        results = jax.device_get(compiled(*arguments))
        moe_oracle.assert_matches_oracle(case, results, name)
        cases.append((arguments, results))
    return compiled, cases


def replay(layer, count, seed=0):
    compiled, cases = layer
    for index in np.random.default_rng(seed).integers(len(cases), size=count):
        arguments, first_results = cases[index]
        moe_oracle.assert_same_bits(compiled(*arguments), first_results)


def bytes_in_use():
    """On the device, and the most so far on the host."""
    on_device = sum(device.memory_stats()["bytes_in_use"] for device in cuda_devices())
    return np.array([on_device, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss])


def test_replays_neither_drift_nor_leak(layer, request):
    count = REPLAYS if request.config.getoption("soak") else 10
    replay(layer, count // 10)
    before = bytes_in_use()
    replay(layer, count)
    on_device, on_host = bytes_in_use() - before
    assert on_device < 2**20 and on_host < 2**25


def test_calls_from_several_threads(layer, request):
    count = 250 if request.config.getoption("soak") else 2
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: replay(layer, count, seed), range(4)))


@pytest.mark.parametrize(("rows", "k"), [(8, 1024), (256, 1024), (256, 1023)])
def test_rows_beyond_32_bits(rows, k, request):
    length = 2**21 + 4096 if request.config.getoption("soak") else 300

    @jax.jit
    def run(last):
        x = jnp.broadcast_to((jnp.arange(length) >= length - rows).astype(jnp.bfloat16)[:, None], (length, k))
        product = functools.partial(
            jc.grouped_matmul, w=np.ones((1, k, 8), jnp.bfloat16), group_sizes=[rows], implementation="cutlass"
        )
        y, pull = jax.vjp(lambda x: product(x, gather=last), x)
        (dx,) = pull(jnp.ones_like(y))
        return y, dx[-rows:], abs(dx[:-rows]).max()

    y, dx, others = run(np.arange(length - rows, length, dtype=np.int32))
    assert_close(y, 1024, name="y")  # 1023 rounds to it.
    assert_close(dx, 8, name="dx")
    assert_close(others, 0, name="the other rows of dx")
