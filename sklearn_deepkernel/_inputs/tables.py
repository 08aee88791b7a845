"""Batches and tables of rows in memory, and the names of their entries."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from .._cache import row_fingerprints
from .._utils.arrays import to_tensor
from .._utils.memory import blocks

Batch = dict[str, Tensor]
"""A network's inputs for some rows, by name. The tensors may be the user's own memory."""
Labels = np.ndarray | None

PLAIN = ""
"""The name of the only input, where X is not a dict."""
RESERVED = ":"
"""What the names of the entries below start with. None of them is a feature."""
WORDS = ":words"
"""Where rows are lists of words: true at the token that stands for each word."""
N_WORDS = ":n_words"
"""The number of words in a row, which exceeds those marked if the row was cut."""
ITEMS = ":items"
"""The positions of a loader's items, where its batches are objects."""
BLANK = ":blank:"
"""Starts the name of a constant that the module gets in place of a target or a weight."""
NO_ROWS = "X has 0 samples; at least 1 is needed."


class Table:
    """Inputs with the same number of rows, which can be read in any order and many times.

    `aside` has the entries of X that were taken for labels by their names. `cut` counts the rows
    that a processor cut short, under the limit that they passed.
    """

    exact = True

    def __init__(
        self,
        columns: dict[str, Any],
        labels: Labels = None,
        aside: dict[str, Any] | None = None,
        cut: dict[str, int] | None = None,
    ) -> None:
        lengths = {name or "X": column.shape[0] for name, column in columns.items()}
        if labels is not None:
            lengths["the labels"] = len(labels)
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"X must hold numeric inputs with one row for each sample; got lengths {lengths}."
            )
        self.columns, self.labels, self.aside, self.cut = columns, labels, aside or {}, cut or {}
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

    def content(self) -> Any:
        """Return what determines the rows, for a cache key."""
        return self.columns

    def batches(self, size: int) -> Iterator[tuple[Batch, Labels]]:
        """Yield all rows in order, with their labels if X carries any."""
        for rows in blocks(self.n_rows, size):
            yield self.take(rows), None if self.labels is None else self.labels[rows]

    def tables(self, size: int = 0) -> Iterator["Table"]:
        """Yield the one table, where other sources have many."""
        yield self

    peek = examples = tables

    def converted(self, convert: Callable[["Table"], "Table"]) -> "Table":
        """Return what a function makes of the table."""
        return convert(self)

    def bind(self, module: nn.Module) -> nn.Module:
        """Return the module, which takes a table's batches as they are."""
        return module


def is_positional(name: str) -> bool:
    """Tell the name that a part of a tuple of arrays is given."""
    return bool(re.fullmatch(r"\[\d+\]", name))


def by_position(parts: Sequence[Any]) -> dict[str, Any]:
    """Name the parts of a tuple of arrays."""
    return {f"[{index}]": part for index, part in enumerate(parts)}


def n_rows_of(batch: Batch) -> int:
    """Return the number of rows."""
    return len(next(iter(batch.values())))


def shapes(batch: Batch) -> dict[str, tuple[int, ...]]:
    """Return the shape of a row of each input."""
    return {name: tuple(tensor.shape[1:]) for name, tensor in batch.items()}


def row_size(batch: Batch) -> int:
    """Return the number of values in a row."""
    return sum(math.prod(tensor.shape[1:]) for tensor in batch.values())


def pick(batch: Batch, rows: slice | list[int] | Tensor) -> Batch:
    """Return some rows of a batch."""
    return {name: tensor[rows] for name, tensor in batch.items()}


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join batches whose rows have one shape. A single one is not copied."""
    if len(batches) == 1:
        return batches[0]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def without(batch: Batch, *names: str) -> Batch:
    """Return the batch without these entries."""
    return {name: tensor for name, tensor in batch.items() if name not in names}
