"""A layer's input as the vectors that its weights multiply: rows, tokens or patches."""

import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from .._deep.pooled_weights import Whitening
from .._utils.products import inner


def fan_in(layer: Any) -> int:
    """Return the length of the vectors that enter a layer, over all its groups."""
    return int(layer.weight[0].numel() * getattr(layer, "groups", 1))


def mean_vector(layer: Any, inputs: Tensor) -> Tensor:
    """Return the mean of each row's vectors."""
    vectors, positions = _windows(layer, inputs)
    return (vectors.mean(list(range(1, 1 + len(positions)))) if positions else vectors).flatten(1)


def vector_at(index: int, layer: Any, inputs: Tensor) -> Tensor:
    """Return each row's vector at this index along every axis of positions."""
    vectors, positions = _windows(layer, inputs)
    for _ in positions:
        vectors = vectors[:, index]
    return vectors.flatten(1)


def random_vectors(layer: Any, count: int, generator: Generator, inputs: Tensor) -> Tensor:
    """Return some of each row's vectors."""
    vectors, positions = _windows(layer, inputs)
    if not positions:
        return vectors
    shape = len(inputs), count
    picks = torch.randint(math.prod(positions), shape, generator=generator, device="cpu")
    return vectors[np.arange(len(inputs))[:, None], *np.unravel_index(picks.numpy(), positions)]


def whitened_lattice(layer: Any, whitening: Whitening, counts: list[int], inputs: Tensor) -> Tensor:
    """Return each row's whitened vectors at `counts` evenly spaced positions along each axis."""
    bias = -whitening.axes @ whitening.mean
    if isinstance(layer, nn.Linear):
        tokens = _evenly(inputs.flatten(1, -2), 1, counts[0])
        return inner(tokens.flatten(0, 1), whitening.axes, bias).unflatten(0, tokens.shape[:2])
    n_axes = len(counts)
    maps = _padded(layer, inputs)
    # Positions that would be dropped are not computed.
    steps = zip(layer.stride, maps.shape[2:], _spans(layer), counts, strict=True)
    strides = [
        max((size - span) // max(count - 1, 1), stride) for stride, size, span, count in steps
    ]
    filters = whitening.axes.view(-1, *layer.weight.shape[1:])
    convolve = getattr(nn.functional, f"conv{n_axes}d")
    maps = convolve(maps, filters, bias, strides, 0, layer.dilation).movedim(1, -1)
    for axis, count in enumerate(counts, start=1):
        maps = _evenly(maps, axis, count)
    return maps.unflatten(0, (len(inputs), -1))[:, len(maps) // len(inputs) // 2]  # One frame.


def _evenly(tensor: Tensor, axis: int, count: int) -> Tensor:
    size = tensor.shape[axis]
    places = ((torch.arange(count, device=tensor.device) + 0.5) * size / count).long()
    return tensor if size == count else tensor.index_select(axis, places)


def _windows(layer: Any, inputs: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return a view of shape (rows, *positions, *one vector), and the shape of the positions."""
    if isinstance(layer, nn.Linear):
        return inputs, tuple(inputs.shape[1:-1])
    n_axes, maps = len(layer.kernel_size), _padded(layer, inputs)
    for axis, span in enumerate(_spans(layer)):
        maps = maps.unfold(2 + axis, span, layer.stride[axis])[..., :: layer.dilation[axis]]
    maps = maps.movedim(1, 1 + n_axes).unflatten(0, inputs.shape[: -n_axes - 1])
    return maps, tuple(maps.shape[1 : -n_axes - 1])


def _padded(layer: Any, inputs: Tensor) -> Tensor:
    """Pad as the convolution does. Frames of a video are folded into the batch again."""
    n_axes = len(layer.kernel_size)
    if layer.padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in _spans(layer)]
    else:
        margins = [(p, p) for p in ((0,) * n_axes if layer.padding == "valid" else layer.padding)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    sides = [side for pair in margins[::-1] for side in pair]
    maps = inputs.flatten(0, -n_axes - 2)
    return nn.functional.pad(maps, sides, mode) if any(sides) else maps


def _spans(layer: Any) -> list[int]:
    return [(n - 1) * gap + 1 for n, gap in zip(layer.kernel_size, layer.dilation, strict=True)]
