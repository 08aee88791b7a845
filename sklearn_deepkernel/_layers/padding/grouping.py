"""Stripping rows of their padding, and running those of one length together."""

import collections
from collections.abc import Iterator

import torch

from ..._inputs.tables import Batch, concatenate, pick, shapes
from .positions import Padding, at_positions, margins, real_positions

SLOTS = ":slots"
"""The entry that says which row of the result each row, or each token, goes to; -1 for none."""
ROWS = ":rows"
"""The entry that says which row of X each row is."""


def by_length(batches: list[Batch], paddings: list[Padding]) -> list[Batch]:
    """Return one batch for each shape that the stripped rows have, the largest first."""
    groups = collections.defaultdict(list)
    for batch in batches:
        for part in _stripped(batch, paddings):
            groups[tuple(shapes(part).values())].append(part)
    return [concatenate(groups[shape]) for shape in sorted(groups, reverse=True)]


def _stripped(batch: Batch, paddings: list[Padding]) -> Iterator[Batch]:
    """Yield the rows by their lengths. Positions that are masked between real ones stay."""
    if not paddings:
        yield batch
        return
    padding, *others = paddings
    real = real_positions(batch, padding)
    if padding["strip"] == "none" or real.all():
        yield from _stripped(batch, others)
        return
    before, after = margins(real)
    if padding["strip"] == "leads":
        after = after * (before > 0)
    lengths = real.shape[1] - before - after
    padding = padding | {"inputs": padding["inputs"] | {SLOTS: 1}}
    for length in lengths.unique().tolist():
        rows = (lengths == length).nonzero()[:, 0]
        positions = before[rows, None] + torch.arange(length)
        yield from _stripped(at_positions(pick(batch, rows), padding, positions), others)
