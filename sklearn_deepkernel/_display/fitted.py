"""Reading a fitted analysis for a display."""

from collections.abc import Sequence
from typing import Any

from sklearn.utils.validation import check_is_fitted


def check_analysis(analysis: Any) -> None:
    """Refuse anything but a fitted `KernelRelevantDimension`."""
    if hasattr(analysis, "fit"):
        check_is_fitted(analysis)
    if not hasattr(analysis, "cv_errors_"):
        raise TypeError(
            f"Expected a fitted KernelRelevantDimension; got {type(analysis).__name__}. "
            "From a search, pass its best_estimator_; from a Pipeline, the step."
        )


def layer_rows(analysis: Any, layers: str | Sequence[str] | None) -> list[int]:
    """Return the rows of the analysis that hold these layers; all of them for None."""
    check_analysis(analysis)
    known = list(analysis.layers_)
    if layers is None:
        return list(range(len(known)))
    names = (
        list(layers) if isinstance(layers, Sequence) and not isinstance(layers, str) else [layers]
    )
    if not names or any(name not in known for name in names):
        raise ValueError(f"layers must be among those analysed, {known}; got {layers!r}.")
    return [known.index(name) for name in names]


def error_name(analysis: Any) -> str:
    """Say what the analysis's errors measure."""
    if analysis.task_ == "regression":
        return "Mean squared error"
    return "Error rate" if analysis.class_weight is None else "Class-weighted error rate"


def dimension_label(dimension: int, reached: bool) -> str:
    """Write a relevant dimension, as a lower bound if the search ended too early to find it."""
    return f"d {'=' if reached else '≥'} {dimension}"
