"""The error curve e(d) of a representation: Montavon's Algorithm 1, after the eigenvectors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._utils import memory
from .._utils.arrays import to_numpy, to_tensor
from .._utils.products import inner
from .linear_models import LinearModel, Problems
from .tasks import Regression
from .validation import Validation

_STEPS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70)
_GRID = sorted({step * 10**power for step in _STEPS[5:] for power in range(6)} | set(_STEPS))
# Below this many class scores for a basis, a step of a fit is mostly overhead.
_MANY_SCORES = 2**16


def log_grid(top: int) -> list[int]:
    """Return 1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, ... up to and including `top`."""
    return [d for d in _GRID if d < top] + [top]


class CurvePoint(NamedTuple):
    """The errors at one d, for the basis with the lowest cross-validated error."""

    errors: np.ndarray
    """Each row's mean held-out error. `losses` are its losses."""
    losses: np.ndarray
    train_error: float
    basis: int
    weights: np.ndarray
    """Shape (components, outputs): the model on all rows, for whitened components."""
    intercept: np.ndarray


@torch.inference_mode()  # The fits are many small operations, which this makes cheaper.
def error_curve(
    bases: Sequence[Tensor], dims: Sequence[int], model: LinearModel, validation: Validation
) -> list[CurvePoint]:
    """Return e(d) at each d. A basis has unit columns in order; there is one for each width."""
    n, k = bases[0].shape
    features = bases[0].new_ones(
        (len(bases), model.intercept + k, n), dtype=model.dtype_for(bases[0])
    )
    for rows, basis in zip(features, bases, strict=True):
        torch.mul(basis.T.to(rows.dtype), n**0.5, out=rows[model.intercept :])
    # Past the numerical rank the columns are zero, and the curve is flat.
    rank = max(1, *(int(basis.any(dim=0).sum()) for basis in bases))
    sizes = [model.intercept + min(d, rank) for d in dims]
    curves = [
        _CrossValidation(features, values, model, validation).points(sorted(set(sizes)))
        for values in validation.task.fitting_values()
    ]
    mean = validation.observations.mean
    return [min((c[size] for c in curves), key=lambda p: float(mean(p.losses))) for size in sizes]


