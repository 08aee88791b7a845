"""What every part of the package needs: checks, targets, memory and matrix products."""
