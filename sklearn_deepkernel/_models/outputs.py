"""The tensors in what a module takes or returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_MAIN_KEYS = (
    "sentence_embedding",
    "token_embeddings",
    "logits",
    "last_hidden_state",
    "hidden_states",
    "out",
    "output",
)


def entries(value: Any) -> dict[str, Any]:
    """Return the parts of a dict, dataclass or tuple by key or index."""
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list) and not isinstance(value, PackedSequence):
        return {str(index): part for index, part in enumerate(value)}
    return {}


def main_tensor(value: Any) -> Tensor | PackedSequence | None:
    """Pick the tensor that stands for a module's result, or None where that would be a guess."""
    if isinstance(value, Tensor):
        return value if value.ndim else None  # A scalar is a loss.
    if isinstance(value, PackedSequence):
        return value
    found = {key: main_tensor(part) for key, part in entries(value).items()}
    tensors = {key: tensor for key, tensor in found.items() if tensor is not None}
    for key in _MAIN_KEYS:
        if key in tensors and isinstance(entries(value)[key], Tensor):
            return tensors[key]
    if type(value) is dict and len(tensors) > 1:
        return None
    return next(iter(tensors.values()), None)
