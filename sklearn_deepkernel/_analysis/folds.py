"""Cross-validation folds: shuffled, stratified, and with each group on one side."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from .._utils.targets import Targets, check_targets

Fold = tuple[np.ndarray, np.ndarray]


def encode_groups(groups: Any, n: int) -> np.ndarray:
    """Number the groups from zero."""
    dates = getattr(getattr(groups, "dtype", None), "kind", "") in ("M", "m")
    values = check_targets(np.asarray(groups).astype(str) if dates else groups, name="groups")
    if values.shape != (n,):
        raise ValueError(
            f"groups must have one entry for each of the {n} rows; got {values.shape}."
        )
    return _in_order_of_appearance(values)


def _in_order_of_appearance(labels: np.ndarray) -> np.ndarray:
    """Number labels so that what they are called makes no difference."""
    _, first, indices = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[indices]


def deal(
    n_folds: int, targets: Targets, groups: np.ndarray | None, rng: np.random.Generator
) -> list[Fold]:
    """Deal shuffled groups (or rows) to the folds in turn, one class after another.

    Unlike StratifiedKFold, this takes a class with fewer rows than there are folds.
    """
    n = len(targets.values)
    units = np.arange(n) if groups is None else _in_order_of_appearance(groups)
    n_units = int(units.max()) + 1
    if n_units < n_folds:
        what = "rows" if groups is None else "groups"
        raise ValueError(f"cv needs {n_folds} folds, but there are only {n_units} {what} to split.")
    strata = np.zeros(n_units, dtype=np.int64)
    if targets.classes is not None:  # A group counts under its rarest class.
        classes = _in_order_of_appearance(targets.values)
        np.maximum.at(
            strata, units, (-np.bincount(classes)).argsort(kind="stable").argsort()[classes]
        )
    fold_of = np.lexsort((rng.permutation(n_units), strata)).argsort()[units] % n_folds
    return [(np.flatnonzero(fold_of != i), np.flatnonzero(fold_of == i)) for i in range(n_folds)]


def make_folds(
    cv: Any, targets: Targets, groups: np.ndarray | None, rows: np.ndarray, rng: np.random.Generator
) -> list[Fold]:
    """Return folds of these rows, as positions among them."""
    if isinstance(cv, str | Integral):
        n_folds, repeats = (2, min(5, max(1, 1000 // len(rows)))) if cv == "auto" else (int(cv), 1)
        targets = targets._replace(values=targets.values[rows])
        groups = None if groups is None else groups[rows]
        return [fold for _ in range(repeats) for fold in deal(n_folds, targets, groups, rng)]

    n, y = len(targets.values), targets.values
    position = np.full(n, -1)
    position[rows] = np.arange(len(rows))
    folds = []
    for train, test in check_cv(cv).split(np.empty((n, 1)), y[:, 0] if y.ndim == 2 else y, groups):
        if groups is not None and np.isin(groups[test], groups[train]).any():
            raise ValueError(
                "cv puts rows of one group on both sides of a split, so the errors would leak. "
                "Use cv='auto', an integer, or a splitter such as GroupKFold."
            )
        train, test = (side[side >= 0] for side in (position[train], position[test]))
        if len(train) and len(test):
            folds.append((train, test))
    if not folds:
        raise ValueError("cv gave no split with rows on both sides.")
    if targets.classes is not None:
        classes = targets.values[rows]
        if np.concatenate([~np.isin(classes[b], classes[a]) for a, b in folds]).mean() > 0.5:
            raise ValueError(
                "cv mostly tests on classes that its training rows lack. If the rows are sorted "
                "by class, use cv='auto' or StratifiedKFold."
            )
    return folds
