"""The weights of an output layer."""

import torch
from torch import Tensor

from .._utils.products import inner
from .linalg import reciprocal
from .objectives import Objective
from .preconditioning import precondition
from .ridge import Ridge
from .scaling import column_scales

_STEPS = 12
# Margins rest on the few rows in doubt, so they need a penalty where least squares does not.
_MIN_MARGIN_PENALTY = 1e-2


def ridge_readout(
    rows: Tensor, objective: Objective, *, center: bool, rescale: bool
) -> tuple[Tensor, Tensor]:
    """Solve for the weights and biases that predict the targets, or the classes' logits."""
    rows, objective, to_columns = precondition(rows, objective, center=center, rescale=rescale)
    training, validation = objective.subset(objective.fitted), objective.subset(objective.held_out)
    ridge = Ridge(rows[objective.fitted], center=center)
    penalty = ridge.held_out_penalty(rows, objective)
    penalty = max(penalty, _MIN_MARGIN_PENALTY * objective.is_classes)
    weight, bias, _ = ridge.solve(training, penalty, _STEPS)
    scale = _output_scale(inner(rows[objective.held_out], weight, bias).T, validation)
    if objective.n_held_out > len(rows) / 20:  # Enough rows were held out to be missed.
        weight, bias, _ = Ridge(rows, center=center).solve(objective, penalty, _STEPS)
    return to_columns(weight) * scale[:, None], bias * scale


def centroid_readout(
    rows: Tensor, objective: Objective, *, center: bool, rescale: bool
) -> tuple[Tensor, Tensor]:
    """Return the weights and biases that choose the class whose mean is nearest.

    For real targets, the weights are the mean of the rows, weighted by the centred target.
    """
    mean = rows.mean(0) * center
    scales = column_scales(rows) if rescale else rows.new_ones(())
    unit = reciprocal(((rows.amax(0) - rows.amin(0)) / scales).amax()) / scales
    centred = (rows - mean).mul_(unit)
    if objective.is_classes:
        weight = objective.values @ centred * reciprocal(objective.values.sum(1, keepdim=True))
        lengths = weight.square().sum(1)
        factor = reciprocal(lengths.mean())
        weight, bias = weight * factor, -lengths * factor * (center / 2)
    else:
        bias = objective.values.mean(1) * center
        targets = objective.values - bias[:, None]
        weight = targets @ centred
        weight *= reciprocal(weight.abs().amax(1, keepdim=True))
        scores = inner(centred, weight).T
        weight *= ((scores * targets).sum(1) * reciprocal(scores.square().sum(1)))[:, None]
    scale = _output_scale(
        inner(centred[objective.held_out], weight, bias).T, objective.subset(objective.held_out)
    )
    weight *= unit * scale[:, None]
    return weight, bias * scale - weight @ mean


def _output_scale(scores: Tensor, objective: Objective) -> Tensor:
    """Return the factors that turn scores into targets, or into the logits of least log-loss.

    The labels are smoothed by half a row, so the factor is finite when no row is wrong.
    """
    if objective.scales is not None:
        return objective.scales
    n_classes, n_rows = scores.shape
    smoothing = 0.5 / (n_rows + 1)
    labels = objective.values * (1 - smoothing) + smoothing / n_classes
    factors = torch.logspace(-1.5, 1.5, 46, dtype=scores.dtype, device=scores.device)
    losses = [-(labels * (factor * scores).log_softmax(0)).sum() for factor in factors]
    return factors[torch.stack(losses).argmin()].expand(n_classes)
