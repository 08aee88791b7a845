"""Running the sample through the module, as far as the input of one layer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._inputs.tables import Table
from .._layers.extractor import LayerExtractor
from .._layers.names import name_sites
from .._layers.probe import ShapeProbe
from .._layers.tracing import OUTPUT, Site
from .._utils import memory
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

    def read_output(self, n_rows: int) -> Tensor:
        """Return the network's output for the sample's first rows."""
        return self.read(None, n_rows, lambda output: output)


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
