"""Finite features: a deep kernel's last level with sampled weights, or a stack of fitted levels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._utils import memory
from .activations import Activation
from .closed_form import DeepKernel
from .draws import orthogonal_gaussian, uniform
from .fitted_weights import fitted_weights
from .linalg import affine
from .objectives import Objective

_CACHED_BYTES = 2**24


class Level(NamedTuple):
    """The affine map in front of one activation."""

    weight: Tensor
    bias: Tensor


def sampled_level(
    kernel: DeepKernel, activation: Activation, n_columns: int, like: Tensor, generator: Generator
) -> Level:
    """Draw u ~ GP(0, C) for the kernel's last level, with the dtype of `like`.

    Its weights act on the similarities to the landmarks, or on the rows if it is the first.
    """
    size = len(kernel.roots[-1] if kernel.roots else kernel.origin)
    draws = orthogonal_gaussian(activation.n_units(n_columns), size, like, generator)
    if kernel.roots:
        weight, mean = draws @ kernel.roots[-1].to(like), kernel.means[-1]
    else:
        weight, mean = draws.div_(kernel.sigma.to(like)), kernel.origin
    bias = -weight @ mean.to(like)
    if n_columns % activation.columns_per_unit:  # A cosine without its sine needs a phase.
        bias[-1:] += 2 * math.pi * uniform(1, like=like, generator=generator)
    return Level(weight, bias)


def fitted_levels(
    rows: Tensor,
    objective: Objective,
    activation: Activation,
    n_columns: int,
    depth: int,
    sharpness: float,
    generator: Generator,
) -> list[Level]:
    """Fit each level to the objective. `sharpness` multiplies the first level's pre-activations."""
    n_units = activation.n_units(n_columns)
    levels: list[Level] = []
    for rms in [activation.fitted_rms * sharpness] + [activation.fitted_rms] * (depth - 1):
        if levels:
            rows = activation(affine(rows, *levels[-1]))
        features = partial(_fitted_features, activation, rms)
        weight, bias = fitted_weights(
            rows, objective, n_units, features, generator, rescale=not levels
        )
        levels.append(Level(weight * rms, bias * rms + activation.fitted_mean))
    return levels


def _fitted_features(activation: Activation, rms: float, standardized: Tensor) -> Tensor:
    return activation(standardized.mul(rms).add_(activation.fitted_mean))


def write_features(
    rows: Tensor,
    kernel: DeepKernel | None,
    levels: Sequence[Level],
    activation: Activation,
    out: Tensor,
) -> None:
    """Write f(u_i(x)) / √P for a dense or sparse block into `out`, on whichever device."""
    step = len(rows)
    if rows.is_cpu and not rows.is_sparse:  # A part stays in the cache through all the levels.
        step = min(step, max(_CACHED_BYTES // out[0].nbytes, 256))
    buffer = memory.empty((step, out.shape[1]), rows.dtype, rows.device)
    scale = math.sqrt(activation.columns_per_unit / out.shape[1])
    for part in memory.blocks(len(rows), step):
        features = rows if step == len(rows) else rows[part]
        if kernel is not None:
            features = kernel.similarities(features, activation)
        for level in levels[:-1]:
            features = activation(affine(features, *level))
        u = affine(features, *levels[-1])
        if out.device == rows.device:
            torch.mul(activation.features(u, buffer[: len(u)]), scale, out=out[part])
        else:
            out[part] = activation.features(u, buffer[: len(u)]).mul_(scale)
