"""Parts the gate and up channels of a weight that alternates them, in any scheme."""

from jax_cutlass._checkpoint.folder.layers import Layer
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.transfer.sources import Source, Step


def deinterleaved(source: Source, tensor: Tensor, layer: Layer | None) -> Source:
    """Puts the even channels first. That is done while copying, unless a word or a block spans several channels."""
    n = source.shape[-2]
    if n % 2:
        raise tensor.error(f"has {n} output channels, which cannot alternate between gate and up")
    if all(part.layout.n in (None, Step()) for part in source.parts.values()):
        parts = {name: part._replace(interleaved=part.layout.n is not None) for name, part in source.parts.items()}
        return source._replace(parts=parts)
    if layer and source.decoder.gives != decoders.FLOATS:
        raise layer.no_kernel("has gate and up channels that share words or blocks")
    parts = {}
    for name, part in source.parts.items():  # One run then covers all the channels, so every share decodes them all.
        whole = part.layout.n and Step(max(n, 1), part.data.shape[-1 if part.layout.transposed else -2])
        parts[name] = part._replace(layout=part.layout._replace(n=whole))
    return Source(source.shape, decoders.Deinterleaved(source.decoder), parts)
