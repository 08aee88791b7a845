"""A transformer's result, filled block by block."""

import numpy as np
import torch
from torch import Tensor

from . import memory
from .arrays import to_numpy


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


def require_output(n_rows: int | None, n_columns: int, dtype: torch.dtype) -> None:
    """Refuse a result that cannot fit in memory."""
    memory.require(
        (n_rows or 0) * n_columns * dtype.itemsize,
        f"The output of {n_rows or 0:,} × {n_columns:,} features",
        "Call transform on parts of the rows, or lower n_components or the layer's size.",
    )
