"""Which axis of a layer holds its channels, and which its tokens."""

import math
from typing import NamedTuple

from torch import nn

from .padding import unknown_masks
from .probe import ShapeProbe
from .tracing import Site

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
    """The axis that the mask of padding runs along."""
    doubt: str = ""
    """Why the tokens cannot be pooled safely, if so."""
    hides_padding: bool = False
    """Whether it follows the text's length, but not token for token."""
    read_whole: bool = False
    """Whether the network itself flattens it, and so tells its positions apart."""


def find_axes(probe: ShapeProbe, site: Site) -> Axes:
    """Work out the roles from how the layer follows the text, and from the modules around it."""
    shape = probe.row_shape(site)
    if probe.trace.seen[site].ragged:
        return Axes(tokens=0)
    channels, doubt = _channel_axis(probe, site) if len(shape) > 1 else (None, "")
    if probe.mask is not None:
        length = probe.mask.shape[1]
        axes = probe.token_axes(site)
        if axes is None:  # The network takes one length only, so sizes must do.
            others = range(len(shape) if len(shape) > 1 else 0)
            axes = [axis for axis in others if shape[axis] == length and axis != channels]
            if len(axes) > 1:
                return Axes(doubt="several of its axes have the size of the mask")
        if len(axes) == 1 and shape[axes[0]] == length:
            return Axes(tokens=axes[0])
        if axes:
            return Axes(channels, doubt=doubt, hides_padding=True)
    if len(shape) == 2 and (masks := unknown_masks(probe.sample)):
        doubt = (
            f"X[{masks[0]!r}] may describe padding, but its convention is unknown. Add an "
            "'attention_mask' to X, with 1 at real tokens"
        )
    return Axes(channels, doubt=doubt, read_whole=len(shape) == 2 and _is_flattened(probe, shape))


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
        if axis is not None and probe.row_axis(other) and probe.row_shape(other) == shape:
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
