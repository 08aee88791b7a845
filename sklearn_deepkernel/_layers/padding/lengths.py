"""Trying a network on other lengths, to learn whether it needs its padding and what follows it."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._inputs.tables import Batch
from ..._models.feeding import features_of
from ..independence import distance
from ..probe import ShapeProbe, rows_first
from ..tracing import Site, Trace
from .masks import find_masks
from .positions import Padding, at_positions, margins, padded_length, real_positions, with_length

# A network lays its positions out soon after they first reach a size.
_EARLY_SITES = 24
_SHORTEST_TRIAL = 8


class Course(NamedTuple):
    """How the padded axis of the inputs runs through a layer."""

    axes: tuple[int, ...] = ()
    """The layer's axes that follow it."""
    align: str = ""
    """Whether the layer's positions line up with the input's at the "start", so that any more
    are the network's own padding; at the "end", as after a stride or a prefix; or not at all."""
    stride: int = 1


class LengthProbe:
    """Traces of a network at an even length and one less, as far as it takes them."""

    def __init__(self, probe: ShapeProbe, padding: Padding) -> None:
        self._probe, self.padding = probe, padding
        self._full = padded_length(probe.sample, padding)
        self._traces: dict[int, Trace] = {}
        self._changes = functools.cache(self._find_changes)
        half, nearly = (2 * (n // 2) for n in (self._full // 2 + 1, self._full - 1))
        for even in dict.fromkeys((max(half, _SHORTEST_TRIAL), nearly)):
            if even not in (0, self._full) and self._try(even):
                self._try(even - 1)
                break

    def _try(self, length: int) -> bool:
        trace = self._probe.trace_of(with_length(self._probe.sample, self.padding, length))
        own = self._probe.trace  # A network that fails on X itself need only get as far.
        if trace.error is None or (own.error and trace.seen.keys() >= own.seen.keys()):
            self._traces[length] = trace
        return length in self._traces

    @property
    def takes_any_length(self) -> bool:
        """Whether rows can be run without their padding."""
        return len(self._traces) == 2

    def is_filler(self, site: Site) -> bool:
        """Tell a layer that shrinks or vanishes as rows grow: the network's own padding."""
        if any(site not in trace.seen for trace in self._traces.values()):
            return True
        sizes = [math.prod(trace.seen[site].shape) for trace in self._traces.values()]
        return len(sizes) == 2 and sizes[0] < sizes[1]

    def course(self, site: Site, channels: int | None) -> Course:
        """Find where the padding is in a layer, by its sizes and else by its values."""
        full = self._probe.row_shape(site)
        shapes = {
            length: self._probe.row_shape(site, trace)
            for length, trace in self._traces.items()
            if site in trace.seen and len(trace.seen[site].shape) == self._ndim(site)
        }
        others = [a for a in range(len(full)) if a != channels and len(full) > 1 and full[a] > 1]
        if not shapes:
            return self._course_by_values(site, others)
        axes = tuple(a for a, n in enumerate(full) if any(s[a] != n for s in shapes.values()))
        length, shape = min(shapes.items())
        if len(axes) == 1 and all(s[axes[0]] == n for n, s in shapes.items()):
            return Course(axes, "start")
        if len(axes) > 1:
            return Course(axes)
        for axis in axes or (others if len(full) == 2 else ()):
            steady = len({s[axis] for s in shapes.values()}) == 1
            if steady and shape[axis] > length and self._carries(length, shape[axis], length - 1):
                return Course((axis,), "start")  # The network pads inside itself.
        if not axes:
            return Course()
        size, growth = shape[axes[0]], full[axes[0]] - shape[axes[0]]
        if size > length:  # A prefix, if the last token is still last.
            return Course(axes, "end" * self._carries(length, size, size - 1))
        stride = round((self._full - length) / growth) if growth else round(length / size)
        return Course(axes, "end", max(1, stride))

    def _ndim(self, site: Site) -> int:
        return len(self._probe.trace.seen[site].shape)

    def _carries(self, length: int, size: int, position: int) -> bool:
        """Tell whether the last token reaches this one position, on some axis of this size."""
        changes = self._changes(length, size, length - 1)
        return any(changed.nonzero().flatten().tolist() == [position] for changed in changes)

    def _course_by_values(self, site: Site, axes: list[int]) -> Course:
        """Place the padding of a network that takes one length only."""
        shape, full = self._probe.row_shape(site), self._full
        reached = []
        for axis in axes:
            changes = self._changes(full, shape[axis], full // 2)
            if any(changed[-1] and not changed[0] for changed in changes):
                reached.append(axis)
        if len(reached) == 1:
            size = shape[reached[0]]
            if size == full:
                return Course((*reached,), "start")
            if size < full or self._carries(full, size, size - 1):
                return Course((*reached,), "end", max(1, round(full / size)))
        # An axis that the inputs reach from its first appearance on may mix padding in anywhere.
        firsts = {axis: self._changes(full, shape[axis], full // 2)[:1] for axis in axes}
        mixed = [axis for axis, first in firsts.items() if first and first[0].any()]
        return Course(tuple(reached or (mixed if len(shape) == 2 else ())))

    def _find_changes(self, length: int, size: int, start: int) -> list[Tensor]:
        """Alter the input from `start` on. See where that shows on the first axes of this size."""
        probe, (name, axis) = self._probe, next(iter(self.padding["inputs"].items()))
        trace = self._traces.get(length, probe.trace)
        sites = [
            site
            for site, seen in trace.seen.items()
            if site.module and probe.row_axis(site) and len(seen.shape) == self._ndim(site)
            if size in probe.row_shape(site, trace)
        ][:_EARLY_SITES]
        batch = with_length(probe.sample, self.padding, length)
        altered, whole = batch[name].clone(), probe.sample[name]
        tail = altered.narrow(axis, start, length - start)
        low, high = whole.min(), whole.max()
        tail.copy_(torch.where(tail == high, low if low < high else (high == 0).to(high), high))
        before, after = (probe.values(one, sites) for one in (batch, batch | {name: altered}))
        changes = []
        for site in (site for site in sites if site in before and site in after):
            one, other = (rows_first(v[site], probe.row_axis(site), 2) for v in (before, after))
            if one.shape == other.shape:
                changed = ~torch.isclose(one.cpu().double(), other.cpu().double(), 1e-4, 1e-6)
                for axis in (a for a in range(1, changed.ndim) if changed.shape[a] == size):
                    changes.append(changed.movedim(axis, 0).flatten(1).any(dim=1))
        return changes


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
            if lengths.takes_any_length and (always_strip or _is_told(probe, padding)):
                padding["strip"] = "all"
            found.append(lengths)
    owned = {name for lengths in found for name in lengths.padding["inputs"]}
    return found + [LengthProbe(probe, padding) for padding in _padding_ids(probe, owned)]


def _is_told(probe: ShapeProbe, padding: Padding) -> bool:
    """Tell whether forward names the mask, or takes it among others and responds to it."""
    name, length = padding["name"], padded_length(probe.sample, padding)
    if name not in probe.feeder.fed or name in probe.feeder.declared:
        return name in probe.feeder.fed
    whole = with_length(probe.sample, padding, length)
    marks = whole[name].clone()
    if padding["kind"] == "mask":
        marks.narrow(padding["inputs"][name], 0, length // 2).fill_(not padding["value"])
    else:
        marks.fill_(math.ceil(length / 2))
    one, other = (probe.last_value(batch) for batch in (whole, whole | {name: marks}))
    return one is None or other is None or not torch.equal(one, other)


def _is_ignored(probe: ShapeProbe, rows: Batch, padding: Padding) -> bool:
    """Tell whether the network answers for a row as it does without the positions marked."""
    real = real_positions(rows, padding)
    if real.all():
        return True
    row = [int(real.sum(dim=1).argmin())] * 2
    padded = {name: tensor[row] for name, tensor in rows.items()}
    positions = margins(real[row])[0][:, None] + torch.arange(int(real[row[0]].sum()))
    long, short = (probe.last_value(b) for b in (padded, at_positions(padded, padding, positions)))
    if long is None or short is None or long.ndim != short.ndim:
        return False
    return distance(long[tuple(map(slice, short.shape))], short) <= probe.rounding


def _padding_ids(probe: ShapeProbe, owned: set[str]) -> Iterator[Padding]:
    """Yield a padding for each input without a mask that enters an embedding with a padding_idx."""
    ids = probe.feeder.cast(probe.sample, torch.device("cpu"))
    names = [n for n in features_of(ids) if n not in owned and ids[n].ndim == 2]
    names = [name for name in names if not ids[name].is_floating_point()]
    sites = {
        call._replace(side="input"): table.padding_idx
        for call in probe.trace.calls
        if isinstance(table := probe.modules[call.module], nn.Embedding)
        and table.padding_idx is not None
    }
    if not (names and sites):
        return
    for site, value in probe.values(probe.sample, [s for s in sites if probe.row_axis(s)]).items():
        entering = rows_first(value, probe.row_axis(site), 2).cpu()
        for name in names if entering.ndim == 2 else ():
            if torch.equal(entering[:, : ids[name].shape[1]].long(), ids[name].long()):
                names.remove(name)
                inputs = {name: 1} | {n: 1 for n in names if ids[n].shape == ids[name].shape}
                yield Padding(name=name, kind="ids", value=sites[site], inputs=inputs, strip="none")
                break
