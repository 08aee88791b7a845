"""From arrays, data frames, sparse matrices, dicts and a dataset's items to tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._utils.arrays import to_numpy, to_tensor
from .tables import PLAIN, Labels, Table, by_position

LABEL_KEYS = ("labels", "label")
NAME_THE_PARTS = (
    "Yield ((ids, mask), label), or a dict with the names that forward takes, as "
    "torch.utils.data.StackDataset(input_ids=ids, attention_mask=mask, labels=y) does."
)
_RAW = (
    "For text, images or audio, pass a Hugging Face name as network, or "
    "make_pipeline(tokenizer, module), where a processor or a FunctionTransformer will do too. "
    "Raw rows are not read from a dict."
)


def is_object(inputs: Any) -> bool:
    """Tell a batch such as a graph, which has no rows that could be picked."""
    known = Tensor | np.ndarray | Mapping | list | tuple
    array_like = hasattr(inputs, "__array__") or scipy.sparse.issparse(inputs)
    return isinstance(inputs, PackedSequence) or not (isinstance(inputs, known) or array_like)


def is_dict(X: Any) -> bool:
    """Tell named inputs from a DOK sparse matrix, which is a dict too."""
    return isinstance(X, Mapping) and not scipy.sparse.issparse(X)


def to_table(inputs: Any) -> Table:
    """Convert an array-like, or a dict of them, which may hold the labels too."""
    return table_of(*split_entries(inputs, None, pad_id=0))


def split_entries(
    inputs: Any, labels: Any, pad_id: int
) -> tuple[dict[str, Any], Labels, dict[str, Any]]:
    """Return the inputs by name, the labels, and the entries that are named like labels."""
    if not is_dict(inputs):
        return {PLAIN: inputs}, to_labels(labels), {}
    entries = {str(name): value for name, value in inputs.items() if not is_text(value)}
    if entries.keys() <= {*LABEL_KEYS}:
        raise ValueError(f"X has no inputs of numbers among {list(inputs)}. {_RAW}")
    aside = {}
    for key in LABEL_KEYS:
        labels = inputs.get(key) if labels is None else labels
        if key in entries:
            with suppress(ValueError, TypeError):  # Boxes, say, which no batch could hold.
                aside[key] = _to_numbers(entries.pop(key), key)
    return _padded(entries, pad_id), to_labels(labels), aside


def table_of(entries: dict[str, Any], labels: Labels, aside: dict[str, Any]) -> Table:
    """Convert each input to numbers."""
    columns = {n: _to_numbers(v, f"X[{n!r}]" if n else "X") for n, v in entries.items()}
    return Table(columns, labels, aside)


def is_ragged(value: Any) -> bool:
    """Tell a list or column of arrays that differ in shape."""
    return first_uneven_row(value) > 0


def first_uneven_row(value: Any) -> int:
    """Return the first row of a list or column of arrays whose shape is another, or else 0."""
    value = as_list(value)
    if not isinstance(value, list | tuple) or not value or np.isscalar(value[0]):
        return 0
    first = _shape(value[0])
    return next((position for position, row in enumerate(value) if _shape(row) != first), 0)


def _shape(row: Any) -> tuple[int, ...]:
    if isinstance(row, list | tuple):
        return (len(row), *(_shape(row[0]) if row else ()))
    return getattr(row, "shape", ())


def single_rows(
    entries: dict[str, Any], labels: Labels, aside: dict[str, Any], positions: Iterable[int]
) -> Iterator[Table]:
    """Yield a table for each of these rows, where they differ in shape. None is padded."""
    entries = {name: as_list(value) for name, value in entries.items()}
    for row in positions:
        one = slice(row, row + 1)
        table = table_of(
            {name: value[one] for name, value in entries.items()},
            None if labels is None else labels[one],
            {name: value[one] for name, value in aside.items()},
        )
        if any(0 in column.shape for column in table.columns.values()):
            raise ValueError(f"Row {row} of X is empty.")
        yield table


def collate(items: Sequence[Any]) -> tuple[Any, Any]:
    """Turn a dataset's items, which are inputs or (inputs, label) pairs, into inputs and labels."""
    inputs, labels = zip(*map(split_labels, items), strict=True)
    stacked: Any = list(inputs)
    if isinstance(inputs[0], Mapping):
        stacked = {name: [row[name] for row in inputs] for name in inputs[0]}
    return stacked, None if labels[0] is None else list(labels)


