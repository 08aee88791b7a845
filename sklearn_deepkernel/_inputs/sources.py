"""Whatever users pass as X, as a source of batches."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.utils import data

from .._utils.randomness import Draws, OwnRandomness
from .chunks import Chunked, LazyRows
from .containers import count_rows, holds_items, is_tuple_of_inputs
from .conversion import (
    NAME_THE_PARTS,
    as_array,
    collate,
    first_uneven_row,
    is_object,
    single_rows,
    split_entries,
    split_labels,
    table_of,
    to_labels,
)
from .loaders import (
    check_fixed_order,
    generators_of,
    has_placeholder_labels,
    with_own_generator,
)
from .objects import collates_objects, feed_objects, positions_of
from .raw import RowError
from .signatures import Signature, by_parameter, is_named_mask
from .tables import NO_ROWS, PLAIN, Batch, Labels, Table, by_position, concatenate, shapes

# Items that are fetched from a Dataset before the size of a batch is known.
_FIRST_ITEMS = 2
# What a raw row such as a photograph takes cannot be known.
_MOST_RAW_ITEMS = 64

Source = Table | Chunked


class Stream(Chunked):
    """The rows of a Dataset or DataLoader, read once and together with their labels.

    `process` makes a source of some rows if they are raw, and else returns None.
    """

    def __init__(
        self,
        X: Any,
        module: nn.Module | None,
        process: Callable[[Any], Source | None] | None = None,
    ) -> None:
        super().__init__()
        self.n_rows = count_rows(X)
        self._X, self._module, self._process = X, module, process
        self._size, self._of_objects = _FIRST_ITEMS, False
        self._held: list[Table] = []
        self._coming = self._fetch()
        if next(self.peek(), None) is None:
            raise ValueError(NO_ROWS)

    def _peek(self) -> Iterator[Table]:
        yield from list(self._held)
        for table in self._coming:
            self._held.append(table)
            yield table

    def tables(self, size: int) -> Iterator[Table]:
        self._size = size if self._process is None else min(size, _MOST_RAW_ITEMS)
        return itertools.chain(self._held, self._coming)

    def bind(self, module: nn.Module) -> nn.Module:
        return feed_objects(module, self._X) if self._of_objects else module

    def _fetch(self) -> Iterator[Table]:
        """Yield the tables. What shuffling or augmentation draws comes from a fixed seed."""
        X, generators = with_own_generator(self._X), generators_of(self._X)
        repeatable = not isinstance(getattr(X, "dataset", X), data.IterableDataset)

        def first_rows() -> Batch:
            return next(self._read(X)).take(slice(None))

        with OwnRandomness(names=(), generators=generators).active():
            draws, tables = Draws(), self._read(X)
            table = next(tables, None)
            names = draws.found(first_rows if repeatable and table else None)
        randomness = OwnRandomness(names=names, generators=generators)
        if repeatable and (names or generators):
            if X is not self._X:
                X.generator.manual_seed(0)
            tables = self._read(X)
            with randomness.active():
                table = next(tables, None)
        while table is not None:
            yield table
            with randomness.active():
                table = next(tables, None)

    def _read(self, X: Any) -> Iterator[Table]:
        labelled, start = not has_placeholder_labels(X), 0
        for inputs, labels in self._chunks(X):
            if is_object(inputs):
                raise ValueError(
                    f"X yields batches of type {type(inputs).__name__}, whose rows cannot be taken "
                    "apart to find each layer's rows. Give the DataLoader a dataset of single "
                    "samples, a batch_size, and a collate_fn that joins them."
                )
            try:
                yield from self._tables_of(inputs, labels if labelled else None)
            except RowError as error:
                raise RowError(start + error.args[0], error.args[1]) from error.__cause__
            start += count_rows(inputs) or 0

    def _tables_of(self, inputs: Any, labels: Any) -> Iterator[Table]:
        if self._process is None or (source := self._process(inputs)) is None:
            yield from _in_memory(inputs, labels, self._module).tables(1)
            return
        labels = to_labels(labels)
        for table in source.tables(1):
            if labels is not None:
                table.labels, labels = labels[: table.n_rows], labels[table.n_rows :]
            yield table

    def _chunks(self, X: Any) -> Iterator[tuple[Any, Any]]:
        if collates_objects(X):
            self._of_objects = True
            yield from positions_of(X)
        elif self._process and getattr(X, "collate_fn", None) is data.default_collate:
            X = copy.copy(X)
            X.collate_fn = list  # torch refuses images, and transposes pairs and lists of words.
            yield from map(collate, X)
        elif isinstance(X, data.DataLoader):
            yield from map(split_labels, X)
        else:
            iterable = isinstance(X, data.IterableDataset)
            items = iter(X) if iterable else (X[i] for i in range(len(X)))
            while chunk := list(itertools.islice(items, self._size)):
                yield collate(chunk)


def open_source(X: Any, module: nn.Module | None = None, *, any_order: bool = True) -> Source:
    """Wrap X for reading in batches. The module, if any, says how it takes its inputs."""
    if not any_order:
        check_fixed_order(X)
    if isinstance(X, Table):
        named = by_parameter(X.columns, module)
        return X if named is X.columns else Table(named, X.labels, X.aside)
    if type(X) is data.TensorDataset:
        return _in_memory(*split_labels(X.tensors), module)
    if isinstance(X, list) and holds_items(X):
        return _in_memory(*collate(X), module)
    if isinstance(X, data.Dataset | data.DataLoader) or holds_items(X):
        return Stream(X, module)
    if module is not None and hasattr(X, "columns") and _takes_columns(module, X.columns):
        return _in_memory({name: np.asarray(X[name])[:, None] for name in X.columns}, None, module)
    several = module is not None and is_tuple_of_inputs(X)
    return _in_memory(by_position(X) if several else X, None, module)


def _in_memory(inputs: Any, labels: Any, module: nn.Module | None) -> Source:
    """Wrap rows that are in memory: as one table, or one by one if they differ in shape."""
    pad_id = getattr(getattr(module, "config", None), "pad_token_id", None) or 0
    entries, labels, aside = split_entries(inputs, labels, pad_id)
    entries = by_parameter(entries, module)
    uneven = [row for row in map(first_uneven_row, entries.values()) if row]
    if not uneven:
        table = table_of(entries, labels, aside)
        if module is not None and _labels_are_a_mask(table, module):
            raise ValueError(
                "X yields pairs, which are taken for (input, label), but the second part marks the "
                f"input's padding, and the network would not get it. {NAME_THE_PARTS}"
            )
        return table
    lengths = {name or "X": len(value) for name, value in entries.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"X must hold inputs with one row for each sample; got lengths {lengths}.")
    prepare = partial(single_rows, entries, labels, aside)
    return LazyRows(max(lengths.values()), prepare, possible=prepare(uneven))


def _labels_are_a_mask(table: Table, module: nn.Module) -> bool:
    """Tell labels that mark a filler at the rows' ends, where ``forward`` takes a mask."""
    marks, inputs = table.labels, table.columns.get(PLAIN)
    if marks is None or inputs is None or marks.ndim != 2 or inputs.shape[:2] != marks.shape:
        return False
    if not (np.isin(marks, (0, 1)).all() and any(map(is_named_mask, Signature.of(module).names))):
        return False
    if np.count_nonzero(np.diff(marks), axis=1).max() != 1:
        return False
    values = as_array(table.take(slice(None))[PLAIN])
    sides = (values[marks == mark] for mark in (0, 1))
    return any(len(side) > 1 and (side == side[0]).all() for side in sides)


def gather(source: Source) -> Table:
    """Read a source into memory, for work that needs its rows more than once."""
    if isinstance(source, Table):
        return source
    batches, labels = zip(*source.batches(256), strict=True)
    if any(shapes(batch) != shapes(batches[0]) for batch in batches):
        raise ValueError("The batches of X differ in shape. Pad all rows to one length.")
    return Table(concatenate(batches), join_labels(labels))


def join_labels(parts: Any) -> Labels:
    """Concatenate the labels of consecutive batches, if all have labels."""
    if any(part is None for part in parts):
        return None
    if len({part.shape[1:] for part in parts}) > 1:  # Labels of tokens, in rows of many lengths.
        return np.fromiter(itertools.chain.from_iterable(parts), object)
    return np.concatenate(parts)


def _takes_columns(module: nn.Module, columns: Any) -> bool:
    """Tell a module written for skorch, which passes a data frame column by column."""
    names, required, takes_any = Signature.of(module)
    return (takes_any and not names and not required) or all(name in names for name in columns)
