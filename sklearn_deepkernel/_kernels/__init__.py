"""Kernels, the distances under them, and the similarity of two kernels."""
