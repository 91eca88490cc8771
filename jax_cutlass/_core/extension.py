"""Loads the native extension, and knows why the kernels cannot run when they cannot."""

import ctypes
import functools
import importlib
import importlib.util
import re

import jax
import jaxlib

_MODULE = "jax_cutlass._native"


def version(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:3])


@functools.cache
def register() -> str | None:
    """Registers the handlers with XLA, once and without starting a backend. Returns why it could not, if so."""
    if importlib.util.find_spec(_MODULE) is None:
        return "jax_cutlass was installed without its CUDA extension: reinstall it on Linux with a C++ compiler"
    try:
        native = importlib.import_module(_MODULE)
    except ImportError as error:
        return f"the CUDA extension does not load ({error}): reinstall jax_cutlass"
    # An older jaxlib refuses newer handlers, and its refusal takes down the whole backend.
    headers = native.build_info()["jaxlib"]
    if version(jaxlib.__version__) < version(headers):
        return f"the CUDA extension needs jaxlib {headers} or later, not {jaxlib.__version__}: upgrade JAX"
    for target, handler in native.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    return None


def build_info() -> dict[str, str]:
    """Returns what the extension was built with, or nothing if it is unusable."""
    return {} if register() else importlib.import_module(_MODULE).build_info()


def cuda_devices() -> list[jax.Device]:
    """Returns this process's CUDA devices."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # JAX's way to say that it has no such backend.
        return []


def _driver_problem() -> str | None:
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    supported, needed = driver.value // 1000, version(build_info()["cuda"])[0]
    if supported >= needed:
        return None
    return (
        f"the extension was built with CUDA {needed} and the NVIDIA driver supports CUDA {supported}: "
        "upgrade the driver, or rebuild with CUDACXX set to an older nvcc"
    )


def unavailable_reason() -> str | None:
    """Returns why the kernels cannot run in this process, or None if they can."""
    devices = cuda_devices()
    if not devices:
        return "JAX sees no CUDA device"
    for device in devices:
        if version(device.compute_capability) < (8, 0):
            return (
                "the kernels need compute capability 8.0 or later, "
                f"and {device.device_kind} has {device.compute_capability}: use an Ampere card or a newer one"
            )
    return register() or _driver_problem()
