"""A bounded random sample of whatever the user passes as X."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Generator

from .._inputs.sources import Source, join_labels
from .._inputs.tables import Batch, Labels, Table
from .._utils.memory import blocks
from .sampling import sample_size, shuffled


class Sample:
    """Rows of X in random order, which can be read again for each layer.

    An array stays where it is, on disk too. A stream is read once, into a reservoir.
    """

    def __init__(self, source: Source, max_samples: int | str, generator: Generator) -> None:
        if isinstance(source, Table):
            self._table, self.labels, self.n_total = source, source.labels, source.n_rows
            kept = np.arange(source.n_rows)
        else:
            row_size = sum(tensor[0].numel() for tensor in source.sample().values())
            capacity = sample_size(max_samples, np.iinfo(np.int64).max, row_size)
            self._table, kept, self.labels, self.n_total = _reservoir(source, capacity, generator)
        self._order = shuffled(len(kept), generator)
        self.positions = kept[self._order]
        """Where in X each row of the sample is."""

    def two_rows(self) -> Batch:
        return self._table.sample()

    def batches(self, n_rows: int, size: int) -> Iterator[tuple[slice, Batch]]:
        """Yield the first rows of the sample."""
        return ((block, self._table.take(self._order[block])) for block in blocks(n_rows, size))


def _reservoir(
    source: Source, capacity: int, generator: Generator
) -> tuple[Table, np.ndarray, Labels, int]:
    """Return a uniform sample of a stream, its positions, and all the labels and their number."""
    labels: list[Labels] = []
    stream = source.batches(256)
    parts: list[Batch] = []
    seen = 0
    for batch, batch_labels in stream:
        parts.append(_like(batch, parts[0] if parts else batch))
        labels.append(batch_labels)
        seen += len(next(iter(batch.values())))
        if seen >= capacity:
            break
    columns = {name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}
    kept = np.arange(seen)
    for batch, batch_labels in stream:
        size = len(next(iter(_like(batch, columns).values())))
        draws = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu").numpy()
        slots = (draws * (seen + 1 + np.arange(size))).astype(np.int64)
        slots, rows = np.unique(slots, return_index=True)
        slots, rows = slots[slots < len(kept)], rows[slots < len(kept)]
        for name, column in columns.items():
            column[slots] = batch[name][rows]
        kept[slots] = seen + rows
        labels.append(batch_labels)
        seen += size
    return Table(columns), kept, join_labels(labels), seen


def _like(batch: Batch, other: Batch) -> Batch:
    if any(batch[name].shape[1:] != other[name].shape[1:] for name in other):
        raise ValueError("The batches of X differ in shape. Pad all rows to one length.")
    return dict(batch)
