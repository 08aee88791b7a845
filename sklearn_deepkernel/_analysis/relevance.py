"""The relevant dimension of Braun, Buhmann and Müller (2008), as in Montavon's Appendix A."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._kpca.feature_bases import orthonormalize


class Relevance(NamedTuple):
    """Where the labels' signal ends among the leading components of one kernel."""

    criterion: float
    dimension: int
    reached: bool
    denoised: Tensor
    """The projection of Y on that many components."""
    shares: Tensor
    """Each component's z² over |Y|², up to the numerical rank."""
    noise_bed: float
    """The mean share of all the components past the dimension."""


def relevant_dimension(basis: Tensor, Y: Tensor, *, method: str, centred: bool) -> Relevance:
    """Try every d up to the basis's last non-zero column, or n / 2. Y is float64."""
    n, n_columns = basis.shape
    rank = int(basis.any(dim=0).sum())
    if rank == 0:
        return Relevance(math.inf, 0, True, torch.zeros_like(Y), Y.new_empty(0), 1 / n)
    U = orthonormalize(basis[:, :rank], basis.dtype)
    z = U.T @ Y
    energies, total = z.square().sum(dim=1), Y.square().sum()
    last = min(rank, n // 2)
    if method == "tcm":
        criteria = two_component_model(energies[:last].cpu(), total.cpu(), n)
    else:
        criteria = leave_one_out_error(U[:, :last], z[:last], Y, centred)
    d = int(criteria.argmin()) + 1
    # The criterion is jagged, so a minimum late in a range that was cut short may not be the last.
    reached = d <= last / 2 or last == n // 2 or rank < n_columns
    noise_bed = (1 - energies[:d].sum() / total).clamp(min=0) / (n - d)
    denoised = U[:, :d] @ z[:d]
    return Relevance(
        float(criteria[d - 1]), d, reached, denoised, energies / total, float(noise_bed)
    )


def two_component_model(energies: Tensor, total: Tensor, n: int) -> Tensor:
    """Return (d/n) ln s₁ + ((n-d)/n) ln s₂ for each d, from the leading z² and their full sum."""
    d = torch.arange(1, len(energies) + 1).to(energies)
    # Below this floor a sum is rounding error, whose logarithm would decide the minimum.
    head, floor = energies.cumsum(dim=0), 1e-10 * total
    s1, s2 = head.clamp(min=floor) / d, (total - head).clamp(min=floor) / (n - d)
    return (d * s1.log() + (n - d) * s2.log()) / n


def leave_one_out_error(U: Tensor, z: Tensor, Y: Tensor, centred: bool) -> Tensor:
    """Return the mean of |ŷ - y|² / (1 - h)² for each d."""
    # The mean that was taken from Y is one more fitted direction, with leverage 1 / n.
    slack = torch.full_like(Y[:, 0], 1 - centred / len(Y))
    residuals, errors = Y.clone(), []
    for u, coefficients in zip(U.T, z, strict=True):
        residuals.addr_(u, coefficients, alpha=-1)
        slack.addcmul_(u, u, value=-1)
        # A row with a component to itself says nothing about its own left-out value.
        losses = torch.where(slack > 1e-9, residuals.square().sum(dim=1) / slack**2, math.inf)
        errors.append(losses.mean())
    return torch.stack(errors)
