"""Putting an analysis's or a comparison's figures into words."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .fitted import has_classes

UNSEEN_ROWS = "The errors hold for new rows only if the network never saw these rows' labels."

_HELD_OUT = {
    "rows": "",
    "copies": " Copies of a row were held out together.",
    "groups": " The rows of a group were held out together.",
    "sentences": " The tokens of a sentence were held out together.",
    "splits": " They were held out by the splits of cv.",
}


def error_name(analysis: Any) -> str:
    """Say what the analysis's errors measure."""
    if not has_classes(analysis):
        return "Mean squared error"
    return "Error rate" if analysis.class_weight is None else "Class-weighted error rate"


def dimension_label(dimension: int, reached: bool) -> str:
    """Write a relevant dimension, as a lower bound if the search ended too early to find it."""
    return f"d {'=' if reached else '≥'} {dimension}"


def loss_name(analysis: Any) -> str:
    """Say what layers were chosen by."""
    return "log loss" if has_classes(analysis) else "squared error"


def line_name(results: Mapping[str, Any], line: int) -> str:
    """Name a line of a comparison's results."""
    return f"{results['network'][line]} at {results['layer'][line]}"


def error_text(analysis: Any, error: float) -> str:
    """Write an error rate in per cent, and a squared error to three digits."""
    return f"{error:.1%}" if has_classes(analysis) else f"{error:.3g}"


def errors_text(
    analysis: Any, errors: Iterable[float], standard_errors: Iterable[float]
) -> list[str]:
    """Write each error with its standard error."""
    pairs = zip(errors, standard_errors, strict=True)
    return [" ± ".join(error_text(analysis, value) for value in pair) for pair in pairs]


def count_text(count: float) -> str:
    """Write a large number briefly, as 22.7M."""
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**k for k in (1, 2, 3))
    return f"{rounded / 1000**power:g}{['', 'k', 'M', 'B'][power]}"


def counted(count: int, noun: str) -> str:
    """Write a number with its noun."""
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def rows_note(analysis: Any, n_rows: int) -> str:
    """Say what was judged, what was held out together, and what the baseline is."""
    held_out = getattr(analysis, "held_out_", "rows")
    rows = counted(n_rows, "token" if held_out == "sentences" else "row")
    classes = getattr(analysis, "classes_", None)
    task = "with real targets" if classes is None else f"in {len(classes)} classes"
    return (
        f"{rows} {task}.{_HELD_OUT[held_out]} {error_name(analysis)} ± one standard error; a "
        f"constant answer has {error_text(analysis, analysis.baseline_error_)}."
    )


def model_note(name: str, layer_weights: np.ndarray, estimator: Any) -> str:
    """Say how many layers a model uses, and what error the estimator expects of it."""
    (error,) = errors_text(estimator, [estimator.error_], [estimator.error_se_])
    used = counted(int(np.count_nonzero(layer_weights)), "layer")
    return f"{name} uses {used}. Expect an error of {error} on new rows."


def no_signal_notes(analysis: Any, targets: np.ndarray) -> list[str]:
    """Say that nothing was found, and what may have hidden it."""
    notes = ["No layer beats the baseline of a constant answer, so the best layer means little."]
    counts = np.unique(targets, return_counts=True)[1]
    if has_classes(analysis) and analysis.class_weight is None and counts.max() > 2 * counts.min():
        notes.append(
            "The classes are unbalanced, and few rows of the rare ones make a weak test. "
            "class_weight='balanced' gives them more weight."
        )
    return notes
