"""Settings and fixtures for every test."""

import os

# Before JAX starts a backend: many workers share one card, and sharding is tested on CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling takes most of the time. This turns off LLVM's optimisations, in subprocesses too, and leaves XLA's own on.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import functools

import jax
import jax.numpy as jnp
import pytest
import simulation

from jax_cutlass._core.extension import cuda_devices
from jax_cutlass._cuda.plans.gpu import forced_capability, forced_family

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--capability", choices=["8.0", "8.6", "8.9"], help="run the gpu tests as that card would")
    parser.addoption("--simulate", action="store_true", help="with no CUDA device, simulate all the gpu tests")
    parser.addoption("--soak", action="store_true", help="run test_soak.py at full length")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::jax_cutlass.FallbackWarning")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu") or cuda_devices():
        return
    wanted = item.config.getoption("simulate") or item.get_closest_marker("simulated")
    if not wanted or item.get_closest_marker("not_simulated"):
        pytest.skip("no CUDA device")
    if not simulation.SHARED_OBJECT.exists():
        pytest.skip("no CUDA device, and no simulator: run `make build`")


@pytest.fixture(params=["xla", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cutlass", "cutlass large"))])
def implementation(request):
    """Runs a test on the portable path and, given a CUDA device, on the kernels.

    Most tests are small enough for the streamer, so they run once more on the large kernels.
    """
    name, _, family = request.param.partition(" ")
    with forced_family(family or None):
        yield name


@pytest.fixture
def standard_promotion():
    """Flax's own layers and Optax rely on it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@functools.partial(jax.jit, static_argnums=0)
def _all_ones(size):
    return jnp.full(size, 0xFF, jnp.uint8)  # NaN in every float dtype, and -1 as an index.


def _poison_memory():
    if jax.config.jax_default_device is None and cuda_devices():
        # The allocator hands out its smallest free block that fits, so small blocks need filling too.
        jax.block_until_ready([_all_ones(size) for size in (64 << 20, 1 << 20, 8 << 10) for _ in range(4)])


@pytest.fixture
def poison_memory():
    """A function that fills free device memory with NaN. Fresh memory reads as 0, which hides an unwritten result."""
    return _poison_memory


@pytest.fixture(autouse=True)
def _device(request):
    """Tests marked `gpu` start with poisoned memory. The others run on the CPU, so they do the same on any machine."""
    marker = request.node.get_closest_marker("capability")
    capability = marker.args[0] if marker else request.config.getoption("capability")
    if not request.node.get_closest_marker("gpu"):
        with jax.default_device(jax.devices("cpu")[0]):
            yield
    elif cuda_devices():
        _poison_memory()
        with forced_capability(capability):
            yield
    else:
        with simulation.simulating(hopper=capability is None), forced_capability(capability):
            yield
