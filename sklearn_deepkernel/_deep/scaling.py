"""The scale of each column, and the first level's width σ."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels.distances import distance_quantiles
from .._utils.arrays import to_tensor
from .linalg import reciprocal

_FEWEST_PIXELS = 64
_ROWS_FOR_DISTANCES = 400


def rows_for_scales(width: int) -> int:
    """Return how many rows are enough for `column_scales` and `default_sigma`."""
    return max(2**21 // width, _ROWS_FOR_DISTANCES)


def column_scales(rows: Tensor) -> Tensor:
    """Return each column's unit, or a single 1 if they share one, as pixels do.

    The unit is the standard deviation. A column that seldom changes is measured by the rows
    where it does, so that a rare category does not outweigh everything else.
    """
    extents = rows.amax(0) - rows.amin(0)
    limits = torch.finfo(rows.dtype)
    varies = extents > (8 * limits.eps * rows[0].abs()).clamp_(min=limits.tiny / limits.eps)
    if not varies.any():
        return rows.new_ones(())
    unit_range = (rows - rows.mean(0)).mul_(reciprocal(extents))
    changes = (rows != rows.roll(len(rows) // 2, 0)).sum(0).clamp_(min=1) / len(rows)
    scales = extents * (unit_range.square_().mean(0) / (2 * changes).clamp_(max=1)).sqrt_()
    if len(scales) >= _FEWEST_PIXELS and _share_a_unit(scales[varies], changes[varies]):
        return rows.new_ones(())
    return torch.where(varies, scales, scales.amax())


def _share_a_unit(scales: Tensor, changes: Tensor) -> bool:
    """Tell whether no few columns dwarf the rest, and none that often changes is dwarfed."""
    relative = scales / scales.amax()
    return bool(
        (relative > 1 / 4).float().mean() > 1 / 3 and (relative[changes > 0.2] > 0.02).all()
    )


def resolve_sigma(sigma: Any, rows: Tensor, depth: int) -> Tensor:
    """Return the first level's width for such rows: one value, or one for each column."""
    if isinstance(sigma, str):
        return default_sigma(rows, depth)
    if np.ndim(sigma) and len(sigma) != rows.shape[1]:
        raise ValueError(f"sigma has {len(sigma)} values for {rows.shape[1]} columns.")
    return to_tensor(np.array(sigma, dtype=np.float64), rows.device)


def default_sigma(rows: Tensor, depth: int) -> Tensor:
    """Return the median distance in the columns' units, widened as levels add their curvature."""
    scales = column_scales(rows)
    step = math.ceil(len(rows) / _ROWS_FOR_DISTANCES)
    (median,) = distance_quantiles(rows[::step] / scales, [0.5])
    return scales.double() * median * (0.8 * math.sqrt(depth - 1) if depth > 1 else 1)


def usable_sigma(sigma: Tensor, landmarks: Tensor) -> Tensor:
    """Keep σ above the rounding error of each column, below which weights would only overflow."""
    limits = torch.finfo(landmarks.dtype)
    rounding = limits.eps * landmarks.abs().amax(0).double()
    return rounding.maximum(sigma.to(rounding)).clamp_(limits.tiny**0.5, limits.max**0.5)
