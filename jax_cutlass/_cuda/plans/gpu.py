"""The GPU to plan for, and the switches with which tests and benchmarks choose kernels. JAX's caches heed both."""

from typing import NamedTuple

import jax

from jax_cutlass._core import extension

forced_family = jax.make_user_context(default_value=None)
"""`with forced_family("large"):` gives every product to the card's large kernels: Hopper's, or else the tiled ones."""

forced_capability = jax.make_user_context(default_value=None)
"""`with forced_capability("8.6"):` runs what a card of that compute capability would, within its shared memory."""


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The shared memory of one multiprocessor."""
    has_fp8: bool
    has_wgmma: bool
    """Whether it runs the kernels that are compiled for sm_90a, with wgmma and TMA. Later cards do not."""
    has_clusters: bool
    """Whether the code that it runs has thread block clusters. Later cards run Ada's code, which has none."""
    has_pdl: bool
    """Whether that code has programmatic dependent launch."""
    outruns_mma_sync: bool
    """Whether it has faster tensor-core instructions than any kernel here uses, which XLA's own dots do use."""

    @classmethod
    def of(cls, multiprocessors: int, compute_capability: str) -> "Gpu":
        capability = extension.version(compute_capability)
        is_hopper = capability == (9, 0)
        return cls(
            multiprocessors,
            shared_bytes={"8.0": 164, "9.0": 228}.get(compute_capability, 100) * 1024,
            has_fp8=capability >= (8, 9),
            has_wgmma=is_hopper,
            has_clusters=is_hopper,
            has_pdl=is_hopper,
            outruns_mma_sync=capability > (9, 0),
        )


H100 = Gpu.of(132, "9.0")


def this_gpu() -> Gpu:
    """Returns the card to plan for. Call it only at lowering, since one trace may be lowered for several platforms.

    Among several kinds of card, it takes one whose code runs on them all. With no card, it assumes an H100.
    """
    found = [
        Gpu.of(getattr(device, "core_count", H100.multiprocessors), device.compute_capability)
        for device in extension.cuda_devices()
    ]
    gpu = min(found, key=lambda gpu: (gpu.has_fp8, gpu.has_wgmma), default=H100)
    return Gpu.of(gpu.multiprocessors, forced_capability.value) if forced_capability.value else gpu
