"""Checks and normalises arguments. Each error names the argument, what it was and what would do."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Shaped = TypeVar("Shaped", bound=Any)

FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_FLOAT_NAMES = "bfloat16, float16, float32 or float64"
_INT32 = np.iinfo(np.int32)


def as_array(name: str, value: Any) -> Array:
    """Returns `value` as a JAX array."""
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}.") from error


def float_array(name: str, value: Any) -> Array:
    """Returns `value` as an array of floats of 16 bits or more."""
    array = as_array(name, value)
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, got {array.dtype}: cast it with .astype().")
    return array


def index_array(name: str, value: Any) -> Array:
    """Returns integers of any dtype, saturated to int32 unless they are narrower.

    Wrapping could make a bad index good.
    """
    if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        try:
            host = np.asarray(value)  # JAX itself would truncate 64-bit values on the way in.
        except ValueError as error:
            raise TypeError(f"{name} must be an array, got {type(value).__name__}.") from error
        if host.dtype.kind in "iu" or (host.size == 0 and not hasattr(value, "dtype")):
            value = np.clip(host.astype(np.float64), _INT32.min, _INT32.max).astype(np.int32)
    array = as_array(name, value)
    if array.dtype == jnp.bool_:
        raise TypeError(
            f"{name} must have an integer dtype, got bool. If it is a mask, a cast would name only 0 and 1: "
            "jnp.nonzero(mask, size=..., fill_value=-1) gives the indices that it selects."
        )
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}: cast it with .astype(jnp.int32).")
    limits = jnp.iinfo(array.dtype)
    if limits.max > _INT32.max:
        array = jnp.clip(array, max(limits.min, _INT32.min), _INT32.max)
    return array.astype(jnp.int32)


def scale_array(name: str, value: Any, dtype: DTypeLike) -> Array:
    """Returns real numbers, cast to `dtype`."""
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {array.dtype}.")
    return array.astype(dtype)


def scalar_unless_one(name: str, value: Any, dtype: DTypeLike) -> Array | None:
    """Returns a scalar of `dtype`, or None for a constant 1, which then costs nothing."""
    if isinstance(value, int | float) and value == 1:
        return None
    return with_shape(name, scale_array(name, value, dtype), (), "a scalar")


def with_rank(name: str, array: Shaped, rank: int, layout: str) -> Shaped:
    """Returns `array`, if it has `rank` dimensions. `layout` names them."""
    if array.ndim != rank:
        raise ValueError(f"{name} must have shape {layout}, got {array.shape}.")
    return array


def with_shape(name: str, array: Shaped, shape: tuple[int, ...], meaning: str) -> Shaped:
    """Returns `array`, if it has `shape`. `meaning` says where that shape comes from."""
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), got {array.shape}.")
    return array


def flag(name: str, value: Any) -> bool:
    """Checks an option that is fixed while tracing."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}. Under jax.jit, make it a static argument.")
    return bool(value)


def count(name: str, value: Any) -> Any:
    """Checks a size that is fixed while tracing: an int, or a symbolic dimension under `jax.export`."""
    if jax.export.is_symbolic_dim(value):
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python int, got {value!r}. Under jax.jit, make it a static argument.")
    if not 0 <= value <= _INT32.max:
        raise ValueError(f"{name} must be between 0 and {_INT32.max}, got {value}.")
    return int(value)


def result_dtype(out_dtype: DTypeLike | None, default: DTypeLike) -> jnp.dtype:
    """Returns the float dtype that `out_dtype` asks for."""
    try:
        dtype = jnp.dtype(default if out_dtype is None else out_dtype)
    except TypeError as error:
        raise TypeError(f"out_dtype must be {_FLOAT_NAMES}, got {out_dtype!r}.") from error
    if dtype not in FLOATS:
        raise TypeError(f"out_dtype must be {_FLOAT_NAMES}, got {dtype}.")
    return jax.dtypes.canonicalize_dtype(dtype)
