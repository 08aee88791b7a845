"""What enters a layer, as the vectors that its weights multiply: rows, tokens or patches."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor, nn

from .._inputs.tables import Table
from .._layers.extractor import LayerExtractor
from .._layers.names import name_sites
from .._layers.probe import ShapeProbe
from .._layers.tracing import OUTPUT, Site
from .._utils import memory
from .sample import Sample

# A batch whose widest tensor is this small stays in the cache, and runs up to three times faster.
_BATCH_BYTES = 2**22
_BATCH_ROWS = (8, 2048)


class LayerInputReader:
    """Reads the sample where it enters some layers of the probe's module, and at its output."""

    def __init__(self, probe: ShapeProbe, layers: list[str], sample: Sample) -> None:
        known = {site: name for name, site in name_sites(probe.trace).items()}
        self._names: dict[str | None, str] = {n: known[Site(n, side="input")] for n in layers}
        if not probe.row_axis(OUTPUT):
            raise ValueError("The output of the network has no axis of rows.")
        self._names[None], self._sample = "output", sample
        batch_size = min(
            max(_BATCH_BYTES // probe.largest_row_bytes(), _BATCH_ROWS[0]), _BATCH_ROWS[1]
        )
        names = list(self._names.values())
        fitted = LayerExtractor(probe.module, names, "flatten", batch_size, cache=False)
        self._extractor = replace(
            fitted.fit(Table(probe.sample)), module=probe.module, network=None
        )

    def extractor(self, layers: list[str | None]) -> LayerExtractor:
        """Return an extractor of these layers' inputs, where None is the network's output."""
        return self._extractor.select([self._names[name] for name in dict.fromkeys(layers)])

    def read(self, layer: str | None, n_rows: int, pooling: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a matrix of what `pooling` makes of each of the sample's first rows."""
        extractor = self._extractor.select([self._names[layer]], pooling)
        matrix, filled = None, 0
        for part in self._sample.first(n_rows):
            for block, _ in extractor.iter_blocks(part):
                (rows,) = block.values()
                if matrix is None:
                    matrix = memory.empty((n_rows, rows.shape[1]), rows.dtype, rows.device)
                matrix[filled : filled + len(rows)] = rows
                filled += len(rows)
        assert matrix is not None
        return matrix


def mean_vector(layer: Any, inputs: Tensor) -> Tensor:
    """Return the mean of each row's vectors."""
    vectors, positions = windows(layer, inputs)
    return (vectors.mean(list(range(1, 1 + len(positions)))) if positions else vectors).flatten(1)


def random_vectors(layer: Any, count: int, generator: Generator, inputs: Tensor) -> Tensor:
    """Return some of each row's vectors."""
    vectors, positions = windows(layer, inputs)
    if not positions:
        return vectors
    shape = len(inputs), count
    picks = torch.randint(math.prod(positions), shape, generator=generator, device="cpu")
    rows = torch.arange(len(inputs), device=inputs.device)[:, None]
    return vectors[rows, *torch.unravel_index(picks.to(inputs.device), positions)]


def windows(layer: Any, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return a view of shape (rows, *positions, *one vector), and the shape of the positions."""
    if isinstance(layer, nn.Linear):
        return tensor, tuple(tensor.shape[1:-1])
    n_axes = len(layer.kernel_size)
    # Frames of a video that were folded into the batch are further positions.
    outer = tensor.shape[: -n_axes - 1]
    tensor = tensor.flatten(0, len(outer) - 1)
    spans = [
        (size - 1) * gap + 1 for size, gap in zip(layer.kernel_size, layer.dilation, strict=True)
    ]
    if layer.padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(p, p) for p in ((0,) * n_axes if layer.padding == "valid" else layer.padding)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    tensor = nn.functional.pad(tensor, [side for pair in margins[::-1] for side in pair], mode)
    for axis, (span, stride, gap) in enumerate(
        zip(spans, layer.stride, layer.dilation, strict=True)
    ):
        tensor = tensor.unfold(2 + axis, span, stride)[..., ::gap]
    tensor = tensor.movedim(1, 1 + n_axes).unflatten(0, outer)
    return tensor, tuple(tensor.shape[1 : -n_axes - 1])
