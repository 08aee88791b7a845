"""Filters for a layer that sees many patches or tokens of each row.

What counts is a unit's response once it is pooled. With r_i the residual of a linear readout of the
pooled responses, as it bears on one unit, the loss falls fastest along Σ_i r_i Σ_p f'(w·z_ip) z_ip.
So a filter stays a combination of patches, as in Mitrovic et al., and no other layer is involved.
"""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._utils.products import inner
from .draws import gaussian
from .linalg import principal_axes, reciprocal
from .objectives import Objective

_NOISE_FLOOR = 0.005
_BATCH_ROWS = 64
_PASSES = 3
_FEWEST_STEPS = 40
_FILTER_RATE = 0.035
_READOUT_RATE = 0.07


class Whitening(NamedTuple):
    """An affine map to uncorrelated coordinates, whose variances have a mean of one."""

    axes: Tensor
    mean: Tensor
    variances: Tensor


def fit_whitening(
    patches: Tensor, n_axes: int, power: float, generator: Generator, *, center: bool
) -> Whitening:
    """Return the leading principal axes, each divided by its deviation to the given power."""
    mean = patches.mean(0) * center
    unit = reciprocal((patches - mean).abs_().amax())
    rows = (patches - mean).mul_(unit)
    columns = rows.T.contiguous()

    def multiply(basis: Tensor) -> Tensor:
        return inner(columns, inner(rows, basis).T.contiguous()).T / len(rows)

    variances, axes = principal_axes(multiply, n_axes, mean, generator)
    factors = reciprocal(variances + _NOISE_FLOOR * rows.square().mean()) ** (power / 2)
    variances *= factors**2
    factors *= reciprocal(variances.mean()).sqrt()
    variances *= reciprocal(variances.mean())
    return Whitening(axes * (factors * unit)[:, None], mean, variances)


def principal_filters(
    variances: Tensor, n_units: int, activated: bool, generator: Generator
) -> Tensor:
    """Return pairs of units along the leading axes, then random ones. The last column is the bias.

    A rectifier drops one side, so a pair has both signs. Units that are not activated are random.
    """
    n_axes = len(variances)
    leading = torch.eye(n_axes, dtype=variances.dtype, device=variances.device)[variances > 0.01]
    leading = leading[: n_units // 2 * activated]
    leading = torch.cat([leading, -leading])
    rest = gaussian(n_units - len(leading), n_axes, like=variances, generator=generator)
    return _standardized(torch.nn.functional.pad(torch.cat([leading, rest]), (0, 1)), variances)


def pooled_filters(
    patches: Tensor, objective: Objective, filters: Tensor, variances: Tensor, *, thresholds: bool
) -> Tensor:
    """Turn the filters towards pooled responses that predict the targets.

    `patches` are whitened, and have shape (rows, cells, patches in a cell, axes).
    """
    n_rows, n_cells, _, n_axes = patches.shape
    size = min(_BATCH_ROWS, n_rows)
    n_steps = max(_PASSES * n_rows // size, _FEWEST_STEPS)
    readout = filters.new_zeros(len(objective.values), n_cells * len(filters))
    intercept = objective.values.mean(1, keepdim=True)
    filter_step, readout_step = _Adam(), _Adam()
    for step in range(n_steps):
        start = step * size % (n_rows - size + 1)
        rows = slice(start, start + size)
        batch = patches[rows]
        flat = batch.view(-1, n_axes)
        active = inner(flat, filters[:, :-1], filters[:, -1]).relu_().view(*batch.shape[:3], -1)
        pooled = active.mean(2).flatten(1)
        pooled -= pooled.mean(0)
        scales = pooled.square().mean(0).add_(1e-3).rsqrt_()
        pooled *= scales
        residuals = objective.subset(rows).residuals(readout @ pooled.T + intercept)
        residuals -= residuals.mean(1, keepdim=True)

        backward = residuals.T @ readout
        backward -= pooled * (backward * pooled).mean(0)  # A larger response alone gains nothing.
        backward = (
            active.sign_().mul_(backward.mul_(scales).view(size, n_cells, 1, -1)).flatten(0, 2)
        )
        descent = torch.cat([backward.T @ flat, backward.sum(0)[:, None] * thresholds], 1)
        rate = min(1, 2 * (1 - step / n_steps))
        filters = _standardized(filters + rate * _FILTER_RATE * filter_step(descent), variances)
        readout += rate * _READOUT_RATE / readout.shape[1] ** 0.5 * readout_step(residuals @ pooled)
    return filters


class _Adam:
    """Adam's step, with one scale for each row so that a unit keeps its direction of descent."""

    def __init__(self) -> None:
        self._mean = self._square = torch.zeros(())

    def __call__(self, descent: Tensor) -> Tensor:
        if not self._square.any():
            self._mean, self._square = 0 * descent, descent.square()
        self._mean.lerp_(descent, 0.2)
        self._square.lerp_(descent.square(), 0.05)
        return self._mean / self._square.mean(1, keepdim=True).sqrt_().add_(1e-12)


def _standardized(filters: Tensor, variances: Tensor) -> Tensor:
    """Scale each filter so that its responses have a variance of one."""
    return filters * reciprocal((filters[:, :-1].square() @ variances).sqrt())[:, None]
