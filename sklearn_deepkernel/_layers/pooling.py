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
    """How one layer is pooled: first along its tokens or frames, then over a feature map."""

    method: str | Callable[..., Any]
    tokens: int | None
    """That axis of a row, counted from 0."""
    masked: bool
    """Whether rows may differ in length, so that flattening fills them up with zeros."""
    channels: int
    """Their axis once the tokens are gone."""
    grid: tuple[int, ...] | None
    """The size that a feature map is averaged to; empty for one value a channel."""


def check_pooling(pooling: Any) -> None:
    """Refuse anything but a callable or the name of a pooling."""
    if not callable(pooling):
        check_choice("pooling", pooling, ("auto", "flatten", "mean", "first", "last"))


def choose_pooling(
    request: Any, name: str, shape: tuple[int, ...], axes: Axes, *, is_input: bool
) -> Pooling:
    """Settle the pooling of a layer whose rows have this shape."""
    follows_length = bool(axes.follows or axes.hides or axes.varies)
    masked = follows_length and axes.tokens is not None
    # Without a sign to the contrary, sequences are (tokens, channels) and maps channels first.
    channels = int(len(shape) == 2 or axes.tokens == 0) if axes.channels is None else axes.channels
    tokens = 1 - channels if len(shape) == 2 and axes.tokens is None else axes.tokens
    pooling = Pooling(method=request, tokens=tokens, masked=masked, channels=channels, grid=None)
    if callable(request) or request == "flatten":
        return pooling
    if len(shape) < 2 and not (axes.varies or (masked and request != "auto")):
        return pooling | {"method": "flatten"}
    if request == "auto":
        sequence = len(shape) == 2 and axes.channels == 1 and not (is_input or axes.read_whole)
        if not (follows_length or sequence or axes.tokens is not None):
            known = axes.channels is not None or len(shape) > 2
            if math.prod(shape) <= WIDEST or axes.doubt or not known or len(shape) > 4:
                return pooling | {"method": "flatten"}
            return pooling | {"method": "mean", "tokens": None, "grid": _grid(shape, channels)}
        pooling["method"] = "mean"
    elif axes.doubt and axes.tokens is None:
        raise ValueError(
            f"pooling={request!r} is not safe for layer {name!r}: {axes.doubt}. "
            "pooling='flatten' or a callable needs no such knowledge."
        )
    elif request != "mean" and tokens is None:
        raise ValueError(
            f"pooling={request!r} picks a token, but layer {name!r} is a feature map of shape "
            f"{shape}. Use 'mean', 'flatten' or a callable."
        )
    if tokens is None:
        return pooling | {"grid": ()}
    rest = shape[:tokens] + shape[tokens + 1 :]
    pooling["channels"] -= channels > tokens
    if len(rest) > 1 and axes.channels is not None:
        if request == "mean" or (request == "auto" and axes.varies and not axes.follows):
            pooling["grid"] = ()
        elif request == "auto" and math.prod(rest) > WIDEST and len(rest) <= 4:
            pooling["grid"] = _grid(rest, pooling["channels"])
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
    grid = "x".join(map(str, pooling["grid"] or ()))
    return f"mean to {grid}" if grid else pooling["method"]


def pool(tensor: Tensor, pooling: Pooling, real: Tensor | None) -> Tensor:
    """Pool a tensor whose first axis holds the rows. The result may have any shape after it.

    `real` marks the tokens that count, if not all do.
    """
    method, tokens = pooling["method"], pooling["tokens"]
    if callable(method):
        if real is None or tokens is None:
            return _call(method, tensor.clone())
        return _call_by_length(method, tensor, tokens + 1, real)
    if tokens is not None and (method != "flatten" or pooling["masked"]):
        tensor = _pool_tokens(tensor.movedim(tokens + 1, 1), method, real)
    grid: Any = pooling["grid"]
    if grid is None:
        return tensor
    maps = tensor.movedim(pooling["channels"] + 1, 1)
    return _ADAPTIVE_MEANS[len(grid)](maps, grid) if grid else maps.flatten(2).mean(dim=2)


def _pool_tokens(tensor: Tensor, method: str, real: Tensor | None) -> Tensor:
    """Pool the second axis."""
    if real is None:
        if method in ("first", "last"):
            return tensor[:, 0 if method == "first" else -1]
        return tensor.mean(dim=1) if method == "mean" else tensor
    trailing = (1,) * (tensor.ndim - 2)
    tensor = tensor.masked_fill(~real.view(*real.shape, *trailing), 0)
    lengths = real.sum(dim=1).clamp(min=1)  # A row of nothing but an embedding's padding is zero.
    if method == "mean":
        return tensor.sum(dim=1) / lengths.view(-1, *trailing)
    tensor = _real_first(tensor, real)
    if method == "flatten":
        return tensor
    rows = torch.arange(len(tensor), device=tensor.device)
    return tensor[rows, 0 if method == "first" else lengths - 1]


def _real_first(tensor: Tensor, real: Tensor) -> Tensor:
    rows = torch.arange(len(tensor), device=tensor.device)
    return tensor[rows[:, None], (~real).byte().argsort(dim=1, stable=True)]


def _call_by_length(
    function: Callable[..., Any], tensor: Tensor, axis: int, real: Tensor
) -> Tensor:
    """Give the function rows of one length at a time, so that it never sees padding."""
    tensor, lengths = _real_first(tensor.movedim(axis, 1), real), real.sum(dim=1).clamp(min=1)
    counts = lengths.unique(return_counts=True)
    by_length = lengths.argsort(stable=True)
    groups = zip(counts[0].tolist(), by_length.split(counts[1].tolist()), strict=True)
    parts = [_call(function, tensor[group, :length].movedim(1, axis)) for length, group in groups]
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
