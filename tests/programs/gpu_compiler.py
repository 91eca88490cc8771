"""XLA's real compiler for an H100, which needs no card. What it makes can be read, and not run."""

import functools
import importlib.metadata
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jax_cutlass._cuda import compiler_pass

_CARD = {
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3350 * 10**9,
}


class Compiled(NamedTuple):
    text: str
    temporary_bytes: int
    reused_bytes: int
    """Of the arguments that results take over."""


def unavailable_reason():
    if jax.__version_info__ < (0, 11, 2):
        return f"JAX {jax.__version__} is older than 0.11.2, and copies the slices that it hands to a call"
    plugins = [
        each for name in ("12", "13") for each in importlib.metadata.distributions(name=f"jax-cuda{name}-plugin")
    ]
    if not any(plugin.version == jax.__version__ for plugin in plugins):
        return f"it needs jax-cuda13-plugin and jax-cuda13-pjrt {jax.__version__}, which install with --no-deps"
    if not Path(os.environ.get("CUDA_HOME", ""), "bin/ptxas").exists():
        return "CUDA_HOME must name a folder with bin/ptxas and nvvm, such as the toolchain's nvidia/cu13"
    return None


def compiler_process():
    """An executor for `compile_for_h100`. XLA reads its flags once, and a real card would change the plans."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_configure)


def _configure():
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={os.environ['CUDA_HOME']}"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Loads the plugin.
    compiler_pass.cuda_devices = lambda: h100s(1)


@functools.cache
def h100s(count):
    """Devices to build meshes from, eight to a host."""
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    versions = "dnn_version_info {major: 9 minor: 10} runtime_version {major: 13}"
    target = f'gpu_device_info {{{card}}} {versions} platform_name: "CUDA" device_description_str: "NVIDIA H100"'
    topology = f"1x{max(count // 8, 1)}x{min(count, 8)}"
    return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=topology).devices


def compile_for_h100(jitted, *arguments):
    """Only the arguments' shapes and dtypes matter."""
    sharding = jax.sharding.SingleDeviceSharding(h100s(1)[0])
    placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
    executable = jitted.lower(*placed).compile()
    memory = executable.memory_analysis()
    return Compiled(executable.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes)
