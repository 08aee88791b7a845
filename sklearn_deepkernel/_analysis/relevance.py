"""The relevant dimension of Braun, Buhmann and Müller (2008), as in Montavon's Appendix A."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.rows import as_dense, group_means
from .._kpca.feature_bases import orthonormalize
from .._utils import memory
from .._utils.arrays import to_numpy
from .._utils.products import inner
from .tasks import Task

# The 95% point of twice the log-likelihood ratio of a change point.
_CRITICAL_RATIO = -2 * math.log(1 - math.sqrt(0.95))
_LOCAL_STEPS = 40


class Relevance(NamedTuple):
    """Where the labels' signal ends among the leading components of one kernel."""

    dimension: int
    interval: tuple[int, int]
    reached: bool
    denoised: np.ndarray
    """The task's values, after the projection of Y on that many components."""
    shares: np.ndarray
    """Each component's z² over |Y|², up to the numerical rank."""
    noise_bed: float
    """The mean share of all the components past the dimension."""


class DimensionSearch:
    """Tries every d up to the number of orthonormal columns in U, or half the distinct rows.

    `copies` has how often each row occurs. `balanced` keeps outliers and units from deciding.
    """

    def __init__(
        self, task: Task, copies: Tensor, method: str, *, centred: bool, balanced: bool
    ) -> None:
        self._task, self._copies, self._method, self._centred = task, copies, method, centred
        self._n = max(round(float(copies.double().reciprocal().sum())), 2)
        Y = (task.balanced_label_matrix() if balanced else task.label_matrix()).to(copies.device)
        self._Y = Y - Y.mean(dim=0) * centred
        self._total = self._Y.square().sum().cpu()

    def criterion(self, U: Tensor) -> float:
        """Return the lowest criterion over d, which tells the best width."""
        return float(self._criteria(U)[2].min()) if U.shape[1] else math.inf

    def relevance(self, U: Tensor, *, is_whole: bool) -> Relevance:
        """Find the relevant dimension. `is_whole` says that the kernel has no more components."""
        task, n, rank = self._task, self._n, U.shape[1]
        labels = task.label_matrix().to(U.device)
        mean = labels.mean(dim=0) * self._centred
        if rank == 0:
            constant = to_numpy(task.from_label_matrix(mean.expand_as(labels)))
            return Relevance(0, (0, 0), True, constant, np.empty(0), 1 / n)
        z, likelihoods, criteria = self._criteria(U)
        d, last = int(criteria.argmin()) + 1, len(criteria)
        # The criterion is jagged, so a late minimum in a range that was cut may not be the last.
        reached = d <= last / 2 or (is_whole and last == rank) or d < last == n // 2
        denoised = _combination(U[:, :d], _coefficients(U[:, :d], labels - mean)) + mean
        n_values = n * _independent_outputs(self._Y.to(U.device) - _combination(U[:, :d], z[:d]))
        shares = z.square().sum(dim=1).cpu() / self._total
        return Relevance(
            d,
            likelihood_interval(likelihoods, d, n_values),
            reached,
            to_numpy(task.from_label_matrix(denoised)),
            to_numpy(shares),
            float((1 - shares[:d].sum()).clamp(min=0) / (n - d)),
        )

    def _criteria(self, U: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return z = UᵀY, and for each d the two-component model's criterion and the method's."""
        Y = self._Y.to(U.device)
        z = _coefficients(U, Y)
        head = z[: self._n // 2]
        likelihoods = two_component_model(head.square().sum(dim=1).cpu(), self._total, self._n)
        if self._method == "tcm":
            return z, likelihoods, likelihoods
        errors = leave_one_out_error(U[:, : len(head)], head, Y, self._centred, self._copies)
        return z, likelihoods, errors


class GroupDimensionSearch(DimensionSearch):
    """The same where each group has one target, and so is one observation: the mean of its rows.

    Row by row, a component that only tells one group from another would explain that group's noise.
    """

    def __init__(
        self, task: Task, groups: Tensor, method: str, *, centred: bool, balanced: bool
    ) -> None:
        _, first = np.unique(to_numpy(groups), return_index=True)
        once = groups.new_ones(len(first))
        super().__init__(task.take(first), once, method, centred=centred, balanced=balanced)
        self._groups = groups

    def criterion(self, U: Tensor) -> float:
        return super().criterion(self._of_groups(U))

    def relevance(self, U: Tensor, *, is_whole: bool) -> Relevance:
        found = super().relevance(self._of_groups(U), is_whole=is_whole)
        return found._replace(denoised=found.denoised[to_numpy(self._groups)])

    def _of_groups(self, U: Tensor) -> Tensor:
        means = as_dense(group_means(U[:, : self._n // 2], self._groups.to(U.device)))
        return orthonormalize(means - means.mean(dim=0) * self._centred, means.dtype)


def two_component_model(energies: Tensor, total: Tensor, n: int) -> Tensor:
    """Return (d/n) ln s₁ + ((n-d)/n) ln s₂ for each d, from the leading z² and their full sum."""
    d = torch.arange(1, len(energies) + 1).to(energies)
    # Below this floor a sum is rounding error, whose logarithm would decide the minimum.
    head, floor = energies.cumsum(dim=0), 1e-10 * total
    s1, s2 = head.clamp(min=floor) / d, (total - head).clamp(min=floor) / (n - d)
    return (d * s1.log() + (n - d) * s2.log()) / n


def leave_one_out_error(
    U: Tensor, z: Tensor, Y: Tensor, centred: bool, copies: Tensor | None = None
) -> Tensor:
    """Return the mean of |ŷ - y|² / (1 - h)² for each d. Copies are left out together."""
    errors, copies = Y.new_zeros(len(z)), Y.new_ones(len(Y)) if copies is None else copies.to(Y)
    for rows, block in _blocks(U):
        residuals = Y[rows].clone()
        # The mean that was taken from Y is one more fitted direction, with leverage 1 / n.
        slack = 1 - copies[rows] * (centred / len(Y))
        for error, u, coefficients in zip(errors, block.T, z, strict=True):
            residuals.addr_(u, coefficients, alpha=-1)
            slack.addcmul_(u * copies[rows], u, value=-1)
            # A row with a component to itself says nothing about its own left-out value.
            error += torch.where(slack > 1e-9, residuals.square().sum(1) / slack**2, math.inf).sum()
    return errors / len(Y)


def likelihood_interval(criteria: Tensor, d: int, n_values: float) -> tuple[int, int]:
    """Return the range of d that the two-component model cannot rule out at 95%, with this d.

    Its criterion, times the number of independent values in Y, is -2 ln(likelihood). Real signal
    fades rather than ends, and then that model is too sure. So a d also counts if the criterion
    rises to it by no more than two standard deviations of a random walk with its own steps.
    """
    lowest, rises = int(criteria.argmin()), criteria - criteria.min()
    plausible = n_values * rises <= _CRITICAL_RATIO
    steps = criteria[lowest : lowest + _LOCAL_STEPS].diff()
    if len(steps) > 2:
        distances = (torch.arange(len(criteria)) - lowest).abs()
        plausible |= rises <= 2 * steps.std() * distances.sqrt()
    dimensions = plausible.nonzero() + 1
    return min(int(dimensions.min()), d), max(int(dimensions.max()), d)


def _independent_outputs(residuals: Tensor) -> float:
    """Return how many independent outputs would scatter a component's z² as much as these."""
    columns = (residuals / residuals.abs().max().clamp(min=1e-300)).float().T.contiguous()
    covariance = inner(columns, columns).double()
    return float((covariance.trace() ** 2 / covariance.square().sum()).nan_to_num(1))


def _coefficients(U: Tensor, Y: Tensor) -> Tensor:
    return torch.stack([block.T @ Y[rows] for rows, block in _blocks(U)]).sum(dim=0)


def _combination(U: Tensor, z: Tensor) -> Tensor:
    return torch.cat([block @ z for _, block in _blocks(U)])


def _blocks(U: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for rows in memory.blocks(len(U), memory.cached_rows(8 * U.shape[1])):
        yield rows, U[rows].double()
