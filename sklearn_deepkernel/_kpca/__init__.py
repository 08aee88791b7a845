"""Kernel PCA: the exact, Lanczos and Nyström solvers, over any kernel."""
