"""The reproduction of "Kernel Analysis of Deep Networks": ``python -m examples.montavon``."""
