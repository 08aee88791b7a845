"""Which tokens of a batch are padding, and moving that padding out of the way."""

import torch
from torch import Tensor

from .tables import Batch

# Each mask's value at a real token. Other names, such as "mask", are used both ways round.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}


def _mask_name(batch: Batch) -> str | None:
    return next((name for name in _MASKS if name in batch and batch[name].ndim == 2), None)


def real_tokens(batch: Batch) -> Tensor | None:
    """Return a boolean (rows, tokens) mask that is false at padding, if the batch has one."""
    name = _mask_name(batch)
    return None if name is None else (batch[name] != 0) == _MASKS[name]


def unknown_masks(batch: Batch) -> list[str]:
    """Return the inputs that look like masks of padding, but whose meaning is not known."""
    ignored = (_mask_name(batch), "special_tokens_mask")
    return [name for name in batch if "mask" in name and name not in ignored]


def _along_tokens(batch: Batch, mask: Tensor) -> list[str]:
    return [
        name
        for name, tensor in batch.items()
        if tensor.shape[:2] == mask.shape and not name.startswith("decoder_")
    ]


def cropped(batch: Batch, mask: Tensor, length: int) -> Batch:
    """Return the batch cut to its first tokens, all of them marked as real."""
    short = batch | {name: batch[name][:, :length] for name in _along_tokens(batch, mask)}
    name = _mask_name(batch)
    assert name is not None
    return short | {name: torch.full_like(short[name], _MASKS[name])}


def padded_on_the_right(batch: Batch, mask: Tensor) -> Batch:
    """Rotate each row so that it starts with its first real token."""
    length = mask.shape[1]
    first = mask.byte().argmax(dim=1, keepdim=True)
    order = (torch.arange(length, device=mask.device) + first) % length
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    return batch | {name: batch[name][rows, order] for name in _along_tokens(batch, mask)}
