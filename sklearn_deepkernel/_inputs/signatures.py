"""What the names of inputs, and those of a module's parameters, say about them."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from .tables import RESERVED, Batch, is_positional

LENGTHS = {"lengths", "lens"}
# What a tokenizer adds, whether or not the network has a use for it.
TOKENIZER_EXTRAS = {
    "attention_mask",
    "length",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "special_tokens_mask",
    "token_type_ids",
}


def is_named_mask(name: str) -> bool:
    """Tell an entry that has "mask" for a word of its name."""
    return "mask" in name.rstrip("0123456789").split("_")


def is_named_lengths(name: str) -> bool:
    """Tell an entry whose name suggests that it counts positions."""
    return bool(LENGTHS & set(name.split("_"))) or name.endswith(("_len", "_length"))


def names_padding(name: str) -> bool:
    """Tell an entry that is named like a mask or like lengths."""
    return is_named_mask(name) or is_named_lengths(name)


def is_feature(name: str) -> bool:
    """Tell an input that describes the sample from a mask or a tokenizer's bookkeeping."""
    return not ("mask" in name.split("_") or name in TOKENIZER_EXTRAS or name.startswith(RESERVED))


def features_of(inputs: Batch) -> list[str]:
    """Return the inputs that describe the sample."""
    tokenized = "input_ids" in inputs or "attention_mask" in inputs
    return [name for name in inputs if is_feature(name) or (name == "length" and not tokenized)]


class Signature(NamedTuple):
    """The parameters of a module's ``forward``."""

    names: list[str]
    """Those that can be passed by name."""
    required: list[str]
    """Those that need an argument, and can be passed by position."""
    takes_any: bool
    """Whether it has ``**kwargs``."""

    @classmethod
    def of(cls, module: nn.Module) -> "Signature":
        """Read it from Python or from TorchScript."""
        if isinstance(module, torch.jit.ScriptModule):
            script: Any = module.forward
            arguments = script.schema.arguments[1:]
            required = [one.name for one in arguments if not one.has_default_value()]
            return cls([one.name for one in arguments], required, takes_any=False)
        parameters = inspect.signature(module.forward).parameters.values()
        return cls(
            [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)],
            [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL],
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )


def by_parameter(inputs: dict[str, Any], module: nn.Module | None) -> dict[str, Any]:
    """Name the parts of a tuple after the parameters that take them, if each has its own.

    Those names tell masks and lengths, also where the rows at hand have no padding.
    """
    if module is None or len(inputs) < 2 or not all(map(is_positional, inputs)):
        return inputs
    names, required, _ = Signature.of(module)
    if len(names) < len(inputs) or not set(required) <= set(names):
        return inputs
    apart = len(required) != 1 or names_padding(names[1])
    return dict(zip(names, inputs.values(), strict=False)) if apart else inputs
