"""Strings, pairs of strings and lists of words, through a Hugging Face tokenizer."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._utils.memory import blocks
from .raw import RowError, Rows, local_path, naming_row, refuse_row
from .tables import N_WORDS, WORDS, Table

_FORMS = {"strings": "a string", "pairs": "a pair of strings", "words": "a list of words"}
# What tokenizers give as their limit where they know of none is far beyond this.
_NO_LIMIT = 10**9
# Enough to keep the tokenizer's threads busy. Its own records of a row are large.
_ROWS_AT_ONCE = 512
# The network is tried on a few rows many times, and their start will do for that.
_CHARACTERS_TO_TRY = 160


def form_of(rows: Rows) -> str:
    """Tell whether the rows are "strings", "pairs" of texts, or lists of "words"."""
    if not _is_strings(rows[0]):
        return "strings"
    if not all(_is_strings(row) and len(row) == 2 for row in rows):
        return "words"
    spaced = any(len(text.split()) > 1 for row in rows for text in row)
    return "pairs" if spaced or not isinstance(rows[0], list) else "words"


def _is_strings(row: Any) -> bool:
    return isinstance(row, list | tuple | np.ndarray) and all(isinstance(s, str) for s in row)


def token_limit(tokenizer: Any, module: nn.Module) -> int | None:
    """Return the most tokens that both the tokenizer's settings and the model's positions allow."""
    positions = getattr(getattr(module, "config", None), "max_position_embeddings", None) or -1
    limits = [tokenizer.model_max_length, positions]
    for name, part in module.named_modules():
        # RoBERTa and its kin count positions from just after the padding's index.
        if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            limits.append(positions - part.padding_idx - 1)
    return min((limit for limit in limits if 0 < limit < _NO_LIMIT), default=None)


def tokenized(
    rows: Rows, positions: Sequence[int], tokenizer: Any, form: str, limit: int | None
) -> Iterator[Table]:
    """Yield the rows at these positions as token ids, padded on the right."""
    for block in blocks(len(positions), _ROWS_AT_ONCE):
        texts = _texts(rows, positions[block], form)
        encoding = tokenizer(
            [_spaced(words, tokenizer) for words in texts] if form == "words" else texts,
            is_split_into_words=form == "words",
            truncation=limit is not None,
            max_length=limit,
            return_attention_mask=True,
        )
        lengths = np.array([len(ids) for ids in encoding["input_ids"]])
        if not lengths.all():
            empty = positions[block][int(lengths.argmin())]
            raise RowError(empty, "It is empty, and this tokenizer gives it no token.")
        if encoding.is_fast:
            n_cut = sum(bool(tokens.overflowing) for tokens in encoding.encodings)
        else:  # Tokenizers that are written in Python keep no record of it.
            n_cut = int((lengths == limit).sum())
        real = np.arange(lengths.max()) < lengths[:, None]
        columns = {}
        for name, values in encoding.items():
            filler = tokenizer.pad_token_id if name == "input_ids" else 0
            columns[name] = np.full(real.shape, filler or 0, dtype=np.int64)
            columns[name][real] = np.concatenate(values)
        if form == "words":
            columns[WORDS] = _last_sub_tokens(encoding, real.shape)
            columns[N_WORDS] = np.array([len(words) for words in texts])
        yield Table(columns, cut={f"{limit} tokens": n_cut})


def embedder_inputs(rows: Rows, positions: Sequence[int], model: Any, form: str) -> Iterator[Table]:
    """Yield the rows as a SentenceTransformer's ``encode`` prepares them, with its prompt."""
    prompt, limit = model.prompts.get(model.default_prompt_name), model.max_seq_length
    for block in blocks(len(positions), _ROWS_AT_ONCE):
        texts = _texts(rows, positions[block], form)
        if {"image", "audio", "video"} & set(model.modalities):  # It would download those.
            for position, text in zip(positions[block], texts, strict=True):
                with naming_row(position):
                    local_path(text)
        columns = {
            name: value if isinstance(value, Tensor) else np.full(len(texts), value)
            for name, value in model.preprocess(texts, prompt=prompt).items()
            if isinstance(value, Tensor | int)
        }
        full = np.asarray(columns["attention_mask"].sum(1) == limit)
        for row in np.flatnonzero(full):
            first, *second = [texts[row]] if form == "strings" else texts[row]
            uncut = model.tokenizer.encode((prompt or "") + first, *second, verbose=False)
            full[row] = len(uncut) > limit
        yield Table(columns, cut={f"{limit} tokens": int(full.sum())})


def check_texts(rows: Rows, form: str) -> None:
    """Name the first row that is of another form, before any is read."""
    for position, row in enumerate(rows):
        several = form != "strings" and _is_strings(row) and (form == "words" or len(row) == 2)
        if not (isinstance(row, str) if form == "strings" else several):
            with naming_row(position):
                raise refuse_row(row, f"{_FORMS[form]} for each row, like the first row in fit")


def check_pairs(rows: Rows, y: Any) -> None:
    """Refuse pairs of which one half is the target, as in a table that still has its labels."""
    targets = np.asarray(y, dtype=object).ravel().tolist()
    for half in (0, 1):
        if [row[half] for row in rows] == list(map(str, targets)):
            raise ValueError(
                f"Column {half} of X equals y, and would be read as half of a pair of texts, which "
                "gives the answer away. Pass only the text as X."
            )


def _texts(rows: Rows, positions: Sequence[int], form: str) -> list[Any]:
    """Return the rows as a tokenizer takes them."""
    end = None if isinstance(positions, range) else _CHARACTERS_TO_TRY
    if form == "strings":
        return [str(rows[position])[:end] for position in positions]
    kind = list if form == "words" else tuple
    return [kind(str(text)[:end] for text in rows[position]) for position in positions]


def _spaced(words: list[str], tokenizer: Any) -> list[str]:
    """Give words the space before them that byte-level tokenizers take as part of a word.

    A word of which nothing would be left, such as a soft hyphen, becomes the unknown token.
    """
    if not tokenizer.is_fast:
        raise ValueError(
            f"{type(tokenizer).__name__} cannot tell which word a token is from. Use a fast "
            "tokenizer, or pass token ids with a target for each token."
        )
    backend = tokenizer.backend_tokenizer
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    space = " " if type(backend.decoder).__name__ == "ByteLevel" else ""
    return [space + (w if normalize(w).strip() else tokenizer.unk_token or "_") for w in words]


def _last_sub_tokens(encoding: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Mark each word's last sub-token, which has seen the whole word in a causal model too."""
    marks = np.zeros(shape, dtype=bool)
    for row, tokens in enumerate(encoding.encodings):
        last = {word: index for index, word in enumerate(tokens.word_ids) if word is not None}
        for rest in tokens.overflowing[:1]:
            last.pop(next(word for word in rest.word_ids if word is not None), None)
        marks[row, list(last.values())] = True
    return marks
