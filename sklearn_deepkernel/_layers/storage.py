"""Collecting activations batch by batch, in memory or, beyond its budget, on disk."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain

import numpy as np
from torch import Tensor

from .._inputs.validation import all_finite
from .._utils import memory
from .._utils.arrays import to_numpy, to_tensor

Block = dict[str, Tensor]


def collect(blocks: Iterable[Block], n_rows: int | None, *, exact: bool) -> Block:
    """Stack each layer's blocks. `n_rows` is their total, or an estimate of it if not `exact`."""
    rest = iter(blocks)
    first = next(rest, None)
    if first is None:
        raise ValueError("No token has a target: all are -100, or on padding.")
    some = next(iter(first.values()))
    row_bytes = sum(rows.nbytes for rows in first.values()) // len(some)
    blocks = chain([first], rest)
    if n_rows is not None and not memory.fits(n_rows * row_bytes, some.device):
        _require_disk(n_rows * row_bytes)
        return _on_disk(blocks)
    if n_rows is not None and exact:
        return first if len(some) == n_rows else _in_memory(blocks, first, n_rows)
    held, n_held = [], 0
    budget = memory.budget(some.device)
    for block in blocks:
        held.append(block)
        n_held += len(next(iter(block.values())))
        if n_held * row_bytes > budget:
            return _on_disk(chain(_drained(held), rest))
    return _in_memory(_drained(held), first, n_held)


def _drained(blocks: list[Block]) -> Iterator[Block]:
    """Yield the blocks and let go of each, so that they are never held twice."""
    blocks.reverse()
    while blocks:
        yield blocks.pop()


def _in_memory(blocks: Iterable[Block], like: Block, n_rows: int) -> Block:
    stacked = {
        name: memory.empty((n_rows, rows.shape[1]), rows.dtype, rows.device)
        for name, rows in like.items()
    }
    start = 0
    for block in blocks:
        for name, rows in block.items():
            stacked[name][start : start + len(rows)] = rows
        start += len(rows)
    return stacked


def _on_disk(blocks: Iterable[Block]) -> Block:
    """Write each layer to a file without a name, which goes away with its last tensor."""
    with ExitStack() as stack:
        files, last = {}, {}
        for block in blocks:
            for name, rows in block.items():
                if name not in files:
                    files[name] = stack.enter_context(tempfile.TemporaryFile())
                last[name] = to_numpy(rows.contiguous())
                _require_disk(last[name].nbytes)
                files[name].write(last[name].data)
        mapped = {}
        for name, file in files.items():
            file.flush()
            values = np.memmap(file, dtype=last[name].dtype, mode="r+")
            mapped[name] = to_tensor(values.reshape(-1, last[name].shape[1]))
        return mapped


def _require_disk(n_bytes: int) -> None:
    folder = tempfile.gettempdir()
    if n_bytes > (free := shutil.disk_usage(folder).free):
        raise MemoryError(
            f"The activations need {n_bytes / 2**30:,.2f} GiB more, which is too much for memory "
            f"and for {folder} ({free / 2**30:,.2f} GiB free). Use fewer rows or layers, or "
            "pooling='mean', or point TMPDIR to a larger disk."
        )


def check_width(layer: str, width: int, expected: int) -> None:
    """Refuse rows of another width than earlier ones."""
    if width != expected:
        raise ValueError(
            f"Layer {layer!r} has {width} features on these rows, but had {expected} on earlier "
            "ones. Its pooling must give one width for all rows."
        )


def check_finite(activations: Block) -> None:
    """Refuse activations with NaN or infinity, naming the first layer that has any."""
    for name, rows in activations.items():
        if not all_finite(rows):
            cause = "X is too large" if name == "input" else "The network diverged, or overflows"
            raise ValueError(f"Layer {name!r} contains NaN or infinity. {cause} for its dtype.")
