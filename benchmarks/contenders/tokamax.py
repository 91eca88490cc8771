"""Tokamax's Triton kernels, untuned, and the layer that a JAX user builds from them."""

import jax
import jax.numpy as jnp
import tokamax
from absl import flags

flags.FLAGS.mark_as_parsed()  # or Tokamax would read this program's command line as its own


def product(x, w, sizes):
    return tokamax.ragged_dot(x, w, sizes, implementation="triton")


def moe(x, w_in, w_out, expert_ids, gates):
    tokens, top_k = expert_ids.shape
    slots = jnp.argsort(expert_ids.reshape(-1))
    sizes = jnp.bincount(expert_ids.reshape(-1), length=len(w_in))
    gate, up = jnp.split(product(x[slots // top_k], w_in, sizes), 2, axis=1)
    rows = product(jax.nn.silu(gate) * up, w_out, sizes)
    by_token = rows.at[jnp.argsort(slots)].get(unique_indices=True).reshape(tokens, top_k, -1)
    return jnp.sum(by_token * gates[:, :, None], axis=1).astype(x.dtype)
