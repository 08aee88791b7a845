"""Batch normalisations, whose statistics must follow the new weights.

Otherwise the network would compute one function in eval mode and another in training.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.probe import ShapeProbe
from .._layers.tracing import Site
from .._utils.products import inner
from .reading import LayerInputReader
from .responses import Response

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_VALUES_PER_CHANNEL = 8192
_FEWEST_ROWS = 256


def with_batch_norms(probe: ShapeProbe, chosen: list[str], skipped: dict[str, str]) -> list[str]:
    """Return the chosen layers and the batch normalisations that follow, in execution order.

    Those of a backbone that is kept, ahead of the first layer to set, stay as they are.
    """
    order = list(dict.fromkeys(site.module for site in probe.trace.calls if site.module))
    parts = {name: probe.module.get_submodule(name) for name in order}
    ahead = order[: order.index(chosen[0])] if chosen[0] else []
    if any(name in skipped and not isinstance(parts[name], BATCH_NORMS) for name in ahead):
        order = order[len(ahead) :]

    def follows(name: str) -> bool:
        part = parts[name]
        tracks = isinstance(part, BATCH_NORMS) and part.track_running_stats
        return tracks and all(parameter.requires_grad for parameter in part.parameters())

    return [name for name in order if name in chosen or follows(name)] or chosen


def update_statistics(probe: ShapeProbe, reader: LayerInputReader, name: str) -> None:
    """Give a batch normalisation the mean and variance of what now enters it."""
    norm: Any = probe.module.get_submodule(name)
    shape = probe.trace.seen[Site(name)].shape
    n_positions = math.prod(probe.row_shape(Site(name))) // norm.num_features

    def moments(inputs: Tensor) -> Tensor:
        channels = inputs.movedim(1 - len(shape), 1).reshape(len(inputs), shape[1], -1)
        return torch.cat(torch.var_mean(channels, 2, correction=0), 1)

    n_rows = min(len(reader.positions), max(_VALUES_PER_CHANNEL // n_positions, _FEWEST_ROWS))
    variances, means = reader.read(name, n_rows, moments).chunk(2, 1)
    norm.running_mean.copy_(means.mean(0))
    norm.running_var.copy_(variances.mean(0) + means.var(0, correction=0))


def set_with_filters(
    norm: Any, layer: Any, patches: Tensor, weight: Tensor, bias: Tensor, response: Response
) -> None:
    """Give a batch normalisation its convolution's statistics, and the filters' thresholds."""
    groups = zip(patches.chunk(layer.groups, 1), weight.chunk(layer.groups), strict=True)
    variance, mean = torch.var_mean(torch.cat([inner(*group) for group in groups], 1), 0)
    norm.running_mean.copy_(mean * response.gain + (0 if layer.bias is None else layer.bias))
    norm.running_var.copy_(variance * response.gain**2)
    norm.weight.fill_(response.normalized_gain)
    norm.bias.copy_((mean + bias) * response.normalized_gain)
