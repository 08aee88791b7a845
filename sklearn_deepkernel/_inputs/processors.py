"""Raw rows as a source of batches, by whichever tokenizer or processor the network has."""

import functools
import os
import pickle
import sys
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils import data

from .audio import check_not_rates, extracted_audio, longer_clip
from .chunks import LazyRows
from .conversion import is_dict
from .images import processed_images
from .raw import as_rows, raw_fingerprints
from .sources import Source, Stream
from .tables import Table
from .text import check_texts, embedder_inputs, form_of, token_limit, tokenized

_KINDS = {
    ("transformers", "PreTrainedTokenizerBase"): "text",
    ("transformers", "ImageProcessingMixin"): "images",
    ("transformers", "SequenceFeatureExtractor"): "audio",
    ("transformers", "ProcessorMixin"): "several",
    ("sentence_transformers", "SentenceTransformer"): "sentences",
}


def kind_of(step: Any) -> str | None:
    """Tell what a Hugging Face processor or a SentenceTransformer takes; None for anything else."""
    # Looking a class up in transformers imports much of it, so first see that there is a chance.
    packages = {base.__module__.partition(".")[0] for base in type(step).__mro__}
    for (package, name), kind in _KINDS.items():
        if package in packages and isinstance(step, getattr(sys.modules[package], name)):
            return kind
    return None


def is_raw(X: Any, *, text: bool) -> bool:
    """Tell rows that need a processor from a processor's output. For text, numbers are that."""
    if isinstance(X, Table | data.Dataset | data.DataLoader):
        return False
    if is_dict(X):
        return "sampling_rate" in X
    first = as_rows(X)[0]
    if isinstance(first, Mapping):
        return "sampling_rate" in first or "array" in first
    is_sequence = isinstance(first, list | tuple | np.ndarray | Tensor) and len(first) > 0
    return not (text and is_sequence and isinstance(first[0], int | np.integer | Tensor))


def open_raw(X: Any, processor: Any, module: nn.Module, roles: dict[str, Any]) -> Source | None:
    """Wrap X for its processor, or return None if it has been through that already."""
    kind = kind_of(processor)

    def process(rows: Any) -> LazyRows | None:
        raw = is_raw(rows, text=kind not in ("images", "audio"))
        return _processed(rows, processor, module, roles) if raw else None

    def process_items(rows: Any) -> LazyRows | None:
        # Tensors of floats come from an image dataset's own transform, which has scaled them.
        ready = kind == "images" and not is_dict(rows) and isinstance(rows[0], Tensor)
        return None if ready and rows[0].is_floating_point() else process(rows)

    # scikit-learn makes a list of (row, label) pairs of a Dataset's fold.
    pairs = isinstance(X, list) and X and type(X[0]) is tuple and len(X[0]) == 2
    is_fold = pairs and kind != "audio" and isinstance(X[0][1], Number | Tensor)
    if not (is_fold or isinstance(X, data.Dataset | data.DataLoader)):
        return process(X)
    stream = Stream(X, module, process_items)
    if kind == "audio":
        check_not_rates(next(stream.peek()).labels)
    return stream


def _processed(X: Any, processor: Any, module: nn.Module, roles: dict[str, Any]) -> LazyRows:
    """Wrap raw rows. The form of text is noted in `roles`, or taken from there if it is known."""
    if is_dict(X):
        clips = as_rows(X.get("array", X.get("raw")))
        X = list(zip(clips, np.broadcast_to(X["sampling_rate"], len(clips)), strict=True))
    rows, kind = as_rows(X), kind_of(processor)
    options: tuple[Any, ...]
    prepare: Any
    if kind == "images":
        if isinstance(rows, np.ndarray) and rows.ndim == 3 and rows.shape[2] in (3, 4):
            raise ValueError(f"X has shape {rows.shape}. For a single image, pass [X].")
        prepare, options = processed_images, (processor, _count_channels(module))
    elif kind == "audio":
        prepare, options = extracted_audio, (processor,)
    else:
        n_columns = len(getattr(X, "columns", ()))
        if n_columns > 2:
            raise ValueError(f"X has {n_columns} columns. Pass the one with the text, or two.")
        if n_columns == 2 and roles.get("text") == "strings":
            raise ValueError("X has 2 columns, but fit had one text a row. Pass the text's column.")
        form = roles.get("text") or roles.setdefault("text", form_of(rows))
        check_texts(rows, form)
        tokenizer = processor.tokenizer if kind == "sentences" else processor
        if kind == "sentences" and form != "words":
            prepare, options = embedder_inputs, (processor, form)
        else:
            prepare, options = tokenized, (tokenizer, form, token_limit(tokenizer, module))
    files = kind in ("images", "audio") and any(isinstance(r, str | os.PathLike) for r in rows)

    def settings() -> bytes:
        if kind == "sentences":
            return pickle.dumps([processor.prompts, processor.max_seq_length, options[1:]])
        return pickle.dumps(options)

    return LazyRows(
        len(rows),
        lambda positions: prepare(rows, positions, *options),
        functools.cache(lambda: raw_fingerprints(rows)),
        None if files else settings,
        longer_clip(rows, processor) if kind == "audio" else (),
    )


def _count_channels(module: nn.Module) -> int:
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    return 3 if first is None else first.in_channels
