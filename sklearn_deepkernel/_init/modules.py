"""Building the default network, and writing weights into layers."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from .._inputs.tables import PLAIN, Batch
from .._utils import memory
from .._utils.checks import check_count


def mlp(
    sample: Batch, hidden_layer_sizes: Any, n_outputs: int, generator: Generator
) -> nn.Sequential:
    """Return a ReLU network for such rows: float64 if they are, and otherwise float32."""
    if PLAIN not in sample:
        raise ValueError("X has named inputs, so it needs a network that takes them.")
    sizes = [hidden_layer_sizes] if np.ndim(hidden_layer_sizes) == 0 else list(hidden_layer_sizes)
    for size in sizes:
        check_count("Each of hidden_layer_sizes", size)
    rows = sample[PLAIN]
    dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
    shapes = list(itertools.pairwise([rows[0].numel(), *map(int, sizes), n_outputs]))
    n_weights = sum(map(math.prod, shapes))
    what = f"A network of {n_weights:,} weights"
    memory.require(n_weights * dtype.itemsize, what, "Lower hidden_layer_sizes.")
    layers: list[nn.Module] = [nn.Flatten()] if rows.ndim > 2 else []
    for shape in shapes:
        layers += [nn.utils.skip_init(nn.Linear, *shape, dtype=dtype), nn.ReLU()]
        for tensor in layers[-2].parameters():  # torch's default, from our own generator.
            nn.init.uniform_(tensor, -(shape[0] ** -0.5), shape[0] ** -0.5, generator)
    return nn.Sequential(*layers[:-1]).eval()


def weight_name(layer: str) -> str:
    """Return the name of a layer's weight among the module's parameters."""
    return f"{layer}.weight".lstrip(".")


def has_bias(layer: Any) -> bool:
    """Tell whether the layer has a bias that may be set."""
    return layer.bias is not None and layer.bias.requires_grad


@torch.no_grad()
def assign(layer: Any, weight: Tensor, bias: Tensor) -> None:
    """Write weights that have a row for each unit, and the biases if they may be set."""
    layer.weight.copy_(weight.reshape(layer.weight.shape))
    if has_bias(layer):
        layer.bias.copy_(bias)


def set_to_zero(layer: Any) -> None:
    """Make a layer add nothing to what it joins."""
    assign(layer, torch.zeros_like(layer.weight), layer.weight.new_zeros(()))


@torch.no_grad()
def copy_state(source: nn.Module, names: list[str], target: nn.Module) -> None:
    """Write some layers of a copy into the original's own tensors, which its optimiser holds."""
    layers = [source.get_submodule(name) for name in names]
    changed = {id(tensor) for layer in layers for tensor in _tensors(layer)}
    for new, old in zip(_tensors(source), _tensors(target), strict=True):
        if id(new) in changed:
            if nn.parameter.is_lazy(old):
                old.materialize(new.shape)
            old.copy_(new)


def _tensors(module: nn.Module) -> list[Any]:
    """Return the parameters and running statistics. Other buffers may come and go."""
    statistics = (buffer for name, buffer in module.named_buffers() if "running_" in name)
    return [*module.parameters(), *statistics]
