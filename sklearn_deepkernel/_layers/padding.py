"""Which tokens of a batch are padding, and moving that padding out of the way."""

import torch
from torch import Tensor

from .._inputs.tables import Batch

# Each mask's value at a real token. Other names, such as "mask", are used both ways round.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}


def _mask_name(batch: Batch) -> str | None:
    return next((name for name in _MASKS if name in batch and batch[name].ndim == 2), None)


def real_tokens(batch: Batch) -> Tensor | None:
    """Return a boolean (rows, tokens) mask that is false at padding, if the batch has one."""
    name = _mask_name(batch)
    if name is None:
        return None
    return batch[name].bool() == _MASKS[name]


def check_mask(batch: Batch, mask: Tensor) -> None:
    """Refuse a mask that would be misread, or that leaves a row with nothing to pool."""
    given = batch.get("attention_mask")
    if given is not None and given.is_floating_point() and (given < 0).any():
        raise ValueError("attention_mask must be 1 at real tokens and 0 at padding, not additive.")
    if not mask.any(dim=1).all():
        raise ValueError("X has a row that is all padding, according to its mask.")


def unknown_masks(batch: Batch) -> list[str]:
    """Return the inputs that seem to describe padding, but whose meaning is not known."""
    ignored = (_mask_name(batch), "special_tokens_mask")
    return [
        name
        for name, tensor in batch.items()
        if name not in ignored
        and (name in _MASKS or ("mask" in name and tensor.ndim == 2) or _is_lengths(name))
    ]


def _is_lengths(name: str) -> bool:
    return name.endswith(("lengths", "lens", "_len"))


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
