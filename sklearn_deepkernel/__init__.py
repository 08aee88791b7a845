"""Look inside neural networks with kernels."""
