"""Lets tests and benchmarks choose the family of kernels, which otherwise follows from a product's shapes."""

import jax

forced_family = jax.make_user_context(default_value=None)
"""`with forced_family("large"):` keeps small products from the streamer. It is part of JAX's cache keys."""
