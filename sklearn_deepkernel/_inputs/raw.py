"""Rows that a network cannot take as they are, such as strings, pictures and file paths."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import joblib
import numpy as np
import xxhash
from torch import Tensor

from .._cache import row_fingerprints
from .._utils.arrays import to_numpy
from .conversion import as_array, is_dict
from .tables import NO_ROWS

Rows = Sequence[Any] | np.ndarray


def as_rows(X: Any) -> Rows:
    """Return X so that a position gives a row. A table of one column gives that column."""
    if isinstance(X, str | bytes) or is_dict(X) or not hasattr(X, "__len__"):
        remedy = "Pass list(X)." if isinstance(X, Iterator) else "For a single sample, pass [X]."
        raise ValueError(
            f"X must be a list, an array or a column with one entry for each sample; got a "
            f"{type(X).__name__}. {remedy}"
        )
    if len(X) == 0:
        raise ValueError(NO_ROWS)
    if not hasattr(X, "__array__"):
        return X if hasattr(X, "__getitem__") else list(X)
    array = as_array(X)
    return array[:, 0] if array.shape[1:] == (1,) and array.dtype.kind in "OUT" else array


def _is_missing(row: Any) -> bool:
    """Tell None, NaN and the missing values of pandas."""
    return row is None or type(row).__name__ == "NAType" or (isinstance(row, float) and row != row)


class RowError(ValueError):
    """A row cannot be read. The arguments are its position, and the cause."""

    def __str__(self) -> str:
        return "Row {} of X cannot be read. {}".format(*self.args)


@contextlib.contextmanager
def naming_row(position: int) -> Iterator[None]:
    """Say which row an error is about."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise RowError(position, str(error)) from error


def refuse_row(row: Any, expected: str) -> ValueError:
    """Explain that a row is not of the kind that the network takes."""
    found = "missing" if _is_missing(row) else f"of type {type(row).__name__}"
    return ValueError(f"It is {found}, and the network takes {expected}.")


def local_path(path: Any) -> Any:
    """Refuse a URL by name, where opening it as a file would only fail to find it."""
    if "://" in str(path):
        raise ValueError(f"{str(path)!r} is a URL, and none is fetched. Pass a local file's path.")
    return path


def raw_fingerprints(rows: Rows) -> np.ndarray:
    """Return a number for each row, which is equal for equal rows."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
        return row_fingerprints([rows])
    plain = (to_numpy(row) if isinstance(row, Tensor) else row for row in rows)
    texts = (row if isinstance(row, str) else joblib.hash(row) for row in plain)
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], dtype=np.uint64)
