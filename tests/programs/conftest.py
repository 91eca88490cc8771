import os

import gpu_compiler
import pytest


@pytest.fixture(scope="module")
def compiler():
    """Runs a function in the process of XLA's GPU compiler."""
    if reason := gpu_compiler.unavailable_reason():
        is_required = os.environ.get("JAX_CUTLASS_REQUIRE_GPU_COMPILER") == "1"
        (pytest.fail if is_required else pytest.skip)(f"XLA's GPU compiler is unavailable: {reason}")
    with gpu_compiler.compiler_process() as process:
        yield lambda *call, **options: process.submit(*call, **options).result()
