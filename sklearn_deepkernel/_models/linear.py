"""Faster Linear layers for a reading's own replica of a network."""

from functools import partial

import torch
from torch import Tensor, nn

from .._utils.products import as_convolution

# Weights below which rerouting a call costs more than it can save.
_LARGE_LAYER = 2**16
# oneDNN repacks the filters in every call, so up to here the rows are the filters.
_FEW_ROWS = 256


def speed_up_linear_layers(module: nn.Module) -> None:
    """Compute plain, large Linear layers as convolutions, which differs only in rounding.

    On an AMD EPYC core, all-MiniLM-L6-v2 reads 128 rows of 14 tokens 1.7 times as fast.
    """
    for layer in module.modules():
        if type(layer) is nn.Linear and not vars(layer).keys() & {"forward", "weight", "bias"}:
            weight = layer.weight
            plain = type(weight) is nn.Parameter and weight.layout == torch.strided
            single = weight.is_cpu and weight.dtype == torch.float32
            if plain and single and weight.numel() >= _LARGE_LAYER:
                layer.__dict__["forward"] = partial(_linear, weight, layer.bias)


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    plain = type(input) is Tensor and input.layout == torch.strided and not input.is_nested
    plain = plain and input.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    if not (plain and input.numel() and input.shape[-1] == weight.shape[1]):
        return nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, weight.shape[1])
    if len(rows) > _FEW_ROWS:
        product = as_convolution(rows, weight, bias)
    else:
        product = as_convolution(weight, rows, None).T.contiguous()
        product = product if bias is None else product.add_(bias)
    return product.view(*input.shape[:-1], len(weight))
