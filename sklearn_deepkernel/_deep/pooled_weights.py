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
from .objectives import Objective
from .ridge import principal_axes, reciprocal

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


def whitening(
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
    moments: list[list[Tensor]] = [[], []]
    for step in range(n_steps):
        start = step * size % (n_rows - size + 1)
        batch = patches[start : start + size]
        flat = batch.view(-1, n_axes)
        active = inner(flat, filters[:, :-1], filters[:, -1]).relu_().view(*batch.shape[:3], -1)
        pooled = active.mean(2).flatten(1)
        pooled -= pooled.mean(0)
        scales = pooled.square().mean(0).add_(1e-3).rsqrt_()
        pooled *= scales
        residuals = objective.of(slice(start, start + size)).residuals(
            readout @ pooled.T + intercept
        )
        residuals -= residuals.mean(1, keepdim=True)

        pulls = residuals.T @ readout
        pulls -= pooled * (pulls * pooled).mean(0)  # A larger response alone gains nothing.
        pulls = active.sign_().mul_(pulls.mul_(scales).view(size, n_cells, 1, -1)).flatten(0, 2)
        descent = torch.cat([pulls.T @ flat, pulls.sum(0)[:, None] * thresholds], 1)
        rate = min(1, 2 * (1 - step / n_steps))
        filters = _standardized(
            filters + rate * _FILTER_RATE * _adam(moments[0], descent), variances
        )
        readout += (
            rate * _READOUT_RATE / readout.shape[1] ** 0.5 * _adam(moments[1], residuals @ pooled)
        )
    return filters


def _adam(moments: list[Tensor], descent: Tensor) -> Tensor:
    """Update the running mean and mean square, and return their normalised step."""
    if not moments or not moments[1].any():
        moments[:] = 0 * descent, descent.square()
    mean, square = moments[0].lerp_(descent, 0.2), moments[1].lerp_(descent.square(), 0.05)
    return mean / square.mean(1, keepdim=True).sqrt_().add_(1e-12)


def _standardized(filters: Tensor, variances: Tensor) -> Tensor:
    return filters * reciprocal((filters[:, :-1].square() @ variances).sqrt())[:, None]
