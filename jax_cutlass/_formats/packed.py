"""What the formats share that store their codes in the order in which the tensor cores take them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._formats import flax_state, stand_ins
from jax_cutlass._formats.base import Quantized

CHANNELS = 16
"""A strip has so many."""

MIDDLE = 8
"""The zero point of a symmetric INT4 array."""

_UNLISTED = {"static": False}
"""The metadata of a field that is neither a leaf nor one of the static fields."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Packed(Quantized):
    """A weight whose codes are packed as `[..., strips, runs along k, words]`, with scales for groups along `k`."""

    _depth: ClassVar[int]
    """A run is so long."""
    _words: ClassVar[int]
    """It takes so many words."""
    _tagged_leaf: ClassVar[str]
    """The optional leaf whose stand-in is the tag: a few bytes whose shape spells out the static fields."""

    packed_v1: Any
    scales_v1: Any
    _is_bare: bool = dataclasses.field(default=False, repr=False, metadata=_UNLISTED)
    """Whether a leaf that is None flattens to None, and not to a stand-in."""
    _stand_ins: dict[str, Any] = dataclasses.field(default_factory=dict, init=False, repr=False, metadata=_UNLISTED)
    _flattened: ClassVar[Any] = None
    """An array's own value of this is its leaves and its structure, once it has been flattened."""

    def __post_init__(self) -> None:
        self._stand_ins.update(dict.fromkeys(self._lacking()))
        self._add_stand_ins()

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be changed while it is being built, so it starts unflattened."""
        return {name: value for name, value in vars(self).items() if name != "_flattened"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 1 has no stand-ins."""
        vars(self).update({"_stand_ins": {}} | state)
        if "_stand_ins" not in state:
            self.__post_init__()

    @property
    def nbytes(self) -> int:
        """The size of all the leaves, in bytes, leaving out the few of a tag."""
        tag = self._stand_ins.get(self._tagged_leaf)
        return super().nbytes - (0 if tag is None else tag.size * tag.dtype.itemsize)

    @property
    def mT(self) -> Self:
        """The same values and scales, with the last two logical axes swapped."""
        self._check_stand_ins()
        turned = dataclasses.replace(self, contract_axis=-3 - self.contract_axis, _is_bare=True)
        vars(turned).update(_is_bare=self._is_bare, _stand_ins=dict(self._stand_ins))
        if self._holds_arrays():
            turned._stand_ins.pop(self._tagged_leaf, None)
        turned._add_stand_ins()
        return turned

    def _holds_arrays(self) -> bool:
        """Whether the leaves are arrays with their axes, and not specs or what else a `jax.tree.map` can give."""
        arrays = isinstance(self.packed_v1, stand_ins.ARRAYS) and isinstance(self.scales_v1, stand_ins.ARRAYS)
        return arrays and self._has_its_axes() and self.scales_v1.ndim == self.packed_v1.ndim

    def _add_stand_ins(self) -> None:
        """Makes the stand-ins that are missing, while the array is being built."""
        flax_state.register_if_imported(type(self))
        missing = [name for name in self._lacking() if self._stand_ins.get(name) is None]
        for name in missing if missing and self._holds_arrays() else ():
            like, leading = self.scales_v1, self._leading()
            if name == self._tagged_leaf:
                self._stand_ins[name] = stand_ins.filled(0, (*leading, *self._tag_shape()), like, len(leading))
            else:
                self._stand_ins[name] = stand_ins.filled(MIDDLE, like.shape, like, like.ndim)

    def _lacking(self) -> list[str]:
        names = () if self._is_bare else (self._tagged_leaf, "zero_points_v1")
        return [name for name in names if getattr(self, name, ()) is None]

    def _tag_shape(self) -> tuple[int, ...]:
        """The other leaves' shapes give the lengths in units, so this adds only what is left over."""
        rows, k = (length or 0 for length in self.uneven_lengths)
        return -self.contract_axis, 1 + rows % CHANNELS, 1 + k % self._depth, self._blocks()[1] // self._depth

    def _check_stand_ins(self) -> None:
        """Orbax compares no shapes where its target holds NumPy arrays, or has no `restore_args`."""
        tag = self._stand_ins.get(self._tagged_leaf)
        if tag is not None and self._holds_arrays() and np.shape(tag) != (*self._leading(), *self._tag_shape()):
            raise self._foreign_leaves(f"{self._tagged_leaf} has the shape {np.shape(tag)}")

    def _foreign_leaves(self, evidence: str) -> ValueError:
        return ValueError(
            f"the leaves of {self!r} were reshaped, or are those of an array with another format, group size, shape, "
            f"orientation or g_idx: {evidence}. Restore into a target that is quantized as the saved one was."
        )

    def _reconciled(self, trusted: bool) -> Self:
        """This array, made right or refused if its leaves' values show that they were saved from another kind."""
        return self

    def _checked(self) -> Self:
        self._check_whole_blocks()
        self._check_stand_ins()
        return dataclasses.replace(self, _is_bare=True)._in_stored_dtypes()

    def _with_stand_ins(self) -> Self:
        return dataclasses.replace(self, _is_bare=False)

    def _specs_with_stand_ins(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        specs = self._leaf_specs(spec, rows, k)
        for name in self._stand_ins:
            specs._stand_ins[name] = spec((), (), (), ()) if name == self._tagged_leaf else specs.scales_v1
        return specs

    def _leading(self) -> tuple[int, ...]:
        return self.packed_v1.shape[:-3]

    def _padded_lengths(self) -> tuple[int, int]:
        return self.packed_v1.shape[-3] * CHANNELS, self.packed_v1.shape[-2] * self._depth

    def _padding(self) -> tuple[int, int]:
        return CHANNELS, self._depth

    def _has_its_axes(self) -> bool:
        return len(self.packed_v1.shape) >= 3 and self.packed_v1.shape[-1] == self._words
