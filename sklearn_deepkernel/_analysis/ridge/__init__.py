"""The whole kernel: ridge regression with exact held-out answers, its tuning, and mixtures."""
