"""Reads the arguments of one layer's `moe_block`."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_cutlass._api.moe import moe
from jax_cutlass._api.router import Router
from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.layers import NoKernel
from jax_cutlass._checkpoint.models.names import BlockNames, Expert, Names
from jax_cutlass._checkpoint.models.settings import BlockSettings
from jax_cutlass._formats import Quantized

_EXPERTS, _HIDDEN, _INNER = range(3)
_SETTINGS = {"epsilon", *(moe.__kwdefaults__ or {})} - {"bias_in", "bias_out", "adapter_ids"}


@jax.tree_util.register_pytree_with_keys_class
class Block(dict[str, Any]):
    """A dict of `moe_block`'s keyword arguments, as `read_block` returns it, that can be passed to a jitted function.

    It is a pytree whose leaves are its arrays. Its other values, such as `epsilon` and `activation`, are static.
    `block | changes` and `block.copy()` are `Block`s too.
    """

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        keys = tuple(key for key in sorted(self) if key not in _SETTINGS)
        settings = tuple((key, self[key]) for key in sorted(self) if key not in keys)
        return [(jax.tree_util.DictKey(key), self[key]) for key in keys], (keys, settings)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Any) -> "Block":
        return cls([*zip(static[0], values, strict=True), *static[1]])

    def copy(self) -> "Block":
        """Returns a shallow copy."""
        return Block(self)

    def __or__(self, other: Any) -> "Block":  # type: ignore[override]
        return Block({**self, **other})


class Folder(Protocol):
    """The members of `Checkpoint` that a block is read through."""

    def shape(self, name: str) -> tuple[int, ...]: ...

    def _read(
        self,
        names: Any,
        transpose: bool,
        sharding: Any,
        dequantize: bool,
        linear: bool = False,
        half: int | None = None,
        compress: bool = False,
        rounds: bool = False,
    ) -> Any: ...

    @property
    def _own_names(self) -> list[str]: ...


def read_block(
    folder: Folder, config: Config, layer: int, sharding: NamedSharding | None, dtype: DTypeLike | None, compress: bool
) -> Block:
    if dtype is not None and jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16, float16, float32 or None, got {jnp.dtype(dtype)}.")
    if compress and dtype is not None and jnp.dtype(dtype) != jnp.bfloat16:
        raise ValueError(f"compressed experts are bfloat16, so dtype must be that or None, got {jnp.dtype(dtype)}.")
    settings, reader = BlockSettings(config), _Reader(folder, sharding, compress=compress, rounds=dtype is not None)
    block, choice = Block(epsilon=settings.epsilon, activation=settings.activation), settings.choice
    settings.check_layer(layer)
    model, names = settings.model, BlockNames(settings, layer, folder._own_names, folder.shape)
    e, h, experts = names.num_experts, names.hidden, names.experts
    biases = [names.bias_of(one) for one in (names.router, experts.w_out, *experts.w_in) if model.has_biases]
    names.check_none_left(lambda name: not np.any(reader.whole(name)))

    norm = reader.small(names.norm, h)
    block["norm"] = reader.place(1 + norm.astype(np.float32) if model.zero_centered_norm else norm)
    if names.selection_bias:
        choice["bias"] = reader.place(reader.small(names.selection_bias, e))
    if biases:
        choice["logit_bias"] = reader.place(reader.small(biases[0], e))
    try:
        block["router"] = Router(reader.place(reader.whole(names.router).T), **choice)
    except ValueError as error:
        raise settings.error(f"its router's settings do not fit {names.router}: {error}".rstrip(".")) from None
    if names.shared and names.shared_gate:
        block["shared_gate"] = reader.place(reader.small(names.shared_gate, 1, h)[0])

    weights = dict(zip(("w_in", "w_out"), reader.expert(experts, (e,), h), strict=True))
    if names.shared:
        weights["shared"] = reader.expert(names.shared, (), h)
    if biases:
        joined = np.concatenate([reader.whole(one) for one in biases[2:]], -1)
        paired = isinstance(weights["w_in"], tuple)
        block["bias_in"] = reader.place(tuple(np.split(joined, 2, -1)) if paired else joined, _EXPERTS, _INNER)
        block["bias_out"] = reader.place(reader.small(biases[1], e, h), _EXPERTS, _HIDDEN)
    if dtype is None and reader.dequantized:
        dtype = jnp.bfloat16

    def cast(weight: Any) -> Any:
        return weight if dtype is None or isinstance(weight, Quantized) else weight.astype(dtype)

    return block | jax.tree.map(cast, weights, is_leaf=lambda weight: isinstance(weight, Quantized))


class _Reader:
    def __init__(self, folder: Folder, sharding: NamedSharding | None, **options: bool) -> None:
        spec = () if sharding is None else tuple(sharding.spec)
        if len(spec) > 3:
            raise ValueError(f"sharding must name at most the three axes (experts, hidden, inner), got {spec}.")
        self._folder, self._sharding, self._spec = folder, sharding, (*spec, None, None, None)
        self._options = options
        self.dequantized = False
        """Whether some weight had no kernel."""

    def whole(self, names: Names) -> np.ndarray:
        """Reads a small tensor onto the host. If it is quantized, it keeps its exact values in float32."""
        with jax.set_mesh(jax.make_mesh((1,), ("one",), devices=jax.local_devices()[:1])):
            try:
                array = self._folder._read(names, False, None, False)
            except NoKernel:
                array = self._folder._read(names, False, None, True)
            return np.asarray(array.dequantize(jnp.float32) if isinstance(array, Quantized) else array)

    def small(self, names: Names, *shape: int) -> np.ndarray:
        if (array := self.whole(names)).shape != shape:
            raise ValueError(
                f"{_first(names)} must make an array of shape {shape}, to fit the router: got {array.shape}."
            )
        return array

    def place(self, arrays: Any, *axes: int) -> Any:
        sharding = self._on(*axes)
        if sharding is None:
            return jax.device_put(arrays)
        return jax.tree.map(lambda one: jax.make_array_from_callback(one.shape, sharding, one.__getitem__), arrays)

    def expert(self, names: Expert, leading: tuple[int, ...], h: int) -> tuple[Any, Any]:
        """Returns `(w_in, w_out)`. The shards of a joined `w_in` would not hold matching gate and up channels."""
        axes = [_EXPERTS] * len(leading)
        (w_out,) = self._alike([(names.w_out, None)], self._on(*axes, _INNER, _HIDDEN))
        inner, halved = w_out.shape[-2], len(names.w_in) == 1 and self._spec[_INNER] is not None
        _check_shape(names.w_out, w_out.shape, (*leading, inner, h))
        if halved and (size := np.prod(self._folder.shape(_first(names.w_in[0]))[-2:])) != 2 * inner * h:
            raise ValueError(f"{_first(names.w_in[0])} must have {2 * inner * h} weights for each expert, got {size}.")
        parts = [(one, half) for one in names.w_in for half in ((0, 1) if halved else (None,))]
        w_in = self._alike(parts, self._on(*axes, _HIDDEN, _INNER))
        for (one, _), weight in zip(parts, w_in, strict=True):
            _check_shape(one, weight.shape, (*leading, h, 2 * inner // len(parts)))
        return w_in if len(parts) == 2 else w_in[0], w_out

    def _alike(self, parts: list[Any], sharding: NamedSharding | None) -> tuple[Any, ...]:
        """Reads `(names, half)` pairs as `[..., k, n]`, in their own format if they share one that a kernel takes."""

        def read(dequantize: bool) -> tuple[Any, ...]:
            return tuple(
                self._folder._read(names, True, sharding, dequantize, True, half, **self._options)
                for names, half in parts
            )

        try:
            weights = read(False)
            if len({type(weight) for weight in weights}) == 1:
                return weights
        except NoKernel:
            pass
        self.dequantized = True
        return read(True)

    def _on(self, *axes: int) -> NamedSharding | None:
        spec = PartitionSpec(*(self._spec[axis] for axis in axes))
        return None if self._sharding is None else self._sharding.update(spec=spec)


def _first(names: Names) -> str:
    return names if isinstance(names, str) else names[0]


def _check_shape(names: Names, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(f"{_first(names)} makes a weight of shape {shape}, but the rest of its block needs {wanted}.")
