"""The summaries of an analysis and of a predictor."""

from typing import Any

import numpy as np

from . import fitted, wording
from .table import BEST, TIED, SummaryTable, tabulate

_POOLINGS = {
    "flatten": "Flattened, with every value kept",
    "mean": "Averaged over positions",
    "first": "Read at the first token",
    "last": "Read at the last token",
    "tokens": "Read token by token",
    "callable": "Pooled by your function",
}


def summarise(analysis: Any) -> SummaryTable:
    """Tabulate each layer's error and relevant dimension, with notes on how to read them."""
    columns = {
        **(_early_errors if analysis.whole_kernel_ else _lowest_points)(analysis),
        "relevant dimension": [_dimension(analysis, i) for i in range(len(analysis.layers_))],
    }
    notes = [*_method(analysis), *_pooling(analysis)]
    if analysis.standardized_.any():
        notes.append(f"Standardised: {_named(analysis, analysis.standardized_)}.")
    return _layer_table(analysis, columns, notes)


def summarise_predictor(model: Any) -> SummaryTable:
    """Tabulate each layer's error, its kernel and its share of the model."""
    columns = {
        "kernel": model.kernels_.tolist(),
        "scaling": model.scalings_.tolist(),
        "share of the model": [f"{share:.0%}" if share else "" for share in model.layer_weights_],
    }
    notes = [wording.model_note("The model", model.layer_weights_, model), *_pooling(model)]
    return _layer_table(model, columns, notes)


def _layer_table(estimator: Any, columns: dict[str, list[str]], notes: list[str]) -> SummaryTable:
    """Put further columns beside the layers' errors, and further notes among the usual ones."""
    marks = [TIED if tied else " " for tied in fitted.ties(estimator)]
    marks[estimator.best_index_] = BEST
    errors = wording.errors_text(estimator, estimator.errors_, estimator.errors_se_)
    rows = wording.rows_note(estimator, len(estimator.targets_))
    notes = [*_verdict(estimator, TIED in marks), rows, *notes]
    if estimator.train_network:
        notes.append("The template was trained on the other rows, so these are held out.")
    elif estimator.module_ is not None:
        notes.append(wording.UNSEEN_ROWS)
    return tabulate(marks, {"layer": estimator.layers_, "held-out error": errors} | columns, notes)


def _early_errors(analysis: Any) -> dict[str, list[str]]:
    """Show how simple the task is by the curves at one small number of components."""
    j = np.abs(analysis.dims_ - fitted.PAPERS_DIMENSION).argmin()
    errors = [wording.error_text(analysis, error) for error in analysis.cv_errors_[:, j]]
    return {f"with only {wording.counted(analysis.dims_[j], 'component')}": errors}


def _lowest_points(analysis: Any) -> dict[str, list[str]]:
    dims, errors = fitted.lowest_points(analysis)
    return {
        "components used": list(map(str, dims)),
        "training error": [wording.error_text(analysis, error) for error in errors],
    }


def _dimension(analysis: Any, i: int) -> str:
    dimension = analysis.relevant_dimensions_[i]
    if not analysis.dimension_reached_[i]:
        return f"≥ {dimension}"
    intervals = getattr(analysis, "relevant_dimension_intervals_", None)
    if intervals is None or intervals[i, 0] == intervals[i, 1]:
        return str(dimension)
    return f"{dimension} ({intervals[i, 0]} to {intervals[i, 1]})"


def _verdict(analysis: Any, has_ties: bool) -> list[str]:
    if not analysis.beats_baseline_.any():
        return wording.no_signal_notes(analysis, analysis.targets_)
    if analysis.whole_kernel_:
        reason = f"by its held-out {wording.loss_name(analysis)}"
    else:
        d = analysis.best_n_components_
        error = analysis.cv_errors_[analysis.best_index_, analysis.dims_ == d][0]
        reason = (
            f"with {wording.counted(d, 'component')} and sigma = {analysis.best_sigma_:.3g} "
            f"({wording.error_text(analysis, error)}): the fewest within one standard error of the "
            "lowest error"
        )
    notes = [f"{BEST} Best: {analysis.best_layer_}, {reason}."]
    if has_ties:
        notes.append(f"{TIED} Tied: a paired test cannot tell it from the best.")
    if not analysis.beats_baseline_.all():
        useless = _named(analysis, ~analysis.beats_baseline_)
        notes.append(f"Not clearly better than a constant answer: {useless}.")
    return notes


def _method(analysis: Any) -> list[str]:
    notes = []
    if not analysis.whole_kernel_:
        notes.append(
            "Each error is the lowest that a linear model reached on at most "
            f"{wording.counted(analysis.dims_[-1], 'kernel principal component')}. With all of "
            "them, as by default, a layer may do much better."
        )
    interval = " (and its 95% interval)" * hasattr(analysis, "relevant_dimension_intervals_")
    notes.append(
        f"The relevant dimension{interval} counts the kernel principal components that carry the "
        "labels; fewer is simpler. It grows with the rows, so compare it only on the same rows."
    )
    if not analysis.dimension_reached_.all():
        remedy = "" if analysis.whole_kernel_ else "; raise n_components to find it"
        notes.append(f"≥ marks a dimension that may lie further out{remedy}.")
    if analysis.solver_ == "nystrom":
        error = np.max(analysis.approximation_errors_)
        notes.append(f"Approximated by Nyström's method, with residuals up to {error:.1%}.")
    return notes


def _pooling(analysis: Any) -> list[str]:
    """Say how the layers became rows."""
    poolings = np.array([analysis.pooling_[layer] for layer in analysis.layers_])
    notes = []
    for how in dict.fromkeys(poolings.tolist()):
        words = _POOLINGS.get(how) or how.replace("mean", "Averaged")  # As in "mean to 4x4".
        notes.append(f"{words}: {_named(analysis, poolings == how)}.")
    return notes


def _named(analysis: Any, chosen: np.ndarray) -> str:
    """Name some layers briefly, with a run of neighbours as its two ends."""
    layers = analysis.layers_
    if chosen.all() and len(layers) > 1:
        return "all layers"
    runs = np.flatnonzero(np.diff(np.r_[False, chosen, False])).reshape(-1, 2)
    return ", ".join(
        f"{layers[start]} to {layers[end - 1]}" if end - start > 3 else ", ".join(layers[start:end])
        for start, end in runs
    )
