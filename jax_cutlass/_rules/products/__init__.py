"""The grouped GEMM, its weight gradient and the quantizer, as ops with their derivatives."""
