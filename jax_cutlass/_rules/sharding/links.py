"""Models the time of each exchange, so that the default can take the faster. No figure is from several real GPUs."""

import collections
import dataclasses
import math

import jax
import numpy as np

from jax_cutlass._core.sharding import MeshAxes

# These are an H100 host's rates, in bytes a second for each GPU.
_NVLINK, _NETWORK_CARD, _MEMORY = 350e9, 50e9, 2.5e12
_ROUND_SECONDS = 60e-6
"""The host waits for the device, and launches a round's collectives."""
_USUAL_HOST = 8

EXPERT_SPREAD, SENDER_SPREAD = 0.69, 0.39
"""The standard deviation of an expert's load over its mean, and of what one sender's text adds to that.

They are those of Granite's trained router, in benchmarks/results/granite-routing.csv.
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traffic:
    """One shard's part in a layer's forward pass."""

    tokens: int
    top_k: int
    row_bytes: int
    """A row's bytes on its way out and on its way back, together."""
    held: int
    expert_shards: int
    peers: int
    peers_on_host: int

    def all_gather_seconds(self) -> float:
        """Its rings use all of a host's network cards at once."""
        rate = _NVLINK if self.peers_on_host == self.peers else min(_NVLINK, _NETWORK_CARD * self.peers_on_host)
        own = self.tokens * self.row_bytes
        return (self.peers - 1) * own / rate + self.peers * own / 2 / _MEMORY

    def all_to_all_seconds(self, capacity: int) -> float:
        """Each GPU sends through its own card, and every pair sends as many rows as the fullest has."""
        rows, others = max(capacity, self.fullest_pair()), self.peers - self.peers_on_host
        per_byte = max((self.peers_on_host - 1) / _NVLINK, others / _NETWORK_CARD) + 2 * self.peers / _MEMORY
        rounds = 0 if capacity == self.tokens * self.top_k else 1 + 2 * (rows - capacity) / capacity
        return rows * self.row_bytes * per_byte + rounds * _ROUND_SECONDS

    def fullest_pair(self) -> float:
        """Returns the slots to expect between the two shards that exchange the most, under a trained router."""
        slots, held = self.tokens * self.top_k, max(self.held, 1)
        share = slots / self.expert_shards
        deviations = math.sqrt(2 * math.log(self.peers))  # The expected maximum of so many normal values
        spread = math.sqrt((EXPERT_SPREAD**2 + SENDER_SPREAD**2) / held * share**2 + 2 * share)
        return min(share + deviations * spread, slots, self.tokens * held)


def peers_on_host(axes: MeshAxes) -> int:
    """Returns how many of the shards along `axes` share a host.

    A traced mesh has no devices, so this takes them to lie host by host, as `jax.make_mesh` lays them.
    """
    mesh = jax.sharding.get_abstract_mesh()
    places = np.arange(mesh.size or 1).reshape(mesh.axis_sizes)
    group = places[tuple(slice(None) if name in axes else 0 for name in mesh.axis_names)]
    mapped = math.prod(jax.lax.axis_size(axis) for axis in axes if axis not in mesh.axis_names)  # These are vmap's.
    return mapped * int(np.sum(group < _devices_on_host(mesh.size)))


def _devices_on_host(mesh_size: int) -> int:
    devices = jax.devices()
    if len(devices) < mesh_size:  # The program is compiled for another machine.
        return _USUAL_HOST
    # A GPU's slice is the GPUs that NVLink joins it to, whichever processes drive them.
    hosts = collections.Counter(getattr(device, "slice_index", device.process_index) for device in devices)
    return min(hosts.values())
