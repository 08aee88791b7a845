"""Reading a fitted analysis, predictor or comparison."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

PAPERS_DIMENSION = 10


def check_fitted(
    estimator: Any, kind: str = "KernelRelevantDimension", attribute: str = "cv_errors_"
) -> None:
    """Refuse anything but a fitted estimator of this kind, which is known by the attribute."""
    if hasattr(estimator, "fit"):
        check_is_fitted(estimator)
    if not hasattr(estimator, attribute):
        raise TypeError(
            f"Expected a fitted {kind}; got {type(estimator).__name__}. "
            "From a search, pass its best_estimator_; from a Pipeline, the step."
        )


def has_classes(estimator: Any) -> bool:
    """Tell classes from real targets. A predictor's task is its type."""
    default = "regression" if isinstance(estimator, RegressorMixin) else "classification"
    return getattr(estimator, "task_", default) == "classification"


def layer_rows(analysis: Any, layers: str | Sequence[str] | None) -> list[int]:
    """Return the rows of the analysis that hold these layers; all of them for None."""
    check_fitted(analysis)
    known = list(analysis.layers_)
    if layers is None:
        return list(range(len(known)))
    names = list(layers) if np.iterable(layers) and not isinstance(layers, str) else [layers]
    if not names or any(name not in known for name in names):
        raise ValueError(f"layers must be among those analysed, {known}; got {layers!r}.")
    return [known.index(name) for name in names]


def lowest_points(analysis: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the d and the training error where each curve is lowest."""
    j = analysis.cv_errors_.argmin(axis=1)
    errors = analysis.train_errors_[np.arange(len(j)), j]
    # A curve that never falls below the baseline is lowest with no component at all.
    flat = analysis.errors_ < analysis.cv_errors_.min(axis=1) * (1 - 1e-9)
    return np.where(flat, 0, analysis.dims_[j]), np.where(flat, analysis.baseline_error_, errors)


def ties(analysis: Any) -> np.ndarray:
    """Tell which layers tie with the best. A pickle of 0.1.0 does not know."""
    return getattr(analysis, "tied_with_best_", np.zeros(len(analysis.layers_), dtype=bool))
