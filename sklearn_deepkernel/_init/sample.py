"""A bounded random sample of whatever the user passes as X."""

from collections.abc import Iterator

import numpy as np
from torch import Generator

from .._deep.draws import shuffled
from .._deep.fitted_weights import sample_size
from .._inputs.sources import Source, join_labels
from .._inputs.tables import Batch, Labels, Table, collate
from .._utils.memory import block_rows, blocks


class Sample:
    """Rows of X in random order, which can be read again for each layer.

    An array stays where it is, on disk too. A stream is read once, into a reservoir.
    """

    def __init__(self, source: Source, max_samples: int | str, generator: Generator) -> None:
        self._row_size = sum(tensor[0].numel() for tensor in source.sample().values())
        if isinstance(source, Table):
            self.table, self.labels, self.n_total = source, source.labels, source.n_rows
            kept = np.arange(source.n_rows)
        else:
            capacity = sample_size(max_samples, self._row_size)
            self.table, kept, self.labels, self.n_total = _reservoir(source, capacity, generator)
        self._order = shuffled(len(kept), generator)
        self.positions = kept[self._order]
        """Where in X each row of the sample is."""

    def first(self, n_rows: int) -> Iterator[Table]:
        """Yield the first rows of the sample, in parts that fit in memory."""
        parts = blocks(n_rows, block_rows(8 * self._row_size))
        return (Table(self.table.take(self._order[part])) for part in parts)


def _reservoir(
    source: Source, capacity: int, generator: Generator
) -> tuple[Table, np.ndarray, Labels, int]:
    """Return a uniform sample of a stream, its positions, and all the labels and their number."""
    draws = np.random.default_rng(generator.initial_seed())
    kept: dict[int, tuple[np.intp, Batch]] = {}
    labels, seen = [], 0
    for batch, batch_labels in source.batches(256):
        positions = seen + np.arange(Table(batch).n_rows)
        slots = np.where(positions < capacity, positions, draws.integers(positions + 1))
        for row in np.flatnonzero(slots < capacity):
            kept[slots[row]] = seen + row, {name: t[row].clone() for name, t in batch.items()}
        labels.append(batch_labels)
        seen += len(positions)
    places, rows = zip(*kept.values(), strict=True)
    return collate(rows), np.array(places), join_labels(labels), seen
