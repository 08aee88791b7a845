"""PIL images, arrays of pixels and image files, through a Hugging Face image processor."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._utils.memory import block_rows
from .conversion import as_array
from .raw import Rows, local_path, naming_row, refuse_row
from .tables import Table

_CHANNELS = (1, 3, 4)
# A processor checks its settings in each call, which takes as long as a small image does.
_MOST_AT_ONCE = 16


def processed_images(
    rows: Rows, positions: Sequence[int], processor: Any, n_channels: int
) -> Iterator[Table]:
    """Process only neighbours of one size together, so that none is padded to that of another."""
    mode = "L" if n_channels == 1 else "RGB"

    def read(position: int) -> tuple[int, np.ndarray]:
        with naming_row(position):
            return position, np.atleast_3d(_to_image(rows[position], mode))

    for shape, alike in itertools.groupby(map(read, positions), lambda row: row[1].shape):
        size = min(_MOST_AT_ONCE, block_rows(8 * math.prod(shape)))
        while group := dict(itertools.islice(alike, size)):
            with naming_row(next(iter(group))):
                # Left to itself, a processor takes an image of height 3 to have its channels first.
                inputs = processor(
                    list(group.values()), return_tensors="pt", input_data_format="channels_last"
                )
            yield Table(
                {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
            )


def is_image(row: Any) -> bool:
    """Tell an image, or the name of an image file, from text."""
    if not isinstance(row, str):
        return not isinstance(row, list | tuple)
    from PIL import Image

    return os.path.splitext(row)[1].lower() in Image.registered_extensions()


def _to_image(row: Any, mode: str) -> Any:
    """Return a PIL image with 8 bits a channel, upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    if isinstance(row, str | os.PathLike):
        try:
            with Image.open(local_path(row)) as file:
                image = ImageOps.exif_transpose(file)
        except (Image.DecompressionBombError, SyntaxError) as error:
            raise ValueError(f"{row}: {error}") from error
    elif isinstance(row, Image.Image):
        image = ImageOps.exif_transpose(row)
    elif isinstance(row, np.ndarray | Tensor | list):
        image = Image.fromarray(_to_bytes(_channels_last(row)))
    else:
        raise refuse_row(row, "a PIL image, an array of pixels or an image file's path")
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255.
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _channels_last(row: Any) -> np.ndarray:
    pixels = as_array(row)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.size == 0 or pixels.ndim < 2 or pixels.shape[2:] not in [(), *zip(_CHANNELS)]:
        raise ValueError(
            f"Its shape is {np.shape(row)}, and an image is (height, width), or has 1, 3 or 4 "
            "channels on its first or last axis."
        )
    return pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        return (pixels / 257).round().astype(np.uint8)
    if pixels.dtype.kind in "bf" and low >= 0 and high <= 1:
        return (pixels * 255.0).round().astype(np.uint8)
    if low >= 0 and high <= 255 and (pixels == pixels.round()).all():
        return pixels.astype(np.uint8)
    raise ValueError(
        f"Its pixels run from {low:.4g} to {high:.4g}, and must be whole numbers from 0 to 255, or "
        "floats from 0 to 1. Pixels that are normalised already go in {'pixel_values': X}."
    )
