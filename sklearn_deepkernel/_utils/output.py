"""A transformer's result, filled block by block."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from . import memory
from .arrays import to_numpy

_REMEDY = "Call transform on parts of the rows, or lower n_components or the layer's size."


class Output:
    """Rows that are written in order. If their number is known, they are never held twice."""

    def __init__(self, n_rows: int | None, n_columns: int, dtype: torch.dtype) -> None:
        require_output(n_rows, n_columns, dtype)
        self._free = memory.empty((n_rows or 0, n_columns), dtype)
        self._whole = self._free
        self._extra: list[Tensor] = []

    def next(self, n_rows: int) -> Tensor:
        """Return the place for the next rows."""
        if n_rows <= len(self._free) and not self._extra:
            place, self._free = self._free[:n_rows], self._free[n_rows:]
            return place
        self._extra.append(self._free.new_empty(n_rows, self._free.shape[1]))
        return self._extra[-1]

    def array(self) -> np.ndarray:
        """Return all the rows."""
        filled = self._whole[: len(self._whole) - len(self._free)]
        return to_numpy(torch.cat([filled, *self._extra]) if self._extra else filled)


def stack_blocks(blocks: Iterator[np.ndarray], n_rows: int | None) -> np.ndarray:
    """Concatenate consecutive blocks. If their rows' number is known, they are never held twice."""
    first = next(blocks)
    if n_rows is None or len(first) >= n_rows:
        return np.concatenate([first, *blocks])
    memory.require(n_rows * first[:1].nbytes, f"The output for {n_rows:,} rows", _REMEDY)
    stacked, filled = np.empty((n_rows, *first.shape[1:]), first.dtype), 0
    for block in itertools.chain([first], blocks):
        if filled + len(block) > n_rows:  # A stream may announce too few.
            return np.concatenate([stacked[:filled], block, *blocks])
        stacked[filled : filled + len(block)] = block
        filled += len(block)
    return stacked[:filled]


def require_output(n_rows: int | None, n_columns: int, dtype: torch.dtype) -> None:
    """Refuse a result that cannot fit in memory."""
    memory.require(
        (n_rows or 0) * n_columns * dtype.itemsize,
        f"The output of {n_rows or 0:,} × {n_columns:,} features",
        _REMEDY,
    )
