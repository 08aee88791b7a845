"""What is held out from a model, and what its answers there are worth."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import to_numpy, to_tensor
from .calibration import Link
from .folds import Fold, as_partition, deal, renumber, restrict
from .significance import Observations
from .tasks import Classification, Regression


class Judgement(NamedTuple):
    """How a model does on held-out rows. A row that was never held out has NaN."""

    loss: float
    errors: np.ndarray
    losses: np.ndarray
    link: Link | None = None


@dataclass(frozen=True, eq=False)
class Validation:
    """A task, and the rows that are held out from it in turn."""

    task: Classification | Regression
    clusters: np.ndarray
    """Rows that belong together, such as a group's or copies, numbered from 0 without gaps."""
    folds: list[Fold] | None = None
    """Without folds, each cluster is held out in turn."""

    @cached_property
    def parts(self) -> np.ndarray | None:
        """Each row's part, if parts are held out in turn from all the rest. That needs no refit."""
        return self.clusters if self.folds is None else as_partition(self.folds, len(self.clusters))

    @cached_property
    def parts_by_size(self) -> list[np.ndarray]:
        """For each size of part, a matrix with the rows of one such part in each line."""
        assert self.parts is not None
        sizes = np.bincount(self.parts)[self.parts]
        order = np.lexsort((self.parts, sizes))
        return [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]

    @cached_property
    def tested(self) -> np.ndarray:
        """The row that each held-out answer is for."""
        if self.parts is not None or self.folds is None:
            return np.arange(len(self.clusters))
        return np.concatenate([test for _, test in self.folds])

    @cached_property
    def times_tested(self) -> np.ndarray:
        return np.bincount(self.tested, minlength=len(self.clusters))

    @cached_property
    def observations(self) -> Observations:
        return Observations(self.task.weights * self.times_tested, self.clusters)

    @property
    def strata(self) -> np.ndarray | None:
        return self.task.values if isinstance(self.task, Classification) else None

    @cached_property
    def baseline(self) -> Judgement:
        """How the constant answers with the least error and loss do on the tested rows."""
        tested = replace(self.task, weights=self.observations.weights)
        by_error, by_loss = (
            self.judge(to_tensor(constant).expand(len(self.tested), -1))
            for constant in (tested.constant_output, tested.least_loss_output)
        )
        return by_loss._replace(errors=by_error.errors)

    def clusters_of_own_class(self) -> np.ndarray:
        """Return, for each row, how many clusters have its class. Real targets are one class."""
        n = len(self.clusters)
        classes = np.zeros(n, dtype=int) if self.strata is None else self.strata
        return np.bincount(np.unique(classes * n + self.clusters) // n)[classes]

    @property
    def targets_belong_to_clusters(self) -> bool:
        """Whether some rows share a cluster, and those that do always share their target."""
        _, first = np.unique(self.clusters, return_index=True)
        values = self.task.values
        return len(first) < len(values) and np.array_equal(values[first][self.clusters], values)

    def judge_scores(self, scores: Tensor, *, thorough: bool = False) -> Judgement:
        """Judge a ridge model's held-out scores, through the link that suits them best."""
        link = self.task.fit_link(scores, to_tensor(self.tested, scores.device), thorough=thorough)
        return self.judge(link(scores))._replace(link=link)

    def judge(self, outputs: Tensor) -> Judgement:
        """Judge held-out outputs, in the order of `tested`."""
        both = self.task.judge(outputs, to_tensor(self.tested, outputs.device))
        errors, losses = self.by_row(both.T).T
        return Judgement(float(self.observations.mean(losses)), errors, losses)

    def by_row(self, answers: Tensor) -> np.ndarray:
        """Return each row's mean of some values of its held-out answers."""
        sums = torch.zeros((len(self.clusters), answers.shape[1]), dtype=torch.float64)
        sums.index_add_(0, to_tensor(self.tested), answers.cpu().double())
        return to_numpy(sums / to_tensor(self.times_tested)[:, None])

    def error_and_standard_error(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of the rows' errors, along the last axis, and its standard error."""
        observations = self.observations
        # To see no wrong class is not to be sure: it is about as telling as to see one.
        floor = isinstance(self.task, Classification) / (observations.n_clusters + 1)
        standard_errors = observations.standard_error(errors)
        return observations.mean(errors), np.where(
            standard_errors > 1e-12 * floor, standard_errors, floor
        )

    def take(self, rows: np.ndarray) -> "Validation":
        """Return the validation of some of the rows."""
        folds = None if self.folds is None else restrict(self.folds, rows) or None
        return Validation(self.task.take(rows), renumber(self.clusters[rows]), folds)

    def in_folds(self, n_folds: int, repeats: int, rng: np.random.Generator) -> "Validation":
        """Return it with so many folds of the clusters, unless it has folds of the user's."""
        if self.folds is not None:
            return self
        folds = [f for _ in range(repeats) for f in deal(n_folds, self.clusters, self.strata, rng)]
        return Validation(self.task, self.clusters, folds)
