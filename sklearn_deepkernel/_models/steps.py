"""From X, through the steps ahead of a module, to a source of the module's batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import nn

from .._inputs.chunks import LazyRows
from .._inputs.containers import count_rows, is_array_like, take_rows
from .._inputs.loaders import check_fixed_order
from .._inputs.processors import kind_of, open_raw
from .._inputs.raw import as_rows
from .._inputs.sources import Source, open_source
from .._inputs.tables import Batch, Table, shapes
from .._inputs.text import check_pairs
from .._utils import memory
from .nets import fed_rows
from .roles import apply_roles, find_roles
from .unwrapping import preprocess

# What a row such as a file's path takes while it is prepared cannot be known.
_MOST_RAW_ROWS = 256
# Two rows are prepared among this many others, to see whether that changes them.
_OTHER_ROWS = 62


def first_source(
    X: Any, y: Any, module: nn.Module | None, steps: list[Any], *, any_order: bool = True
) -> tuple[Source, dict[str, Any]]:
    """Open the X of a fit, and settle the roles of its parts as plain data."""
    roles: dict[str, Any] = {}
    source = _open(X, module, steps, roles, any_order)
    if roles.get("text") == "pairs" and y is not None and len(steps) < 2 and is_array_like(X):
        check_pairs(as_rows(X), y)
    roles |= find_roles(source, y, module)
    return source.converted(partial(apply_roles, roles=roles)), roles


def later_source(
    X: Any, module: nn.Module | None, steps: list[Any], roles: dict[str, Any], *, any_order: bool
) -> Source:
    """Open new rows, whose parts have the roles that they had in fit."""
    source = _open(X, module, steps, dict(roles), any_order)
    return source.converted(partial(apply_roles, roles=roles))


def _open(
    X: Any, module: nn.Module | None, steps: list[Any], roles: dict[str, Any], any_order: bool
) -> Source:
    # The last step may be one that makes batches, and those before it are scikit-learn's.
    last = steps[-1] if steps else None
    if isinstance(last, NeuralNet) or kind_of(last):
        steps = steps[:-1]
    else:
        last = module  # A SentenceTransformer prepares its own rows.

    def open_last(X: Any) -> Source:
        if module is not None and isinstance(last, NeuralNet):
            X = fed_rows(last, module, X, any_order=any_order)
        elif module is not None and kind_of(last):
            if not any_order:
                check_fixed_order(X)
            if raw := open_raw(X, last, module, roles):
                return raw
        return open_source(X, module, any_order=any_order)

    return _in_chunks(X, lambda rows: open_last(preprocess(steps, rows))) if steps else open_last(X)


def _in_chunks(X: Any, prepare: Callable[[Any], Source]) -> Source:
    """Take X through a Pipeline's steps: in chunks if it is large, and that changes no row."""
    n_rows = count_rows(X) if is_array_like(X) else None
    if n_rows is None or n_rows <= _MOST_RAW_ROWS:
        return prepare(X)

    def part(positions: Sequence[int]) -> Source:
        return prepare(take_rows(X, np.asarray(positions)))

    pair = part([0, 1])
    size = memory.block_rows(sum(rows[0].nbytes for rows in pair.sample().values()))
    is_table = len(getattr(X, "columns", ())) > 1 or getattr(X, "dtype", np.dtype("O")).kind == "f"
    if isinstance(pair, Table) and not is_table:
        size = min(size, _MOST_RAW_ROWS)
    if n_rows <= size or pair.n_rows != 2 or _depends_on_batch(part, pair, n_rows):
        return prepare(X)

    def tables(positions: Sequence[int]) -> Iterator[Table]:
        for block in memory.blocks(len(positions), size):
            try:
                yield from part(positions[block]).tables(size)
            except ValueError as error:
                error.add_note(f"The steps were given the rows of X from {positions[block][0]} on.")
                raise

    return LazyRows(n_rows, tables)


def _depends_on_batch(part: Callable[[Sequence[int]], Source], pair: Source, n_rows: int) -> bool:
    """Tell steps that pad to the longest row or scale by the largest from those that only draw."""
    if not isinstance(pair, Table):
        return False
    batch = [0, 1, *np.linspace(2, n_rows - 1, _OTHER_ROWS, dtype=int)]
    alone, again, among = (
        next(source.peek()).take(slice(2)) for source in (pair, part([0, 1]), part(batch))
    )
    return _close(alone, again) and not _close(alone, among)


def _close(one: Batch, other: Batch) -> bool:
    return shapes(one) == shapes(other) and all(
        torch.allclose(one[name].double(), other[name].double(), 1e-4, 1e-6) for name in one
    )