def split_labels(item: Any) -> tuple[Any, Any]:
    """Split what a Dataset or DataLoader yields into its inputs and its labels, if any."""
    plain = not isinstance(item, tuple | list) or isinstance(item, PackedSequence)
    if type(item) is tuple and len(item) == 2 and isinstance(item[0], str):
        return item
    if plain or all(np.isscalar(part) for part in item):
        return item, None
    if len(item) > 2:
        raise ValueError(
            "X yields several inputs by position, and nothing says which of them, if any, is the "
            f"label. {NAME_THE_PARTS}"
        )
    inputs = item[0]
    if type(inputs) in (tuple, list) and any(getattr(part, "shape", ()) for part in inputs):
        inputs = by_position(inputs)
    return inputs, item[1] if len(item) == 2 else None


def is_text(value: Any) -> bool:
    """Tell an entry such as the raw sentence or a file name, which is no input to a network."""
    if isinstance(value, list | tuple | np.ndarray) and np.ndim(value[:1]) == 1 and len(value):
        return isinstance(value[0], str)
    return value is None or isinstance(value, str)


def _padded(entries: dict[str, Any], pad_id: int) -> dict[str, Any]:
    """Pad the output of a tokenizer that was called without padding."""
    mask = entries.get("attention_mask")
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
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ValueError(f"{name} has masked values. Say what they are with {name}.filled(value).")
    try:
        array = _to_array(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold numbers, in rows of one shape ({error}). {_remedy(value)}"
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"{name} must be an array of real numbers with one row for each sample; got dtype "
            f"{array.dtype} and shape {array.shape}. {_remedy(array if array.ndim else value)}"
        )
    return array


def _remedy(value: Any) -> str:
    """Say how to make numbers of something that holds none."""
    if not isinstance(value, Sized):
        return f"Pass an array, a list, a Dataset or a DataLoader, not a {type(value).__name__}."
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT":
        return "Convert it to floats first."
    if len(getattr(value, "columns", ())) > 2:
        return "Encode and impute its columns, as by make_pipeline(ColumnTransformer(...), module)."
    return _RAW


def as_list(value: Any) -> Any:
    """Unpack a column whose cells hold arrays, as a data frame keeps embeddings."""
    if isinstance(value, Tensor) or getattr(value, "shape", (0, 0))[1:] not in ((), (1,)):
        return value
    cells = np.asarray(value)
    nested = cells.dtype == object and cells.size and np.ndim(cells.flat[0])
    return list(cells.ravel()) if nested else value


def as_array(value: Any) -> np.ndarray:
    """Do as ``np.asarray``, also for a tensor on any device or of any dtype."""
    return to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)


def _to_array(value: Any) -> np.ndarray:
    value = as_list(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return np.stack([to_numpy(row) for row in value])
    if isinstance(value, list | tuple) and value and scipy.sparse.issparse(value[0]):
        return scipy.sparse.vstack(value).toarray()
    return as_array(value)


def to_labels(value: Any) -> Labels:
    """Return the labels, or None for ones that no estimator can use, such as boxes or masks."""
    if value is None:
        return None
    if is_ragged(value):  # A list of labels for each row's tokens.
        rows = [_to_array(row) for row in value]
        return np.fromiter(rows, object) if all(row.ndim == 1 for row in rows) else None
    try:
        labels = _to_array(value)
    except ValueError:
        return None
    return labels if labels.ndim in (1, 2) else None
