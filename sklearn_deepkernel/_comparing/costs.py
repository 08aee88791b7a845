"""The parameters and the time that a network needs to reach each of its layers."""

import time
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs.tables import Batch, n_rows_of, pick, row_size
from .._layers.extractor import LayerExtractor
from .._layers.padding.positions import real_positions
from .._layers.plans import Plan
from .._layers.reader import Reader
from .._layers.tracing import Value
from .._models.pickling import pruned
from .._models.steps import later_source

_SAMPLED_ROWS = 32
_TIMED_ROWS = 16


def parameter_counts(extractor: LayerExtractor) -> np.ndarray:
    """Return the number of parameters in the modules that run up to each layer."""
    module, plan = extractor.module, extractor.plan
    counts = np.zeros(len(plan["layers"]), dtype=np.int64)
    for index, layer in enumerate(plan["layers"].values()):
        if module is not None and layer["site"][::2] != ("", "input"):
            reached = pruned(module, plan["calls"], layer["n_calls"])
            counts[index] = sum(parameter.numel() for parameter in reached.parameters())
    return counts


def milliseconds_per_row(extractor: LayerExtractor, X: Any) -> np.ndarray:
    """Time two passes over one batch of rows of typical length, and keep the quicker."""
    module, plan = extractor.module, extractor.plan
    if module is None:
        return np.zeros(len(plan["layers"]))
    source = later_source(X, module, extractor.transformers, extractor.roles, any_order=True)
    row = _typical_row(source.batches(_SAMPLED_ROWS), plan)
    with extractor.replicas.borrow(module) as replica:
        borrow = partial(nullcontext, source.bind(replica))
        reader = _TimedReader(borrow, plan, extractor.compute_device, extractor.batch_size)
        size = min(_TIMED_ROWS, reader.batch_size(row))
        batch = pick(row, [0] * size)
        return 1000 * np.minimum(reader.seconds(batch), reader.seconds(batch)) / size


def _typical_row(batches: Any, plan: Plan) -> Batch:
    """Of the first rows, return the one whose length without padding is nearest their mean."""
    rows: list[Batch] = []
    for batch, _ in batches:
        rows += (pick(batch, slice(i, i + 1)) for i in range(n_rows_of(batch)))
        if len(rows) >= _SAMPLED_ROWS:
            break
    lengths = np.array(
        [
            sum(int(real_positions(row, padding).sum()) for padding in plan["paddings"])
            or row_size(row)
            for row in rows
        ]
    )
    return rows[np.abs(lengths - lengths.mean()).argmin()]


class _TimedReader(Reader):
    """Notes when the network reaches each layer."""

    def seconds(self, batch: Batch) -> np.ndarray:
        self._reached: dict[str, float] = {}
        starts, device = [0.0], self.device
        self.read([batch], lambda _: starts.append(_now(device)))
        # X itself is read before the network starts.
        return np.maximum([self._reached[name] - starts[-1] for name in self.plan["layers"]], 0)

    def _to_rows(self, name: str, value: Value, batch: Batch) -> Tensor:
        self._reached[name] = _now(self.device) if name in self._inner.values() else 0.0
        return super()._to_rows(name, value, batch)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
