"""What enters a layer, as the vectors that its weights multiply: rows, tokens or patches."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.overrides import TorchFunctionMode

from .._deep.pooled_weights import Whitening
from .._inputs.tables import Table
from .._layers.extractor import LayerExtractor
from .._layers.names import name_sites
from .._layers.probe import ShapeProbe
from .._layers.tracing import OUTPUT, Site
from .._utils import memory
from .._utils.products import inner
from .sample import Sample

# Images in a batch whose widest tensor is this small stay in the cache, which is thrice as fast.
_BATCH_BYTES = 6 * 2**20
_ROWS_TO_COMPARE = 256


class LayerInputReader:
    """Reads the sample where it enters some layers of the probe's module, and at its output."""

    def __init__(self, probe: ShapeProbe, layers: list[str], sample: Sample) -> None:
        known = {site: name for name, site in name_sites(probe.trace).items()}
        self._names: dict[str | None, str] = {n: known[Site(n, side="input")] for n in layers}
        if not probe.row_axis(OUTPUT):
            raise ValueError("The output of the network has no axis of rows.")
        self._names[None], self._sample = "output", sample
        self.positions = sample.positions
        self.last_features: Tensor | None = None
        """The activated output of the layer that was set last, if it has one vector for a row."""
        self._has_images = any(isinstance(part, nn.Conv2d) for part in probe.module.modules())
        batch_size: int | str = "auto"
        self._part_rows = len(sample.positions)
        if self._has_images:
            batch_size = max(_BATCH_BYTES // probe.largest_row_bytes(), 8)
            self._part_rows = 4 * batch_size
        names = list(self._names.values())
        fitted = LayerExtractor(probe.module, names, "flatten", batch_size, cache=False)
        self._extractor = replace(
            fitted.fit(Table(probe.sample)), module=probe.module, network=None
        )

    def extractor(self, layers: list[str | None]) -> LayerExtractor:
        """Return an extractor of these layers' inputs, where None is the network's output."""
        return self._extractor.select([self._names[name] for name in dict.fromkeys(layers)])

    def read(self, layer: str | None, n_rows: int, pooling: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a matrix of what `pooling` makes of each of the sample's first rows.

        Where a few rows show that it is `last_features`, the network is not run on the others.
        """
        known, self.last_features = self.last_features, None
        if known is not None and len(known) >= n_rows > _ROWS_TO_COMPARE:
            few, expected = self.read(layer, _ROWS_TO_COMPARE, pooling), known[:_ROWS_TO_COMPARE]
            if few.shape == expected.shape and torch.allclose(few, expected, 1e-4, 1e-4):
                return known[:n_rows]
        extractor = self._extractor.select([self._names[layer]], pooling)
        matrix, filled = None, 0
        with _ChannelsLast() if self._has_images else nullcontext():
            for part in self._sample.first(n_rows, self._part_rows):
                for block, _ in extractor.iter_blocks(part):
                    (rows,) = block.values()
                    if matrix is None:
                        matrix = memory.empty((n_rows, rows.shape[1]), rows.dtype, rows.device)
                    matrix[filled : filled + len(rows)] = rows
                    filled += len(rows)
        assert matrix is not None
        return matrix


class _ChannelsLast(TorchFunctionMode):
    """Runs convolutions in the layout in which they, and pooling, are twice as fast on a CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and len(args) > 1 and args[0].is_cpu:
            args = args[0], args[1].to(memory_format=torch.channels_last), *args[2:]
        elif func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape  # The network does not expect that layout.
        return func(*args, **(kwargs or {}))


def fan_in(layer: Any) -> int:
    """Return the length of the vectors that enter a layer, over all its groups."""
    return int(layer.weight[0].numel() * getattr(layer, "groups", 1))


def mean_vector(layer: Any, inputs: Tensor) -> Tensor:
    """Return the mean of each row's vectors."""
    vectors, positions = _windows(layer, inputs)
    return (vectors.mean(list(range(1, 1 + len(positions)))) if positions else vectors).flatten(1)


def random_vectors(layer: Any, count: int, generator: Generator, inputs: Tensor) -> Tensor:
    """Return some of each row's vectors."""
    vectors, positions = _windows(layer, inputs)
    if not positions:
        return vectors
    shape = len(inputs), count
    picks = torch.randint(math.prod(positions), shape, generator=generator, device="cpu")
    return vectors[np.arange(len(inputs))[:, None], *np.unravel_index(picks.numpy(), positions)]


def whitened_lattice(layer: Any, frame: Whitening, counts: list[int], inputs: Tensor) -> Tensor:
    """Return each row's whitened vectors at `counts` evenly spaced positions along each axis."""
    bias = -frame.axes @ frame.mean
    if isinstance(layer, nn.Linear):
        tokens = _evenly(inputs.flatten(1, -2), 1, counts[0])
        return inner(tokens.flatten(0, 1), frame.axes, bias).unflatten(0, tokens.shape[:2])
    n_axes = len(counts)
    maps = _padded(layer, inputs)
    # Positions that would be dropped are not computed.
    steps = zip(layer.stride, maps.shape[2:], _spans(layer), counts, strict=True)
    strides = [
        max((size - span) // max(count - 1, 1), stride) for stride, size, span, count in steps
    ]
    filters = frame.axes.view(-1, *layer.weight.shape[1:])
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
