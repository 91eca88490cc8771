"""Chooses between a block's two lists of launches, and plans the shorter one."""

from typing import NamedTuple

import jax

from jax_cutlass._cuda.plans.gpu import Gpu, forced_family

MAX_ROUTED_TOKENS = 64
"""Up to this many tokens the norm and the router are launches of the block's call. Past it, XLA's are faster."""

MAX_DECODED_TOKENS = {16: 2, 8: 4, 4: 4}
"""Up to this many tokens, by the weights' bits, the decoding kernel beats the streamer. It takes 8 at most."""

MAX_DECODED_TOKENS_KN = 0
"""This holds instead for 16-bit `[k, n]` weights, which the decoding kernel reads in rows of only 32 bytes."""

# These are the kernels' own limits, from routing/chooser.cuh and decode/tiles.cuh.
MAX_EXPERTS, MAX_GROUPS, MAX_SORTED_TOKENS = 512, 32, 32
_MAX_TOKENS, _MAX_SLOTS = 8, 128


class Residency(NamedTuple):
    """What a block of the decoding kernel takes of a multiprocessor."""

    warps: int
    shared_bytes: int


class DecodePlan(NamedTuple):
    tile_tokens: int
    """An expert with more tokens than this reads its weights again. But each token's rows take room in every stage."""
    up: Residency
    down: Residency


forced_block_plan = jax.make_user_context(default_value=None)
"""`with forced_block_plan(plan):` takes a `DecodePlan`, or "streamer" for that list at any number of tokens."""


def routes_in_call(tokens: int) -> bool:
    return tokens <= MAX_ROUTED_TOKENS or forced_block_plan.value is not None


def decode_plan(tokens: int, slots: int, bits: int, is_kn: bool, gpu: Gpu) -> DecodePlan | None:
    """Returns None if the streamer should run the block. `slots` counts the shared expert's too."""
    if tokens > _MAX_TOKENS or slots > _MAX_SLOTS or forced_family.value or forced_block_plan.value == "streamer":
        return None
    if forced_block_plan.value:
        return forced_block_plan.value
    return usual_plan(tokens, gpu) if tokens <= (MAX_DECODED_TOKENS_KN if is_kn else MAX_DECODED_TOKENS[bits]) else None


def usual_plan(tokens: int, gpu: Gpu) -> DecodePlan:
    tile_tokens = 1 if tokens == 1 else 2 if tokens <= 4 else 4
    if not gpu.has_pdl:
        return DecodePlan(tile_tokens, *[Residency(16, 99 * 1024)] * 2)
    # One block of each fills a multiprocessor, whose registers hold 28 warps. Two going up must not fit, or the card
    # might leave other multiprocessors without any.
    return DecodePlan(tile_tokens, Residency(16, 132 * 1024), Residency(12, 94 * 1024))
