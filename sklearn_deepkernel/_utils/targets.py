"""Users' targets in; the task, and class indices or real values, out."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import issparse

from .checks import check_choice

TASKS = ("auto", "classification", "regression")


class Targets(NamedTuple):
    """Targets as the mathematics wants them."""

    task: str
    values: np.ndarray
    """Class indices of shape (n,), or float64 targets of shape (n, outputs)."""
    classes: np.ndarray | None

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Put values like these back in the user's terms."""
        if self.classes is not None:
            return self.classes[values]
        return values[..., 0] if values.shape[-1] == 1 else values


def check_targets(y: Any, name: str = "y") -> np.ndarray:
    """Return y as an array of numbers or text, with one dimension unless it has several columns."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, torch.Tensor):
        y = (y.double() if y.is_floating_point() else y).numpy(force=True)
    y = np.asarray(y.toarray() if issparse(y) else y)
    if y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(
            f"{name} must have shape (n_samples,) or (n_samples, n_outputs); got {y.shape}."
        )
    if y.dtype == object:
        y = _unbox(y, name)
    if y.dtype.kind not in "biufUSO":
        raise ValueError(f"{name} must hold real numbers or text; got dtype {y.dtype}.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError(f"{name} contains NaN or infinity. Drop those rows.")
    return y[:, 0] if y.shape[1:] == (1,) else y


def _unbox(y: np.ndarray, name: str) -> np.ndarray:
    """Keep an object array of text, and give one of numbers its numeric dtype."""
    is_text = [isinstance(value, str) for value in y.flat]
    if all(is_text):
        return y
    if any(is_text) or (numbers := np.array(y.tolist())).dtype == object:
        kinds = sorted({type(value).__name__ for value in y.flat})
        raise ValueError(
            f"{name} has missing values (NaN, None) or mixed types: {', '.join(kinds)}. "
            "Drop those rows, or give all labels one type."
        )
    return numbers


def resolve_task(y: Any, task: str = "auto") -> str:
    """Tell classification from regression. Pass y as the user gave it, with its categories."""
    check_choice("task", task, TASKS)
    if task != "auto":
        return task
    values = check_targets(y)
    if values.dtype.kind in "bUSO" or _is_categorical(y):
        return "classification"
    if values.ndim == 2:
        return "classification" if np.isin(values, (0, 1)).all() else "regression"
    if (values != np.round(values)).any():
        return "regression"
    return _task_of_whole_numbers(values)


def _is_categorical(y: Any) -> bool:
    dtypes = y.dtypes if hasattr(y, "columns") else [getattr(y, "dtype", None)]
    return any(str(dtype) == "category" for dtype in dtypes)


def _task_of_whole_numbers(y: np.ndarray) -> str:
    distinct = np.unique(y).astype(float)
    count = len(distinct)
    repeat = count <= len(y) / 2
    fill_a_range = 0 <= distinct[0] <= max(1, 0.05 * distinct[-1]) and count >= 0.8 * distinct[-1]
    if count <= 2 or (repeat and fill_a_range):
        return "classification"
    if count > len(y) / 3:
        return "regression"
    if count <= 20:
        return "classification"
    raise ValueError(
        f"y holds {count} distinct whole numbers from {distinct[0]:g} to {distinct[-1]:g}, which "
        "may be classes or quantities. Set task='classification' or task='regression'."
    )


def encode(y: Any, task: str = "auto") -> Targets:
    """Check y, as the user gave it, and encode it for its task."""
    task = resolve_task(y, task)
    y = check_targets(y)
    if len(y) == 1:
        raise ValueError("y has 1 sample, and so one class or value; at least 2 are needed.")
    if task == "regression":
        if y.dtype.kind in "USO":
            raise ValueError("task='regression' needs numbers, but y holds text.")
        if (y == y[0]).all():
            raise ValueError("y is constant, so there is nothing to predict.")
        return Targets(task, y.astype(np.float64).reshape(len(y), -1), None)
    if y.ndim == 2:
        raise ValueError(
            f"y has {y.shape[1]} columns of labels, and multilabel targets are not supported. "
            "Pass one column at a time, as MultiOutputClassifier does, or y.argmax(axis=1) if "
            "it is one-hot, or set task='regression' to fit the indicators by least squares. "
            "If these are tags of tokens, pad them with -100."
        )
    classes, indices = np.unique(y, return_inverse=True)
    if len(classes) == 1:
        raise ValueError(f"y has only one class ({classes[0]}); at least 2 are needed.")
    return Targets(task, indices.astype(np.int64), classes)


def check_classes_seen(classes: np.ndarray, y: np.ndarray) -> None:
    """Refuse to score rows whose classes `fit` mostly never saw."""
    unseen = ~np.isin(y, classes)
    if unseen.mean() > 0.5:
        raise ValueError(
            f"{unseen.mean():.0%} of these rows have classes that fit never saw, such as "
            f"{y[unseen].tolist()[0]!r}. scikit-learn does not stratify folds for a transformer: "
            "if the rows are sorted by class, pass cv=StratifiedKFold(shuffle=True)."
        )
