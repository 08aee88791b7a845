"""Mitrovic's weights: u_i = Σ_m α_im k̂(·, ξ_m), Gaussian combinations of landmarks ξ."""

import torch
from torch import Generator, Tensor

from .._utils.products import inner
from .draws import orthogonal_gaussian
from .linalg import affine, reciprocal
from .objectives import Objective

_TARGET_RANGES = 10
_LLOYD_STEPS = 3
_ROWS_FOR_SCALE = 2000


def cluster_centres(rows: Tensor, count: int, scales: Tensor) -> Tensor:
    """Return landmarks for dense or sparse rows in random order, by k-means on `rows / scales`.

    A mean of similar rows keeps what they share and loses their noise, which tempering would
    otherwise amplify. scikit-learn's KMeans takes 2.4 times as long for the same steps, which
    would double the time of a fit.
    """
    labels = torch.arange(count, device=rows.device)
    centres = rows.index_select(0, labels).to_dense()
    if len(rows) == count:
        return centres
    origin = torch.zeros_like(centres[0]) if rows.is_sparse else centres[0].clone()
    reach = ((centres - origin) / scales).abs().amax()
    scales = (scales * torch.where(reciprocal(reach) > 0, reach, 1)).expand_as(origin)
    rows = rows * (1 / scales) if rows.is_sparse else (rows - origin).div_(scales)
    centres = (centres - origin) / scales
    for _ in range(_LLOYD_STEPS):
        nearest = affine(rows, centres, centres.square().sum(1) / -2).argmax(1)
        sizes = nearest.bincount(minlength=count)[:, None]
        if rows.is_sparse:
            sums = affine(rows.t(), (labels[:, None] == nearest).to(centres)).T
        else:
            sums = torch.zeros_like(centres).index_add_(0, nearest, rows)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return centres * scales + origin


def landmark_combinations(landmarks: Tensor, n_units: int, generator: Generator) -> Tensor:
    """u_i = Σ_m α_im k̂(·, ξ_m) with α_i ~ N(0, I / M), as one row for each unit."""
    count = len(landmarks)
    return orthogonal_gaussian(n_units, count, landmarks, generator) / count**0.5 @ landmarks


def sampled_weights(
    rows: Tensor,
    objective: Objective,
    n_units: int,
    n_landmarks: int,
    generator: Generator,
    *,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """Draw units that each combine landmarks of one class, or of one range of the target.

    Rows and landmarks are centred, through the biases, and one factor gives the layer's
    pre-activations unit variance.
    """
    groups = _groups(objective)[:n_units]
    mean = rows.mean(0) * center
    weight = rows.new_empty(n_units, rows.shape[1])
    for index, members in enumerate(groups):
        units = weight[index :: len(groups)]
        landmarks = rows[members[:n_landmarks]] - mean
        units.copy_(landmark_combinations(landmarks, len(units), generator))
    weight *= reciprocal(weight.abs().amax())
    spread = inner(rows[:_ROWS_FOR_SCALE] - mean, weight).square_().mean().sqrt()
    weight *= reciprocal(spread) * (rows.amax(0) > rows.amin(0)).any()
    return weight, -weight @ mean


def _groups(objective: Objective) -> list[Tensor]:
    """Return the rows of each class or range, in their random order."""
    if objective.is_classes:
        groups = [indicator.nonzero()[:, 0] for indicator in objective.values]
    else:
        n_ranges = max(2, _TARGET_RANGES // len(objective.values))
        ranges = [
            part
            for order in objective.values.argsort(stable=True)
            for part in order.tensor_split(n_ranges)
        ]
        groups = [members.sort().values for members in ranges]
    return [members for members in groups if len(members)]
