"""Rows that are at hand: arrays, data frames, sparse matrices, and dicts of those."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._cache import row_fingerprints
from .._utils.arrays import to_numpy, to_tensor
from .._utils.memory import blocks

Batch = dict[str, Tensor]
"""A network's inputs for some rows, by name. The tensors may be the user's own memory."""
Labels = np.ndarray | None

PLAIN = ""
"""The name of the only input, where X is not a dict."""
NO_ROWS = "X has 0 samples; at least 1 is needed."
_LABEL_KEYS = ("labels", "label")


class Table:
    """Inputs with the same number of rows, which can be read in any order and many times."""

    def __init__(self, columns: dict[str, Any], labels: Labels = None) -> None:
        lengths = {name or "X": column.shape[0] for name, column in columns.items()}
        if labels is not None:
            lengths["the labels"] = len(labels)
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"X must hold numeric inputs with one row for each sample; got lengths {lengths}."
            )
        self.columns, self.labels = columns, labels
        self.n_rows: int = next(iter(lengths.values()))
        if self.n_rows == 0:
            raise ValueError(NO_ROWS)

    def take(self, rows: slice | np.ndarray) -> Batch:
        """Return some rows as dense tensors."""
        parts = {name: column[rows] for name, column in self.columns.items()}
        return {
            name: to_tensor(part.toarray() if scipy.sparse.issparse(part) else part)
            for name, part in parts.items()
        }

    def sample(self) -> Batch:
        """Return two rows to try a network on, different ones if a few tries find any."""
        last = self.n_rows - 1
        for other in (last, last // 2, last // 3, min(1, last)):
            sample = self.take(np.array([0, other]))
            if not all(torch.equal(*pair) for pair in sample.values()):
                break
        return sample

    def fingerprints(self) -> np.ndarray:
        """Return a number for each row, which is equal for equal rows."""
        return row_fingerprints(list(self.columns.values()))

    def batches(self, size: int) -> Iterator[tuple[Batch, Labels]]:
        """Yield all rows in order, with their labels if X carries any."""
        for rows in blocks(self.n_rows, size):
            yield self.take(rows), None if self.labels is None else self.labels[rows]


def is_dict(X: Any) -> bool:
    """Tell named inputs from a DOK sparse matrix, which is a dict too."""
    return isinstance(X, Mapping) and not scipy.sparse.issparse(X)


def to_table(inputs: Any, labels: Any = None, pad_id: int = 0) -> Table:
    """Convert an array-like, or a dict of them, which may hold the labels too."""
    if not is_dict(inputs):
        columns = {PLAIN: _to_numbers(inputs, "X")}
    else:
        entries = {str(name): value for name, value in inputs.items() if not _is_text(value)}
        for key in _LABEL_KEYS:
            entries.pop(key, None)
            labels = inputs.get(key) if labels is None else labels
        if "attention_mask" in entries:
            entries = _padded(entries, pad_id)
        columns = {name: _to_numbers(value, f"X[{name!r}]") for name, value in entries.items()}
    return Table(columns, None if labels is None else _to_labels(labels))


def collate(items: Sequence[Any], pad_id: int = 0) -> Table:
    """Stack a dataset's items, which are inputs or (inputs, label) pairs."""
    inputs, labels = zip(*map(split_labels, items), strict=True)
    stacked: Any = list(inputs)
    if isinstance(inputs[0], Mapping):
        stacked = {name: [row[name] for row in inputs] for name in inputs[0]}
    return to_table(stacked, None if labels[0] is None else list(labels), pad_id)


def split_labels(item: Any) -> tuple[Any, Any]:
    """Split what a Dataset or DataLoader yields into its inputs and its labels, if any."""
    if not isinstance(item, tuple | list) or all(np.isscalar(part) for part in item):
        return item, None
    several = isinstance(item[0], tuple | list) and any(map(torch.is_tensor, item[0]))
    if len(item) > 2 or several:
        raise ValueError(
            "X yields several inputs by position, so their roles are unknown. Yield inputs or "
            "(inputs, label), where several inputs are a dict named like forward's arguments."
        )
    return item[0], item[1] if len(item) == 2 else None


def _is_text(value: Any) -> bool:
    """Tell an entry such as the raw sentence or a file name, which is no input to a network."""
    if isinstance(value, list | tuple | np.ndarray) and np.ndim(value[:1]) == 1 and len(value):
        return isinstance(value[0], str)
    return value is None


def _padded(entries: dict[str, Any], pad_id: int) -> dict[str, Any]:
    """Pad the output of a tokenizer that was called without padding."""
    mask = entries["attention_mask"]
    if not isinstance(mask, list) or not mask or np.isscalar(mask[0]):
        return entries
    lengths = [len(row) for row in mask]
    padded = dict(entries)
    for name, rows in entries.items():
        if [len(row) if np.ndim(row) else None for row in rows] == lengths:
            padded[name] = torch.nn.utils.rnn.pad_sequence(
                [to_tensor(row) for row in rows],
                batch_first=True,
                padding_value=pad_id if name == "input_ids" else 0,
            )
    return padded


def _to_numbers(value: Any, name: str) -> Any:
    """Return a tensor, array or CSR matrix of real numbers, uncopied where possible."""
    if scipy.sparse.issparse(value):
        return value.tocsr()
    if isinstance(value, Tensor) and value.ndim and not value.is_complex():
        return value.detach().to_dense()
    try:
        array = _to_array(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold numbers, in rows of one shape. Encode text and categories, pad "
            f"sequences and resize images first. ({error})"
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"{name} must be an array of real numbers with one row for each sample; got dtype "
            f"{array.dtype} and shape {array.shape}. Text goes through a tokenizer first."
        )
    return array


def _to_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return to_numpy(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return np.stack([to_numpy(row) for row in value])
    if isinstance(value, list | tuple) and value and scipy.sparse.issparse(value[0]):
        return scipy.sparse.vstack(value).toarray()
    return np.asarray(value)


def _to_labels(value: Any) -> Labels:
    """Return the labels, or None for ones that no estimator can use, such as boxes or masks."""
    try:
        labels = _to_array(value)
    except ValueError:
        return None
    return labels if labels.ndim in (1, 2) else None
