"""What is settled once for all networks: the task, the copies among the rows, and the splits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from torch.utils.data import DataLoader, Dataset

from .._analysis.folds import fingerprints_of, users_folds
from .._inputs.containers import count_rows, is_array_like
from .._inputs.conversion import is_dict
from .._inputs.raw import as_rows, raw_fingerprints
from .._inputs.sources import Stream, join_labels, open_source
from .._inputs.tables import PLAIN, Table
from .._layers.tokens import IGNORED, token_form
from .._utils.targets import resolve_task

_ROWS_AT_ONCE = 64


def task_of(X: Any, y: Any, task: str) -> str:
    """Tell classification from regression, by y or else by the labels that X carries."""
    if task != "auto":
        return resolve_task(y, task)
    if y is None and X is not None and not is_array_like(X):
        source = Stream(X, None, _unread) if isinstance(X, Dataset | DataLoader) else open_source(X)
        ids = source.sample().get("input_ids")
        y = join_labels([labels for _, labels in source.batches(_ROWS_AT_ONCE)])
        is_integer = y is not None and y.dtype.kind == "i"
        if is_integer and ids is not None and y.shape[1:] == ids.shape[1:]:
            return "classification"  # Of tokens, in sentences that need no padding.
    if not token_form(y):
        return resolve_task(y)
    rows = (row.tolist() if hasattr(row, "tolist") else row for row in y)
    labels = [label for row in rows for label in row if label not in (IGNORED, str(IGNORED))]
    has_fractions = any(isinstance(label, float) and label % 1 for label in labels)
    return "regression" if has_fractions else "classification"


def _unread(rows: Any) -> Table | None:
    """Stand in for rows, which may be raw. A dict can hold the labels, and so is read."""
    return None if is_dict(rows) else Table({PLAIN: np.zeros(count_rows(rows) or 0)})


def fingerprints_as_given(X: Any) -> np.ndarray | None:
    """Return a number for each row, which is equal for equal rows, if they are at hand.

    A network's own steps would find copies of their own, as in texts that they cut or lower-case.
    """
    if scipy.sparse.issparse(X) or count_rows(X) is None:
        return fingerprints_of(X)
    return raw_fingerprints(as_rows(X)) if is_array_like(X) else None


@dataclass
class SameSplits:
    """A splitter that repeats the first splits of another, which may shuffle anew each time."""

    cv: Any
    folds: Any = None

    def split(self, X: np.ndarray, y: Any, groups: Any) -> Any:
        self.folds = self.folds or users_folds(self.cv, len(X), y, groups)
        return self.folds
