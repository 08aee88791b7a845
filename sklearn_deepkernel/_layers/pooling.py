"""From a layer's tensor to one vector for each row."""

import math
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

from .._utils.arrays import to_tensor
from .._utils.checks import check_choice
from .axes import Axes

WIDEST = 8192
"""The width down to which "auto" averages a feature map."""
_ADAPTIVE_MEANS = {
    1: torch.nn.functional.adaptive_avg_pool1d,
    2: torch.nn.functional.adaptive_avg_pool2d,
    3: torch.nn.functional.adaptive_avg_pool3d,
}


class Pooling(TypedDict):
    """How one layer is pooled. Axes are those of a row, counted from 0."""

    method: str | Callable[..., Any]
    tokens: int | None
    masked: bool
    channels: int
    grid: tuple[int, ...]
    """The size that a feature map is averaged to; empty for one value a channel."""


def check_pooling(pooling: Any) -> None:
    """Refuse anything but a callable or the name of a pooling."""
    if not callable(pooling):
        check_choice("pooling", pooling, ("auto", "flatten", "mean", "first", "last"))


def choose_pooling(
    request: Any, name: str, shape: tuple[int, ...], axes: Axes, *, is_input: bool
) -> Pooling:
    """Settle the pooling of a layer whose rows have this shape."""
    masked = axes.tokens is not None
    # Without a sign to the contrary, sequences are (tokens, channels) and maps channels first.
    channels = int(len(shape) == 2) if axes.channels is None else axes.channels
    tokens = 1 - channels if len(shape) == 2 and not masked else axes.tokens
    pooling = Pooling(method=request, tokens=tokens, masked=masked, channels=channels, grid=())
    if callable(request) or request == "flatten":
        return pooling
    if len(shape) < 2 and not (masked and request != "auto"):
        return pooling | {"method": "flatten"}
    if request == "auto":
        known = axes.channels is not None or len(shape) > 2
        sequence = len(shape) == 2 and axes.channels == 1
        if masked or (sequence and not (is_input or axes.doubt or axes.read_whole)):
            return pooling | {"method": "mean"}
        if math.prod(shape) <= WIDEST or axes.doubt or not known or len(shape) > 4:
            return pooling | {"method": "flatten"}
        return pooling | {"method": "mean", "tokens": None, "grid": _grid(shape, channels)}
    if axes.doubt:
        raise ValueError(
            f"pooling={request!r} is not safe for layer {name!r}: {axes.doubt}. "
            "pooling='flatten' or a callable needs no such knowledge."
        )
    if request != "mean" and tokens is None:
        raise ValueError(
            f"pooling={request!r} picks a token, but layer {name!r} is a feature map of shape "
            f"{shape}. Use 'mean', 'flatten' or a callable."
        )
    return pooling


def _grid(shape: tuple[int, ...], channels: int) -> tuple[int, ...]:
    """Return the finest grid at which a feature map is no wider than `WIDEST`."""
    sizes = [size for axis, size in enumerate(shape) if axis != channels]
    for side in range(min(max(sizes), WIDEST), 1, -1):
        grid = tuple(min(side, size) for size in sizes)
        if shape[channels] * math.prod(grid) <= WIDEST:
            return grid
    return ()


def describe(pooling: Pooling) -> str:
    """Name the pooling for the user."""
    if callable(pooling["method"]):
        return "callable"
    grid = "x".join(map(str, pooling["grid"]))
    return f"mean to {grid}" if grid else pooling["method"]


def pool(tensor: Tensor, pooling: Pooling, mask: Tensor | None) -> Tensor:
    """Pool a tensor whose first axis holds the rows. The result may have any shape after it."""
    method, tokens = pooling["method"], pooling["tokens"]
    if mask is not None and tokens is not None:
        return _pool_real_tokens(tensor, method, tokens + 1, mask)
    if callable(method):
        return _call(method, tensor.clone())
    if method == "flatten":
        return tensor
    if tokens is not None and method == "mean":
        return tensor.mean(dim=tokens + 1)
    if tokens is not None:
        return tensor.select(tokens + 1, 0 if method == "first" else -1)
    maps = tensor.movedim(pooling["channels"] + 1, 1)
    grid: Any = pooling["grid"]
    return _ADAPTIVE_MEANS[len(grid)](maps, grid) if grid else maps.flatten(2).mean(dim=2)


def _pool_real_tokens(tensor: Tensor, method: Any, axis: int, mask: Tensor) -> Tensor:
    lengths = mask.sum(dim=1)
    rows = torch.arange(len(tensor), device=tensor.device)
    order = (~mask).byte().argsort(dim=1, stable=True)  # Real tokens first, as they came.
    tensor = tensor.movedim(axis, 1)
    if method in ("first", "last"):
        return tensor[rows, order[rows, 0 if method == "first" else lengths - 1]]
    trailing = (1,) * (tensor.ndim - 2)
    tensor = tensor.masked_fill(~mask.view(*mask.shape, *trailing), 0)
    if method == "mean":
        return tensor.sum(dim=1) / lengths.view(-1, *trailing)
    tensor = tensor[rows[:, None], order]
    if method == "flatten":
        return tensor
    # A callable gets rows of one length at a time, so it never sees padding.
    counts = lengths.unique(return_counts=True)
    by_length = lengths.argsort(stable=True)
    groups = zip(counts[0].tolist(), by_length.split(counts[1].tolist()), strict=True)
    parts = [_call(method, tensor[group, :length].movedim(1, axis)) for length, group in groups]
    return torch.cat(parts)[by_length.argsort()]


def _call(function: Callable[..., Any], tensor: Tensor) -> Tensor:
    with torch.no_grad():
        pooled = to_tensor(function(tensor), tensor.device)
    if pooled.shape[:1] != tensor.shape[:1]:
        raise ValueError(
            f"The pooling callable must keep the first axis, which holds the rows; it turned "
            f"shape {tuple(tensor.shape)} into {tuple(pooled.shape)}."
        )
    return pooled
