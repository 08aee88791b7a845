"""Centred kernel alignment, from sums that are gathered by blocks.

The similarity is that of Kornblith et al. (2019), and the unbiased HSIC that of Song et al. (2012).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils import memory
from .distances import Points, tile_edge
from .kernels import RBF, Kernel, Linear
from .rows import sample_rows

# Below this share of a kernel's size, what centring leaves of it is rounding error.
_NOTHING_LEFT = 1e-11


class KernelSums(NamedTuple):
    """All that HSIC needs of some kernel matrices K, L, ..., in float64."""

    products: Tensor
    """Σ_ij K_ij L_ij for each pair of kernels."""
    row_sums: Tensor
    """Σ_j K_ij, of shape (kernels, rows)."""
    diagonals: Tensor
    """K_ii, of shape (kernels, rows)."""


def biased_hsic(sums: KernelSums) -> Tensor:
    """Return tr(KHLH) for each pair of kernels, where H centres."""
    n = sums.row_sums.shape[1]
    totals = sums.row_sums.sum(dim=1)
    return sums.products - 2 / n * sums.row_sums @ sums.row_sums.T + totals.outer(totals) / n**2


def unbiased_hsic(sums: KernelSums) -> Tensor:
    """Return n(n - 3) times the unbiased HSIC, in which no row is compared with itself."""
    n = sums.row_sums.shape[1]
    products = sums.products - sums.diagonals @ sums.diagonals.T
    row_sums = sums.row_sums - sums.diagonals
    totals = row_sums.sum(dim=1)
    return products - 2 / (n - 2) * row_sums @ row_sums.T + totals.outer(totals) / (n - 1) / (n - 2)


def cka(sums: KernelSums, debiased: bool) -> Tensor:
    """Return HSIC(K, L) / √(HSIC(K, K) HSIC(L, L)); NaN for a kernel that centring makes zero."""
    hsic = unbiased_hsic(sums) if debiased else biased_hsic(sums)
    varies = hsic.diagonal() > _NOTHING_LEFT * sums.products.diagonal()
    norms = hsic.diagonal().where(varies, torch.nan).sqrt()
    return (hsic / norms.outer(norms)).clamp(-1, 1)


class _Layer(NamedTuple):
    rows: Tensor
    kernel: Kernel

    def points(self, rows: slice) -> Points:
        return self.kernel.scaler.center_and_scale(self.rows[rows])


def rbf_sums(layers: Sequence[Tensor], sigmas: Sequence[float], device: torch.device) -> KernelSums:
    """Sum the layers' RBF kernels, each of its own width."""
    kernels = []
    for rows, sigma in zip(layers, sigmas, strict=True):
        (kernel,) = RBF.fit(sample_rows(rows, device), [sigma], None)
        kernels.append(_Layer(rows, replace(kernel, minus_one=True)))
    return _sum_over_pairs_of_rows(kernels, device)


def linear_sums(layers: Sequence[Tensor], device: torch.device) -> KernelSums:
    """Sum the layers' linear kernels, over pairs of rows or of columns, whichever are fewer."""
    # HSIC ignores a shift and CKA a scale, so the scaler changes nothing.
    kernels = [
        _Layer(rows, *Linear.fit(sample_rows(rows, device), [math.inf], None)) for rows in layers
    ]
    width = sum(rows.shape[1] for rows in layers)
    # Pairs of columns take float64 throughout, and cannot skip a triangle.
    if 4 * width < len(layers[0]) and memory.fits(8 * width**2, device):
        return _sum_over_pairs_of_columns(kernels, device)
    return _sum_over_pairs_of_rows(kernels, device)


def _zeros(layers: Sequence[_Layer], device: torch.device) -> KernelSums:
    count, n = len(layers), len(layers[0].rows)
    shapes = [(count, count), (count, n), (count, n)]
    return KernelSums(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))


def _sum_over_pairs_of_rows(layers: Sequence[_Layer], device: torch.device) -> KernelSums:
    """Work through one triangle of all the kernel matrices at once, a tile of each at a time."""
    sums = _zeros(layers, device)
    count, n = sums.row_sums.shape
    width = sum(layer.rows.shape[1] for layer in layers)
    # A stack of tiles may take one block of memory, and a tile's rows in all layers four.
    stackable = math.isqrt(memory.block_rows(8 * count))
    edge = min(n, tile_edge(), stackable, memory.block_rows(2 * width))
    buffer = memory.empty((count * edge**2,), torch.float64, device)
    for rows in memory.blocks(n, edge):
        points = [layer.points(rows) for layer in layers]
        for columns in memory.blocks(rows.stop, edge):
            shape = (count, rows.stop - rows.start, columns.stop - columns.start)
            stack = buffer[: math.prod(shape)].view(shape)
            for tile, layer, a in zip(stack, layers, points, strict=True):
                pairwise = layer.kernel.pairwise(a, a if rows == columns else layer.points(columns))
                tile.copy_(layer.kernel(pairwise, out=pairwise))
            flat = stack.flatten(1)
            sums.row_sums[:, rows] += stack.sum(dim=2)
            if rows == columns:
                sums.products.addmm_(flat, flat.T)
                sums.diagonals[:, rows] = stack.diagonal(dim1=1, dim2=2)
            else:
                sums.products.addmm_(flat, flat.T, alpha=2)
                sums.row_sums[:, columns] += stack.sum(dim=1)
    return sums


def _sum_over_pairs_of_columns(layers: Sequence[_Layer], device: torch.device) -> KernelSums:
    """Use Σ_ij K_ij L_ij = |AᵀB|² for K = AAᵀ and L = BBᵀ, in time linear in the rows."""
    sums = _zeros(layers, device)
    ends = list(accumulate((layer.rows.shape[1] for layer in layers), initial=0))
    spans = [slice(start, stop) for start, stop in pairwise(ends)]
    blocks = list(memory.blocks(len(layers[0].rows), memory.block_rows(8 * ends[-1])))

    def side_by_side(rows: slice) -> Tensor:
        return torch.cat(
            [torch.as_tensor(layer.points(rows).coordinates) for layer in layers], dim=1
        ).double()

    def by_layer(columns: Tensor) -> Tensor:
        return torch.stack([columns[:, span].sum(dim=1) for span in spans])

    moments = sums.products.new_zeros(ends[-1], ends[-1])
    totals = sums.products.new_zeros(ends[-1])
    for block in map(side_by_side, blocks):
        moments.addmm_(block.T, block)
        totals += block.sum(dim=0)
    sums.products.copy_(by_layer(by_layer(moments.square_())))
    for rows in blocks:
        block = side_by_side(rows)
        sums.row_sums[:, rows] = by_layer(block * totals)
        sums.diagonals[:, rows] = by_layer(block.square_())
    return sums
