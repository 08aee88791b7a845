"""Whatever users pass as X, as a source of batches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import skorch.dataset
import torch
from sklearn.utils import _safe_indexing
from torch import Tensor, nn
from torch.utils import data

from .._utils.randomness import Draws, OwnRandomness
from .chunks import Chunked, Prepared
from .conversion import (
    collate,
    is_dict,
    is_object,
    odd_row,
    rows_of,
    split_entries,
    split_labels,
    table_of,
    to_labels,
    to_table,
)
from .objects import collates_objects, feed_objects, positions_of
from .raw import RowError
from .signatures import Signature, by_parameter
from .tables import NO_ROWS, Batch, Labels, Table, by_position

# Items that are fetched from a Dataset before the size of a batch is known.
_FIRST_ITEMS = 2
_MOST_INPUTS = 8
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
        X, generators = with_own_generator(self._X), _generators(self._X)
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
            yield from _at_hand(inputs, labels, self._module).tables(1)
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
        return _at_hand(*split_labels(X.tensors), module)
    if isinstance(X, list) and _holds_items(X):
        return _at_hand(*collate(X), module)
    if isinstance(X, data.Dataset | data.DataLoader) or _holds_items(X):
        return Stream(X, module)
    if module is not None and hasattr(X, "columns") and _takes_columns(module, X.columns):
        return to_table({name: np.asarray(X[name])[:, None] for name in X.columns})
    several = module is not None and is_tuple_of_inputs(X)
    return _at_hand(by_position(X) if several else X, None, module)


def _at_hand(inputs: Any, labels: Any, module: nn.Module | None) -> Source:
    """Wrap rows that are in memory: as one table, or one by one if they differ in shape."""
    pad_id = getattr(getattr(module, "config", None), "pad_token_id", None) or 0
    entries, labels, aside = split_entries(inputs, labels, pad_id)
    entries = by_parameter(entries, module)
    odd_rows = [row for row in map(odd_row, entries.values()) if row]
    if not odd_rows:
        return table_of(entries, labels, aside)
    lengths = {name or "X": len(value) for name, value in entries.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"X must hold inputs with one row for each sample; got lengths {lengths}.")
    prepare = partial(rows_of, entries, labels, aside)
    return Prepared(max(lengths.values()), prepare, possible=prepare(odd_rows))


def is_tuple_of_inputs(X: Any) -> bool:
    """Tell a few arrays with the same rows, which are several inputs, from a tuple of rows."""
    if not (isinstance(X, tuple) and all(getattr(part, "shape", ()) for part in X)):
        return False
    if len(X) > _MOST_INPUTS and len({part.dtype for part in X}) == 1:
        return False
    return len({part.shape[0] for part in X}) == 1


def take_rows(X: Any, rows: np.ndarray | None) -> Any:
    """Return some rows of X or y in the type that they came in, or all for None."""
    if rows is None or X is None:
        return X
    if isinstance(X, Table):
        return Table(take_rows(X.columns, rows), None, take_rows(X.aside, rows))
    if hasattr(X, "tocsr"):
        return X.tocsr()[rows]
    if isinstance(X, Mapping):
        return {name: take_rows(value, rows) for name, value in X.items()}
    if isinstance(X, data.Dataset):
        return data.Subset(X, rows.tolist())
    if is_tuple_of_inputs(X):
        return tuple(take_rows(part, rows) for part in X)
    return X[rows] if isinstance(X, Tensor) else _safe_indexing(X, rows)


def check_fixed_order(X: Any) -> None:
    """Refuse a DataLoader that does not give all its rows in the same order every time."""
    if not keeps_order(X):
        raise ValueError(
            "X is a DataLoader that shuffles or drops rows, so they would not line up with y or "
            "with the result. Use shuffle=False and drop_last=False. To fit or score on a "
            "shuffling loader, let it yield the labels and leave y out."
        )


def check_distinct_rows(X: Any) -> None:
    """Refuse a DataLoader that gives a row more than once, as it would land in two folds."""
    sampler = getattr(getattr(X, "batch_sampler", None), "sampler", None)
    oversamples = isinstance(sampler, data.RandomSampler) and len(sampler) > len(X.dataset)
    if getattr(sampler, "replacement", False) or oversamples:
        raise ValueError(
            "X is a DataLoader that draws rows with replacement, so copies of a row would be on "
            "both sides of a split. Use a loader with no sampler, and class_weight='balanced' "
            "if the sampler evened out the classes."
        )


def is_array_like(X: Any) -> bool:
    """Tell arrays, data frames, sparse matrices and lists of rows from dicts and datasets."""
    batched = isinstance(X, Table | data.Dataset | data.DataLoader)
    return not (batched or is_dict(X) or is_tuple_of_inputs(X) or _holds_items(X))


def count_rows(X: Any) -> int | None:
    """Return the number of rows that X announces, without reading them."""
    if isinstance(X, Table):
        return X.n_rows
    if is_dict(X):
        return next((count_rows(v) for v in X.values() if not isinstance(v, str | None)), 0)
    if is_tuple_of_inputs(X):
        return X[0].shape[0]
    if isinstance(X, data.DataLoader):
        if X.batch_size is None or not isinstance(X.sampler, Sized):
            return None
        return len(X) * X.batch_size if X.drop_last else len(X.sampler)
    if hasattr(X, "shape"):
        return next(iter(X.shape), None)
    return len(X) if isinstance(X, Sized) else None


def gather(source: Source) -> Table:
    """Read a source into memory, for work that needs its rows more than once."""
    if isinstance(source, Table):
        return source
    batches, labels = zip(*source.batches(256), strict=True)
    columns = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError("The batches of X differ in shape. Pad all rows to one length.")
        columns[name] = torch.cat(parts)
    return Table(columns, join_labels(labels))


def join_labels(parts: Any) -> Labels:
    """Concatenate the labels of consecutive batches, if all have labels."""
    if any(part is None for part in parts):
        return None
    if len({part.shape[1:] for part in parts}) > 1:  # Labels of tokens, in rows of many lengths.
        return np.fromiter(itertools.chain.from_iterable(parts), object)
    return np.concatenate(parts)


def _holds_items(X: Any) -> bool:
    """Tell a sequence of dicts or (input, label) pairs, as a fold of a Dataset is."""
    if isinstance(X, Mapping) or hasattr(X, "__array__") or hasattr(X, "tocsr"):
        return False
    if not (hasattr(X, "__getitem__") and hasattr(X, "__len__") and len(X)):
        return False
    item = X[0]
    if not (isinstance(item, tuple) and len(item) == 2):
        return isinstance(item, Mapping)
    inputs, _ = item
    parts = inputs if isinstance(inputs, tuple) and inputs else [inputs]
    return isinstance(inputs, Mapping) or any(getattr(part, "shape", ()) for part in parts)


def _takes_columns(module: nn.Module, columns: Any) -> bool:
    """Tell a module written for skorch, which passes a data frame column by column."""
    names, required, takes_any = Signature.of(module)
    return (takes_any and not names and not required) or all(name in names for name in columns)


def keeps_order(X: Any) -> bool:
    """Tell whether X gives all its rows in their own order, as far as its settings show."""
    if not isinstance(X, data.DataLoader):
        return True
    if X.drop_last or not X.in_order:
        return False
    if isinstance(X.dataset, data.IterableDataset):
        return X.num_workers <= 1
    sampler: Any = X.sampler if X.batch_sampler is None else X.batch_sampler
    if type(sampler) is data.BatchSampler and not sampler.drop_last:
        sampler = sampler.sampler
    return isinstance(sampler, data.SequentialSampler | range | list)


def with_own_generator(X: Any) -> Any:
    """Keep a loader from drawing its workers' seed globally, as it does even if it has none."""
    if isinstance(X, data.DataLoader) and X.generator is None:
        X = copy.copy(X)
        X.generator = torch.Generator().manual_seed(0)
    return X


def _generators(X: Any) -> list[torch.Generator]:
    owners = [X, getattr(X, "sampler", None)] if isinstance(X, data.DataLoader) else []
    found = [getattr(owner, "generator", None) for owner in owners]
    return [one for one in found if isinstance(one, torch.Generator)]


def has_placeholder_labels(X: Any) -> bool:
    """Tell a skorch Dataset without y, which yields zeros in its place."""
    while isinstance(X, data.DataLoader | data.Subset):
        X = X.dataset
    return isinstance(X, skorch.dataset.Dataset) and X.y is None
