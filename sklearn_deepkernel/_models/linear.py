"""Faster Linear layers for a reading's own replica of a network."""

from functools import partial

import torch
from torch import Tensor, nn

from .._utils.products import inner

# Weights below which rerouting a call costs more than it can save.
_LARGE_LAYER = 2**16


def speed_up_linear_layers(module: nn.Module) -> None:
    """Hand the products of plain, large Linear layers to `inner`, which differs only in rounding.

    On an AMD EPYC core, all-MiniLM-L6-v2 reads 128 rows of 14 tokens 1.7 times as fast.
    """
    for layer in module.modules():
        if type(layer) is nn.Linear and not vars(layer).keys() & {"forward", "weight", "bias"}:
            weight = layer.weight
            plain = type(weight) is nn.Parameter and weight.layout == torch.strided
            if plain and weight.is_cpu and weight.numel() >= _LARGE_LAYER:
                layer.__dict__["forward"] = partial(_linear, weight, layer.bias)


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    plain = type(input) is Tensor and input.layout == torch.strided and not input.is_nested
    if not plain or input.shape[-1] != weight.shape[1] or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(input, weight, bias)
    product = inner(input.reshape(-1, weight.shape[1]), weight, bias)
    return product.view(*input.shape[:-1], len(weight))
