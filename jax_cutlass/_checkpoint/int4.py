"""What the readers of 4-bit integers share."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jax_cutlass._checkpoint.layers import Layer, Unreadable
from jax_cutlass._checkpoint.safetensors import Tensor
from jax_cutlass._checkpoint.settings import Settings
from jax_cutlass._formats import Int4Array
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.int4 import DEPTH


def is_integer_format(settings: Settings, formats: tuple[str, ...]) -> bool:
    """Whether the settings are of one of `formats`, with a width and a group size that make sense."""
    bits, size = settings.bits, settings.group_size
    return settings.format in formats and type(bits) is type(size) is int and bits > 0 and (size > 0 or size == -1)


def count_groups(k: int, size: int) -> int:
    return 1 if size == -1 else ceil_div(k, size)


def fitting_settings(
    layer: Layer, formats: tuple[str, ...], fits: Callable[..., bool], *shapes: Hashable
) -> tuple[list[Settings], Settings]:
    """The settings that fit a layer's shapes, and one of 4 bits to check it against, which fits too if any does."""
    config = layer.config
    fitting = config.fitting(layer.module, fits, *shapes)
    candidates = fitting or config.fitting(layer.module, is_integer_format, formats)
    for settings in candidates:
        if settings.bits == 4:
            return fitting, settings
    if candidates:
        raise other_width(layer, " or ".join(sorted({str(settings.bits) for settings in candidates})))
    for settings in config.choices(layer.module):
        if settings.format in formats:
            bits, size = config.checked(settings.bits), config.checked(settings.group_size)
            raise ValueError(f"{config.file}: {layer.module} cannot have {bits} bits and a group size of {size}.")
    raise layer.foreign()


def other_width(layer: Layer, bits: object) -> ValueError:
    return layer.unreadable(f"has {bits} bits, as {layer.config.file.name} says")


def blame(layer: Layer, k: int, settings: Settings) -> str:
    return f", for k={k} and the group size {settings.group_size} in {layer.config.file.name}"


def decide_group_size(layer: Layer, fitting: list[Settings], k: int, groups: int) -> int:
    """Also makes sure that the layer has 4 bits, where its shapes fit another width too."""
    if (bits := layer.decide(fitting, "bits")) != 4:
        raise other_width(layer, bits)
    fitting = [settings for settings in fitting if settings.bits == 4]
    if groups == 1:  # Every size that fits gives the same values.
        sizes = {settings.group_size for settings in fitting}
        return k if k in sizes else min(sizes)
    size: Any = layer.decide(fitting, "group_size")
    if size % DEPTH:
        cause = f"has groups of {size}, as {layer.config.file.name} says. They must be multiples of {DEPTH}"
        raise layer.codes.error(cause, Unreadable)
    return size


def read_order(layer: Layer, fitting: list[Settings], role: str, groups: int) -> np.ndarray | None:
    """Each row's group, or None if they are in order."""
    stored = layer.optional(role)
    order = None if stored is None else stored.read()
    if order is not None and not (order == -1).all():  # compressed-tensors's mark for no reordering
        return order
    if stored is None and groups > 1 and layer.decide(fitting, "reordered"):
        raise layer.missing(role, f", since {layer.config.file.name} says that its rows were reordered")
    return None


def nibbles(words: np.ndarray, axis: int, order: list[int] | None = None) -> np.ndarray:
    """Each word of a matrix as 8 numbers along `axis`: its nibbles from the low end, or those that `order` lists."""
    shape = list(words.shape)
    shape[axis] *= 8
    return np.stack([(words >> 4 * i).astype(np.uint8) & 15 for i in order or range(8)], axis + 1).reshape(shape)


def int4_array(
    layer: Layer, values: np.ndarray, scales: np.ndarray, zero_points: Any, size: int, order: np.ndarray | None
) -> Int4Array:
    """From parts that are `[k, n]` and `[groups, n]`."""
    zero_points = None if zero_points is None or (zero_points == 8).all() else zero_points
    try:
        return Int4Array.from_parts(values, scales, zero_points, group_size=size, g_idx=order).mT
    except ValueError as error:
        raise layer.codes.error(f"cannot be used: {str(error).rstrip('.')}") from None


def check_words(tensor: Tensor) -> None:
    if tensor.kind != "I32":
        raise tensor.error(f"is {tensor.type}, but must be int32")
