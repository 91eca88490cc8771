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
    compute_capability: str

    @property
    def runs_hopper_code(self) -> bool:
        """Whether kernels may use wgmma, TMA and clusters. Later cards run the code for Ampere and Ada instead."""
        return self.compute_capability == "9.0"

    @property
    def outruns_mma_sync(self) -> bool:
        """Whether it has faster tensor-core instructions than any kernel here uses, which XLA's own dots do use."""
        return extension.version(self.compute_capability) > (9, 0)

    @property
    def has_fp8(self) -> bool:
        return extension.version(self.compute_capability) >= (8, 9)

    @property
    def shared_bytes(self) -> int:
        """Of one multiprocessor."""
        return {"8.0": 164, "9.0": 228}.get(self.compute_capability, 100) * 1024


H100 = Gpu(132, "9.0")


def this_gpu() -> Gpu:
    """Of several kinds of card, one whose code runs on them all. Lowering needs none, and then assumes an H100."""
    found = [
        Gpu(getattr(device, "core_count", H100.multiprocessors), device.compute_capability)
        for device in extension.cuda_devices()
    ]
    gpu = min(found, key=lambda gpu: (gpu.has_fp8, gpu.runs_hopper_code), default=H100)
    return gpu._replace(compute_capability=forced_capability.value or gpu.compute_capability)
