"""The primitive, the choice of implementation, sharding, and the native extension."""

from jax_cutlass._core import extension
from jax_cutlass._core.choice import FallbackWarning
from jax_cutlass._core.collectives import vary_together
from jax_cutlass._core.explain import explain
from jax_cutlass._core.op import Composite, Concurrent, ConcurrentOperands, Implementation, Op, unless_16_bit
from jax_cutlass._core.primitive import bind, products_saveable
from jax_cutlass._core.sharding import on_shards, spec_of

__all__ = [
    "Composite",
    "Concurrent",
    "ConcurrentOperands",
    "FallbackWarning",
    "Implementation",
    "Op",
    "bind",
    "explain",
    "on_shards",
    "products_saveable",
    "spec_of",
    "unless_16_bit",
    "vary_together",
]

# At import, not at first use: a deserialised export calls the kernels without passing through this package.
extension.register()
