"""One pass over X, or the result of an earlier one in the same search."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from .. import _cache
from .._inputs.sources import Source, join_labels
from .._inputs.tables import ITEMS, Batch, Labels, concatenate, n_rows_of, row_size
from .._utils import memory
from .._utils.progress import progress
from .plans import Layer
from .reader import Reader
from .storage import Block, check_finite, check_width, collect
from .tokens import TokenRows

# With fewer rows than this, making the key costs about as much as the forward pass.
_FEWEST_ROWS_TO_CACHE = 16
# Enough for most lengths to fill a batch.
_MOST_ROWS_TO_REGROUP = 8192


class ForwardPass:
    """Reads a source with a reader. `key` gives one for the network, or None for no reuse."""

    def __init__(
        self,
        reader: Reader,
        source: Source,
        tokens: TokenRows | None,
        key: Callable[[], _cache.Key],
        verbose: bool | str = False,
    ) -> None:
        self._reader, self._source, self._tokens, self._verbose = reader, source, tokens, verbose
        self._keys = self._layer_keys(key)

    def whole(self) -> tuple[Block, Labels]:
        """Return all rows of all layers, and the labels that came with them."""
        source = self._source
        if self._keys:
            found = {name: _cache.get(key) for name, key in self._keys.items()}
            if all(rows is not None for rows in found.values()):
                return found, source.labels
        labels: list[Labels] = []

        def blocks() -> Iterator[Block]:
            for block, block_labels in self._read():
                if not labels:
                    check_finite(block)  # A diverged network shows at once.
                labels.append(block_labels)
                yield block

        activations = collect(blocks(), None if self._tokens else source.n_rows, exact=source.exact)
        check_finite(activations)
        for name, key in self._keys.items():
            _cache.put(key, activations[name])
        return activations, join_labels(labels)

    def blocks(self, widths: dict[str, int]) -> Iterator[tuple[Block, Labels]]:
        """Yield consecutive blocks of the layers, which must have the widths given."""
        held: list[tuple[Block, Labels]] = []
        n_bytes = 0
        for block, labels in [self.whole()] if self._keys else self._read():
            for name in block.keys() & widths.keys():
                check_width(name, block[name].shape[1], widths[name])
            size = sum(rows.nbytes for rows in block.values())
            if held and n_bytes + size > memory.block_rows(1):
                yield self._joined(held)
                held, n_bytes = [], 0
            held.append((block, labels))
            n_bytes += size
        yield self._joined(held)

    def _joined(self, parts: list[tuple[Block, Labels]]) -> tuple[Block, Labels]:
        blocks, labels = zip(*parts, strict=True)
        joined = concatenate(blocks)
        check_finite(joined)
        return {n: rows.to(self._reader.device) for n, rows in joined.items()}, join_labels(labels)

    def _read(self) -> Iterator[tuple[Block, Labels]]:
        n_rows, n_read, widths = self._source.n_rows, 0, dict[str, int]()
        bar = iter(progress(itertools.count(), n_rows, "Forward pass", self._verbose))
        batches = self._source.batches(self._window_rows())
        for window in self._windows(self._tokens.marked(batches) if self._tokens else batches):
            inputs, labels = zip(*window, strict=True)
            block = self._reader.read(
                list(inputs), lambda done: collections.deque(itertools.islice(bar, done), 0), n_read
            )
            n_read += sum(map(n_rows_of, inputs))
            for name, rows in block.items():
                check_width(name, rows.shape[1], widths.setdefault(name, rows.shape[1]))
            if len(rows):
                yield block, join_labels(labels)

    def _windows(
        self, batches: Iterable[tuple[Batch, Labels]]
    ) -> Iterator[list[tuple[Batch, Labels]]]:
        """Gather consecutive batches, so that small ones and rows of one length run together."""
        window: list[tuple[Batch, Labels]] = []
        filled = 0.0
        for batch, labels in batches:
            share = 1.0 if ITEMS in batch else n_rows_of(batch) / self._window_rows(batch)
            window.append((batch, labels))
            if (filled := filled + share) + share > 1:
                yield window
                window, filled = [], 0.0
        if window:
            yield window

    def _window_rows(self, batch: Batch | None = None) -> int:
        """Return how many rows like these fit in a block, with their activations."""
        plan, size = self._reader.plan, self._reader.batch_size(batch)
        if not self._reader.regroups:
            return size
        values = row_size(batch) if batch else plan["row_size"]
        growth = values / plan["row_size"] if plan["tokens"] else 1
        values += int(growth * sum(map(_widest_pooled, plan["layers"].values())))
        return max(size, min(memory.block_rows(4 * values), _MOST_ROWS_TO_REGROUP))

    def _layer_keys(self, network_key: Callable[[], _cache.Key]) -> dict[str, _cache.Key]:
        """Return a key for each layer's activations, or none if they are not to be kept."""
        source, plan, n_rows = self._source, self._reader.plan, self._source.n_rows or 0
        if plan["random"] or plan["tokens"] or n_rows < _FEWEST_ROWS_TO_CACHE:
            return {}
        if (key := network_key()) is None or (content := source.content()) is None:
            return {}
        # The result on two rows guards against what the weights do not show, such as a setting.
        guard = self._reader.read([source.sample()])
        n_bytes = sum(rows.nbytes for rows in guard.values()) * n_rows // 2
        if not (_cache.fits(n_bytes) and memory.fits(n_bytes, self._reader.device)):
            return {}
        key = _cache.subkey(key, content, plan["casts"], plan["paddings"], self._window_rows())
        return {name: _cache.subkey(key, name, rows) for name, rows in guard.items()}


def _widest_pooled(layer: Layer) -> int:
    shape, pooling = layer["shape"], layer["pooling"]
    reduced = pooling["tokens"] is not None and pooling["method"] not in ("flatten", "tokens")
    return math.prod(shape) // (shape[pooling["tokens"] or 0] if reduced else 1)
