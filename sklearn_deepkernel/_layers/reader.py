"""Following a plan: batches of inputs in, each layer's pooled rows out."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .._inputs.tables import ITEMS, WORDS, Batch, concatenate, n_rows_of, pick, row_size, without
from .._models.feeding import Feeder
from .._utils import memory
from .._utils.randomness import OwnRandomness
from .padding.grouping import ROWS, SLOTS, by_length
from .padding.positions import at_resolution, at_stride, check_padding, real_positions
from .plans import Layer, Plan, input_tensor
from .pooling import pool
from .probe import forward_error, rows_first, without_words
from .storage import Block, check_width
from .tracing import INPUT, Site, Value, capture

# Larger batches are no faster.
_MOST_ROWS = 2048
# The widest tensor of a batch gets this part of a block. Larger ones cost a CPU page faults.
_PARTS_OF_A_BLOCK = 16


class _LayerError(ValueError):
    """A layer cannot be read. It passes through the network, but is not the network's fault."""


class _NetworkError(ValueError):
    """The network raised an exception of its own."""


class Reader:
    """Reads the planned layers of a module, or of X itself where there is no module.

    `borrow` lends a replica of the module for each call of `read`, so that none inherits what the
    network changed in itself, as BigBird switches its attention on meeting a short row.
    """

    def __init__(
        self,
        borrow: Callable[[], AbstractContextManager[nn.Module | None]],
        plan: Plan,
        device: torch.device,
        batch_size: int | str,
    ) -> None:
        self.plan, self.device, self._borrow, self._batch_size = plan, device, borrow, batch_size
        names = {Site(*layer["site"]): name for name, layer in plan["layers"].items()}
        self._of_inputs = {site: name for site, name in names.items() if site[:3] == INPUT[:3]}
        self._inner = {site: name for site, name in names.items() if site not in self._of_inputs}
        self._randomness = OwnRandomness(device, names=plan["generators"])
        strips = any(padding["strip"] != "none" for padding in plan["paddings"])
        self.regroups = bool(self._inner) and (strips or plan["varies"])
        """Whether it pays to be given many batches at once."""

    def batch_size(self, batch: Batch | None = None) -> int:
        """Resolve "auto" from the size of the network's widest tensor, on rows like these."""
        if self._batch_size != "auto":
            return int(self._batch_size)
        growth = row_size(batch) / self.plan["row_size"] if batch and self.plan["row_size"] else 1
        rows = memory.block_rows(int(_PARTS_OF_A_BLOCK * self.plan["row_bytes"] * growth))
        return max(2, min(rows if self.device.type == "cpu" else 64 * rows, _MOST_ROWS))

    def read(
        self, batches: list[Batch], advance: Callable[[int], Any] = int, n_read: int = 0
    ) -> Block:
        """Return a matrix for each layer, with the batches' rows or marked tokens in order.

        `advance` is told of the rows that have gone through the network. `n_read` rows of X
        came before these.
        """
        with self._borrow() as module:
            dtype = self.plan["dtype"] if module is None else None
            runs = nn.Identity() if module is None else module
            self._feeder = Feeder(runs, self.plan["casts"], self.device, dtype)
            self._advance = advance
            return self._read(*self._numbered(batches, n_read))

    def _read(self, batches: list[Batch], n_slots: int) -> Block:
        found: Block = {}
        try:
            if self._of_inputs:
                found |= concatenate([self._read_inputs(batch) for batch in batches])
            for slots, block in self._run(batches) if self._inner else ():
                if len(slots) == n_slots:
                    found |= block
                    continue
                for name, rows in block.items():
                    if name not in found:
                        found[name] = rows.new_empty((n_slots, rows.shape[1]))
                    check_width(name, rows.shape[1], found[name].shape[1])
                    found[name][slots] = rows
        except (_LayerError, _NetworkError) as error:
            raise ValueError(*error.args) from error.__cause__
        return {name: found[name] for name in self.plan["layers"]}

    def _numbered(self, batches: list[Batch], n_read: int) -> tuple[list[Batch], int]:
        """Check the batches, and give each row or marked token its place in the result."""
        numbered, start = [], 0
        for batch in batches:
            inputs = without_words(batch)
            self._feeder.check_names(inputs)
            for padding in self.plan["paddings"]:
                check_padding(inputs, padding)
            if not self.plan["tokens"]:
                slots = torch.arange(start, start := start + n_rows_of(batch))
            else:
                marks = marked_tokens(batch, self.plan)
                slots = torch.full(marks.shape, -1)
                slots[marks] = torch.arange(start, start := start + int(marks.sum()))
            rows = torch.arange(n_read, n_read := n_read + n_rows_of(batch))
            numbered.append(inputs | {SLOTS: slots, ROWS: rows})
        return numbered, start

    def _read_inputs(self, batch: Batch) -> Block:
        """Read X itself, as it was given."""
        inputs = self._feeder.cast(without(batch, SLOTS, ROWS), copy=False)
        return {
            name: self._to_rows(name, Value(input_tensor(inputs, site.entry)), batch)
            for site, name in self._of_inputs.items()
        }

    def _run(self, batches: list[Batch]) -> Iterator[tuple[Tensor, Block]]:
        """Yield the layers for some rows at a time, with their places in the result."""
        for group in by_length(batches, self.plan["paddings"]):
            try:
                yield from self._run_in_parts(group)
            except _NetworkError:
                if all(padding["strip"] == "none" for padding in self.plan["paddings"]):
                    raise
                # These rows need their padding, as those shorter than a kernel do.
                for batch in batches:
                    if (rows := torch.isin(batch[ROWS], group[ROWS])).any():
                        yield from self._run_in_parts(pick(batch, rows))

    def _run_in_parts(self, batch: Batch) -> Iterator[tuple[Tensor, Block]]:
        n_rows, size = n_rows_of(batch), self.batch_size(without(batch, SLOTS, ROWS))
        if self.plan["sorts_rows"]:
            size = 1
        elif ITEMS in batch:
            size = n_rows
        elif self._batch_size == "auto":  # Parts of equal size, so that the last is not tiny.
            size = math.ceil(n_rows / math.ceil(n_rows / size))
        for rows in memory.blocks(n_rows, size):
            part = pick(batch, rows)
            slots = part[SLOTS][part[SLOTS] >= 0]
            self._advance(n_rows_of(part))
            if n_rows_of(part) > 1 or self.plan["takes_one_row"]:
                yield slots, self._forward(part)
            else:
                twice = self._forward(pick(part, [0, 0]))
                yield slots, pick(twice, slice(len(slots)))

    def _forward(self, batch: Batch) -> Block:
        def keep(site: Site, value: Value) -> Tensor:
            return self._to_rows(self._inner[site], value, batch)

        inputs = self._feeder.cast(without(batch, SLOTS, ROWS))
        try:
            with self._randomness.active():
                found = capture(self._feeder, inputs, self._inner, keep)
        except (_LayerError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise _NetworkError(*forward_error(error, inputs, int(batch[ROWS][0])).args) from error
        if missing := [name for site, name in self._inner.items() if site not in found]:
            raise ValueError(f"The network does not reach layer {missing[0]!r} on every batch.")
        return {name: found[site] for site, name in self._inner.items()}

    def _to_rows(self, name: str, value: Value, batch: Batch) -> Tensor:
        try:
            rows = self._pooled(self.plan["layers"][name], value, batch)
        except Exception as error:
            raise _LayerError(f"Cannot read layer {name!r}. {error}") from error
        rows = rows.to(
            self.device, self.plan["dtype"], copy=True, memory_format=torch.contiguous_format
        )
        return rows.view(len(rows), math.prod(rows.shape[1:]))

    def _pooled(self, layer: Layer, value: Value, batch: Batch) -> Tensor:
        pooling, fitted, n_rows = layer["pooling"], layer["shape"], n_rows_of(batch)
        tensor = rows_first(value.tensor, layer["row_axis"], n_rows)
        shape, axis = tuple(tensor.shape[1:]), pooling["tokens"] or 0
        flat = pooling["method"] == "flatten"
        # Rows of one size that come flat or as images are the same rows.
        reshaped = flat and len(shape) != len(fitted) and math.prod(shape) == math.prod(fitted)
        resized = flat and not pooling["masked"] and shape != fitted
        if len(tensor) != n_rows or ((resized or len(shape) != len(fitted)) and not reshaped):
            raise ValueError(
                f"Its rows have shape {shape}, but had shape {fitted} in fit. Resize X, or use "
                "pooling='mean', whose width does not depend on the size of the input."
            )
        if self.plan["tokens"]:
            assert layer["follows"] is not None
            marks = at_resolution(batch[SLOTS] >= 0, shape[axis], layer["follows"][1])
            return tensor.movedim(axis + 1, 1)[marks.to(tensor.device)]
        if value.lengths is not None:
            real: Tensor | None = torch.arange(shape[0]) < value.lengths.cpu()[:, None]
        else:
            real = self._real_positions(layer, batch, shape[axis] if shape else 0)
        real = None if real is None else real.to(tensor.device)
        pooled = pool(tensor.to(self.plan["dtype"]), pooling, real)
        return _with_length(pooled, real, fitted[axis]) if flat and pooling["masked"] else pooled

    def _real_positions(self, layer: Layer, batch: Batch, size: int) -> Tensor | None:
        """Mark the positions that count on the layer's axis of tokens, unless all do."""
        paddings = self.plan["paddings"]
        names = [name for name, value in layer["unplaced"].items() if (batch[name] != value).any()]
        hidden = (paddings[index] for index in layer["hides"])
        names += [padding["name"] for padding in hidden if not real_positions(batch, padding).all()]
        if not names:
            if layer["follows"] is None:
                return None
            index, align, stride = layer["follows"]
            real = real_positions(batch, paddings[index])
            if real.all() and (align == "end" or size == real.shape[1]):
                return None
            if align == "start":
                return at_resolution(real, size, align)
            if size <= real.shape[1] or real[:, 0].all():  # Else a prefix stands ahead of padding.
                return at_stride(real, size, stride)
            names = [paddings[index]["name"]]
        raise ValueError(
            f"X{f'[{names[0]!r}]' * bool(names[0])} marks padding that cannot be placed among the "
            f"layer's positions, of shape {layer['shape']}, so that padding cannot be left out. "
            "Choose a layer that is a vector, or pass a list of rows without padding."
        )


def marked_tokens(batch: Batch, plan: Plan) -> Tensor:
    """Mark the tokens that are rows: one for each word if X has words, else all real ones."""
    return batch[WORDS] if WORDS in batch else real_positions(batch, plan["paddings"][0])


def _with_length(tokens: Tensor, real: Tensor | None, length: int) -> Tensor:
    """Add or drop trailing padding, so that flattened rows have the width that they had in fit."""
    longest = tokens.shape[1] if real is None else int(real.sum(dim=1).max())
    if longest > length:
        raise ValueError(
            f"A row has {longest} tokens, and pooling='flatten' was fitted on {length}. "
            "Use pooling='mean', or fit on numbers that are padded to the longest row of all."
        )
    missing = max(0, length - tokens.shape[1])
    zeros = tokens.new_zeros((len(tokens), missing, *tokens.shape[2:]))
    return torch.cat([tokens[:, :length], zeros], dim=1)
