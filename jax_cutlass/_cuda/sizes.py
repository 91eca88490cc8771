"""The static facts about a product from which its kernel is chosen."""

from typing import NamedTuple

from jax_cutlass._cuda.operands import ALIGNMENT


class Sizes(NamedTuple):
    m: int
    k: int
    n: int
    """The columns of the weights: of both halves, if they are gated."""
    groups: int = 1
    num_sizes: int | None = None
    """The length of `group_sizes`, which covers other devices' groups too. None if the groups are equal."""
    format: str = "kn"
    """That of 16-bit weights, "kn" or "nk", or one that `format_of` names."""
    gated: bool = False
    is_gradient: bool = False
    """Whether the weights are the result, summed over the rows."""

    @property
    def is_quantized(self) -> bool:
        return self.format not in ("kn", "nk")

    @property
    def is_ragged(self) -> bool:
        return self.num_sizes is not None

    @property
    def mean_rows(self) -> float:
        return self.m / (self.num_sizes or self.groups or 1)

    @property
    def is_aligned(self) -> bool:
        """Whether the factors' rows start on 16-byte boundaries."""
        if self.is_quantized:  # Such operands are padded.
            return True
        row_lengths = [self.k] if self.format == "nk" else [self.k, self.n // 2 if self.gated else self.n]
        return not any(length % ALIGNMENT for length in row_lengths)
