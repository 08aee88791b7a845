"""Finding the padding in X, placing it in each layer, and stripping it."""
