"""The plan for one token's slots against small compressed experts, on Hopper.

Such a product takes about 10 us, so its start and its end count. The `mma.sync` streamer's narrow tiles are all
resident at once, and leave room for the next product to load its weights meanwhile.
"""

from jax_cutlass._cuda.plans import streamer, variants
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import StreamerVariant
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.recipes import W12A16

MAX_SLOTS, MAX_BYTES = 16, 52e6
MIN_BLOCKS, MAX_BLOCKS = 1.5, 5
"""The blocks for each multiprocessor: fewer have too little in flight, and more need a second wave."""


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    if not (sizes.recipe == W12A16 and sizes.is_uneven and sizes.m <= MAX_SLOTS and streamer.takes(sizes, gpu)):
        return False
    blocks = sizes.busy_groups * ceil_div(sizes.n, variants.ONE_WAVE.channels) / gpu.multiprocessors
    return MIN_BLOCKS <= blocks <= MAX_BLOCKS and sizes.weight_bytes_read <= MAX_BYTES


def plan(sizes: Sizes, gpu: Gpu) -> StreamerPlan[StreamerVariant]:
    return StreamerPlan(variants.ONE_WAVE, format=sizes.w)
