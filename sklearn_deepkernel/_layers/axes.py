"""Which axis of a layer holds its channels, and which its tokens."""

import math
from typing import NamedTuple

from torch import nn

from .padding.lengths import Alignment, LengthProbe
from .probe import ShapeProbe
from .tracing import Site, Trace

_CHANNELS_LAST = (nn.Linear, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)
_NORMS_OF_THE_LAST_AXIS = (nn.LayerNorm, nn.RMSNorm)
_CHANNELS_FIRST = (
    nn.GroupNorm,
    nn.SyncBatchNorm,
    *(
        getattr(nn, f"{family}{dimensions}d")
        for family in ("Conv", "ConvTranspose", "BatchNorm", "InstanceNorm")
        for dimensions in (1, 2, 3)
    ),
)


class Axes(NamedTuple):
    """The roles of one row's axes, counted from 0, as far as they are known."""

    channels: int | None = None
    tokens: int | None = None
    """The one axis that follows the input's length, or that holds its frames."""
    follows: tuple[int, str, int] | None = None
    """The index of the padding along that axis, with its alignment's `align` and `stride`."""
    hides: tuple[int, ...] = ()
    """The paddings that are somewhere in the layer, but could not be placed."""
    varies: bool = False
    """Whether rows of X differ in shape, and the layer with them."""
    doubt: str = ""
    """Why the channels are not known, if signs conflict."""
    read_whole: bool = False
    """Whether the network itself flattens it, and so tells its positions apart."""


def find_axes(
    probe: ShapeProbe, site: Site, paddings: list[LengthProbe], other: Trace | None
) -> Axes:
    """Work out the roles from how the layer follows the input, and from the modules around it.

    `other` is a trace on rows of another shape, if X has any.
    """
    shape, seen = probe.row_shape(site), probe.trace.seen[site]
    if seen.ragged:
        indices = [
            i for i, one in enumerate(paddings) if one.alignment(site, None).align == "start"
        ]
        follows = (indices[0], "start", 1) if indices else None
        return Axes(tokens=0, follows=follows, varies=follows is None)
    channels, doubt = _channel_axis(probe, site) if len(shape) > 1 else (None, "")
    alignments = {
        i: c for i, one in enumerate(paddings) if (c := one.alignment(site, channels)).axes
    }
    moving = {axis for alignment in alignments.values() for axis in alignment.axes}
    changed = set()
    if other is not None and len(other.seen.get(site, seen).shape) == len(seen.shape):
        resized = probe.row_shape(site, other if site in other.seen else None)
        changed = {axis for axis, size in enumerate(shape) if size != resized[axis]}
    if moving := moving | changed:
        (index, alignment), *more = alignments.items() or [(0, Alignment())]
        placed = alignment.align and not more and len(moving) == 1
        if len(shape) == len(moving) + 1:
            (channels,) = set(range(len(shape))) - moving
        return Axes(
            channels=None if channels in moving else channels,
            tokens=min(moving) if len(moving) == 1 else None,
            follows=(index, alignment.align, alignment.stride) if placed else None,
            hides=() if placed else tuple(alignments),
            varies=bool(changed),
        )
    where = probe.row_axis(site)
    read_whole = len(shape) == 2 and _is_flattened(probe, shape)
    frames = where is not None and where.merged and len(shape) > 1 and not read_whole
    return Axes(channels, 0 if frames else None, doubt=doubt, read_whole=read_whole)


def _is_flattened(probe: ShapeProbe, shape: tuple[int, ...]) -> bool:
    return any(
        site.side == "input"
        and isinstance(probe.modules[site.module], nn.Linear)
        and probe.row_axis(site)
        and probe.row_shape(site) == (math.prod(shape),)
        for site in probe.trace.seen
    )


def _channel_axis(probe: ShapeProbe, site: Site) -> tuple[int | None, str]:
    """Ask the modules that make or take this very tensor, or else one of its shape."""
    shape, seen = probe.row_shape(site), probe.trace.seen
    order = list(seen)
    here = order.index(site)
    votes = []
    for other in (site, *reversed(order[:here]), *order[here + 1 :]):
        axis = _channel_axis_of(probe.modules[other.module], len(shape))
        if axis is not None and (rows := probe.row_axis(other)) and probe.row_shape(other) == shape:
            axis = max(axis, bool(rows.merged))  # Frames in the batch come before the channels.
            if seen[other] == seen[site]:
                return axis, ""
            votes.append(axis)
    # A transposition between two equal sizes leaves no trace in the shape.
    if len(set(votes)) > 1 and shape[0] == shape[-1]:
        return None, "its first and last axes have one size, and the network uses both orders"
    return (votes[0] if votes else None), ""


def _channel_axis_of(module: nn.Module, ndim: int) -> int | None:
    if isinstance(module, _CHANNELS_LAST):
        return ndim - 1
    if type(module) in _NORMS_OF_THE_LAST_AXIS:  # Subclasses often permute.
        return ndim - 1 if len(module.normalized_shape) == 1 else None  # type: ignore[arg-type]
    return 0 if isinstance(module, _CHANNELS_FIRST) else None
