"""Finds the tensors that lie beside a quantized weight and that nothing explains, such as a rotation or an adapter."""

import re
from collections.abc import Collection, Iterator, Mapping

from jax_cutlass._checkpoint.folder.layers import Layer
from jax_cutlass._checkpoint.folder.safetensors import Tensor

ACTIVATION_SCALES = (
    r"scale_input|input_scale_ub"
    r"|(input|output|activation|act|[qkv]|kv|prob)_(scale|scale_inv|global_scale|zero_point|amax)"
    r"|(input|output)_quantizer\.(_?amax|scale|zero_point)|weight_quantizer\._?amax"
    r"|\w+_weight_(input|output)\.weight"  # compressed-tensors has already folded such a transform into the weight.
)
"""The ends of the names of scales for the activations or the KV cache, and of other records of a quantizing tool."""
# Those leave the weight's values alone, and so do biases and a router's tables.
_HARMLESS = re.compile(rf"bias|\w*correction_bias|expert_bias|tid2eid|[kv]_bias|{ACTIVATION_SCALES}")
_TRANSFORM = re.compile(r"rotat|hadamard|smooth|pre_quant|spinquant|quarot", re.I)
_DEPTH = 4
"""A tensor is looked for in the modules this many levels above it."""


class Neighbours:
    def __init__(self, layers: Collection[Layer], tensors: Mapping[str, Tensor]) -> None:
        """`tensors` has all those in the files, whether or not the index lists them."""
        layers = [layer for layer in layers if len(layer.parts) > 1]  # Bytes with no scales may be anything.
        self._owners = {_owner(layer): layer for layer in layers}
        self._fused = {_parent(layer.name) for layer in layers if layer.name == layer.module}
        self._inside: dict[str, Tensor] = {}
        self._around: dict[str, Tensor] = {}
        self._divisors: dict[str, Tensor] = {}
        parts = {part.name for layer in layers for part in layer.parts.values()}
        others = [tensor for name, tensor in tensors.items() if name not in parts] if layers else []
        for tensor in others:
            self._place(tensor)
        for name, layer in self._owners.items():  # An adapter may be quantized too.
            for owner, _ in self._splits(name):
                if owner in self._owners:
                    self._inside.setdefault(owner, layer.codes)

    def check(self, layer: Layer, k: int) -> None:
        """Raises if a layer with `k` input channels has such a tensor."""
        owner = _owner(layer)
        stranger = self._inside.get(owner) or self._around.get(_parent(owner))
        divisors = self._divisors.get(_parent(owner))
        if divisors and divisors.shape == (k,) and (divisors.read() != 1).any():
            stranger = divisors
        if stranger:
            raise layer.unreadable(f"has {stranger.name} beside it, which is no part of its format")

    def _place(self, tensor: Tensor) -> None:
        name, owned = tensor.name, False
        for owner, rest in self._splits(name):
            if owner in self._owners:
                owned = True
                if not _HARMLESS.fullmatch(rest.removeprefix("base_layer.")):
                    self._inside.setdefault(owner, tensor)
        parent, _, last = name.rpartition(".")
        if owned or _HARMLESS.fullmatch(last):
            return
        if last == "scales":  # AutoAWQ divides an activation function's result by these, before the next layer.
            self._divisors[_parent(parent)] = tensor
        is_projection = len(tensor.shape) >= 3 or re.search("proj|bias", last)
        if _TRANSFORM.search(last) or (parent in self._fused and parent.endswith("experts") and not is_projection):
            self._around.setdefault(parent, tensor)
        elif _TRANSFORM.search(parent.rpartition(".")[2]):
            self._around.setdefault(_parent(parent), tensor)

    def _splits(self, name: str) -> Iterator[tuple[str, str]]:
        """Yields each module that the tensor may belong to, and the rest of its name."""
        module = name
        for _ in range(_DEPTH):
            inner, module = module, _parent(module)
            if module in self._fused:  # The names of a fused weight's tensors go on after "_".
                for _ in range(2 * _DEPTH):
                    inner = inner.rpartition("_")[0]
                    if len(inner) > len(module):
                        yield inner, name[len(inner) + 1 :]
            yield module, name[len(module) + 1 :]


def _owner(layer: Layer) -> str:
    """PEFT moves a layer's weight into its `base_layer`, beside the adapter."""
    return layer.module.removesuffix(".base_layer")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
