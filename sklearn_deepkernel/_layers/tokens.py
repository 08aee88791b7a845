"""Targets for each token: finding the labelled tokens, and answering in the targets' shape."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs.containers import count_rows
from .._inputs.conversion import as_array, as_list, is_ragged
from .._inputs.sources import Source
from .._inputs.tables import N_WORDS, WORDS, Batch, Labels, n_rows_of
from .._utils.arrays import to_numpy
from .padding.positions import Padding, padded_length
from .plans import Plan
from .reader import marked_tokens

IGNORED = -100
"""The label of a token that has none, as in torch's losses."""


def is_token_targets(y: Any) -> bool:
    """Tell targets for each token from one or several for each row.

    They are lists of different lengths, several texts a row, or a matrix in which -100 stands
    apart from the other values.
    """
    return bool(token_form(y))


def token_form(y: Any) -> str:
    """Return "ragged" or "matrix" for targets for each token, and "" for any others."""
    if is_ragged(y):
        return "ragged"
    if y is None or hasattr(y, "columns") or hasattr(y, "tocsr"):
        return ""
    values = as_array(y)
    if values.dtype == object and values.ndim == 1 and len(values) and np.ndim(values[0]) == 1:
        return "ragged"  # A column of lists, which happen to have one length.
    if values.ndim > 2:
        raise ValueError(f"y has shape {values.shape}. Pixels cannot be rows, as tokens can.")
    if values.ndim != 2 or values.shape[1] < 2:
        return ""
    if values.dtype.kind in "UST" or any(isinstance(value, str) for value in values.flat[:2]):
        return "ragged" if isinstance(y, list | tuple) else "matrix"
    if values.dtype.kind not in "if" or not (ignored := values == IGNORED).any():
        return ""
    rest = values[~ignored]
    classes = (rest >= 0).all() and (rest % 1 == 0).all()
    # A measurement may happen to be -100, or be clipped there, but then others come close to it.
    return "matrix" if classes or (ignored.sum() > 1 and (rest > IGNORED / 2).all()) else ""


class TokenRows:
    """Marks the tokens that become rows as batches pass, and remembers where they were.

    With `labelled`, those are the tokens that have a target in y, or else in what X carries.
    """

    def __init__(self, plan: Plan, y: Any = None, *, labelled: bool = False) -> None:
        self._plan, self._labelled = plan, labelled
        self._y = None if y is None else list(to_numpy(y) if isinstance(y, Tensor) else as_list(y))
        self._marks: list[np.ndarray] = []

    def marked(self, batches: Iterable[tuple[Batch, Labels]]) -> Iterator[tuple[Batch, Labels]]:
        """Yield each batch with those tokens marked, and with their targets in one array."""
        for batch, carried in batches:
            start, marks = len(self._marks), marked_tokens(batch, self._plan).numpy().copy()
            if N_WORDS in batch and (cut := marks.sum(axis=1) < batch[N_WORDS].numpy()).any():
                raise ValueError(
                    f"Row {start + cut.argmax()} of X is too long for the network, so some of its "
                    "words would have no answer. Split it."
                )
            rows = carried if self._y is None else self._y[start : start + n_rows_of(batch)]
            targets = None
            if self._labelled and rows is not None:
                if len(rows) < len(marks):
                    raise ValueError(f"X has more rows than y, which has {start + len(rows)}.")
                found = [
                    self._targets(row, own, start + index, words=WORDS in batch)
                    for index, (row, own) in enumerate(zip(rows, marks, strict=True))
                ]
                targets = np.array([label for row in found for label in row], dtype=object)
            if WORDS in batch and targets is None:
                counts = marks.sum(axis=1)
                self._marks += list(np.arange(counts.max()) < counts[:, None])
            else:
                self._marks += list(marks)
            yield batch | {WORDS: torch.from_numpy(marks)}, targets

    def _targets(self, row: Any, marks: np.ndarray, index: int, *, words: bool) -> list[Any]:
        """Return a row's targets, and take the marks off its tokens that have none."""
        labels = row.tolist() if hasattr(row, "tolist") else list(row)
        positions = marks.nonzero()[0]
        if len(labels) != len(positions):  # The labels are padded too.
            own = np.arange(len(positions)) if words else positions
            padded = self._plan["tokens"] == "matrix" or len(labels) == len(marks)
            surplus = labels[len(positions) if words else len(marks) :]
            if not padded or len(labels) <= own.max(initial=0) or not all(map(_ignored, surplus)):
                raise ValueError(
                    f"Row {index} has {len(labels)} targets for {len(positions)} "
                    f"{'words' if words else 'tokens'}. Give each one a target, or {IGNORED}."
                )
            labels = [labels[position] for position in own]
        marks[positions] = [not _ignored(label) for label in labels]
        return [label for label in labels if not _ignored(label)]

    @property
    def n_rows(self) -> int:
        """The number of rows of X so far."""
        return len(self._marks)

    def sentences(self) -> np.ndarray:
        """Return the row of X that each marked token is from."""
        return np.repeat(np.arange(self.n_rows), [marks.sum() for marks in self._marks])

    def repeated(self, weights: Any) -> Any:
        """Give each marked token its row's weight, unless the weights are the tokens' already."""
        return (
            as_array(weights)[self.sentences()] if count_rows(weights) == self.n_rows else weights
        )

    def shaped(self, answers: np.ndarray) -> Any:
        """Lay out an answer for each marked token as the targets were in fit."""
        if self._plan["tokens"] == "ragged":
            ends = np.cumsum([marks.sum() for marks in self._marks])
            return [
                part.tolist() if part.ndim == 1 else part for part in np.split(answers, ends[:-1])
            ]
        shape = self.n_rows, max(map(len, self._marks)), *answers.shape[1:]
        matrix = np.zeros(shape, answers.dtype)
        if answers.dtype.kind in "ifO":
            matrix[:] = IGNORED
        matrix[self.sentences(), np.concatenate([m.nonzero()[0] for m in self._marks])] = answers
        return matrix


def with_common_dtype(labels: Labels) -> Labels:
    """Give the targets of tokens the dtype that they have in common."""
    return None if labels is None else np.array(labels.tolist())


def _ignored(label: Any) -> bool:
    return label in (IGNORED, str(IGNORED))


def token_form_of(source: Source, y: Any) -> str:
    """Tell whether y, or else what X carries, has a target for each token, and in which form."""
    if y is not None:
        return token_form(y)
    first = next(source.peek())
    ids, labels = first.columns.get("input_ids", ()), first.labels
    # The first sentences may have no padding, and so no -100.
    along = labels is not None and labels.dtype.kind == "i" and np.shape(ids) == labels.shape
    return token_form(labels) or "matrix" * along


def check_not_tags(source: Source, y: Any, paddings: list[Padding]) -> None:
    """Refuse a column of integers for each token with no -100, which would pass for quantities."""
    y = next(source.peek()).labels if y is None else y
    if y is None or hasattr(y, "columns") or (values := as_array(y)).ndim != 2:
        return
    if values.dtype.kind not in "biu" or values.shape[1] < 2:
        return
    first, width = next(source.peek()).columns, values.shape[1]
    lengths = [padded_length(first, one) for one in paddings if one["kind"] != "image"]
    if width in lengths or (N_WORDS in first and width >= first[N_WORDS].max()):
        raise ValueError(
            f"y has a column of integers for each token of X, but no {IGNORED}. If those are tags, "
            f"put {IGNORED} at the padding, or pass a list of tags for each row, as a Series if "
            "all have one length. If they are several targets, pass them as floats."
        )
