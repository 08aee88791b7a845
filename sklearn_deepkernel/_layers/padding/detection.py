"""Asking the network which of the paddings that X suggests are real, and can be stripped."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import nn

from ..._inputs.signatures import features_of, names_padding
from ..._inputs.tables import Batch, pick
from ..independence import relative_difference
from ..probe import ShapeProbe, rows_first
from .lengths import LengthProbe
from .masks import find_masks, image_masks
from .positions import (
    Padding,
    at_positions,
    is_one_run,
    margins,
    padded_length,
    real_positions,
    with_length,
)


def find_paddings(probe: ShapeProbe, rows: Batch, *, always_strip: bool) -> list[LengthProbe]:
    """Settle each padding of these rows. `always_strip` is for padding that was added for speed."""
    found = []
    for candidate in find_masks(rows, probe.feeder.fed):
        options = [
            candidate.padding,
            *(candidate.padding | {"inputs": other} for other in candidate.alternatives),
        ]
        trials = map(functools.partial(LengthProbe, probe), options)
        first = next(trials)
        lengths = next((t for t in itertools.chain([first], trials) if t.takes_any_length), first)
        padding = lengths.padding
        if candidate.is_sure or _is_ignored(probe, rows, padding):
            used = always_strip or _is_used(probe, padding)
            if used and lengths.takes_any_length and not _has_positions(rows, padding):
                padding["strip"] = "all"
            found.append(lengths)
    sides = [LengthProbe(probe, side) for side in image_masks(rows) if _is_used(probe, side)]
    found += sides if len(sides) == 2 and all(side.takes_any_length for side in sides) else []
    for find_fillers in (_padding_ids, _padding_zeros):
        owned = {name for lengths in found for name in lengths.padding["inputs"]}
        found += [LengthProbe(probe, padding) for padding in find_fillers(probe, rows, owned)]
    return found


def _is_used(probe: ShapeProbe, padding: Padding) -> bool:
    """Tell whether forward names the mask, or takes it among others and responds to it."""
    name, length = padding["name"], padded_length(probe.sample, padding)
    if name not in probe.feeder.fed or name in probe.feeder.signature.names:
        return name in probe.feeder.fed
    whole = with_length(probe.sample, padding, length)
    one, other = (probe.last_value(batch) for batch in (whole, _half_padded(whole, padding)))
    return one is None or other is None or not torch.equal(one, other)


def _has_positions(rows: Batch, padding: Padding) -> bool:
    """Tell whether an input points at real tokens, which stripping the left would shift."""
    real = real_positions(rows, padding)
    others = (rows[name] for name in rows.keys() - {padding["name"], *padding["inputs"]})
    indices = (one.cpu().reshape(len(real), -1) for one in others if one.dtype == torch.int64)
    return not real[:, 0].all() and any(
        ((index >= 0) & (index < real.shape[1])).all() and real.gather(1, index).all()
        for index in indices
    )


def _half_padded(batch: Batch, padding: Padding) -> Batch:
    """Mark the second half of rows that have no padding as padding."""
    name, length = padding["name"], padded_length(batch, padding)
    marks, half = batch[name].clone(), math.ceil(length / 2)
    if padding["kind"] == "lengths":
        marks.fill_(half)
    else:
        marks.movedim(padding["inputs"][name], 0)[half:] = not padding["value"]
    return batch | {name: marks}


def _is_ignored(probe: ShapeProbe, rows: Batch, padding: Padding) -> bool:
    """Tell whether the network answers for a row as it does without the positions marked."""
    named, real = names_padding(padding["name"]), real_positions(rows, padding)
    if real.all():
        return named or _is_ignored(probe, _half_padded(rows, padding), padding)
    row = [int(real.sum(dim=1).argmin())] * 2
    padded = pick(rows, row)
    positions = margins(real[row])[0][:, None] + torch.arange(int(real[row[0]].sum()))
    long, short = (probe.last_value(b) for b in (padded, at_positions(padded, padding, positions)))
    if long is None or short is None or long.ndim != short.ndim:
        return False
    if named:  # Any causal network answers alike for the first tokens, so that alone is no proof.
        long = long[tuple(map(slice, short.shape))]
    return relative_difference(long, short) <= probe.rounding


def _padding_ids(probe: ShapeProbe, rows: Batch, owned: set[str]) -> Iterator[Padding]:
    """Yield a padding for each input without a mask whose ids the network takes for padding.

    That is an embedding's padding_idx, or an id that fills the rows' ends and changes no answer.
    """
    ids = {n: probe.sample[n].cpu().long() for n in features_of(rows) if rows[n].ndim in (2, 3)}
    names = [name for name in ids if name not in owned]
    tables = {
        call._replace(side="input"): table.padding_idx
        for call in probe.trace.calls
        if isinstance(table := probe.modules[call.module], nn.Embedding)
    }
    sites = [site for site in tables if names and probe.row_axis(site)]
    for site, value in probe.values(probe.sample, sites).items():
        entering = rows_first(value, probe.row_axis(site), 2).cpu().long()
        for name in names if entering.ndim > 1 else ():
            start = entering[:, : ids[name].shape[1]]
            if torch.equal(start, ids[name]) or torch.equal(start.flip(0), ids[name]):  # Or sorted.
                inputs = {name: 1} | {n: 1 for n in names if ids[n].shape == ids[name].shape}
                padding = Padding(name=name, kind="ids", value=0, inputs=inputs, strip="none")
                if (pad := tables[site]) is None and (
                    pad := _inferred_pad_id(probe, rows, padding)
                ) is None:
                    continue
                names.remove(name)
                yield padding | {"value": pad}
                break


def _inferred_pad_id(probe: ShapeProbe, rows: Batch, padding: Padding) -> int | None:
    """Return an id that pads the rows, if the network is found to ignore it."""
    for end in (-1, 0):
        trial = padding | {"value": int(rows[padding["name"]][:, end].flatten().mode().values)}
        if _is_filler(probe, rows, trial):
            return trial["value"]
    return None


def _padding_zeros(probe: ShapeProbe, rows: Batch, owned: set[str]) -> Iterator[Padding]:
    """Yield a padding for each sequence of vectors whose zeros the network masks by itself."""
    for name in features_of(rows):
        if name not in owned and rows[name].ndim == 3 and rows[name].is_floating_point():
            for axis in (1, 2):
                trial = Padding(name=name, kind="ids", value=0, inputs={name: axis}, strip="none")
                if _is_filler(probe, rows, trial):
                    yield trial
                    break


def _is_filler(probe: ShapeProbe, rows: Batch, padding: Padding) -> bool:
    """Tell a value that fills one end of the rows, to varying lengths, and changes no answer."""
    real = real_positions(rows, padding)
    return is_one_run(real) and bool((real != real[0]).any()) and _is_ignored(probe, rows, padding)
