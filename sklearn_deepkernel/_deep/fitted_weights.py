"""Hidden units whose weights are solved for from the targets, a few at a time.

A unit that is curved along w lowers the error most where |Σ_i r_i (w·z_i)²| is large, with r the
residuals of a linear readout of the units so far. So each round takes leading eigenvectors of
Σ_i r_i z_i z_iᵀ. Such a w is Σ_i α_i z_i with α_i ∝ r_i (w·z_i): a combination of landmarks, as in
Mitrovic et al., whose coefficients are solved for instead of drawn.
"""

from collections.abc import Callable, Iterable
from functools import reduce

import torch
from torch import Generator, Tensor

from .._utils.memory import blocks, empty
from .._utils.products import inner
from .draws import gaussian, uniform
from .goals import Goal
from .ridge import Ridge, extend_moments, narrowed, reciprocal, without_outliers

_PRINCIPAL_AXES = 80
_PREDICTIVE_AXES = 16
_ROWS_FOR_AXES = 16_000
_STEPS = 3
# Large weights on minor axes would multiply every change of the layer below, level upon level,
# and the first steps of training would undo the start.
_MIN_PASSING_PENALTY = 1.0


def fitted_weights(
    rows: Tensor,
    goal: Goal,
    n_units: int,
    activation: Callable[[Tensor], Tensor],
    generator: Generator,
    *,
    center: bool = True,
    thresholds: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the weights and biases of units whose pre-activations have unit variance.

    `activation` maps pre-activations of shape (n, units) to features. Without `thresholds` the
    biases only centre the pre-activations, and without `center` they are zero.
    """
    # A few columns are likely a table in mixed units. Among many, variance marks what matters.
    equalize = rows.shape[1] <= _PRINCIPAL_AXES
    rows, basis = narrowed(rows, goal, center=center)
    rows, goal = without_outliers(rows, goal)
    mean, linear, axes = _axes(rows, goal, center, equalize)
    held_out, validation = rows[goal.held_out] - mean, goal.of(goal.held_out)
    rows, goal = rows[goal.fitted], goal.of(goal.fitted)
    readout = _GrowingReadout(goal, n_features=activation(rows.new_zeros(1, n_units)).shape[1])

    # The first units pass on what is linearly predictable, so that depth loses none of it.
    weight = _passing_units(linear, goal, n_units, generator)
    pre_activations = inner(rows, weight, -weight @ mean)
    scale = _unit_variance(pre_activations)
    weights, offsets = [weight * scale[:, None]], [torch.zeros_like(scale)]

    # A constant coordinate lets an eigenvector carry its unit's threshold.
    axes = torch.cat([axes, torch.zeros_like(mean)[None]])
    Z = inner(rows, axes, -axes @ mean)
    Z[:, -1] = center and thresholds
    # With few rows for each unit, smaller rounds catch the point where overfitting starts.
    per_round = max(n_units // (6 if len(rows) > 8 * n_units else 10), 4)
    losses: list[Tensor] = []
    overfitted = False
    while (missing := n_units - sum(map(len, weights))) > 0:
        if overfitted:  # Directions from noise know nothing of the targets.
            residuals = gaussian(*goal.values.shape, like=Z, generator=generator)
        else:
            residuals = readout.add(activation(pre_activations.mul_(scale)))
            features = (
                activation(inner(held_out, *part)) for part in zip(weights, offsets, strict=True)
            )
            losses.append(validation.residuals(readout.scores(features)).square().sum(0))
            if (best := _best_if_past(losses)) is not None:
                overfitted = True
                del weights[best + 1 :], offsets[best + 1 :]
                continue
        weight = _next_units(Z, residuals, min(missing, per_round), generator)
        pre_activations = inner(Z, weight)
        scale = _unit_variance(pre_activations)
        weights.append(weight * scale[:, None] @ axes)
        offsets.append(weight[:, -1] * scale * Z[0, -1])

    weight = torch.cat(weights)
    return weight if basis is None else weight @ basis, torch.cat(offsets) - weight @ mean


def _best_if_past(losses: list[Tensor]) -> int | None:
    """Return the round with the least held-out loss, once the latest is clearly worse.

    Further units would only memorise these rows' targets, and mislead a model fitted on them.
    """
    best = int(torch.stack(losses).sum(1).argmin())
    excess = losses[-1] - losses[best]
    return best if excess.sum() > 1.5 * excess.std(correction=0) * len(excess) ** 0.5 else None


def _axes(rows: Tensor, goal: Goal, center: bool, equalize: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the ridge weights of each output, and the axes that units lie along."""
    some = slice(goal.n_held_out, goal.n_held_out + _ROWS_FOR_AXES)
    ridge = Ridge(rows[some], center=center, equalize=equalize)
    targets = goal.values[:, some]
    penalty = ridge.best_penalty(targets, rows[goal.held_out], goal.values[:, goal.held_out])
    penalty = penalty.clamp(min=_MIN_PASSING_PENALTY)
    coefficients = ridge.loadings(targets) / (ridge.variances + penalty)

    deviations = ridge.variances.sqrt()
    deviations *= deviations > 1e-3 * deviations[0]
    whitened = ridge.axes * reciprocal(deviations)[:, None]
    # Half whitening: full whitening lets the noisy minor axes take over the eigenvectors.
    head, tail = slice(_PRINCIPAL_AXES), slice(_PRINCIPAL_AXES, None)
    spreads = (deviations[head] * reciprocal(deviations[head].mean())).sqrt()
    axes = whitened[head] * spreads[:, None]
    if len(whitened) > _PRINCIPAL_AXES:  # Add what the other axes predict.
        missed = torch.linalg.svd(coefficients[:, tail] * deviations[tail], full_matrices=False)
        directions = missed.Vh[1e-3 * missed.S[0] < missed.S][:_PREDICTIVE_AXES]
        axes = torch.cat([axes, directions @ whitened[tail] / 2])
    linear = coefficients * reciprocal(coefficients.abs().amax(1, keepdim=True)) @ ridge.axes
    return ridge.mean, linear.to(rows.dtype), axes[axes.any(1)].to(rows.dtype)


def _passing_units(linear: Tensor, goal: Goal, n_units: int, generator: Generator) -> Tensor:
    if len(linear) > n_units:
        return gaussian(n_units, len(linear), like=linear, generator=generator) @ linear
    # A rectifier drops one side. Each class has the others to stand for it; a real target has not.
    return linear if goal.is_classes else torch.cat([linear, -linear])[:n_units]


def _next_units(Z: Tensor, residuals: Tensor, count: int, generator: Generator) -> Tensor:
    """Return the directions along which the residuals are most curved."""
    residuals = residuals * reciprocal(residuals.abs().amax())
    worst = residuals.square().sum(1).topk(min(len(residuals), count)).indices
    moments = torch.stack([_weighted_moments(Z, r) for r in residuals[worst]])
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
    in_doubt = residuals.nonzero()[:, 0]
    Z = Z.index_select(0, in_doubt)
    return (Z * residuals[in_doubt, None]).T @ Z


def _unit_variance(pre_activations: Tensor) -> Tensor:
    """Return the factors that give each unit a variance of one, or zero if it is constant."""
    some = pre_activations[:4096]
    deviations = (some - some.mean(0)).square_().mean(0).sqrt_()
    if len(some) < len(pre_activations):  # A unit may vary on rare rows only.
        deviations = deviations.maximum((pre_activations.amax(0) - pre_activations.amin(0)) / 64)
    return reciprocal(deviations) * (deviations > 1e-4 * some.abs().amax(0))


class _GrowingReadout:
    """A ridge readout to which features are added, warm-started from its last scores."""

    def __init__(self, goal: Goal, n_features: int) -> None:
        n_rows = goal.values.shape[1]
        self._goal = goal
        self._columns = empty((n_features, n_rows), goal.values.dtype, goal.values.device)
        self._moments = goal.values.new_empty(n_features, n_features, dtype=torch.float64)
        self._scores = torch.zeros_like(goal.values)
        self._size = 0
        # The same features by rows, in which layout scores are several times quicker.
        self._parts: list[tuple[slice, Tensor]] = []
        self._means: list[Tensor] = []
        self._penalty = min(max(600 / n_rows, 0.01), 0.1)

    def add(self, features: Tensor) -> Tensor:
        """Take in new features, refit, and return the residuals."""
        new = slice(self._size, self._size + features.shape[1])
        self._size = new.stop
        self._means.append(features.mean(0))
        self._parts.append((new, features.sub_(self._means[-1])))
        for block in blocks(len(features), 2048):
            self._columns[new, block] = features[block].T
        extend_moments(self._moments, self._columns, new)

        columns, moments = self._columns[: new.stop], self._moments[: new.stop, : new.stop].clone()
        moments.diagonal().add_(self._penalty * moments.diagonal().mean() + 1e-12)
        factor = torch.linalg.cholesky(moments)

        def fit(targets: Tensor) -> Tensor:
            center = targets.mean(1, keepdim=True)
            products = inner(columns, targets - center).double() / columns.shape[1]
            weight = torch.cholesky_solve(products, factor).T.to(center)
            self._weight, self._bias = weight, center
            return self._apply(part for _, part in self._parts)

        self._scores = fit(self._goal.approach(fit, self._scores, _STEPS))
        return self._goal.residuals(self._scores)

    def scores(self, features: Iterable[Tensor]) -> Tensor:
        """Return the scores of other rows, whose features come in the parts that were added."""
        return self._apply(part - mean for part, mean in zip(features, self._means, strict=True))

    def _apply(self, centred: Iterable[Tensor]) -> Tensor:
        pairs = zip(centred, self._parts, strict=True)
        terms = (inner(part, self._weight[:, where]) for part, (where, _) in pairs)
        return reduce(Tensor.add_, terms).add_(self._bias.T).T.contiguous()
