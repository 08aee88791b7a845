"""Trying a network on other lengths, to learn whether it needs its padding and what follows it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..probe import ShapeProbe, rows_first
from ..tracing import Site, Trace
from .positions import Padding, padded_length, with_length

# A network lays its positions out soon after they first reach a size.
_EARLY_SITES = 24
_SHORTEST_TRIAL = 8


class Alignment(NamedTuple):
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
        self.traces: dict[int, Trace] = {}
        self._found: dict[tuple[int, int, int], list[Tensor]] = {}
        half, nearly = (2 * (n // 2) for n in (self._full // 2 + 1, self._full - 1))
        for even in dict.fromkeys((max(half, _SHORTEST_TRIAL), nearly)):
            if even not in (0, self._full) and self._try(even):
                self._try(even - 1)
                break

    def _try(self, length: int) -> bool:
        trace = self._probe.trace_of(with_length(self._probe.sample, self.padding, length))
        own = self._probe.trace  # A network that fails on X itself need only get as far.
        if trace.error is None or (own.error and trace.seen.keys() >= own.seen.keys()):
            self.traces[length] = trace
        return length in self.traces

    @property
    def takes_any_length(self) -> bool:
        """Whether rows can be run without their padding."""
        return len(self.traces) == 2

    def is_internal_padding(self, site: Site) -> bool:
        """Tell a layer that shrinks or vanishes as rows grow: the network's own padding."""
        if any(site not in trace.seen for trace in self.traces.values()):
            return True
        sizes = [math.prod(trace.seen[site].shape) for trace in self.traces.values()]
        return len(sizes) == 2 and sizes[0] < sizes[1]

    def alignment(self, site: Site, channels: int | None) -> Alignment:
        """Find where the padding is in a layer, by its sizes and else by its values."""
        full = self._probe.row_shape(site)
        shapes = {
            length: self._probe.row_shape(site, trace)
            for length, trace in self.traces.items()
            if site in trace.seen and len(trace.seen[site].shape) == self._ndim(site)
        }
        others = [a for a in range(len(full)) if a != channels and len(full) > 1 and full[a] > 1]
        if not shapes:
            return self._alignment_by_values(site, others)
        axes = tuple(a for a, n in enumerate(full) if any(s[a] != n for s in shapes.values()))
        length, shape = min(shapes.items())
        if len(axes) == 1 and all(s[axes[0]] == n for n, s in shapes.items()):
            return Alignment(axes, "" if self._is_reversed(site, axes[0]) else "start")
        if len(axes) > 1:
            return Alignment(axes)
        for axis in axes or (others if len(full) == 2 else ()):
            steady = len({s[axis] for s in shapes.values()}) == 1
            if (
                steady
                and shape[axis] > length
                and self._last_token_reaches(length, shape[axis], length - 1)
            ):
                return Alignment((axis,), "start")  # The network pads inside itself.
        if not axes:
            return Alignment()
        size, growth = shape[axes[0]], full[axes[0]] - shape[axes[0]]
        if size > length:  # A prefix, if the last token is still last.
            return Alignment(axes, "end" * self._last_token_reaches(length, size, size - 1))
        stride = round((self._full - length) / growth) if growth else round(length / size)
        return Alignment(axes, "end", max(1, stride))

    def _ndim(self, site: Site) -> int:
        return len(self._probe.trace.seen[site].shape)

    def _is_reversed(self, site: Site, axis: int) -> bool:
        """Tell a layer with padding in it that has the first token last, as after a flip."""
        if self.padding["strip"] != "none" or self._full < 3:
            return False
        changed = self._altered(self._full, slice(1), [site]).get(site)
        along = [] if changed is None else _along(changed, axis + 1).tolist()
        return along[-1:] == [True] and not any(along[:-1])

    def _last_token_reaches(self, length: int, size: int, position: int) -> bool:
        """Tell whether the last token reaches this one position, on some axis of this size."""
        changes = self._changes(length, size, length - 1)
        return any(changed.nonzero().flatten().tolist() == [position] for changed in changes)

    def _alignment_by_values(self, site: Site, axes: list[int]) -> Alignment:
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
                return Alignment((*reached,), "start")
            if size < full or self._last_token_reaches(full, size, size - 1):
                return Alignment((*reached,), "end", max(1, round(full / size)))
        # An axis that the inputs reach from its first appearance on may mix padding in anywhere.
        firsts = {axis: self._changes(full, shape[axis], full // 2)[:1] for axis in axes}
        mixed = [axis for axis, first in firsts.items() if first and first[0].any()]
        return Alignment(tuple(reached or (mixed if len(shape) == 2 else ())))

    def _changes(self, length: int, size: int, start: int) -> list[Tensor]:
        """Alter the input from `start` on. See where that shows on the first axes of this size."""
        if (key := (length, size, start)) in self._found:
            return self._found[key]
        probe, trace = self._probe, self.traces.get(length, self._probe.trace)
        sites = [
            site
            for site, seen in trace.seen.items()
            if site.module and probe.row_axis(site) and len(seen.shape) == self._ndim(site)
            if size in probe.row_shape(site, trace)
        ][:_EARLY_SITES]
        self._found[key] = [
            _along(changed, axis)
            for changed in self._altered(length, slice(start, None), sites).values()
            for axis in range(1, changed.ndim)
            if changed.shape[axis] == size
        ]
        return self._found[key]

    def _altered(self, length: int, positions: slice, sites: list[Site]) -> dict[Site, Tensor]:
        """Mark the values that change when these positions of the main input do."""
        probe, (name, axis) = self._probe, next(iter(self.padding["inputs"].items()))
        batch = with_length(probe.sample, self.padding, length)
        altered, low, high = batch[name].clone(), probe.sample[name].min(), probe.sample[name].max()
        part = altered.movedim(axis, 0)[positions]
        part.copy_(torch.where(part == high, low if low < high else (high == 0).to(high), high))
        before, after = (probe.values(one, sites) for one in (batch, batch | {name: altered}))
        changes = {}
        for site in (site for site in sites if site in before and site in after):
            one, other = (rows_first(v[site], probe.row_axis(site), 2) for v in (before, after))
            if one.shape == other.shape:
                changes[site] = ~torch.isclose(one.cpu().double(), other.cpu().double(), 1e-4, 1e-6)
        return changes


def _along(changed: Tensor, axis: int) -> Tensor:
    return changed.movedim(axis, 0).flatten(1).any(dim=1)
