"""Which positions of a batch are padding, and cutting rows down to their real ones."""

from typing import TypedDict

import torch
from torch import Tensor, nn

from ..._inputs.tables import Batch


class Padding(TypedDict):
    """An axis along which some inputs are padded, and the entry of X that tells where."""

    name: str
    kind: str
    """What that entry is: a "mask", one side of an "image" mask, "lengths", "ids" for any input
    that is filled up with one value, or "none"."""
    value: int
    """A mask's value at real positions, that filler, or 1 if lengths count from the end."""
    inputs: dict[str, int]
    """The entries that run along it, with their axes. The first is the main one. Axis 0
    is for an entry that counts the real positions."""
    strip: str
    """Which rows go through the network without it: "all", "none", or those that it "leads"."""


def padded_length(batch: Batch, padding: Padding) -> int:
    """Return the number of positions, real or not."""
    name, axis = next(iter(padding["inputs"].items()))
    return batch[name].shape[axis]


def real_positions(batch: Batch, padding: Padding) -> Tensor:
    """Return a boolean (rows, positions) mask on the CPU that is false at padding."""
    entry, kind = batch[padding["name"]].cpu(), padding["kind"]
    if kind == "mask":
        return entry.flatten(1).bool() == padding["value"]
    if kind in ("ids", "image"):
        real = entry != padding["value"] if kind == "ids" else entry.bool()
        return real.movedim(padding["inputs"][padding["name"]], 1)[..., None].flatten(2).any(dim=2)
    length = padded_length(batch, padding)
    if kind == "none":
        return torch.ones((len(entry), length), dtype=torch.bool)
    real = torch.arange(length) < entry.reshape(-1, 1)
    return real.flip(1) if padding["value"] else real


def check_padding(batch: Batch, padding: Padding) -> None:
    """Refuse a mask that would be misread, or that leaves a row with nothing to read."""
    name, entry, length = padding["name"], batch[padding["name"]], padded_length(batch, padding)
    if padding["kind"] == "mask":
        if padding["value"] and entry.is_floating_point() and (entry < 0).any():
            raise ValueError(f"{name} must be 1 at real tokens and 0 at padding, not additive.")
        if entry[0].numel() != length:
            raise ValueError(f"X[{name!r}] has shape {tuple(entry.shape)}, for {length} positions.")
    elif padding["kind"] in ("ids", "none"):
        return
    elif padding["kind"] == "lengths" and (entry > length).any():
        raise ValueError(f"X[{name!r}] has a length of {entry.max()}, for {length} positions.")
    if not real_positions(batch, padding).any(dim=1).all():
        raise ValueError(f"X has a row that is all padding, according to X[{name!r}].")


def margins(real: Tensor) -> tuple[Tensor, Tensor]:
    """Count the padding before each row's first real position, and after its last."""
    return real.byte().argmax(dim=1), real.flip(1).byte().argmax(dim=1)


def is_one_run(real: Tensor) -> bool:
    """Tell whether all rows have real positions, with padding on one side of them alone."""
    before, after = margins(real)
    whole = (before + after + real.sum(dim=1) == real.shape[1]).all()
    return bool(whole) and not (before.any() and after.any())


def at_resolution(marks: Tensor, size: int, align: str) -> Tensor:
    """Fit marks on the input's tokens to a layer that has each of those, and maybe more."""
    if marks[:, size:].any():
        raise ValueError(f"It has {size} positions, for rows of {marks.shape[1]} tokens.")
    extra = size - marks.shape[1]
    return nn.functional.pad(marks, (0, extra) if align == "start" else (extra, 0))


def at_stride(real: Tensor, size: int, stride: int) -> Tensor:
    """Mark the real positions of a layer that a stride, a kernel or a prefix has resized."""
    (before, after), positions = margins(real), torch.arange(size)
    lost = real.shape[1] // stride - size  # To a kernel; a prefix is a gain.
    last = (real.shape[1] - 1 - after) // stride - (lost if stride == 1 else max(0, lost))
    last = last.clamp(0, size - 1)
    first = ((before + stride - 1) // stride).minimum(last)
    return (positions >= first[:, None]) & (positions <= last[:, None])


def at_positions(batch: Batch, padding: Padding, positions: Tensor) -> Batch:
    """Return the batch with only these (rows, length) positions of the padded entries."""
    length, rows = padded_length(batch, padding), torch.arange(len(positions))[:, None]
    taken = {}
    for name, axis in padding["inputs"].items():
        if axis and name in batch and batch[name].shape[axis : axis + 1] == (length,):
            taken[name] = batch[name].movedim(axis, 1)[rows, positions].movedim(1, axis)
    return batch | taken


def with_length(batch: Batch, padding: Padding, length: int) -> Batch:
    """Return the batch cut or stretched to this many positions, all of them real.

    Each row keeps its last token, which some networks look for.
    """
    name, (before, after) = padding["name"], margins(real_positions(batch, padding))
    last = padded_length(batch, padding) - 1 - after
    positions = (before[:, None] + torch.arange(length)).minimum((last - 1).clamp(min=0)[:, None])
    positions[:, -1] = last
    batch = at_positions(batch, padding, positions)
    marks = {count: length for count, axis in padding["inputs"].items() if not axis}
    if padding["kind"] not in ("ids", "none"):
        marks[name] = length if padding["kind"] == "lengths" else padding["value"]
    return batch | {entry: torch.full_like(batch[entry], mark) for entry, mark in marks.items()}
