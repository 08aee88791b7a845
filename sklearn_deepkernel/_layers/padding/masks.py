"""Finding the masks and lengths in X, and the inputs that each of them belongs to."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.signatures import LENGTHS, is_named_lengths, is_named_mask, names_padding
from ..._inputs.tables import RESERVED, Batch
from .positions import Padding, is_one_run, real_positions

# Each mask's value at a real position. Other names, such as "mask", are used both ways round.
_CONVENTIONS = {"attention_mask": True, "key_padding_mask": False}
_PLAIN_WORDS = {*LENGTHS, "length", "len", "mask", "attention", "key", "padding", "input", "ids"}
# What a Hugging Face attention_mask describes: the first of these that is in X, and all the others.
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features")
_COMPANIONS = ("token_type_ids", "position_ids")


class Claim(NamedTuple):
    """How strongly a mask is tied to an axis of an input. Claims compare in this order."""

    by_convention: bool
    by_values: bool
    shared_words: int
    is_fed: bool
    is_mask: bool
    fills_the_axis: bool

    @property
    def has_reason(self) -> bool:
        """Whether more than the size speaks for it."""
        return any(self[:3])


class Candidate(NamedTuple):
    """A padding that X suggests, for the network to confirm."""

    padding: Padding
    alternatives: list[dict[str, int]]
    """Other inputs and axes that it may have, should the network fail when those are cut."""
    is_sure: bool
    """Whether its name or the values show that it marks padding."""


def find_masks(rows: Batch, fed: Collection[str]) -> list[Candidate]:
    """Give each axis of an input to the mask with the best claim to it. Where two tie, to none."""
    rows = {name: tensor.cpu() for name, tensor in rows.items() if not name.startswith(RESERVED)}
    masks = list(_interpretations(rows)) if len(rows) > 1 else []
    claims: list[dict[str, tuple[Claim, list[int]]]] = [{} for _ in masks]
    for name in rows:
        if is_named_mask(name):
            continue
        bids = [
            (claim, index, axis)
            for index, mask in enumerate(masks)
            for axis in range(1, rows[name].ndim)
            if (claim := _claim(rows, mask, name, axis, fed))
        ]
        best = [bid[1:] for bid in bids if bid[0] == max(bids)[0]]
        if len({index for index, _ in best}) == 1:
            claims[best[0][0]][name] = max(bids)[0], [axis for _, axis in best]
    found = [_candidate(mask, own) for mask, own in zip(masks, claims, strict=True) if own]
    names = {candidate.padding["name"] for candidate in found}
    for padding, alternatives, _ in found:
        real, marks = real_positions(rows, padding), {}
        for name in [padding["name"], *(name for name in rows if name not in names)]:
            is_mask = name == padding["name"] or is_named_mask(name)
            axis = _only_axis(rows[name])
            if is_mask and axis and rows[name].shape[axis] == real.shape[1]:
                marks[name] = axis  # Also special_tokens_mask, which marks real tokens.
            elif is_named_lengths(name) and torch.equal(rows[name].long().ravel(), real.sum(dim=1)):
                marks[name] = 0
        for inputs in (padding["inputs"], *alternatives):
            inputs |= marks
    return found


def image_masks(rows: Batch) -> list[Padding]:
    """Return the padding of height and that of width, where images come with a pixel_mask."""
    if "pixel_mask" not in rows or len(size := rows["pixel_mask"].shape[1:]) != 2:
        return []
    images = {name: 2 for name in rows if rows[name].shape[2:] == size}
    axes = images | {"pixel_mask": 1}
    sides = [axes, {name: axis + 1 for name, axis in axes.items()}] if images else []
    return [
        Padding(name="pixel_mask", kind="image", value=1, inputs=inputs, strip="all")
        for inputs in sides
    ]


def unplaced_masks(rows: Batch, paddings: list[Padding]) -> dict[str, float]:
    """Return the entries that seem to mark padding of something unknown, with their top values."""
    # Cropping takes only the margins of an image away, and its mask may have holes too.
    exact = [padding for padding in paddings if padding["kind"] != "image"]
    placed = {name for padding in exact for name in (padding["name"], *padding["inputs"])}
    return {
        name: 1 if _convention(name) or name == "pixel_mask" else tensor.max().item()
        for name, tensor in rows.items()
        if name not in placed
        and not name.startswith(RESERVED)
        and ((is_named_mask(name) and tensor[0].numel() > 1) or _could_count(name, rows))
    }


def _could_count(name: str, rows: Batch) -> bool:
    """Tell numbers of positions from a measurement, such as sepal_length."""
    longest = max(size for tensor in rows.values() for size in (1, *tensor.shape[1:]))
    named = is_named_lengths(name) and not name.endswith("_length")
    shares = LENGTHS & set(name.split("_")) and rows[name].max() == 1  # As in SpeechBrain.
    return bool(shares or (named and (rows[name] % 1 == 0).all() and rows[name].max() <= longest))


def _convention(name: str) -> bool | None:
    return next((value for part, value in _CONVENTIONS.items() if part in name), None)


def _only_axis(tensor: Tensor) -> int:
    """Return the one axis of positions, as in (rows, positions, 1), or 0 if there is not one."""
    axes = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] > 1 or tensor.ndim == 2]
    return axes[0] if len(axes) == 1 else 0


def _interpretations(rows: Batch) -> Iterator[Padding]:
    """Yield every way in which an entry could mark padding."""
    for name, tensor in rows.items():
        values: list[int] = []
        if tensor[0].numel() == 1 and not is_named_mask(name):
            if tensor.dtype != torch.bool and (tensor >= 1).all() and (tensor % 1 == 0).all():
                for from_end in (0, 1):
                    yield Padding(
                        name=name, kind="lengths", value=from_end, inputs={}, strip="none"
                    )
        elif _only_axis(tensor) and (known := _convention(name)) is not None:
            values = [known]
        elif _only_axis(tensor) and ((tensor == 0) | (tensor == 1)).all():
            reals = {value: tensor.flatten(1).bool() == value for value in (True, False)}
            values = [value for value, real in reals.items() if is_one_run(real)]
            if not values and is_named_mask(name):  # Items that are missing from a set.
                inputs = [one for n, one in rows.items() if n != name and one.ndim > 1]
                inputs = [one for one in inputs if one.shape[1] == tensor[0].numel()]
                values = [v for v in reals if any(_is_filled(one, reals[v]) for one in inputs)]
        for value in values:
            yield Padding(name=name, kind="mask", value=value, inputs={}, strip="none")


def _claim(rows: Batch, mask: Padding, name: str, axis: int, fed: Collection[str]) -> Claim | None:
    own, size = mask["name"], rows[name].shape[axis]
    extent = rows[own][0].numel() if mask["kind"] == "mask" else int(rows[own].max())
    if name == own or size < extent or (mask["kind"] == "mask" and size > extent):
        return None
    if name.startswith("decoder_") and "decoder" not in own:
        return None
    prefix = own.removesuffix("attention_mask")
    main = next((prefix + one for one in _MAIN_INPUTS if prefix + one in rows), None)
    real = real_positions(rows, mask | {"inputs": {name: axis}})
    claim = Claim(
        prefix != own and name in (main, *(prefix + one for one in _COMPANIONS)),
        _is_filled(rows[name].movedim(axis, 1), real),
        len(_words(own) & _words(name)),
        own in fed,
        mask["kind"] == "mask",
        size == extent,
    )
    if mask["kind"] == "lengths" and mask["value"] and not claim.by_values:
        return None
    # Rows without padding show no filler, so the network is asked about what fits them exactly.
    fits = size > 2 and real.all() and (mask["kind"] == "lengths" or rows[own].dtype == torch.bool)
    return claim if claim.by_values or fits or names_padding(own) else None


def _words(name: str) -> set[str]:
    stem = name.rstrip("0123456789")
    return {*stem.split("_"), name[len(stem) :]} - _PLAIN_WORDS - {""}


def _is_filled(tensor: Tensor, real: Tensor) -> bool:
    """Tell whether the padding varies in length, and holds one value that real positions lack."""
    if (real == real[0]).all():
        return False
    same = (tensor == tensor[~real][0]).reshape(*real.shape, -1).all(dim=2)
    return bool(same[~real].all() and same[real].float().mean() < 0.5)


def _candidate(mask: Padding, claims: dict[str, tuple[Claim, list[int]]]) -> Candidate:
    ranked = sorted(claims, key=lambda name: claims[name][0], reverse=True)
    best = claims[ranked[0]][0]
    everything = {name: claims[name][1][0] for name in ranked}
    inputs = {n: everything[n] for n in ranked if claims[n][0].has_reason == best.has_reason}
    singles = [{name: axis} for name in inputs for axis in claims[name][1]]
    alternatives = [one for one in (everything, *singles) if one != inputs]
    name = mask["name"]
    known = _convention(name) is not None or bool(LENGTHS & set(name.split("_")))
    return Candidate(mask | {"inputs": inputs}, alternatives, known or best.by_values)
