"""One pass over X, or the result of an earlier one where nothing has changed."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._support import memory, store
from .._support.progress import progress
from .copies import replica
from .plans import Plan, plan_layers
from .reader import Reader, check_finite
from .snapshots import content_of
from .sources import Source, join_labels
from .storage import Block, collect, stack_rows
from .tables import Batch, Labels, Table

# With fewer rows than this, making the key costs about as much as the forward pass.
FEWEST_ROWS_TO_CACHE = 16
_PLAN_BYTES = 4096


def cached_plan(
    module: nn.Module,
    content: bytes | None,
    sample: Batch,
    layers: list[str | int],
    pooling: Any,
    dtype: torch.dtype | None,
) -> Plan:
    """Return the plan for these layers. `content` is the module's hash, or None for no reuse."""
    if content is None or callable(pooling):
        return plan_layers(replica(module), sample, layers, pooling, dtype)
    key = ("plan", content, store.fingerprint(list(sample.items()), layers, pooling, dtype))
    plan = store.get(key)
    if plan is None:
        plan = plan_layers(replica(module), sample, layers, pooling, dtype)
        store.put(key, plan, _PLAN_BYTES * len(plan["layers"]))
    return plan


class Pass:
    """Reads a source with a reader. `content` is the module's hash, or None for no reuse."""

    def __init__(
        self,
        reader: Reader,
        source: Source,
        batch_size: int | str,
        content: bytes | None,
        verbose: bool | str = False,
    ) -> None:
        self._reader, self._source, self._content = reader, source, content
        self._batch_size, self._verbose = reader.batch_size(batch_size), verbose

    def whole(self) -> tuple[Block, Labels]:
        """Return all rows of all layers, and the labels that came with them."""
        return self._whole(self._keys())

    def blocks(self, layer: str, width: int) -> Iterator[tuple[Tensor, Labels]]:
        """Yield consecutive blocks of one layer, which must have the width given."""
        size = memory.block_rows(width * self._reader.plan["dtype"].itemsize)
        keys = self._keys()
        parts = self._batches() if keys is None else iter([self._whole(keys)])
        held: list[Tensor] = []
        held_labels: list[Labels] = []
        for block, labels in parts:
            _check_width(layer, block[layer].shape[1], width)
            for rows in memory.blocks(len(block[layer]), size):
                part = block[layer][rows]
                if held and sum(map(len, held)) + len(part) > size:
                    yield self._finished(layer, held, held_labels, checked=keys is not None)
                    held, held_labels = [], []
                held.append(part)
                held_labels.append(None if labels is None else labels[rows])
        yield self._finished(layer, held, held_labels, checked=keys is not None)

    def _finished(
        self, layer: str, parts: list[Tensor], labels: list[Labels], *, checked: bool
    ) -> tuple[Tensor, Labels]:
        rows = stack_rows(parts)
        if not checked:
            check_finite({layer: rows})
        return rows.to(self._reader.device), join_labels(labels)

    def _whole(self, keys: dict[str, Any] | None) -> tuple[Block, Labels]:
        source = self._source
        if keys is not None and isinstance(source, Table):
            found = {name: store.get(key) for name, key in keys.items()}
            if all(rows is not None for rows in found.values()):
                return found, source.labels
        labels: list[Labels] = []

        def blocks() -> Iterator[Block]:
            for block, block_labels in self._batches():
                if not labels:
                    check_finite(block)  # A diverged network shows at once.
                labels.append(block_labels)
                yield block

        activations = collect(blocks(), source.n_rows, exact=isinstance(source, Table))
        check_finite(activations)
        for name, key in (keys or {}).items():
            store.put(key, activations[name], activations[name].nbytes)
        return activations, join_labels(labels)

    def _batches(self) -> Iterator[tuple[Block, Labels]]:
        widths: dict[str, int] = {}
        source, size = self._source, self._batch_size
        total = math.ceil(source.n_rows / size) if isinstance(source, Table) else None
        for batch, labels in progress(source.batches(size), total, "Forward pass", self._verbose):
            block = self._reader.read(batch)
            for name, rows in block.items():
                _check_width(name, rows.shape[1], widths.setdefault(name, rows.shape[1]))
            yield block, labels

    def _keys(self) -> dict[str, Any] | None:
        """Return a key for each layer's activations, or None if they are not to be cached."""
        source, plan, device = self._source, self._reader.plan, self._reader.device
        if self._content is None or plan["is_random"] or not isinstance(source, Table):
            return None
        recipes = {name: content_of(layer) for name, layer in plan["layers"].items()}
        if source.n_rows < FEWEST_ROWS_TO_CACHE or None in recipes.values():
            return None
        # The result on two rows guards against what the hash cannot see, such as a patched torch.
        guard = self._reader.read(source.sample())
        n_bytes = sum(rows.nbytes for rows in guard.values()) * source.n_rows // 2
        if not (store.fits(n_bytes) and memory.fits(n_bytes, device)):
            return None
        casts = list(plan["casts"].items())
        data = store.fingerprint(source.content(), casts, plan["end"], self._batch_size)
        return {
            name: ("activations", self._content, data, recipes[name], store.fingerprint(rows))
            for name, rows in guard.items()
        }


def _check_width(layer: str, width: int, expected: int) -> None:
    if width != expected:
        raise ValueError(
            f"Layer {layer!r} has {width} features on these rows, but had {expected} on earlier "
            "ones. Its pooling must give one width for all rows."
        )
