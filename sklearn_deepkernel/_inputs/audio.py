"""Waveforms and WAV files, through a Hugging Face feature extractor."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.io.wavfile
from torch import Tensor

from .conversion import as_array
from .raw import Rows, local_path, naming_row, refuse_row
from .tables import Labels, Table

_MOST_CHANNELS = 8
_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000)


def extracted_audio(rows: Rows, positions: Sequence[int], extractor: Any) -> Iterator[Table]:
    """Yield each clip by itself, so that none is normalised together with its padding."""
    rate = extractor.sampling_rate
    # Whisper's extractor pads or cuts to this window, and says where only if it is asked to.
    window = getattr(extractor, "n_samples", None)
    options = {"return_attention_mask": True} if window else {}
    for position in positions:
        with naming_row(position):
            waveform = _to_waveform(rows[position], rate)
            inputs = extractor([waveform], sampling_rate=rate, return_tensors="pt", **options)
        cut = {f"{window / rate:g} seconds": int(len(waveform) > window)} if window else {}
        yield Table(dict(inputs), cut=cut)


def longer_clip(rows: Rows, extractor: Any) -> Iterator[Table]:
    """Yield a clip of another length than the first, which shows the layers' axes of time."""
    clip = _to_waveform(rows[0], extractor.sampling_rate)
    longer = np.resize(clip, len(clip) + min(len(clip), extractor.sampling_rate))
    yield from extracted_audio([longer], [0], extractor)


def check_not_rates(labels: Labels) -> None:
    """Refuse a dataset of (waveform, rate), whose rate would pass for a label and be ignored."""
    if labels is not None and labels.dtype.kind in "iu" and np.isin(labels, _USUAL_RATES).all():
        raise ValueError(
            f"X yields (waveform, {labels.flat[0]}), and a dataset's pairs are (input, label). To "
            "state a rate, yield {'array': waveform, 'sampling_rate': rate} as the input."
        )


def _to_waveform(row: Any, rate: int) -> np.ndarray:
    """Return one channel of float32 samples at this rate. A row that states none has it already."""
    samples, stated = _samples_and_rate(row)
    if not isinstance(samples, np.ndarray | Tensor | list | tuple):
        raise refuse_row(samples, "a waveform, a (waveform, rate) pair or a WAV file's path")
    waveform = _to_floats(as_array(samples))
    if waveform.ndim == 2 and 0 < min(waveform.shape) <= _MOST_CHANNELS:
        waveform = waveform.mean(axis=int(np.argmin(waveform.shape)))
    if waveform.ndim != 1 or waveform.size == 0:
        raise ValueError(f"Its shape is {waveform.shape}, which is not that of a waveform.")
    if not np.isfinite(waveform).all():
        raise ValueError("It contains NaN or infinity.")
    if stated is None or stated == rate:
        return waveform
    if not (isinstance(stated, int | float | np.number) and stated >= 1 and stated == int(stated)):
        raise ValueError(f"Its sampling rate must be a whole number of hertz; got {stated!r}.")
    from scipy.signal import resample_poly  # It is slow to import.

    return resample_poly(waveform, rate, int(stated))


def _samples_and_rate(row: Any) -> tuple[Any, Any]:
    if isinstance(row, str | os.PathLike):
        rate, samples = scipy.io.wavfile.read(local_path(row))
        return samples, rate
    if isinstance(row, Mapping):
        return row.get("array", row.get("raw")), row.get("sampling_rate")
    pair = isinstance(row, tuple | list | np.ndarray) and len(row) == 2
    if pair and np.isscalar(row[0]) != np.isscalar(row[1]):
        return (row[1], row[0]) if np.isscalar(row[0]) else (row[0], row[1])
    return row, None


def _to_floats(samples: np.ndarray) -> np.ndarray:
    """Scale PCM's integers to the range from -1 to 1."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    if samples.dtype not in (np.uint8, np.int8, np.int16, np.int32):
        raise ValueError(f"Its dtype is {samples.dtype}; use floats, or PCM of 8, 16 or 32 bits.")
    half = 2 ** (8 * samples.itemsize - 1)
    return (samples.astype(np.float32) - (half if samples.dtype == np.uint8 else 0)) / half
