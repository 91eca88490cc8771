"""A 3-D sparse convolution as one `grouped_matmul`, on a CPU or a GPU.

    python examples/sparse_conv.py

Only occupied voxels have features, and only they get results. Each offset of the kernel is a group, whose work rows are
the pairs of voxels that lie that far apart: the product gathers one of a pair, and adds its result to the other.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc


class Pairs(NamedTuple):
    """Sorted by the kernel's offsets. Every layer on the same voxels can share them."""

    sources: np.ndarray
    targets: np.ndarray
    per_offset: np.ndarray


def find_pairs(voxels: np.ndarray, size: int = 3) -> Pairs:
    """The neighbours among `voxels`, `[count, 3]` distinct integer coordinates, for a kernel of odd `size`."""
    reach = size // 2
    padded = voxels - voxels.min(0) + reach
    grid = padded.max(0) + reach + 1
    keys = np.ravel_multi_index(padded.T, grid)
    order = np.argsort(keys)
    sources, targets = [], []
    for offset in itertools.product(range(-reach, reach + 1), repeat=3):
        wanted = np.ravel_multi_index((padded + offset).T, grid)
        nearest = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        found = np.flatnonzero(keys[nearest] == wanted)
        sources.append(nearest[found])
        targets.append(found)
    return Pairs(np.concatenate(sources), np.concatenate(targets), np.array([len(found) for found in targets]))


def sparse_conv(features: jax.Array, kernel: jax.Array, pairs: Pairs, **options: Any) -> jax.Array:
    """Takes `[count, in]` features through a `[size, size, size, in, out]` kernel."""
    weights = kernel.reshape(-1, *kernel.shape[3:])
    rows = {"gather": pairs.sources, "scatter": pairs.targets, "num_rows": len(features)}
    return jc.grouped_matmul(features, weights, pairs.per_offset, **rows, **options)


def main() -> None:
    radius, channels = 24, 32
    grid = np.indices((2 * radius + 1,) * 3).reshape(3, -1).T
    shell = grid[abs(np.linalg.norm(grid - radius, axis=1) - radius) < 0.5]
    pairs = find_pairs(shell)
    features = jax.random.normal(jax.random.key(0), (len(shell), channels), jnp.bfloat16)
    kernel = jax.random.normal(jax.random.key(1), (3, 3, 3, channels, channels), jnp.bfloat16) / 16

    def loss(kernel: jax.Array, features: jax.Array, pairs: Pairs) -> jax.Array:
        return jnp.square(sparse_conv(features, kernel, pairs, out_dtype=jnp.float32)).mean()

    value, gradient = jax.jit(jax.value_and_grad(loss))(kernel, features, pairs)
    print(f"A sphere of {len(shell)} voxels has {len(pairs.sources)} pairs; its dense grid has {27 * len(grid)}.")
    print(f"Mean square {value:.3f}, and a gradient of shape {gradient.shape}, on {jax.devices()[0].device_kind}.")


if __name__ == "__main__":
    main()
