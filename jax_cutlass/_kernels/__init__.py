"""One `Kernel` record for each operation that has CUDA kernels."""
