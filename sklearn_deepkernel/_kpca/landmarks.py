"""Landmarks that cover the rows, for Nyström's method."""

import numpy as np
import torch
from torch import Tensor

from .._kernels.distances import Points, Ruler, tile_edge
from .._kernels.gaussian import Gaussian
from .._utils import memory

_POOL_PER_LANDMARK = 8
_ROUNDS = 8


def covering_landmarks(
    rows: Tensor, count: int, ruler: Ruler, kernel: Gaussian, rng: np.random.Generator
) -> Points:
    """Return up to `count` landmarks; fewer if they already reproduce every row of the pool.

    Seeds are drawn in rounds, in proportion to the variance 1 - k² that a row's nearest seed
    leaves unexplained. This is randomly pivoted Cholesky with only the nearest pivot kept, which
    needs no factorisation and so serves all widths. Each seed then moves to the mean of the rows
    nearest to it: a mean carries less of any one row's noise, and so explains more of the others.
    """
    size = min(len(rows), _POOL_PER_LANDMARK * count)
    pool = ruler.place(rows[torch.from_numpy(np.sort(rng.choice(len(rows), size, replace=False)))])
    if size <= count:
        return pool
    gaps = torch.full_like(pool.squared_norms, torch.inf)
    nearest = torch.zeros_like(gaps, dtype=torch.int64)
    rounding = 16 * torch.finfo(gaps.dtype).eps * pool.squared_norms
    n_seeds = 0
    # The smallest of exponential clocks over weights are a weighted sample without replacement.
    for clocks in torch.from_numpy(rng.exponential(size=(_ROUNDS, size))).to(gaps.device):
        unexplained = torch.expm1(-2 * kernel.gamma * gaps.double()).abs_() * (gaps > rounding)
        n_new = min(-(-count // _ROUNDS), count - n_seeds, int(unexplained.count_nonzero()))
        if n_new == 0:
            break
        seeds = pool.take((clocks / unexplained).topk(n_new, largest=False).indices)
        for block in memory.blocks(size, 4 * tile_edge()):
            gap, seed = ruler.squared_distances(pool.take(block), seeds).min(dim=1)
            nearest[block] = torch.where(gap < gaps[block], seed + n_seeds, nearest[block])
            gaps[block] = torch.minimum(gap, gaps[block])
        n_seeds += n_new
    members = nearest.bincount(minlength=n_seeds)
    sums = gaps.new_zeros((n_seeds, rows.shape[1])).index_add_(0, nearest, pool.coordinates)
    return Points.at((sums / members[:, None])[members > 0])
