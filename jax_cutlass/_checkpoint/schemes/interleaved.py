"""Parts the gate and up channels of a weight that joins or alternates them, in any scheme."""

from jax_cutlass._checkpoint.folder.layers import Layer, NoKernel
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.transfer.sources import Part, Source, Step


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
    return Source(source.shape, decoders.Deinterleaved(source.decoder), _in_one_run(source, n))


def one_half(source: Source, half: int, label: str) -> Source:
    """Returns the gate half (0) or the up half (1) of a weight that has the gate half first."""
    *leading, n, k = source.shape
    shape = *leading, n // 2, k
    if all(not part.layout.n or n // 2 % part.layout.n.weights == 0 for part in source.parts.values()):
        parts = {name: part._replace(half=half) if part.layout.n else part for name, part in source.parts.items()}
        return Source(shape, source.decoder, parts)
    if source.decoder.gives != decoders.FLOATS:
        raise NoKernel(f"{label} has gate and up channels that share a word or a block.")
    return Source(shape, decoders.Half(source.decoder, half), _in_one_run(source, n // 2))


def _in_one_run(source: Source, n: int) -> dict[str, Part]:
    """Returns parts in which one run covers all the channels, so that every share decodes them all."""
    parts = {}
    for name, part in source.parts.items():
        whole = part.layout.n and Step(max(n, 1), part.data.shape[-1 if part.layout.transposed else -2])
        parts[name] = part._replace(layout=part.layout._replace(n=whole))
    return parts
