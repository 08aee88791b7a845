"""Classes and real targets: how each is fitted, and how its answers are judged.

A model's *outputs* are logits for classes, and predictions in y's units for real targets. Its
*error* is what users are shown. Its *loss* is what choices go by.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from .._utils.arrays import to_tensor
from .._utils.checks import check_choice
from .._utils.targets import Targets
from .calibration import Link, fit_softmax_link
from .linear_models import LeastSquares, LinearModel
from .softmax import Softmax

# A class that a fold lacks has no probability at all, which must not decide a mean.
_LARGEST_LOG_LOSS = 30.0
# A target is outlying this many central ranges (5% to 95%) beyond that range.
_OUTLYING = 3.0


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """The targets of some rows, and the rows' weights."""

    values: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, values=self.values[rows], weights=self.weights[rows])

    @property
    @abstractmethod
    def n_outputs(self) -> int: ...

    @property
    @abstractmethod
    def constant_output(self) -> np.ndarray:
        """The answer with the least error that ignores X."""

    @property
    def least_loss_output(self) -> np.ndarray:
        """Such an answer with the least loss."""
        return self.constant_output

    def balanced_label_matrix(self) -> Tensor:
        """Return a `label_matrix` in which no target and no row outweighs the rest."""
        return self.label_matrix()

    @abstractmethod
    def judge(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Return the errors and the losses, stacked, of outputs of shape (*rows.shape, outputs)."""

    @abstractmethod
    def label_matrix(self) -> Tensor:
        """Return the Y of the relevant dimension, in float64."""

    @abstractmethod
    def from_label_matrix(self, Y: Tensor) -> Tensor:
        """Return the values that rows like those of `label_matrix` stand for."""

    @abstractmethod
    def noise_level(self, denoised: np.ndarray) -> float:
        """Return the share of the targets that denoising changed."""

    @abstractmethod
    def linear_model(self, intercept: bool, C: float) -> LinearModel:
        """Return the model of the paper's curves."""

    @abstractmethod
    def fitting_values(self) -> list[np.ndarray]:
        """Return the versions of the values that a model may be fitted to."""

    @abstractmethod
    def ridge_targets(self) -> Tensor:
        """Return the columns that kernel ridge regression fits."""

    @abstractmethod
    def fit_link(self, scores: Tensor, rows: Tensor, *, thorough: bool) -> Link:
        """Return the map from the ridge's held-out scores of these rows to the best outputs."""

    @abstractmethod
    def for_users(self, values: np.ndarray) -> np.ndarray:
        """Put values like these back in the user's terms."""


@dataclass(frozen=True, eq=False)
class Classification(Task):
    """Class indices. The error is 0 or 1, and the loss is the log loss."""

    classes: np.ndarray
    name = "classification"

    @property
    def n_outputs(self) -> int:
        return len(self.classes)

    @cached_property
    def shares(self) -> np.ndarray:
        return np.bincount(self.values, self.weights, self.n_outputs) / self.weights.sum()

    @property
    def constant_output(self) -> np.ndarray:
        return np.log(self.shares.clip(1e-12))

    def judge(self, outputs: Tensor, rows: Tensor) -> Tensor:
        labels = to_tensor(self.values, outputs.device)[rows]
        top, answers = outputs.max(dim=-1, keepdim=True)
        odds = (outputs - top).clamp_(min=-_LARGEST_LOG_LOSS)
        own = odds.gather(-1, labels[..., None])[..., 0]
        return torch.stack([(answers[..., 0] != labels).to(own), odds.exp_().sum(-1).log_() - own])

    def label_matrix(self) -> Tensor:
        Y = self.ridge_targets().double()
        return Y.diff(dim=1) if self.n_outputs == 2 else Y

    def from_label_matrix(self, Y: Tensor) -> Tensor:
        return (Y[:, 0] > 0).long() if self.n_outputs == 2 else Y.argmax(dim=1)

    def noise_level(self, denoised: np.ndarray) -> float:
        return float(np.mean(denoised != self.values))

    def linear_model(self, intercept: bool, C: float) -> LinearModel:
        return Softmax(self.n_outputs, intercept, C)

    def fitting_values(self) -> list[np.ndarray]:
        return [self.values]

    def ridge_targets(self) -> Tensor:
        return to_tensor(self.values[:, None] == np.arange(self.n_outputs))

    def fit_link(self, scores: Tensor, rows: Tensor, *, thorough: bool) -> Link:
        labels, weights = (to_tensor(a, rows.device)[rows] for a in (self.values, self.weights))
        shares = to_tensor(np.exp(self.constant_output)).to(scores)
        return fit_softmax_link(scores, labels, weights.to(scores), shares, thorough=thorough)

    def for_users(self, values: np.ndarray) -> np.ndarray:
        return self.classes[values]

    def class_weights(self) -> dict[Any, float]:
        """Return the weight of each class, under the user's label for it."""
        present, first = np.unique(self.values, return_index=True)
        return dict(zip(self.classes[present].tolist(), self.weights[first].tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Regression(Task):
    """Real targets of shape (rows, outputs). The error is |ŷ - y|².

    So is the loss, but for two things. Targets count equally in it, whatever their units. And for
    a target with outliers it is Huber's, or those few rows would decide every choice.
    """

    name = "regression"

    @property
    def n_outputs(self) -> int:
        return self.values.shape[1]

    @property
    def constant_output(self) -> np.ndarray:
        return np.average(self.values, axis=0, weights=self.weights)

    @property
    def least_loss_output(self) -> np.ndarray:
        return np.average(self._winsorized[0], axis=0, weights=self.weights)

    def balanced_label_matrix(self) -> Tensor:
        return to_tensor(self._winsorized[0] / self._units)

    @cached_property
    def _winsorized(self) -> tuple[np.ndarray, np.ndarray]:
        """The values with their outliers pulled in, and each target's limit for Huber's loss."""
        low, high = np.transpose([_central_range(target) for target in self.values.T])
        spread = high - low
        beyond = np.maximum(self.values - high, low - self.values).max(axis=0)
        limits = np.where((beyond > _OUTLYING * spread) & (spread > 0), spread, np.inf)
        return self.values.clip(low - limits, high + limits), limits

    @property
    def has_outliers(self) -> bool:
        return bool(np.isfinite(self._winsorized[1]).any())

    @cached_property
    def _units(self) -> np.ndarray:
        deviations = self._winsorized[0].std(axis=0)
        return np.where(deviations > 0, deviations, deviations.max() or 1)

    def _losses(self, residuals: Tensor) -> Tensor:
        limits, units = (to_tensor(a, residuals.device) for a in (self._winsorized[1], self._units))
        within = residuals.abs().minimum(limits)
        return within * (2 * residuals.abs() - within) * (units.square().mean() / units.square())

    def judge(self, outputs: Tensor, rows: Tensor) -> Tensor:
        residuals = outputs - to_tensor(self.values, outputs.device)[rows]
        return torch.stack([residuals.square().sum(dim=-1), self._losses(residuals).sum(dim=-1)])

    def label_matrix(self) -> Tensor:
        return to_tensor(self.values)

    def from_label_matrix(self, Y: Tensor) -> Tensor:
        return Y

    def noise_level(self, denoised: np.ndarray) -> float:
        return float(np.square(denoised - self.values).mean() / self.values.var(axis=0).mean())

    def linear_model(self, intercept: bool, C: float) -> LinearModel:
        return LeastSquares(self.n_outputs, intercept)

    def fitting_values(self) -> list[np.ndarray]:
        # Only held-out rows can tell rare values that X explains from mistakes.
        return [self.values, self._winsorized[0]] if self.has_outliers else [self.values]

    def ridge_targets(self) -> Tensor:
        center = self._winsorized[0].mean(axis=0)
        return to_tensor(np.hstack([(Y - center) / self._units for Y in self.fitting_values()]))

    def fit_link(self, scores: Tensor, rows: Tensor, *, thorough: bool) -> Link:
        center, device, count = self._winsorized[0].mean(axis=0), scores.device, self.n_outputs
        versions = scores.double().unflatten(1, (-1, count))
        outputs = versions * to_tensor(self._units, device) + to_tensor(center, device)
        losses = self._losses(outputs - to_tensor(self.values, device)[rows, None]).sum(dim=0)
        columns = losses.argmin(dim=0).numpy(force=True) * count + np.arange(count)
        return Link(columns, self._units, center)

    def for_users(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self.n_outputs == 1 else values

    def standardized_distances(self, outputs: np.ndarray) -> np.ndarray:
        """Return each row's distance from its output, in the targets' standard deviations."""
        return np.sqrt(np.square((outputs - self.values) / self._units).mean(axis=1))


def _central_range(values: np.ndarray) -> tuple[float, float]:
    """Return the 5% and 95% points; of the distinct values, if nearly all are one, such as zero."""
    low, high = np.quantile(values, [0.05, 0.95])
    if low < high:
        return low, high
    distinct = np.unique(values)
    cut = math.ceil(len(distinct) / 20)
    return distinct[cut:-cut].min(initial=low), distinct[cut:-cut].max(initial=high)


def make_task(targets: Targets, class_weight: Any) -> Classification | Regression:
    """Check the class weights, and join them with the targets."""
    _, values, classes = targets
    if not isinstance(class_weight, Mapping):
        check_choice("class_weight, unless it is a dict,", class_weight, ("balanced", None))
    if classes is None:
        if class_weight is not None:
            raise ValueError("class_weight needs classes, but the task is regression. See `task`.")
        return Regression(values, np.ones(len(values)))
    if class_weight is None:
        return Classification(values, np.ones(len(values)), classes)
    present, indices = np.unique(values, return_inverse=True)
    weights = compute_class_weight(class_weight, classes=classes[present], y=classes[values])
    if not (np.isfinite(weights).all() and (weights > 0).all()):
        raise ValueError(f"class_weight must hold positive finite numbers; got {class_weight!r}.")
    return Classification(values, weights[indices], classes)
