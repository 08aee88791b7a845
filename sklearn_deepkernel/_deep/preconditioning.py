"""Rows made fit for second moments: dense, narrow, on one scale and without outliers."""

from collections.abc import Callable

import torch
from torch import Tensor

from .linalg import affine, reciprocal
from .objectives import Objective
from .scaling import column_scales, rows_for_scales

_MAX_DIMENSIONS = 2048
_MAX_BASIS_ENTRIES = 2**26


def precondition(
    rows: Tensor,
    objective: Objective,
    *,
    center: bool,
    rescale: bool,
    max_dimensions: int = _MAX_DIMENSIONS,
) -> tuple[Tensor, Objective, Callable[[Tensor], Tensor]]:
    """Return the rows, their objective, and a map from weights on them to weights on those given.

    `rescale` is for the user's columns: among hidden units of ours, a small one is nearly dead.
    Rows that are too wide are projected to at most `max_dimensions`.
    """
    scales = rows.new_ones((), layout=torch.strided)
    if not rows.is_sparse or rows.shape[1] <= _MAX_DIMENSIONS:
        rows, objective = _without_outliers(rows.to_dense(), objective)
        scales = column_scales(rows[: rows_for_scales(rows.shape[1])]) if rescale else scales
        rows = rows / scales if scales.ndim else rows
    rows, basis = _projected(rows, objective, center, max_dimensions)
    return rows, objective, lambda weight: (weight if basis is None else weight @ basis) / scales


def _projected(
    rows: Tensor, objective: Objective, center: bool, max_dimensions: int
) -> tuple[Tensor, Tensor | None]:
    """Return dense rows that are narrow enough to factorise, and their basis if they need one.

    The basis spans landmark rows and the targets' mean directions. It loses nothing when all the
    rows are landmarks.
    """
    n_rows, width = rows.shape
    dimensions = min(n_rows, _MAX_DIMENSIONS, max(_MAX_BASIS_ENTRIES // width, 128))
    if width <= max(dimensions, 128):
        return rows.to_dense(), None
    dimensions = min(dimensions, max_dimensions)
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
    return rows[~far], objective.masked(~far)
