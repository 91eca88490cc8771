"""Times jax_cutlass and its peers in one run. See docs/benchmarks.md."""
