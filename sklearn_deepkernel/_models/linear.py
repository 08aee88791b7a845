"""Faster Linear layers for a reading's own replica of a network."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._utils.products import inner

# Weights below which rerouting a call costs more than it can save.
_LARGE_LAYER = 2**16


class _FastProducts(TorchFunctionMode):
    """Hands plain float32 calls of ``F.linear`` to `inner`, which differs only in rounding."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch._C._nn.linear and not kwargs and all(map(_is_plain, args)):
            rows, weight = args[:2]
            if weight.ndim == 2 and rows.shape[-1:] == weight.shape[1:]:
                product = inner(rows.reshape(-1, weight.shape[1]), *args[1:])
                return product.view(*rows.shape[:-1], len(weight))
        return function(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor | None) -> bool:
    return tensor is None or (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_cpu
        and not (tensor.is_nested or torch.is_autocast_enabled("cpu"))
    )


def speed_up_linear_layers(module: nn.Module) -> None:
    """Reroute the products of the module's large Linear layers. Their own code still runs."""
    for layer in module.modules():
        large = isinstance(layer, nn.Linear) and layer.in_features * layer.out_features
        if large >= _LARGE_LAYER and "forward" not in vars(layer):
            layer.forward = _rerouted(weakref.WeakMethod(layer.forward))


def _rerouted(method: weakref.WeakMethod) -> Callable[..., Any]:
    # A strong reference would make a cycle, and keep the weights alive after the reading.
    def forward(*args: Any, **kwargs: Any) -> Any:
        original: Any = method()
        with _FastProducts():
            return original(*args, **kwargs)

    return forward
