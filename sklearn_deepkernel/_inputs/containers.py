"""Telling what kind of container X is, and counting and taking its rows without converting them."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing
from torch import Tensor
from torch.utils import data

from .conversion import is_dict
from .tables import Table

_MOST_INPUTS = 8


def is_array_like(X: Any) -> bool:
    """Tell arrays, data frames, sparse matrices and lists of rows from dicts and datasets."""
    batched = isinstance(X, Table | data.Dataset | data.DataLoader)
    return not (batched or is_dict(X) or is_tuple_of_inputs(X) or holds_items(X))


def is_tuple_of_inputs(X: Any) -> bool:
    """Tell a few arrays with the same rows, which are several inputs, from a tuple of rows."""
    if not (isinstance(X, tuple) and all(getattr(part, "shape", ()) for part in X)):
        return False
    if len(X) > _MOST_INPUTS and len({part.dtype for part in X}) == 1:
        return False
    return len({part.shape[0] for part in X}) == 1


def holds_items(X: Any) -> bool:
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
