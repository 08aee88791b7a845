"""What every layer of the package needs: checks, targets, memory, products and the cache."""
