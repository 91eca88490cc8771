"""Who is timed. Each module has one function for each `Case.op` that its contender enters."""

from benchmarks.case import Contender

OURS = Contender("jax_cutlass", "jax", "ours", "jax_cutlass")
LAX = Contender("lax.ragged_dot", "jax", "lax", "jax")
TOKAMAX = Contender("Tokamax (untuned)", "jax", "tokamax", "tokamax")
TOKAMAX_TUNED = Contender("Tokamax (tuned)", "jax", "tokamax_tuned", "tokamax")
PALLAS = Contender("Pallas (tuned)", "jax", "pallas", "jax")
PYTORCH = Contender("PyTorch", "torch", "pytorch", "torch")
CUBLAS = Contender("cuBLAS batched", "torch", "cublas", "torch")
DEEP_GEMM = Contender("DeepGEMM", "torch", "deep_gemm", "deep_gemm")
MEMORY = Contender("XLA", "jax", "memory", "jax")
JNP_DOT = Contender("jnp.dot", "jax", "jnp_dot", "jax")
SONIC = tuple(Contender(f"SonicMoE ({v})", "torch", "sonic", "sonicmoe", f"sonic-{v}") for v in ("0.1.1", "0.1.2"))
