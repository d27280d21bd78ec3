"""The parts that all GEMM kernels use."""
