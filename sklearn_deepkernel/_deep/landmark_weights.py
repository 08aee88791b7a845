"""Mitrovic's weights: u_i = Σ_m α_im k̂(·, ξ_m), Gaussian combinations of landmarks ξ."""

import torch
from torch import Generator, Tensor

from .._utils.products import inner
from .draws import orthogonal_gaussian
from .goals import Goal
from .ridge import affine, reciprocal

_TARGET_RANGES = 10
_LLOYD_STEPS = 3
_ROWS_FOR_SCALE = 2000


def cluster_centres(rows: Tensor, count: int) -> Tensor:
    """Return landmarks for dense or sparse rows in random order, by a few steps of k-means.

    A mean of similar rows keeps what they share and loses their noise, which tempering would
    otherwise amplify.
    """
    labels = torch.arange(min(count, len(rows)), device=rows.device)
    centres = rows.index_select(0, labels).to_dense()
    if len(rows) <= count:
        return centres
    origin = torch.zeros_like(centres[0]) if rows.is_sparse else centres[0].clone()
    centres = centres - origin
    unit = reciprocal(centres.abs().amax())
    unit = torch.where(unit > 0, unit, 1)
    rows, centres = (rows if rows.is_sparse else rows - origin) * unit, centres * unit
    for _ in range(_LLOYD_STEPS):
        nearest = affine(rows, centres, centres.square().sum(1) / -2).argmax(1)
        members = (labels[:, None] == nearest).to(centres.dtype)
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, affine(rows.t(), members).T / sizes, centres)
    return centres / unit + origin


def tempering_root(gram: Tensor, tempering: float, noise: float) -> Tensor | None:
    """Return the symmetric root of G⁻ᵗ on the range of G, or None for the identity.

    Eigenvalues below `noise` times the largest are rounding errors, which G⁻ᵗ would amplify.
    """
    if tempering == 0:
        return None
    values, vectors = torch.linalg.eigh(gram)
    kept = values > noise * values[-1].abs()
    return vectors * torch.where(kept, values ** (-tempering / 2), 0) @ vectors.T


def _paper_coefficients(n_units: int, landmarks: Tensor, generator: Generator) -> Tensor:
    """Draw α ~ N(0, I/M) for each unit."""
    count = len(landmarks)
    return orthogonal_gaussian(n_units, count, landmarks, generator) / count**0.5


def draw_coefficients(
    landmarks: Tensor, n_units: int, generator: Generator, tempering: float = 0
) -> tuple[Tensor, Tensor]:
    """Draw α ~ N(0, G⁻ᵗ/M). Return it with rescaled landmarks: their product is the weights.

    The pre-activations get a mean square of one on the landmarks. That is the scale of the
    distribution and not of the draw, so it has a closed form.
    """
    unit = reciprocal(landmarks.abs().amax())
    landmarks = landmarks * unit
    gram = inner(landmarks, landmarks)
    root = tempering_root(gram, tempering, noise=8 * torch.finfo(gram.dtype).eps)
    alpha = _paper_coefficients(n_units, landmarks, generator)
    if root is not None:
        alpha, gram = inner(alpha, root), inner(gram, root)
    return alpha * reciprocal(gram.square().mean().sqrt()), landmarks.mul_(unit)


def sampled_weights(
    rows: Tensor, goal: Goal, n_units: int, n_landmarks: int, generator: Generator, *, center: bool
) -> tuple[Tensor, Tensor]:
    """Draw units that each combine landmarks of one class, or of one range of the target.

    Rows and landmarks are centred, through the biases, and one factor gives the layer's
    pre-activations unit variance.
    """
    groups = _groups(goal)[:n_units]
    mean = rows.mean(0) * center
    weight = rows.new_empty(n_units, rows.shape[1])
    for index, members in enumerate(groups):
        units = weight[index :: len(groups)]
        landmarks = rows[members[:n_landmarks]] - mean
        alpha = _paper_coefficients(len(units), landmarks, generator)
        units.copy_(alpha @ landmarks)
    weight *= reciprocal(weight.abs().amax())
    spread = inner(rows[:_ROWS_FOR_SCALE] - mean, weight).square_().mean().sqrt()
    weight *= reciprocal(spread) * (rows.amax(0) > rows.amin(0)).any()
    return weight, -weight @ mean


def _groups(goal: Goal) -> list[Tensor]:
    """Return the rows of each class or range, in their random order."""
    if goal.is_classes:
        groups = [indicator.nonzero()[:, 0] for indicator in goal.values]
    else:
        n_ranges = max(2, _TARGET_RANGES // len(goal.values))
        ranges = [
            part
            for order in goal.values.argsort(stable=True)
            for part in order.tensor_split(n_ranges)
        ]
        groups = [members.sort().values for members in ranges]
    return [members for members in groups if len(members)]
