"""Casting a batch as a module needs it, and calling the module on it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._inputs.signatures import TOKENIZER_EXTRAS, Signature, is_feature
from .._inputs.tables import BLANK, ITEMS, PLAIN, RESERVED, Batch, is_positional
from .._inputs.validation import check_finite_input
from .._utils.memory import CPU

Casts = dict[str, str]
"""For each input: "long" (token ids), "keep", or the module's own floats. Where those are not
known, "float" keeps float64 and "single" does not."""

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
    for floats in ("float", "single"):
        combinations.append(tuple(floats if floats in option else option[0] for option in options))
    for choice in dict.fromkeys(combinations):
        yield dict(zip(batch, choice, strict=True))


def _options(name: str, tensor: Tensor) -> list[str]:
    if not is_feature(name):
        return ["keep"]
    if tensor.is_floating_point():
        floats = ["float", "single"] if tensor.dtype == torch.float64 else ["single"]
        return [floats[0], *["long"] * is_whole(tensor), *floats[1:]]
    return ["long", "float"] if tensor.dtype == torch.int64 else ["keep", "long", "float"]


def is_whole(tensor: Tensor) -> bool:
    """Tell whether all values are whole numbers, as ids are."""
    return not tensor.is_floating_point() or bool((tensor == tensor.round()).all())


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
        self.device = device or device_of(module)
        self._float = dtype or float_dtype(module)
        names = list(_given(casts))
        self._entry = _entry_point(module, names)
        self.signature = Signature.of(self._entry)
        self._keywords = None if {PLAIN, ITEMS} & casts.keys() else _keywords(self.signature, names)
        self.fed = self._keywords or names
        """The inputs that the module gets."""

    @functools.cached_property
    def modules(self) -> dict[str, nn.Module]:
        """The module and all its parts, by name."""
        return dict(self.module.named_modules())

    def check_names(self, batch: Batch) -> None:
        """Refuse a batch with other entries than those of fit."""
        if batch.keys() != self.casts.keys():
            given, fitted = ([n or "an array" for n in names] for names in (batch, self.casts))
            raise ValueError(f"X holds {', '.join(given)}, but in fit it held {', '.join(fitted)}.")

    def cast(self, batch: Batch, device: torch.device | None = None, *, copy: bool = True) -> Batch:
        """Return the batch on the module's device, by default as a copy that it may overwrite."""
        self.check_names(batch)
        return {n: self._cast(n, batch[n], device or self.device, copy) for n in self.casts}

    def _cast(self, name: str, tensor: Tensor, device: torch.device, copy: bool) -> Tensor:
        if tensor.is_floating_point() and is_feature(name):
            check_finite_input(name, tensor)
        if self.casts[name] == "long" and is_whole(tensor):
            dtype = torch.int64
        elif self.casts[name] in ("float", "single") or tensor.is_floating_point():
            double = tensor.dtype == torch.float64 and self.casts[name] != "single"
            dtype = self._float or (torch.float64 if double else torch.float32)
        else:
            dtype = tensor.dtype
        return tensor.to(device, dtype, copy=copy, memory_format=torch.contiguous_format)

    def arguments(self, inputs: Batch) -> Batch:
        """Leave out what a tokenizer adds and the module does not take."""
        given = _given(inputs)
        return {name: given[name] for name in self._keywords or given}

    def call(self, inputs: Batch) -> Any:
        """Run the module on a batch that has been cast."""
        if ITEMS in inputs:
            return self.module(inputs[ITEMS])
        arguments = self.arguments(inputs)
        if all(map(is_positional, arguments)):
            parts = list(arguments.values())  # skorch passes them as one list.
            return self.module(*parts) if len(self.signature.required) > 1 else self.module(parts)
        if self._keywords is not None:
            return self._entry(**arguments)
        return self._entry(arguments.get(PLAIN, arguments))


def _entry_point(module: Any, names: list[str]) -> nn.Module:
    """Return the module, or its encoder if it generates sequences and X has no decoder inputs."""
    if not getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        return module
    decodes = "decoder_input_ids" in Signature.of(module).names
    if not (decodes and hasattr(module, "base_model")) or any("decoder_" in n for n in names):
        return module
    # A classifier on top makes its own decoder inputs, and its head needs them.
    return module.get_encoder() if module.base_model is module or module.can_generate() else module


def _given(entries: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that are meant for the module, under the names that it knows."""
    named = {name.removeprefix(BLANK): value for name, value in entries.items()}
    return {name: value for name, value in named.items() if not name.startswith(RESERVED)}


def _keywords(signature: Signature, given: list[str]) -> list[str] | None:
    """Return the inputs to pass by name, or None if forward takes the dict as a whole."""
    names, required, takes_any = signature
    if len(required if takes_any else names) <= 1 and not {*names} & {*given}:
        return given if takes_any and not required else None
    return [name for name in given if takes_any or name in names or name not in TOKENIZER_EXTRAS]
