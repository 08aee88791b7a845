"""Stacks of random or fitted features."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._kernels.distances import distance_quantiles
from .._utils import memory
from .activations import Activation
from .draws import orthogonal_gaussian, uniform
from .fitted_weights import fitted_weights
from .goals import Goal
from .landmark_weights import draw_coefficients
from .ridge import affine

_CACHED_BYTES = 2**24


class Level(NamedTuple):
    """The affine map in front of one activation."""

    weight: Tensor
    bias: Tensor
    landmarks: Tensor | None = None
    """If given, `weight` is α and acts on the similarities to these, which are few."""

    def pre_activations(self, rows: Tensor) -> Tensor:
        if self.landmarks is not None:
            rows = affine(rows, self.landmarks)
        return affine(rows, self.weight, self.bias)


def default_sigma(rows: Tensor, depth: int) -> float:
    """Return the median distance, widened because further levels add curvature of their own."""
    return distance_quantiles(rows, [0.5])[0] * math.sqrt(depth)


def default_tempering(depth: int) -> float:
    """Return a t that keeps the spectrum's total power, (2 - t)^(depth - 1), below √e."""
    return 1 - 0.5 / max(depth - 1, 1)


def centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows less their mean, and the mean. Rows that differ by rounding give zeros."""
    deviations = rows - rows[0]
    deviations *= deviations.abs().amax() > 8 * torch.finfo(rows.dtype).eps * rows[0].abs().amax()
    shift = deviations.mean(0)
    return deviations.sub_(shift), rows[0] + shift


def usable_width(sigma: float, landmarks: Tensor) -> float:
    """Keep σ above the rounding error of the rows, below which weights would only overflow."""
    limits = torch.finfo(landmarks.dtype)
    return max(sigma, limits.eps * float(landmarks.abs().amax()), math.sqrt(limits.tiny))


def sampled_levels(
    landmarks: Tensor,
    activation: Activation,
    n_columns: int,
    depth: int,
    sigma: float,
    tempering: float,
    generator: Generator,
) -> list[Level]:
    """Draw a first level of Gaussian weights, and further levels of landmarks' combinations."""
    n_units, width = activation.n_units(n_columns), landmarks.shape[1]
    # A hidden first level is cheap to widen, and a whole orthogonal block distorts no direction.
    n_first = n_units if depth == 1 else min(max(n_units, width), 2 * n_units)
    weight = orthogonal_gaussian(n_first, width, landmarks, generator)
    weight *= 1 / usable_width(sigma, landmarks)
    levels = [Level(weight, -weight @ landmarks.mean(0))]
    for _ in range(depth - 1):
        landmarks = _activate(landmarks, levels[-1], activation)
        deviations, mean = centred(landmarks)
        alpha, deviations = draw_coefficients(deviations, n_units, generator, tempering)
        alpha *= activation.sampled_gain(depth)
        levels.append(Level(alpha, -alpha @ (deviations @ mean), deviations))
    if n_columns % activation.columns_per_unit:  # A cosine without its sine needs a phase.
        levels[-1].bias[-1:] += 2 * math.pi * uniform(1, like=weight, generator=generator)
    return levels


def fitted_levels(
    rows: Tensor,
    goal: Goal,
    activation: Activation,
    n_columns: int,
    depth: int,
    sharpness: float,
    generator: Generator,
) -> list[Level]:
    """Fit each level to the goal. `sharpness` multiplies the first level's pre-activations."""
    n_units = activation.n_units(n_columns)
    levels: list[Level] = []
    for gain in [activation.fitted_gain * sharpness] + [activation.fitted_gain] * (depth - 1):
        if levels:
            rows = _activate(rows, levels[-1], activation)
        features = partial(_features_at, activation, gain)
        weight, bias = fitted_weights(rows, goal, n_units, features, generator)
        levels.append(Level(weight * gain, bias * gain + activation.fitted_shift))
    return levels


def _features_at(activation: Activation, gain: float, u: Tensor) -> Tensor:
    out = u.new_empty(len(u), u.shape[1] * activation.columns_per_unit)
    return activation.features(u.mul(gain).add_(activation.fitted_shift), out)


def _activate(rows: Tensor, level: Level, activation: Activation) -> Tensor:
    shape = len(rows), len(level.weight) * activation.columns_per_unit
    out = memory.empty(shape, rows.dtype, rows.device)
    return activation.features(level.pre_activations(rows), out)


def write_features(
    rows: Tensor, levels: Sequence[Level], activation: Activation, out: Tensor
) -> None:
    """Write the features of a dense or sparse block into `out`, which may be on another device."""
    widths = [len(level.weight) * activation.columns_per_unit for level in levels[:-1]]
    widths.append(out.shape[1])
    step = len(rows)
    if rows.is_cpu and not rows.is_sparse:  # A part stays in the cache through all the levels.
        step = min(step, max(_CACHED_BYTES // (max(widths) * out.itemsize), 256))
    buffers = {width: memory.empty((step, width), rows.dtype, rows.device) for width in widths}
    scale = math.sqrt(activation.columns_per_unit / widths[-1])
    for part in memory.blocks(len(rows), step):
        features = rows if step == len(rows) else rows[part]
        for level, width in zip(levels, widths, strict=True):
            u = level.pre_activations(features)
            features = activation.features(u, buffers[width][: len(u)])
        if out.device == rows.device:
            torch.mul(features, scale, out=out[part])
        else:
            out[part] = features.mul_(scale)
