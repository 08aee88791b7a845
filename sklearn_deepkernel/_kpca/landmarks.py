"""Landmarks that cover the rows, for Nyström's method."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.distances import Points, tile_edge
from .._kernels.kernels import Kernel
from .._kernels.rows import Rows, group_means
from .._utils import memory

_POOL_PER_LANDMARK = 8
_ROUNDS = 8


class Clusters(NamedTuple):
    """Some rows, and the cluster that each belongs to."""

    rows: Tensor
    labels: Tensor

    def landmarks(self, rows: Rows, kernel: Kernel) -> Points:
        """Return the clusters' means: one carries less noise than a row, and so explains more."""
        pool = kernel.scaler.center_and_scale(rows[self.rows])
        return Points.at(group_means(pool.coordinates, self.labels))


def covering_clusters(rows: Rows, count: int, kernel: Kernel, rng: np.random.Generator) -> Clusters:
    """Return up to `count` clusters of a pool of the rows; fewer if those reproduce every row.

    Seeds are drawn in rounds, in proportion to the variance that a row's nearest seed leaves
    unexplained. This is randomly pivoted Cholesky with only the nearest pivot kept, which needs
    no factorisation and so serves all widths.
    """
    size, scaler = min(len(rows), _POOL_PER_LANDMARK * count), kernel.scaler._replace(refine=False)
    chosen = torch.from_numpy(np.sort(rng.choice(len(rows), size, replace=False)))
    if size <= count:
        return Clusters(chosen, torch.arange(size, device=scaler.origin.device))
    pool = scaler.center_and_scale(rows[chosen])
    gaps = torch.full_like(pool.squared_norms, torch.inf)
    nearest = torch.zeros_like(gaps, dtype=torch.int64)
    rounding = 16 * torch.finfo(gaps.dtype).eps * pool.squared_norms
    n_seeds = 0
    # The smallest of exponential clocks over weights are a weighted sample without replacement.
    for clocks in torch.from_numpy(rng.exponential(size=(_ROUNDS, size))).to(gaps.device):
        unexplained = kernel.unexplained(gaps) * (gaps > rounding)
        n_new = min(-(-count // _ROUNDS), count - n_seeds, int(unexplained.count_nonzero()))
        if n_new == 0:
            break
        seeds = pool[(clocks / unexplained).topk(n_new, largest=False).indices]
        for block in memory.blocks(size, 4 * tile_edge()):
            gap, seed = scaler.squared_distances(pool[block], seeds).min(dim=1)
            nearest[block] = torch.where(gap < gaps[block], seed + n_seeds, nearest[block])
            gaps[block] = torch.minimum(gap, gaps[block])
        n_seeds += n_new
    return Clusters(chosen, nearest.unique(return_inverse=True)[1])


def landmark_matrix(kernel: Kernel, landmarks: Points) -> Tensor:
    """Return W, the kernel among the landmarks, so accurately that it stays positive definite."""
    careful = replace(kernel, scaler=kernel.scaler.double()._replace(refine=True))
    landmarks = landmarks.double()
    return careful.matrix(landmarks, landmarks, torch.float64)
