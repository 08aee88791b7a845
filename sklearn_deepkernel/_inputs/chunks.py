"""Sources whose rows are made a chunk at a time, so that they are never all in memory."""

import collections
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from .tables import Batch, Labels, Table, shapes

# Rows that are prepared once more, only to be looked at.
_EXAMPLES = 32


class Chunked(ABC):
    """Consecutive tables, which may differ in shape. It is read like a `Table`.

    `identify` gives the fingerprints of raw rows. Without it, the tables' rows are hashed.
    """

    n_rows: int | None
    exact = False
    """Whether `n_rows` is sure to be the number of rows that come."""
    labels: Labels = None

    def __init__(self, identify: Callable[[], np.ndarray] | None = None) -> None:
        self._identify = identify
        self._convert: Callable[[Table], Table] = lambda table: table
        self._fingerprints: list[np.ndarray] = []

    @abstractmethod
    def tables(self, size: int) -> Iterator[Table]:
        """Yield all rows as they come, about `size` at a time where there is a choice."""

    @abstractmethod
    def _peek(self) -> Iterator[Table]: ...

    def peek(self) -> Iterator[Table]:
        """Yield the first tables, for as long as is needed, without using them up."""
        return map(self._convert, self._peek())

    def examples(self) -> Iterator[Table]:
        """Yield tables in any order, those that show most about the rows' shapes first."""
        return self.peek()

    def converted(self, convert: Callable[[Table], Table]) -> Self:
        """Take each table through a function before it is read."""
        self._convert = convert
        return self

    def sample(self) -> Batch:
        """Return two rows to try a network on."""
        examples = self.examples()
        first = next(examples)
        sample = first.sample()
        other = next(examples, first).sample() if first.n_rows == 1 else {}
        if shapes(other) == shapes(sample):
            return {name: torch.stack([sample[name][0], other[name][0]]) for name in sample}
        return sample

    def batches(self, size: int) -> Iterator[tuple[Batch, Labels]]:
        """Yield all rows in order, at most `size` at a time, with any labels that they carry."""
        self._fingerprints, n_rows, cut = [], 0, collections.Counter[str]()
        for table in self.tables(size):
            cut.update(table.cut)
            n_rows += table.n_rows
            table = self._convert(table)
            if self._identify is None:
                self._fingerprints.append(table.fingerprints())
            yield from table.batches(size)
        for limit, count in (+cut).items():
            warnings.warn(
                f"{count} of {n_rows} rows are longer than the network's {limit}, and were cut to "
                "that.",
                stacklevel=2,
            )

    def fingerprints(self) -> np.ndarray:
        """Return a number for each row that has been read, which is equal for equal rows."""
        return self._identify() if self._identify else np.concatenate(self._fingerprints)

    def content(self) -> Any:
        """Return what determines the rows, for a cache key, or None if they may change unseen."""
        return None

    def bind(self, module: nn.Module) -> nn.Module:
        """Make a replica of the network ready to take this source's batches."""
        return module


class LazyRows(Chunked):
    """Rows that a function makes from their positions, as often as they are read.

    The positions are a range only where the rows are read, and not just looked at. `settings`
    gives all that the function depends on besides the raw rows, and is None where that is not
    known, as for rows that name files. `possible` are rows of other shapes than the first, which X
    or later rows may have.
    """

    n_rows: int
    exact = True

    def __init__(
        self,
        n_rows: int,
        prepare: Callable[[Sequence[int]], Iterator[Table]],
        identify: Callable[[], np.ndarray] | None = None,
        settings: Callable[[], Any] | None = None,
        possible: Iterable[Table] = (),
    ) -> None:
        super().__init__(identify)
        self.n_rows, self._prepare = n_rows, prepare
        self._settings, self._possible = settings, possible
        self._ends: list[Table] = []

    def tables(self, size: int) -> Iterator[Table]:
        return self._prepare(range(self.n_rows))

    def _peek(self) -> Iterator[Table]:
        return self._prepare(list(range(self.n_rows)))

    def examples(self) -> Iterator[Table]:
        self._ends = self._ends or [*self._prepare([0, self.n_rows - 1]), *self._possible]
        others = range(1, self.n_rows - 1, 1 + self.n_rows // _EXAMPLES)
        tables = itertools.chain(self._ends, self._prepare(list(others)))
        return map(self._convert, tables)

    def content(self) -> Any:
        return None if self._settings is None else (self.fingerprints(), self._settings())
