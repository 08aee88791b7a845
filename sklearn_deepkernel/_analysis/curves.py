"""The error curve e(d) of a representation: Montavon's Algorithm 1, after the eigenvectors."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._utils import memory
from .linear_models import Probe, Problems

# Standard errors by which a gain must show. It is more than two since the best of many is taken.
_SIGNIFICANT = 2.5


class Trial(NamedTuple):
    """What every representation is tested on."""

    probe: Probe
    targets: Tensor
    weights: Tensor
    folds: Sequence[tuple[Tensor, Tensor]]
    groups: Tensor | None
    """Each row's group index. The rows of a group do not count as independent."""
    dims: Sequence[int]
    baseline_losses: Tensor
    """Each row's loss under the best constant answer."""


class CurvePoint(NamedTuple):
    """The errors at one d, for the basis with the lowest cross-validated error."""

    cv_error: float
    standard_error: float
    train_error: float
    beats_baseline: bool
    basis: int
    weights: Tensor
    """Shape (outputs, components): the model on all rows, for whitened components."""
    intercept: Tensor


def error_curve(bases: Sequence[Tensor], trial: Trial) -> list[CurvePoint]:
    """Return e(d) at each d. A basis has unit columns in order; there is one for each width."""
    probe, (n, k) = trial.probe, bases[0].shape
    features = bases[0].new_ones(
        (len(bases), probe.intercept + k, n), dtype=probe.dtype_for(bases[0])
    )
    for rows, basis in zip(features, bases, strict=True):
        torch.mul(basis.T.to(rows.dtype), n**0.5, out=rows[probe.intercept :])
    trial = trial._replace(weights=trial.weights.to(features.dtype))
    # Past the numerical rank the columns are zero, and the curve is flat.
    rank = max(1, *(int(basis.any(dim=0).sum()) for basis in bases))
    sizes = sorted({probe.intercept + min(d, rank) for d in trial.dims})

    losses, starts = _cross_validate(features, trial, sizes)
    tested = torch.cat([test for _, test in trial.folds]).bincount(minlength=n)
    errors, standard_errors = _pool(losses, tested, trial)
    gains, gain_errors = _pool(trial.baseline_losses * tested - losses, tested, trial)
    points = {}
    for i, size in enumerate(sizes):
        best = int(errors[i].argmin())
        whole = Problems(features[best, None, :size], trial.targets[None], trial.weights[None])
        model = probe.fit(whole, starts[i][best, None])
        train = probe.losses(model.scores(whole.features), whole.targets)[0].double()
        train_error = train @ trial.weights.double() / trial.weights.sum(dtype=torch.float64)
        points[size] = CurvePoint(
            float(errors[i, best]),
            float(standard_errors[i, best]),
            float(train_error),
            bool(gains[i, best] > _SIGNIFICANT * gain_errors[i, best] + 1e-9 * errors[i, best]),
            best,
            model.coefficients[0, :, probe.intercept :],
            model.coefficients[0, :, 0] * probe.intercept + model.offsets[0, :, 0],
        )
    return [points[probe.intercept + min(d, rank)] for d in trial.dims]


def _cross_validate(
    features: Tensor, trial: Trial, sizes: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """Return each row's summed held-out loss, by size and basis, and the folds' mean models."""
    (n_bases, n_features, n), probe = features.shape, trial.probe
    losses = features.new_zeros((len(sizes), n_bases * n))
    starts = [features.new_zeros((n_bases, probe.n_outputs, size)) for size in sizes]
    problem_bytes = features.itemsize * max(n, n_features**2) * (n_features + probe.n_outputs)
    jobs = list(itertools.product(range(n_bases), trial.folds))
    basis_of = torch.arange(len(jobs), device=features.device) // len(trial.folds)
    for batch in memory.blocks(len(jobs), memory.block_rows(problem_bytes // 2)):
        bases = basis_of[batch]
        train, _, _ = _gather(features, bases, [fold[0] for _, fold in jobs[batch]], trial)
        test, rows, real = _gather(features, bases, [fold[1] for _, fold in jobs[batch]], trial)
        slots, start = (bases[:, None] * n + rows).flatten(), None
        for size, summed, mean in zip(sizes, losses, starts, strict=True):
            model = probe.fit(train.leading(size), start)
            held_out = probe.losses(model.scores(test.features[:, :size]), test.targets)
            summed.index_add_(0, slots, (held_out * real).flatten())
            start = model.coefficients
            mean.index_add_(0, bases, start, alpha=1 / len(trial.folds))
    return losses.view(len(sizes), n_bases, n), starts


def _gather(
    features: Tensor, bases: Tensor, subsets: list[Tensor], trial: Trial
) -> tuple[Problems, Tensor, Tensor]:
    """Batch subsets of the rows. Also return the padded row numbers, and which are real."""
    rows = pad_sequence(subsets, batch_first=True, padding_value=-1)
    real, rows = rows >= 0, rows.clamp(min=0)
    chosen = features[bases].gather(2, rows[:, None].expand(-1, features.shape[1], -1))
    return Problems(chosen, trial.targets[rows], trial.weights[rows] * real), rows, real


def _pool(losses: Tensor, tested: Tensor, trial: Trial) -> tuple[Tensor, Tensor]:
    """Return the mean of summed held-out losses, and its standard error.

    A row, or a group, is one observation however often it was `tested`.
    """
    weights = trial.weights.double()
    losses, mass = losses * weights, tested * weights
    if trial.groups is not None:
        mass = mass.new_zeros(int(trial.groups.max()) + 1).index_add_(0, trial.groups, mass)
        losses = losses.new_zeros((*losses.shape[:2], len(mass))).index_add_(
            2, trial.groups, losses
        )
    means, count = losses.sum(dim=2) / mass.sum(), int((mass > 0).sum())
    deviations = torch.linalg.vector_norm(losses.addcmul_(means[..., None], mass, value=-1), dim=2)
    return means, deviations / mass.sum() * (count / max(count - 1, 1)) ** 0.5
