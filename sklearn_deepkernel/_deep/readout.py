"""The weights of an output layer."""

import torch
from torch import Tensor

from .._utils.products import inner
from .goals import Goal
from .ridge import Ridge, narrowed, reciprocal, without_outliers

_STEPS = 12
# Margins rest on the few rows in doubt, so they need a penalty where least squares does not.
_MIN_MARGIN_PENALTY = 1e-2


def ridge_readout(rows: Tensor, goal: Goal, *, center: bool) -> tuple[Tensor, Tensor]:
    """Solve for the weights and biases that predict the targets, or the classes' logits."""
    rows, basis = narrowed(rows, goal, center=center)
    rows, goal = without_outliers(rows, goal)
    training, validation = goal.of(goal.fitted), goal.of(goal.held_out)
    ridge = Ridge(rows[goal.fitted], center=center)
    penalty = ridge.best_penalty(training.values, rows[goal.held_out], validation.values)
    if goal.is_classes:
        penalty = penalty.clamp(min=_MIN_MARGIN_PENALTY)
    weight, bias = _solve(ridge, rows[goal.fitted], training, penalty)
    scale = _output_scale(inner(rows[goal.held_out], weight, bias).T, validation)
    if goal.n_held_out > len(rows) / 20:  # Enough rows were held out to be missed.
        weight, bias = _solve(Ridge(rows, center=center), rows, goal, penalty)
    return (weight if basis is None else weight @ basis) * scale[:, None], bias * scale


def _solve(ridge: Ridge, rows: Tensor, goal: Goal, penalty: Tensor) -> tuple[Tensor, Tensor]:
    def fit(targets: Tensor) -> Tensor:
        return inner(rows, *ridge.solve(targets, penalty)).T.contiguous()

    return ridge.solve(goal.approach(fit, torch.zeros_like(goal.values), _STEPS), penalty)


def centroid_readout(rows: Tensor, goal: Goal, *, center: bool) -> tuple[Tensor, Tensor]:
    """Return the weights and biases that choose the class whose mean is nearest.

    For real targets, the weights are the mean of the rows, weighted by the centred target.
    """
    mean = rows.mean(0) * center
    unit = reciprocal(rows.amax() - rows.amin())
    centred = (rows - mean).mul_(unit)
    if goal.is_classes:
        weight = goal.values @ centred * reciprocal(goal.values.sum(1, keepdim=True))
        lengths = weight.square().sum(1)
        weight, bias = weight * reciprocal(lengths.mean()), -lengths * reciprocal(lengths.mean())
        bias *= center / 2
    else:
        bias = goal.values.mean(1) * center
        targets = goal.values - bias[:, None]
        weight = targets @ centred
        weight *= reciprocal(weight.abs().amax(1, keepdim=True))
        scores = inner(centred, weight).T
        weight *= ((scores * targets).sum(1) * reciprocal(scores.square().sum(1)))[:, None]
    scale = _output_scale(inner(centred[goal.held_out], weight, bias).T, goal.of(goal.held_out))
    weight *= unit * scale[:, None]
    return weight, bias * scale - weight @ mean


def _output_scale(scores: Tensor, goal: Goal) -> Tensor:
    """Return the factors that turn scores into targets, or into the logits of least log-loss.

    The labels are smoothed by half a row, so the factor is finite when no row is wrong.
    """
    if goal.units is not None:
        return goal.units
    n_classes, n_rows = scores.shape
    smoothing = 0.5 / (n_rows + 1)
    labels = goal.values * (1 - smoothing) + smoothing / n_classes
    factors = torch.logspace(-1.5, 1.5, 46, dtype=scores.dtype, device=scores.device)
    losses = [-(labels * (factor * scores).log_softmax(0)).sum() for factor in factors]
    return factors[torch.stack(losses).argmin()].expand(n_classes)
