"""Holds what the readers of packed integers share."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.folder.settings import Settings
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.schemes.bits import Packing
from jax_cutlass._checkpoint.transfer.sources import Layout, Part, Shape, Source, Step, floats
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.int4 import row_order
from jax_cutlass._formats.nibbles import DEPTH


def is_integer_format(settings: Settings, formats: tuple[str, ...]) -> bool:
    """Says whether the settings are of one of `formats`, with a width and a group size that make sense."""
    bits, size = settings.bits, settings.group_size
    return settings.format in formats and type(bits) is type(size) is int and bits > 0 and (size > 0 or size == -1)


def count_groups(k: int, size: int) -> int:
    return 1 if size == -1 else ceil_div(k, size)


def fitting_settings(
    layer: Layer, formats: tuple[str, ...], fits: Callable[..., bool], *shapes: Hashable
) -> tuple[list[Settings], Settings]:
    """Returns the settings that fit a layer's shapes, and one to check it against, which fits too if any does."""
    config = layer.config
    fitting = layer.fitting = config.fitting(layer.module, fits, *shapes)
    candidates = fitting or config.fitting(layer.module, is_integer_format, formats)
    for settings in candidates:
        if settings.bits == 4:
            return fitting, settings
    if candidates:
        layer.fault = Unreadable
        return fitting, candidates[0]
    for settings in config.choices(layer.module):
        if settings.format in formats:
            bits, size = config.checked(settings.bits), config.checked(settings.group_size)
            raise ValueError(f"{config.file}: {layer.module} cannot have {bits} bits and a group size of {size}.")
    raise layer.foreign()


def blame(layer: Layer, k: int, settings: Settings) -> str:
    return f", for k={k}, {settings.bits} bits and the group size {settings.group_size} in {layer.config.file.name}"


def decide_bits(layer: Layer, fitting: list[Settings]) -> tuple[int, list[Settings]]:
    """Returns a layer's width, where its shapes fit several, and the settings that have it."""
    bits = layer.decide(fitting, "bits")
    return bits, [settings for settings in fitting if settings.bits == bits]


def decide_group_size(layer: Layer, fitting: list[Settings], k: int, groups: int) -> int:
    if groups == 1:  # Every size that fits gives the same values.
        sizes = {settings.group_size for settings in fitting}
        return k if k in sizes else min(sizes)
    size: int = layer.decide(fitting, "group_size")
    return size


def read_g_idx(layer: Layer, fitting: list[Settings], role: str, groups: int) -> np.ndarray | None:
    """Returns each row's group, if that is stored."""
    stored = layer.optional(role)
    g_idx = None if stored is None else stored.read()
    if g_idx is not None and (g_idx.flat[0] != -1 or (g_idx != -1).any()):  # All -1 means that no row was moved.
        return g_idx
    if stored is None and groups > 1 and layer.decide(fitting, "reordered"):
        raise layer.missing(role, f", since {layer.config.file.name} says that its rows were reordered")
    return None


def integer_source(
    layer: Layer,
    shape: Shape,
    packing: Packing,
    size: int,
    *,
    scales: Tensor | np.ndarray,
    zero_points: np.ndarray | None,
    g_idx: np.ndarray | None,
    transposed: bool,
    dequantize: bool,
) -> Source:
    """The scales and zero points are `[n, groups]`. If `transposed`, they and the words have `k` first."""
    k, middle, file = shape[-1], 2 ** (packing.bits - 1), layer.config.file.name
    side = size if 0 < size < k else None
    if not dequantize and packing.bits != 4:
        raise layer.no_kernel(f"has {packing.bits} bits, as {file} says")
    if not dequantize and side and side % DEPTH:
        raise layer.no_kernel(f"has groups of {size}, as {file} says, which is no multiple of {DEPTH}")
    order = {} if g_idx is None else _order(layer, g_idx, side or k, dequantize)
    steps = (Step(), packing.step) if packing.axis == -1 else (packing.step, Step())
    per_group = Layout(Step(), Step(side) if side and not order else None, transposed)
    parts = {"codes": Part(layer.codes.view("U32"), Layout(*steps, transposed)), **order}
    parts["scales"] = Part(floats(scales), per_group)
    if zero_points is not None and (zero_points != middle).any():
        if not 0 <= zero_points.min() <= zero_points.max() < 2 * middle:
            raise layer.codes.error(f"has zero points that do not fit {packing.bits} bits")
        parts["zero_points"] = Part(zero_points.astype(np.uint8, copy=False), per_group)
    decoder: Any = decoders.Scaled((1, side), packing, middle) if dequantize else decoders.Int4(packing, size)
    return Source(shape, decoder, parts)


@functools.lru_cache(16)
def _in_order(k: int, size: int, dtype: np.dtype) -> bytes | None:
    """Returns the usual `g_idx`, if the dtype holds it. A model has thousands, and bytes compare faster than arrays."""
    groups = np.arange(k) // size
    return groups.astype(dtype).tobytes() if groups[-1] <= np.iinfo(dtype).max else None


def _order(layer: Layer, g_idx: np.ndarray, size: int, dequantize: bool) -> dict[str, Part]:
    """Returns the part that says how rows are scattered over the groups, if they are."""
    if g_idx.tobytes() == _in_order(g_idx.shape[-1], size, g_idx.dtype):
        return {}
    if not 0 <= g_idx.min() <= g_idx.max() < (groups := ceil_div(g_idx.shape[-1], size)):
        raise layer.codes.error(f"has a g_idx from {g_idx.min()} to {g_idx.max()}, but only {groups} groups")
    if dequantize:
        return {"g_idx": Part(g_idx.astype(np.int32)[..., None, :], Layout(n=None))}
    try:
        order = row_order(g_idx, g_idx.shape, size)
    except ValueError:
        raise layer.no_kernel(f"has a g_idx that does not put {size} rows in each group") from None
    return {} if order is None else {"order": Part(order[..., None, :], Layout(n=None))}
