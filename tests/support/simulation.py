"""Runs the kernels' PTX on the CPU, with the interpreter in `simulator/`."""

import contextlib
import ctypes
import functools

import jax
from jax.interpreters import mlir
from paths import ROOT

from jax_cutlass._core import primitive
from jax_cutlass._cuda import TARGET

BUILD = ROOT / "build/cmake"
SHARED_OBJECT, PTX = BUILD / "tests/simulator/libsimulator.so", BUILD / "ptx"

_simulating = jax.make_user_context(default_value=False)


@functools.cache
def _load():
    library = ctypes.CDLL(SHARED_OBJECT)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.simulated_handler), platform="cpu")

    def lower(*args, **params):
        return primitive._lower(*args, **params, on_cuda=_simulating.value)

    mlir.register_lowering(primitive.body_p, lower, platform="cpu")
    return library


def runs_as_on_a_gpu():
    """Whether calls here go to a GPU or to the simulator, where float32 factors are rounded to TF32."""
    return _simulating.value or (jax.default_device.value or jax.devices()[0]).platform != "cpu"


@contextlib.contextmanager
def simulating(*, hopper):
    """Lowers for the CPU as if it were a Hopper card, or else an Ada one."""
    _load().simulate_hopper(hopper)
    with _simulating(True):
        yield


@contextlib.contextmanager
def odd_addresses():
    """Hands each call its buffers at odd addresses, as XLA does with some slices on a GPU. Wait for results inside."""
    _load().simulate_odd_addresses(True)
    try:
        yield
    finally:
        _load().simulate_odd_addresses(False)
