"""A bounded random sample of whatever the user passes as X."""

from collections.abc import Iterator

import numpy as np
from torch import Generator, nn

from .._deep.draws import shuffled
from .._deep.fitted_weights import sample_size
from .._inputs.sources import Source, join_labels, open_source
from .._inputs.tables import Batch, Labels, Table
from .._utils.memory import block_rows, blocks


class Sample:
    """Rows of X in random order, which can be read again for each layer.

    An array stays where it is, on disk too. A stream is read once, into a reservoir.
    """

    def __init__(
        self, source: Source, module: nn.Module | None, max_samples: int | str, generator: Generator
    ) -> None:
        self.two_rows = source.sample()
        self._row_size = sum(tensor[0].numel() for tensor in self.two_rows.values())
        self._rows: Table | list[Batch]
        if isinstance(source, Table):
            self._rows, self.labels, self.n_total = source, source.labels, source.n_rows
            kept = np.arange(source.n_rows)
        else:
            capacity = sample_size(max_samples, self._row_size)
            rows, kept, self.labels, self.n_total = _reservoir(source, capacity, generator)
            stacked = open_source(rows, module)
            self._rows = stacked if isinstance(stacked, Table) else rows  # They may be ragged.
        self._order = shuffled(len(kept), generator)
        self.positions = kept[self._order]
        """Where in X each row of the sample is."""

    def first(self, n_rows: int, most: int) -> Iterator[Table | list[Batch]]:
        """Yield the first rows of the sample, in parts that fit in memory."""
        for part in blocks(n_rows, min(most, block_rows(8 * self._row_size))):
            if isinstance(self._rows, Table):
                yield Table(self._rows.take(self._order[part]))
            else:
                yield [self._rows[row] for row in self._order[part]]


def _reservoir(
    source: Source, capacity: int, generator: Generator
) -> tuple[list[Batch], np.ndarray, Labels, int]:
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
    return list(rows), np.array(places), join_labels(labels), seen
