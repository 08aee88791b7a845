"""One pass over X, or the result of an earlier one in the same search."""

import math
from collections.abc import Iterator

from .. import _cache
from .._inputs.sources import Source, join_labels
from .._inputs.tables import Labels
from .._utils import memory
from .._utils.progress import progress
from .reader import Reader, check_finite
from .storage import Block, collect, stack_rows

# With fewer rows than this, making the key costs about as much as the forward pass.
_FEWEST_ROWS_TO_CACHE = 16


class Pass:
    """Reads a source with a reader. `key` stands for the network, or is None for no reuse."""

    def __init__(
        self,
        reader: Reader,
        source: Source,
        batch_size: int | str,
        key: _cache.Key,
        verbose: bool | str = False,
    ) -> None:
        self._reader, self._source = reader, source
        self._batch_size, self._verbose = reader.batch_size(batch_size), verbose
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
            for block, block_labels in self._batches():
                if not labels:
                    check_finite(block)  # A diverged network shows at once.
                labels.append(block_labels)
                yield block

        activations = collect(blocks(), source.n_rows, exact=source.exact)
        check_finite(activations)
        for name, key in self._keys.items():
            _cache.put(key, activations[name])
        return activations, join_labels(labels)

    def blocks(self, widths: dict[str, int]) -> Iterator[tuple[Block, Labels]]:
        """Yield consecutive blocks of the layers, which must have the widths given."""
        held: list[tuple[Block, Labels]] = []
        n_bytes = 0
        for block, labels in [self.whole()] if self._keys else self._batches():
            for name in block.keys() & widths.keys():
                _check_width(name, block[name].shape[1], widths[name])
            size = sum(rows.nbytes for rows in block.values())
            if held and n_bytes + size > memory.block_rows(1):
                yield self._joined(held)
                held, n_bytes = [], 0
            held.append((block, labels))
            n_bytes += size
        yield self._joined(held)

    def _joined(self, parts: list[tuple[Block, Labels]]) -> tuple[Block, Labels]:
        blocks, labels = zip(*parts, strict=True)
        joined = {name: stack_rows([block[name] for block in blocks]) for name in blocks[0]}
        check_finite(joined)
        return {n: rows.to(self._reader.device) for n, rows in joined.items()}, join_labels(labels)

    def _batches(self) -> Iterator[tuple[Block, Labels]]:
        widths: dict[str, int] = {}
        source, size = self._source, self._batch_size
        total = math.ceil(source.n_rows / size) if source.exact and source.n_rows else None
        for batch, labels in progress(source.batches(size), total, "Forward pass", self._verbose):
            block = self._reader.read(batch)
            for name, rows in block.items():
                _check_width(name, rows.shape[1], widths.setdefault(name, rows.shape[1]))
            yield block, labels

    def _layer_keys(self, key: _cache.Key) -> dict[str, _cache.Key]:
        """Return a key for each layer's activations, or none if they are not to be kept."""
        source, plan = self._source, self._reader.plan
        if key is None or plan["generators"] or (source.n_rows or 0) < _FEWEST_ROWS_TO_CACHE:
            return {}
        if (content := source.content()) is None:
            return {}
        # The result on two rows guards against what the weights do not show, such as a setting.
        guard = self._reader.read(source.sample())
        n_bytes = sum(rows.nbytes for rows in guard.values()) * (source.n_rows or 0) // 2
        if not (_cache.fits(n_bytes) and memory.fits(n_bytes, self._reader.device)):
            return {}
        key = _cache.subkey(key, content, plan["casts"], plan["end"], self._batch_size)
        return {name: _cache.subkey(key, name, rows) for name, rows in guard.items()}


def _check_width(layer: str, width: int, expected: int) -> None:
    if width != expected:
        raise ValueError(
            f"Layer {layer!r} has {width} features on these rows, but had {expected} on earlier "
            "ones. Its pooling must give one width for all rows."
        )
