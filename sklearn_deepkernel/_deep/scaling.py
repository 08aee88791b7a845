"""The units of columns, the first level's width, and rows made fit for second moments."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._kernels.distances import distance_quantiles
from .objectives import Objective
from .ridge import affine, reciprocal

_MAX_DIMENSIONS = 2048
_MAX_BASIS_ENTRIES = 2**26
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


def default_sigma(rows: Tensor, depth: int) -> Tensor:
    """Return the median distance in the columns' units, widened as levels add their curvature."""
    scales = column_scales(rows)
    step = math.ceil(len(rows) / _ROWS_FOR_DISTANCES)
    (median,) = distance_quantiles(rows[::step] / scales, [0.5])
    return scales.double() * median * (0.8 * math.sqrt(depth - 1) or 1)


def conditioned(
    rows: Tensor,
    objective: Objective,
    *,
    center: bool,
    any_units: bool,
    most: int = _MAX_DIMENSIONS,
) -> tuple[Tensor, Objective, Callable[[Tensor], Tensor]]:
    """Return dense, narrow rows in one unit and without outliers, with their objective.

    Only columns that may be in `any_units` are rescaled: among units that we made, a small one
    is nearly dead. The function takes weights on these rows to weights on the given ones.
    Rows that must be narrowed keep at `most` so many dimensions.
    """
    scales = rows.new_ones((), layout=torch.strided)
    if not rows.is_sparse or rows.shape[1] <= _MAX_DIMENSIONS:
        rows, objective = _without_outliers(rows.to_dense(), objective)
        scales = column_scales(rows[: rows_for_scales(rows.shape[1])]) if any_units else scales
        rows = rows / scales if scales.ndim else rows
    rows, basis = _narrowed(rows, objective, center, most)
    return rows, objective, lambda weight: (weight if basis is None else weight @ basis) / scales


def _narrowed(
    rows: Tensor, objective: Objective, center: bool, most: int
) -> tuple[Tensor, Tensor | None]:
    """Return dense rows that are narrow enough to factorise, and their basis if they need one.

    The basis spans landmark rows and the targets' mean directions. It loses nothing when all the
    rows are landmarks.
    """
    n_rows, width = rows.shape
    dimensions = min(n_rows, _MAX_DIMENSIONS, max(_MAX_BASIS_ENTRIES // width, 128))
    if width <= max(dimensions, 128):
        return rows.to_dense(), None
    dimensions = min(dimensions, most)
    chosen = torch.arange(n_rows - dimensions, n_rows, device=rows.device)
    spanning = rows.index_select(0, chosen).to_dense()
    mean = spanning.mean(0) * center
    spanning -= mean
    if dimensions < n_rows:
        weights = objective.values - objective.values[:, objective.fitted].mean(1, keepdim=True)
        weights[:, : objective.n_held_out] = 0
        spanning = torch.cat([weights @ rows, spanning])[:dimensions]
    spanning *= reciprocal(spanning.abs().amax(1, keepdim=True))
    basis = torch.linalg.qr(spanning.T).Q.T.contiguous()
    return affine(rows, basis), basis


def _without_outliers(rows: Tensor, objective: Objective) -> tuple[Tensor, Objective]:
    """Drop the few rows that lie ten times further out than the rest, such as those with -999.

    Second moments would be theirs alone. Where their targets are unusual too, they are signal.
    """
    mean = rows[:4096].mean(0)
    radii = torch.cat([(part - mean).abs_().amax(1) for part in rows.split(256)])
    bulk = radii.sort().values[int(0.98 * (len(rows) - 1))]
    far = (radii > 10 * bulk) & (bulk > 0)
    if not far.any():
        return rows, objective
    deviations = rows[far] - mean
    _, groups = torch.cat([deviations, -deviations], 1).argmax(1).unique(return_inverse=True)
    members = torch.nn.functional.one_hot(groups).to(rows.dtype)
    variances, means = torch.var_mean(objective.values[:, ~far], 1, keepdim=True)
    # One row of a rare class is no evidence.
    excess = ((objective.values[:, far] - means) @ members).abs() - int(objective.is_classes)
    unusual = (excess > 3 * (variances * members.sum(0)).sqrt()).any(0)
    far[far.clone()] = ~unusual[groups]
    return rows[~far], objective.where(~far)