class _CrossValidation:
    """Fits the leading features of every basis on every fold, a batch of those at a time."""

    def __init__(
        self, features: Tensor, values: np.ndarray, model: LinearModel, validation: Validation
    ) -> None:
        self.features, self.model, self.validation = features, model, validation
        self.offset, self.limits, device = np.zeros(1), None, features.device
        if isinstance(validation.task, Regression):
            self.offset = values.mean(axis=0) * model.intercept
            # A component of one outlying row is all but zero without it, and extrapolates wildly.
            low, high = values.min(axis=0), values.max(axis=0)
            self.limits = to_tensor(np.stack([2 * low - high, 2 * high - low]), device)
            values = values - self.offset
        self.targets = to_tensor(values, device)
        self.weights = to_tensor(validation.task.weights, device).to(features.dtype)

    def points(self, sizes: Sequence[int]) -> dict[int, CurvePoint]:
        judged, starts = self._held_out(sizes)
        best_bases = self.validation.observations.mean(judged[:, 0]).argmin(axis=1).tolist()
        model, every_row = self.model, torch.arange(len(self.targets), device=self.targets.device)
        points = {}
        for size, best, held_out, start in zip(sizes, best_bases, judged, starts, strict=True):
            whole = Problems(
                self.features[best, None, :size], self.targets[None], self.weights[None]
            )
            fitted = model.fit(whole, start[best, None])
            errors = to_numpy(self._judge(fitted.scores(whole.features), every_row[None], False))
            coefficients, offsets = (to_numpy(part[0]) for part in fitted)
            # Where every basis has a rare class all wrong, only the loss can tell what one knows.
            least = (
                self.validation.observations.mean(held_out[1]).argmin()
                if self.limits is None
                else best
            )
            points[size] = CurvePoint(
                held_out[0, best].copy(),
                held_out[1, least].copy(),
                float(np.average(errors[0, 0], weights=self.validation.task.weights)),
                best,
                coefficients[:, model.intercept :].T,
                coefficients[:, 0] * model.intercept + offsets[:, 0] + self.offset,
            )
        return points

    def _judge(self, scores: Tensor, rows: Tensor, held_out: bool) -> Tensor:
        outputs = scores.mT
        if self.limits is not None:
            outputs = outputs + to_tensor(self.offset, scores.device)
            outputs = outputs.clamp_(*self.limits) if held_out else outputs
        return self.validation.task.judge(outputs, rows)

    def _held_out(self, sizes: Sequence[int]) -> tuple[np.ndarray, list[Tensor]]:
        """Return errors and losses of shape (sizes, 2, bases, rows), and the folds' mean models."""
        features, model = self.features, self.model
        n_bases, _, n = features.shape
        folds = [
            [to_tensor(side, features.device) for side in f] for f in self.validation.folds or ()
        ]
        sums = features.new_zeros((len(sizes), 2, n_bases * n), dtype=torch.float64)
        starts = [features.new_zeros((n_bases, model.n_outputs, size)) for size in sizes]
        solved: dict[int, Tensor] = {}
        for some_bases, some_folds in self._batches(len(folds)):
            chosen = folds[some_folds] * (some_bases.stop - some_bases.start)
            bases = torch.arange(n_bases, device=features.device)[some_bases, None]
            bases = bases.expand(-1, len(folds[some_folds])).flatten()
            train, _, _ = self._gather(bases, [fold[0] for fold in chosen])
            test, rows, real = self._gather(bases, [fold[1] for fold in chosen])
            slots, start = (bases[:, None] * n + rows).flatten(), None
            overlap = None
            if some_bases.start and self._one_basis_at_a_time(len(folds)):
                overlap = inner(features[some_bases.start - 1], features[some_bases.start]) / n
            for size, summed, mean in zip(sizes, sums, starts, strict=True):
                if overlap is not None:  # The last width's models, projected on this one's basis.
                    start = solved[size] @ overlap[:size, :size]
                fitted = model.fit(train.leading(size), start)
                judged = self._judge(fitted.scores(test.features[:, :size]), rows, True)
                summed.index_add_(1, slots, (judged.double() * real).flatten(1))
                start = solved[size] = fitted.coefficients
                mean.index_add_(0, bases, start, alpha=1 / len(folds))
        times = to_tensor(self.validation.times_tested, features.device)
        return to_numpy(sums.view(len(sizes), 2, n_bases, n).div_(times)), starts

    def _one_basis_at_a_time(self, n_folds: int) -> bool:
        """Tell whether starting from another width's fits saves more than batching with them."""
        n_scores = n_folds * len(self.targets) * self.model.n_outputs
        return self.features.is_cpu and n_scores >= _MANY_SCORES

    def _batches(self, n_folds: int) -> Iterator[tuple[slice, slice]]:
        """Yield the bases and folds to fit together. Some folds go through all bases in turn."""
        n_bases, n_features, n = self.features.shape
        n_numbers = max(n, n_features**2) * (n_features + self.model.n_outputs)
        n_problems = memory.block_rows(self.features.itemsize * n_numbers // 2)
        together = 1 if self._one_basis_at_a_time(n_folds) else max(1, n_problems // n_folds)
        for folds in memory.blocks(n_folds, n_problems):
            for bases in memory.blocks(n_bases, together):
                yield bases, folds

    def _gather(self, bases: Tensor, subsets: list[Tensor]) -> tuple[Problems, Tensor, Tensor]:
        """Batch subsets of the rows. Also return the padded row numbers, and which are real."""
        rows = pad_sequence(subsets, batch_first=True, padding_value=-1)
        real, rows = rows >= 0, rows.clamp(min=0)
        chosen = self.features[bases].gather(
            2, rows[:, None].expand(-1, self.features.shape[1], -1)
        )
        return Problems(chosen, self.targets[rows], self.weights[rows] * real), rows, real
