"""Adds the pass of `edits.py` to XLA's GPU compiler, for a program with one of our weight gradients or exchanges.

XLA serializes every program for such a pass, and fails on one with 2 GiB of constants. So the pass is not left there.
"""

import functools
import logging
import math
import re
import threading
import weakref
from typing import Any

import jax
from jax.extend import xla
from jax.extend.mlir import ir

from jax_cutlass._core.extension import cuda_devices
from jax_cutlass._cuda.compiler_pass.edits import rewrite

MOST_CONSTANT_ELEMENTS = 2**27

_PASS: dict[str, Any] = {"name": "jax_cutlass", "platforms": "cuda"}
_COMPILING = "/jax/core/compile/backend_compile_duration"

_programs: weakref.WeakSet[Any] = weakref.WeakSet()
_threads: set[int] = set()  # These are compiling one of those programs.
_lock = threading.Lock()


def watch(program: ir.Module) -> None:
    """Has the pass edit a program that is being lowered. Before JAX 0.11.2, XLA copies the slices that a call gets."""
    if jax.__version_info__ >= (0, 11, 2) and cuda_devices():
        with _lock:
            _listen()
            _programs.add(program)


@functools.cache
def _listen() -> None:
    jax.monitoring.register_scalar_listener(_on_start)
    jax.monitoring.register_event_duration_secs_listener(_on_end)


def _on_start(event: str, value: float, **details: Any) -> None:
    if event != _COMPILING:
        return
    with _lock:
        name = _letters(details.get("fun_name", ""))
        namesakes = [each for each in _programs if _letters(each.operation.attributes["sym_name"].value) == name]
        if namesakes and all(_count_constants(each) <= MOST_CONSTANT_ELEMENTS for each in namesakes):
            if not _threads:
                xla.register_hlo_module_transformation(_rewrite_or_leave, **_PASS)
            _threads.add(threading.get_ident())


def _on_end(event: str, duration_secs: float, **details: Any) -> None:
    if event == _COMPILING and threading.get_ident() in _threads:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                xla.clear_hlo_module_transformation(**_PASS)


def _rewrite_or_leave(serialized: bytes) -> bytes | None:
    """The edits only save time, so a program that they cannot read must still compile.

    This must stay a module-level function: XLA may drop its reference without the GIL, and the last one would crash.
    """
    try:
        return rewrite(serialized)
    except Exception:
        logging.getLogger("jax_cutlass").warning("The compiler pass left a program unedited.", exc_info=True)
        return None


def _letters(name: str) -> str:
    """JAX reports `jit(step)` for the program `jit_step`."""
    return re.sub(r"[\W_]", "", name)


def _count_constants(program: ir.Module) -> int:
    sizes = []

    def visit(operation: Any) -> ir.WalkResult:
        if operation.name == "stablehlo.constant":
            sizes.append(math.prod(operation.result.type.shape))
        return ir.WalkResult.ADVANCE

    program.operation.walk(visit)
    return sum(sizes)
