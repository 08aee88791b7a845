"""Deciding once, in fit, how each layer is read."""

import math
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from .._inputs.tables import Batch
from .._models.feeding import Casts, features_of, float_dtype, is_feature
from .axes import Axes, find_axes
from .names import resolve
from .padding import real_tokens
from .pooling import Pooling, choose_pooling
from .probe import ShapeProbe
from .stages import natural_stages
from .tracing import INPUT, OUTPUT, Site


class Layer(TypedDict):
    """Where a layer is, and how its tensor becomes rows."""

    site: tuple[str, int, str, str]
    row_axis: tuple[int, str]
    shape: tuple[int, ...]
    pooling: Pooling
    hides_padding: bool


class Plan(TypedDict):
    """How to read some layers. It is plain data, because fitted estimators keep it."""

    casts: Casts
    layers: dict[str, Layer]
    dtype: torch.dtype
    generators: list[str]
    """The global generators that the network draws from."""
    row_bytes: int
    """What one row takes at the network's widest point."""
    end: tuple[str, int, str, str]
    """The last site that the network reaches."""


def input_tensor(inputs: Batch) -> Tensor:
    """Return the layer "input": X, or the features of a dict side by side."""
    features = [inputs[name] for name in features_of(inputs)] or list(inputs.values())
    if len(features) == 1:
        return features[0]
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in features], dim=1)


def find_sites(probe: ShapeProbe, layers: list[str | int]) -> dict[str, Site]:
    """Return the layers that are asked for, by name and in execution order."""
    sites = natural_stages(probe) if layers == ["auto"] else resolve(probe, layers)
    if not sites:
        raise ValueError("No stage of the network gives a tensor with one row for each sample.")
    return sites


def plan_layers(
    module: nn.Module, sample: Batch, layers: Any, pooling: Any, dtype: torch.dtype | None
) -> Plan:
    """Try the module on two rows, find the layers that are asked for, and settle their pooling."""
    probe = ShapeProbe(module, sample)
    sites = find_sites(probe, layers)
    inner = {name: site for name, site in sites.items() if site != INPUT}
    row_axes = probe.confirm_rows(inner, float_dtype(module) or torch.float32)
    planned = {}
    dtypes = [probe.trace.seen[site].dtype for site in inner.values()]
    if "input" in sites:
        inputs = probe.feeder.cast(sample)
        tensor = input_tensor(inputs)
        same = probe.row_axis(INPUT) and probe.row_shape(INPUT) == tensor.shape[1:]
        axes = find_axes(probe, INPUT) if same else _axes_of_input(inputs)
        planned["input"] = _plan_input(tensor, axes, pooling)
        dtypes.append(tensor.dtype)
    for name, site in inner.items():
        shape, axes = probe.row_shape(site), find_axes(probe, site)
        planned[name] = Layer(
            site=(site.module, site.call, site.side, site.entry),
            row_axis=(row_axes[name].axis, row_axes[name].merged),
            shape=shape,
            pooling=choose_pooling(pooling, name, shape, axes, is_input=False),
            hides_padding=axes.hides_padding,
        )
    return Plan(
        casts=probe.feeder.casts,
        layers=planned,
        dtype=dtype or _arithmetic_dtype(dtypes),
        generators=probe.generators,
        row_bytes=probe.largest_row_bytes(),
        end=OUTPUT[:] if probe.row_axis(OUTPUT) else list(planned.values())[-1]["site"],
    )


def plan_without_network(
    sample: Batch, layers: list[str | int], pooling: Any, dtype: torch.dtype | None
) -> Plan:
    """Plan to read X itself, which is the representation already."""
    if unknown := [name for name in layers if name not in ("auto", "input", "output")]:
        raise ValueError(
            f"There is no layer {unknown[0]!r}: with network=None, X is the representation and "
            "its only layer is 'input'."
        )
    tensor = input_tensor(sample)
    axes = _axes_of_input(sample)
    if pooling == "auto" and axes.tokens is None:
        pooling = "flatten"
    return Plan(
        casts={name: "float" if is_feature(name) else "keep" for name in sample},
        layers={"input": _plan_input(tensor, axes, pooling)},
        dtype=dtype
        or _arithmetic_dtype([torch.float64 if _has_long_integers(tensor) else tensor.dtype]),
        generators=[],
        row_bytes=8 * math.prod(tensor.shape[1:]),
        end=INPUT[:],
    )


def _has_long_integers(tensor: Tensor) -> bool:
    """Tell whole numbers, such as timestamps, that float32 would round."""
    return not tensor.is_floating_point() and bool(tensor.double().abs().max() > 2**24)


def _axes_of_input(inputs: Batch) -> Axes:
    mask = real_tokens(inputs)
    along = mask is not None and input_tensor(inputs).shape[:2] == mask.shape
    return Axes(tokens=0 if along else None)


def _plan_input(tensor: Tensor, axes: Axes, pooling: Any) -> Layer:
    shape = tuple(tensor.shape[1:])
    return Layer(
        site=INPUT[:],
        row_axis=(0, ""),
        shape=shape,
        pooling=choose_pooling(pooling, "input", shape, axes, is_input=True),
        hides_padding=False,
    )


def _arithmetic_dtype(dtypes: list[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
