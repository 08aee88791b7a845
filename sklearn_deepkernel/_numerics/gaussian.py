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
        # Stopping at eps² keeps subnormal numbers, which multiply slowly, out of later products.
        lowest = 2 * math.log(torch.finfo(squared_distances.dtype).eps)
        if self.minus_one:
            return torch.mul(squared_distances, -self.gamma, out=out).clamp_(lowest, 0).expm1_()
        bits = math.log2(math.e)  # exp2 is twice as fast as exp.
        exponents = torch.mul(squared_distances, -self.gamma * bits, out=out)
        return exponents.clamp_(lowest * bits, 0).exp2_()


def kernel_tiles(
    kernel: Gaussian, ruler: Ruler, a: Points, b: Points, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the kernel matrix between a and b by tiles: only its lower triangle if a is b."""
    for rows, columns in tiles(a, b):
        tile = distance_tile(ruler, a, b, rows, columns).to(dtype)
        yield rows, columns, kernel(tile, out=tile)
