"""The kernel k(x, x') = exp(-|x - x'|² / 2σ²), applied to squared distances."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .distances import Points, Ruler, distance_tile, tiles


class Gaussian(NamedTuple):
    """The kernel at one width."""

    gamma: float
    """1 / 2σ², with σ in the ruler's units."""
    minus_one: bool = False
    """Give k - 1. Centring removes the difference, and a wide kernel keeps its digits."""

    @classmethod
    def of_width(cls, sigma: float, ruler: Ruler) -> "Gaussian":
        return cls(min(ruler.unit / sigma, 1e18) ** 2 / 2)

    def __call__(self, squared_distances: Tensor, out: Tensor | None = None) -> Tensor:
        lowest = math.log(_smallest(squared_distances.dtype))
        if self.minus_one:
            return torch.mul(squared_distances, -self.gamma, out=out).clamp_(lowest, 0).expm1_()
        bits = math.log2(math.e)  # exp2 is twice as fast as exp.
        exponents = torch.mul(squared_distances, -self.gamma * bits, out=out)
        return exponents.clamp_(lowest * bits, 0).exp2_()

    def widen(self, narrower: "Gaussian", entries: Tensor) -> bool:
        """Turn a narrower kernel's entries into this one's, if they have kept the distances."""
        if self.minus_one or self.gamma >= narrower.gamma:
            return False
        if entries.amin() <= 2 * _smallest(entries.dtype):
            return False
        for rows in entries.split(max(1, 2**19 // len(entries))):  # Each stays in the cache.
            rows.log2_().mul_(self.gamma / narrower.gamma).exp2_()
        return True


def _smallest(dtype: torch.dtype) -> float:
    """Stopping at eps² keeps subnormal numbers, which multiply slowly, out of later products."""
    return torch.finfo(dtype).eps ** 2


def kernel_tiles(
    kernel: Gaussian, ruler: Ruler, a: Points, b: Points, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the kernel matrix between a and b by tiles: only its lower triangle if a is b."""
    for rows, columns in tiles(a, b):
        tile = distance_tile(ruler, a, b, rows, columns).to(dtype)
        yield rows, columns, kernel(tile, out=tile)
