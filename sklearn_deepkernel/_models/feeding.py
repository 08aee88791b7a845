"""Casting a batch as a module needs it, and calling the module on it."""

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._inputs.tables import PLAIN, Batch
from .._utils.memory import CPU

Casts = dict[str, str]
"""For each input: "float" (the module's own), "long" (token ids) or "keep"."""

# What a tokenizer adds, whether or not the network has a use for it.
_TOKENIZER_EXTRAS = {
    "attention_mask",
    "length",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "special_tokens_mask",
    "token_type_ids",
}
_OF_THE_LABEL = {"y", "target", "targets", "sample_weight"}
_MOST_CASTS = 32


def device_of(module: nn.Module, default: torch.device = CPU) -> torch.device:
    """Return where the module's first weights are, or `default` if it has none."""
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return default if first is None else first.device


def float_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of the module's first real weights, or None if it has none."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


def possible_casts(batch: Batch) -> Iterator[Casts]:
    """Yield the ways to cast a batch, starting with the one that changes least.

    Only the module knows whether integers are ids or quantities, so they are tried in turn.
    """
    options = [_options(name, tensor) for name, tensor in batch.items()]
    combinations = list(itertools.islice(itertools.product(*options), _MOST_CASTS))
    all_floats = tuple("float" if "float" in option else option[0] for option in options)
    for choice in dict.fromkeys([*combinations, all_floats]):
        yield dict(zip(batch, choice, strict=True))


def _options(name: str, tensor: Tensor) -> list[str]:
    if not is_feature(name):
        return ["keep"]
    if tensor.is_floating_point():
        return ["float", "long"] if _is_whole(tensor) else ["float"]
    return ["long", "float"] if tensor.dtype == torch.int64 else ["keep", "long", "float"]


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool((tensor == tensor.round()).all())


def all_finite(tensor: Tensor) -> bool:
    """Tell whether there is no NaN or infinity. A finite sum settles it in one quick pass."""
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def is_feature(name: str) -> bool:
    """Tell an input that describes the sample from a mask or a tokenizer's bookkeeping."""
    return "mask" not in name.split("_") and name not in _TOKENIZER_EXTRAS


def features_of(inputs: Batch) -> list[str]:
    """Return the inputs that describe the sample, and not its label."""
    tokenized = "input_ids" in inputs or "attention_mask" in inputs
    return [
        name
        for name in inputs
        if (is_feature(name) or (name == "length" and not tokenized)) and name not in _OF_THE_LABEL
    ]


class Feeder:
    """Casts batches for one module and calls it on them."""

    def __init__(
        self,
        module: nn.Module,
        casts: Casts,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.module, self.casts = module, casts
        self.modules = dict(module.named_modules())
        self.device = device or device_of(module)
        self._float = dtype or float_dtype(module)
        self._keywords = None if PLAIN in casts else _keywords(module, list(casts))

    def cast(self, batch: Batch, device: torch.device | None = None) -> Batch:
        """Return a copy of the batch on the module's device, which the module may overwrite."""
        if batch.keys() != self.casts.keys():
            given, fitted = ([n or "an array" for n in names] for names in (batch, self.casts))
            raise ValueError(f"X holds {', '.join(given)}, but in fit it held {', '.join(fitted)}.")
        return {name: self._cast(name, batch[name], device or self.device) for name in self.casts}

    def _cast(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.is_floating_point() and is_feature(name) and not all_finite(tensor):
            raise ValueError(f"Input X{f'[{name!r}]' if name else ''} contains NaN or infinity.")
        if self.casts[name] == "long" and _is_whole(tensor):
            dtype = torch.int64
        elif self.casts[name] == "float" or tensor.is_floating_point():
            dtype = self._float or torch.promote_types(tensor.dtype, torch.float32)
        else:
            dtype = tensor.dtype
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def arguments(self, inputs: Batch) -> Batch:
        """Leave out what a tokenizer adds and the module does not take."""
        return {name: inputs[name] for name in self._keywords or inputs}

    def call(self, inputs: Batch) -> Any:
        """Run the module on a batch that has been cast."""
        if self._keywords is not None:
            return self.module(**self.arguments(inputs))
        return self.module(inputs.get(PLAIN, inputs))


def _keywords(module: nn.Module, names: list[str]) -> list[str] | None:
    """Return the inputs to pass by name, or None if forward takes the dict as a whole."""
    if isinstance(module, torch.jit.ScriptModule):
        return names
    parameters = inspect.signature(module.forward).parameters
    if any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return names
    if len(parameters) == 1 and not parameters.keys() & set(names):
        return None
    return [name for name in names if name in parameters or name not in _TOKENIZER_EXTRAS]
