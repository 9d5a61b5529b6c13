"""The GPU kernels. Only this package imports Triton."""
