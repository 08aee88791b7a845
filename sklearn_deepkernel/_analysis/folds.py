"""Which rows are held out together, and the folds that keep them so."""

import functools
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.model_selection import check_cv
from torch import Tensor

from .._cache import row_fingerprints
from .._inputs.tables import Table
from .._utils.targets import check_targets

Fold = tuple[np.ndarray, np.ndarray]

# With fewer distinct rows than this share, rows repeat by nature and new ones will repeat them.
_FEWEST_DISTINCT = 0.1


def check_splitter(cv: Any) -> None:
    """Refuse a `cv` that is none of the kinds that are accepted."""
    if isinstance(cv, str | Integral):
        valid = cv == "auto" or (isinstance(cv, Integral) and int(cv) >= 2)
    else:
        valid = hasattr(cv, "split") or np.iterable(cv)
    if not valid:
        raise ValueError(
            f"cv must be 'auto', an integer of at least 2, a splitter or its splits; got {cv!r}."
        )


def check_groups(groups: Any, n: int | None) -> np.ndarray:
    """Return the groups as an array of labels."""
    dates = getattr(getattr(groups, "dtype", None), "kind", "") in ("M", "m")
    values = check_targets(np.asarray(groups).astype(str) if dates else groups, name="groups")
    if values.shape != (n or len(values),):
        raise ValueError(
            f"groups must have one entry for each of the {n} rows; got {values.shape}."
        )
    return values


def renumber(labels: np.ndarray) -> np.ndarray:
    """Number labels in order of appearance, so that what they are called makes no difference."""
    _, first, indices = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[indices]


def fingerprints_of(X: Any) -> np.ndarray | None:
    """Return a number for each row that is equal for equal rows, if they are at hand."""
    if isinstance(X, Table):
        return X.fingerprints()
    if scipy.sparse.issparse(X) or isinstance(X, Tensor):
        return row_fingerprints([X.to_dense() if isinstance(X, Tensor) else X.tocsr()])
    if not hasattr(X, "__array__") or isinstance(X, dict):
        return None
    rows = np.asarray(X)
    return row_fingerprints([rows.astype(str) if rows.dtype.kind in "OT" else rows])


def has_copies(fingerprints: np.ndarray | None) -> bool:
    """Tell whether some rows are copies of others, which must then be held out with them."""
    if fingerprints is None:
        return False
    return (
        max(2, _FEWEST_DISTINCT * len(fingerprints))
        <= len(np.unique(fingerprints))
        < len(fingerprints)
    )


def deal(
    n_folds: int, clusters: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator
) -> list[Fold]:
    """Deal shuffled clusters to the folds in turn, one class after another.

    Unlike StratifiedKFold, this takes a class with fewer rows than there are folds.
    """
    clusters = renumber(clusters)
    count = int(clusters.max()) + 1
    if count < n_folds:
        what = "rows" if count == len(clusters) else "groups or distinct rows"
        raise ValueError(f"cv needs {n_folds} folds, but there are only {count} {what} to split.")
    strata = np.zeros(count, dtype=np.int64)
    if classes is not None:  # A cluster counts under its rarest class.
        classes = renumber(classes)
        rarity = (-np.bincount(classes)).argsort(kind="stable").argsort()
        np.maximum.at(strata, clusters, rarity[classes])
    fold_of = np.lexsort((rng.permutation(count), strata)).argsort()[clusters] % n_folds
    return [(np.flatnonzero(fold_of != i), np.flatnonzero(fold_of == i)) for i in range(n_folds)]


def users_folds(cv: Any, n: int, y: np.ndarray | None, groups: np.ndarray | None) -> list[Fold]:
    """Return the splits of a splitter or an iterable, as positions among n rows."""
    positions, folds = np.arange(n), []
    for train, test in check_cv(cv).split(np.empty((n, 1)), y, groups):
        train, test = positions[train], positions[test]
        if np.isin(test, train).any():
            raise ValueError("cv tests on rows that it also trains on, so the errors would leak.")
        if groups is not None and np.isin(groups[test], groups[train]).any():
            raise ValueError(
                "cv puts rows of one group on both sides of a split, so the errors would leak. "
                "Use cv='auto', an integer, or a splitter such as GroupKFold."
            )
        folds.append((train, test))
    return folds


def template_rows(
    folds: list[Fold], clusters: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Return rows that can train a template without its seeing what the user's folds hold out."""
    parts = as_partition(folds, len(clusters))
    if parts is not None and len(folds) > 2:
        return deal(2, parts, classes, rng)[1][1]
    always_trained = functools.reduce(np.intersect1d, (train for train, _ in folds))
    if len(np.unique(clusters[always_trained])) < 4:
        raise ValueError(
            "A template must be trained on rows that cv never tests on, and this cv leaves none to "
            "spare. Use at least 3 folds that test each row once, or cv='auto' with groups."
        )
    classes = None if classes is None else classes[always_trained]
    return always_trained[deal(2, clusters[always_trained], classes, rng)[0][1]]


def restrict(folds: list[Fold], origins: np.ndarray) -> list[Fold]:
    """Return the folds of other rows, each of which stands for the row that `origins` gives."""
    sides = ([np.flatnonzero(np.isin(origins, side)) for side in fold] for fold in folds)
    return [(train, test) for train, test in sides if len(train) and len(test)]


def check_folds(folds: list[Fold], classes: np.ndarray | None) -> None:
    """Refuse folds whose errors would mean nothing."""
    if not folds:
        raise ValueError("cv gave no split with rows on both sides.")
    if classes is not None:
        unseen = np.concatenate([~np.isin(classes[test], classes[train]) for train, test in folds])
        if unseen.mean() > 0.5:
            raise ValueError(
                "cv mostly tests on classes that its training rows lack. If the rows are sorted "
                "by class, use cv='auto' or StratifiedKFold."
            )


def as_partition(folds: list[Fold], n: int) -> np.ndarray | None:
    """Return each row's fold, if each is tested once and by a model of all the other folds."""
    fold_of = np.full(n, -1)
    for index, (train, test) in enumerate(folds):
        if (fold_of[test] >= 0).any() or (np.bincount(np.r_[train, test], minlength=n) != 1).any():
            return None
        fold_of[test] = index
    return fold_of if (fold_of >= 0).all() else None
