"""Linen twins of the NNX layers, with the same arguments and parameter trees."""

from jax_cutlass.flax._linen import GroupedLinear, Linear, MoE

__all__ = ["GroupedLinear", "Linear", "MoE"]
