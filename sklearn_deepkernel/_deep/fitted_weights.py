"""Hidden units whose weights are solved for from the targets, a few at a time.

A unit that is curved along w lowers the error most where |Σ_i r_i (w·z_i)²| is large, with r the
residuals of a linear readout of the units so far. So each round takes leading eigenvectors of
Σ_i r_i z_i z_iᵀ. Such a w is Σ_i α_i z_i with α_i ∝ r_i (w·z_i): a combination of landmarks, as in
Mitrovic et al., whose coefficients are solved for instead of drawn.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Generator, Tensor

from .._utils import memory
from .._utils.products import inner
from .draws import gaussian, uniform
from .linalg import principal_axes, reciprocal
from .objectives import Objective
from .preconditioning import precondition
from .ridge import Ridge, linear_scores

# Constants rather than shares of free memory, so that results are the same on every machine.
_MOST_ROWS = 100_000
_MOST_NUMBERS = 2**28
_FEWEST_ROWS = 1000
_MOST_DIMENSIONS = 1024
_PRINCIPAL_AXES = 80
_PREDICTIVE_AXES = 16
_ROWS_FOR_AXES = 16_000
_STEPS = 3
_CACHED_NUMBERS = 2**19
# Large weights on minor axes would multiply every change of the layer below, level upon level,
# and the first steps of training would undo the start.
_LINEAR_PENALTIES = (1, 4, 16, 64)


def sample_size(max_samples: int | str, numbers_per_row: int) -> int:
    """Return the most rows to fit to, where each takes so many numbers of memory."""
    if isinstance(max_samples, str):
        return min(_MOST_ROWS, max(_MOST_NUMBERS // numbers_per_row, _FEWEST_ROWS))
    return max(int(max_samples), 2)


def require_fitting_memory(
    n_rows: int, width: int, n_features: int, n_outputs: int, itemsize: int, device: torch.device
) -> None:
    """Refuse to fit features whose columns and float64 moments would not fit."""
    columns = n_rows * (3 * width + 3 * n_features + 8 * n_outputs) + 2 * width * n_features
    memory.require(
        columns * itemsize + 3 * 8 * n_features**2,
        f"Fitting {n_features:,} features to {n_rows:,} rows of width {width:,}",
        "Lower max_samples or the number of features, or use method='sampled'.",
        device,
    )


def fitted_weights(
    rows: Tensor,
    objective: Objective,
    n_units: int,
    activation: Callable[[Tensor], Tensor],
    generator: Generator,
    *,
    rescale: bool,
    center: bool = True,
    thresholds: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the weights and biases of units whose pre-activations have unit variance.

    `activation` maps pre-activations of shape (n, units) to features. Without `thresholds` the
    biases only centre the pre-activations, and without `center` they are zero.
    """
    rows, objective, to_columns = precondition(
        rows, objective, center=center, rescale=rescale, max_dimensions=_MOST_DIMENSIONS
    )
    mean, linear, axes = _axes(rows, objective, center, generator)
    held_out, validation = rows[objective.held_out] - mean, objective.subset(objective.held_out)
    rows, objective = rows[objective.fitted], objective.subset(objective.fitted)

    # A constant coordinate lets an eigenvector carry its unit's threshold.
    axes = torch.cat([axes, torch.zeros_like(mean)[None]])
    Z = inner(rows, axes, -axes @ mean)
    Z[:, -1] = center and thresholds

    # The first units pass on what is linearly predictable, so that depth loses none of it.
    weight = _linear_units(linear, objective, n_units, generator)
    pre_activations = inner(rows, weight, -weight @ mean)
    scale = _standardize(pre_activations)
    weights, offsets = [weight * scale[:, None]], [torch.zeros_like(scale)]

    def n_missing() -> int:
        return n_units - sum(map(len, weights))

    def add_units(residuals: Tensor, count: int) -> Tensor:
        """Add a round of units, and return their pre-activations."""
        directions = _most_curved_directions(
            Z, residuals, min(n_missing(), max(count, 4)), generator
        )
        pre_activations = inner(Z, directions)
        scale = _standardize(pre_activations)
        weights.append(directions * scale[:, None] @ axes)
        offsets.append(directions[:, -1] * scale * Z[0, -1])
        return pre_activations

    n_features = activation(rows.new_zeros(1, n_units)).shape[1]
    readout = Ridge(activation(pre_activations), max_width=n_features)
    penalty, scores = min(max(600 / len(rows), 0.01), 0.1), None
    # With few rows for each unit, smaller rounds catch the point where overfitting starts.
    n_rounds = 6 if len(rows) > 8 * n_units else max(10, 30 // len(objective.values))
    held_out_features, losses = [], []
    while n_missing():
        *model, scores = readout.solve(objective, penalty, _STEPS, scores)
        held_out_features.append(activation(inner(held_out, weights[-1], offsets[-1])))
        losses.append(
            validation.residuals(linear_scores(held_out_features, *model)).square().sum(0)
        )
        if (best := _early_stopping_round(losses)) is not None:
            del weights[best + 1 :], offsets[best + 1 :]
            break
        pre_activations = add_units(objective.residuals(scores), n_units // n_rounds)
        if n_missing():
            readout.add(activation(pre_activations))
    while n_missing():  # After an early stop, units come from noise, which knows no targets.
        add_units(gaussian(*objective.values.shape, like=Z, generator=generator), n_units // 10)

    weight = torch.cat(weights)
    return to_columns(weight), torch.cat(offsets) - weight @ mean


def _early_stopping_round(losses: list[Tensor]) -> int | None:
    """Return the round with the least held-out loss, once the latest is clearly worse.

    Further units would only memorise these rows' targets, and mislead a model fitted on them.
    """
    best = int(torch.stack(losses).sum(1).argmin())
    excess = losses[-1] - losses[best]
    return best if excess.sum() > 1.5 * excess.std(correction=0) * len(excess) ** 0.5 else None


def _linear_model(ridge: Ridge, rows: Tensor, objective: Objective, fitted: slice) -> Tensor:
    """Return each output's ridge weights, under the first penalty that the next does not beat."""
    least_squares = objective.subset(fitted)._replace(scales=rows.new_ones(1))
    held_out, targets = rows[objective.held_out], objective.values[:, objective.held_out]
    best, least_error = torch.empty(0), math.inf
    for penalty in _LINEAR_PENALTIES:
        weight, bias, _ = ridge.solve(least_squares, penalty, 1)
        if (error := float(torch.dist(inner(held_out, weight, bias).T, targets))) > least_error:
            break
        best, least_error = weight, error
    return best * reciprocal(best.abs().amax(1, keepdim=True))


def _axes(
    rows: Tensor, objective: Objective, center: bool, generator: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the ridge weights of each output, and the axes that units lie along."""
    some = slice(objective.n_held_out, objective.n_held_out + _ROWS_FOR_AXES)
    ridge = Ridge(rows[some], center=center)
    linear = _linear_model(ridge, rows, objective, some)
    covariance = ridge.covariance()
    variances, principal = principal_axes(
        partial(inner, B=covariance), _PRINCIPAL_AXES, covariance[0], generator
    )
    deviations = variances.sqrt() * (variances > 1e-6 * variances[0])
    # Half whitening: full whitening lets the noisy minor axes take over the eigenvectors.
    axes = principal * reciprocal(deviations * deviations.mean()).sqrt()[:, None]
    if len(covariance) > _PRINCIPAL_AXES:  # Add what the other axes predict, whitened.
        missed = linear.double() - linear.double() @ principal.T @ principal
        multiply = partial(inner, B=missed @ covariance @ missed.T)
        spreads, mixtures = principal_axes(multiply, _PREDICTIVE_AXES, missed[:, 0], generator)
        factors = reciprocal(2 * spreads.sqrt()) * (spreads > 1e-6 * spreads[0].clamp(min=1))
        axes = torch.cat([axes, factors[:, None] * mixtures @ missed])
    return ridge.mean, linear * ridge.scale.to(rows), (axes[axes.any(1)] * ridge.scale).to(rows)


def _linear_units(
    linear: Tensor, objective: Objective, n_units: int, generator: Generator
) -> Tensor:
    """Return weights along the linear model's, or mixtures of those if units are too few."""
    if len(linear) > n_units:
        return gaussian(n_units, len(linear), like=linear, generator=generator) @ linear
    # A rectifier drops one side. Each class has the others to stand for it; a real target has not.
    return linear if objective.is_classes else torch.cat([linear, -linear])[:n_units]


def _most_curved_directions(
    Z: Tensor, residuals: Tensor, count: int, generator: Generator
) -> Tensor:
    """Return the directions along which the residuals are most curved."""
    residuals = residuals * reciprocal(residuals.abs().amax())
    worst = residuals.square().sum(1).topk(min(len(residuals), count)).indices
    moments = _weighted_moments(Z, residuals[worst])
    values, vectors = torch.linalg.eigh(moments.double())
    strengths, vectors = values.abs().flatten(), vectors.mT.flatten(0, 1)
    # An eigenvector's sign is arbitrary; a random one does not depend on the LAPACK in use.
    vectors *= (vectors @ gaussian(Z.shape[1], 1, like=vectors, generator=generator)).sign()
    leading = vectors[strengths.topk(min(count, len(strengths) // 4)).indices].to(Z.dtype)

    # With few outputs and columns the eigenvectors run out. The rest are random mixtures of
    # them, each with its threshold at a random row.
    strengths = strengths * reciprocal(strengths.amax()) + 1e-3
    mixing = gaussian(count - len(leading), len(vectors), like=vectors, generator=generator)
    mixed = (mixing * strengths @ vectors).to(Z.dtype)
    anchors = Z[(uniform(len(mixed), like=Z, generator=generator) * (len(Z) - 1)).round().long()]
    mixed[:, -1] = -(mixed * anchors)[:, :-1].sum(1)
    return torch.cat([leading, mixed])


def _weighted_moments(Z: Tensor, residuals: Tensor) -> Tensor:
    """Return Σ_i r_i z_i z_iᵀ for each output's residuals r."""
    n_outputs, width = len(residuals), Z.shape[1]
    moments = Z.new_zeros(n_outputs, width, width)
    if residuals.count_nonzero() < residuals.numel() / 4:  # Most rows are past their margin.
        for moment, r in zip(moments, residuals, strict=True):
            in_doubt = r.nonzero()[:, 0]
            rows = Z.index_select(0, in_doubt)
            moment += (rows * r[in_doubt, None]).T @ rows
    else:  # One product serves all outputs, on as many rows as stay in the cache.
        for block in memory.blocks(len(Z), max(_CACHED_NUMBERS // (n_outputs * width), 256)):
            columns = Z[block].T.contiguous()
            weighted = residuals[:, None, block] * columns
            moments += inner(weighted.flatten(0, 1), columns).view_as(moments)
    return moments


def _standardize(pre_activations: Tensor) -> Tensor:
    """Scale each unit in place to a variance of one, or zero if constant. Return the factors."""
    some = pre_activations[:4096]
    deviations = (some - some.mean(0)).square_().mean(0).sqrt_()
    if len(some) < len(pre_activations):  # A unit may vary on rare rows only.
        deviations = deviations.maximum((pre_activations.amax(0) - pre_activations.amin(0)) / 64)
    scale = reciprocal(deviations) * (deviations > 1e-4 * some.abs().amax(0))
    pre_activations *= scale
    return scale
