"""Comparing layers: their errors, the best choice, and the fitted attributes that users read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .curves import CurvePoint
from .layers import AnalysisSetup, LayerAnalysis
from .tasks import Classification, Regression
from .validation import Judgement, Validation

_BY_D = {
    "sigma": "sigmas_",
    "train_error": "train_errors_",
    "cv_error": "cv_errors_",
    "cv_error_se": "cv_errors_se_",
}
_BY_LAYER = {
    "layer": "layers_",
    "error": "errors_",
    "error_se": "errors_se_",
    "tied_with_best": "tied_with_best_",
    "relevant_dimension": "relevant_dimensions_",
    "dimension_reached": "dimension_reached_",
    "noise_level": "noise_levels_",
    "alignment": "alignments_",
    "effective_rank": "effective_ranks_",
}


def compare_whole_kernels(
    judgements: Sequence[Judgement], validation: Validation
) -> dict[str, Any]:
    """Return the attributes that compare layers by their held-out losses."""
    observations, losses = validation.observations, np.stack([one.losses for one in judgements])
    errors = np.stack([one.errors for one in judgements])
    means, standard_errors = validation.error_and_standard_error(errors)
    return {
        "errors_": means,
        "errors_se_": standard_errors,
        "losses_": losses,
        "row_errors_": errors,
        "whole_kernel_": True,
        "best_index_": int(observations.mean(losses).argmin()),
        "beats_baseline_": observations.beats(losses, validation.baseline.losses, len(losses)),
        "tied_with_best_": observations.tied_with(losses, int(observations.mean(losses).argmin())),
    }


def compare_curves(
    curves: Sequence[Sequence[CurvePoint]], validation: Validation, n_widths: int
) -> dict[str, Any]:
    """Return the same attributes from each curve's lowest point, as the paper compares layers."""
    observations, baseline = validation.observations, validation.baseline.errors
    errors, losses = _stacked(curves)
    n_tries = errors.shape[0] * errors.shape[1] * n_widths
    best, _ = simplest_choice(curves, validation)
    each = np.arange(len(curves))
    lowest = errors[each, observations.mean(errors).argmin(axis=1)]
    if isinstance(validation.task, Classification):
        # A curve starts at d = 0. Held out, noise is worse: the others lack a row's own class.
        lowest[observations.mean(lowest) > observations.mean(baseline)] = baseline
        losses = lowest
    else:
        losses = losses[each, observations.mean(losses).argmin(axis=1)]
    means, standard_errors = validation.error_and_standard_error(lowest)
    tied = observations.tied_with(losses, int(observations.mean(losses).argmin()))
    return {
        "errors_": means,
        "errors_se_": standard_errors,
        "losses_": losses,
        "row_errors_": lowest,
        "whole_kernel_": False,
        "best_index_": best,
        "beats_baseline_": _beats_baseline(curves, validation, n_tries).any(axis=1),
        "tied_with_best_": tied | (each == best),
    }


def simplest_choice(
    curves: Sequence[Sequence[CurvePoint]], validation: Validation
) -> tuple[int, int]:
    """Return the layer and d, as indices: the smallest d within one standard error of the best."""
    observations, task = validation.observations, validation.task
    errors, losses = _stacked(curves)
    values = errors if isinstance(task, Classification) else losses
    means = observations.mean(values)
    lowest = values[np.unravel_index(means.argmin(), means.shape)]
    # An outlier's loss is huge under every choice, and only pairing takes it out of the noise.
    paired = isinstance(task, Regression) and task.has_outliers
    limit = means.min() + observations.standard_error(values - lowest if paired else lowest)
    if isinstance(task, Classification) and limit >= observations.mean(validation.baseline.errors):
        # The error cannot tell layers apart, as with a rare class, where the log loss still can.
        means = observations.mean(losses)
        limit = means.min()
    j, _, i = min((j, means[i, j], i) for i, j in np.argwhere(means <= limit).tolist())
    return i, j


def _stacked(curves: Sequence[Sequence[CurvePoint]]) -> tuple[np.ndarray, np.ndarray]:
    errors = np.array([[point.errors for point in curve] for curve in curves], dtype=float)
    return errors, np.array([[point.losses for point in curve] for curve in curves], dtype=float)


def _beats_baseline(
    curves: Sequence[Sequence[CurvePoint]], validation: Validation, n_tries: int
) -> np.ndarray:
    errors, losses = _stacked(curves)
    if isinstance(validation.task, Classification):
        return validation.observations.beats(errors, validation.baseline.errors, n_tries)
    return validation.observations.beats(losses, validation.baseline.losses, n_tries)


def baseline_error(validation: Validation) -> float:
    """Return e(0), the error of the best constant answer on the tested rows."""
    return float(validation.observations.mean(validation.baseline.errors))


def fitted_attributes(
    analyses: Mapping[str, LayerAnalysis], setup: AnalysisSetup
) -> dict[str, Any]:
    """Return each attribute under its name. `KernelRelevantDimension` documents them."""
    layers, task, in_folds = list(analyses.values()), setup.validation.task, setup.curve_validation
    curves, wholes = [layer.curve for layer in layers], [a.whole for a in layers if a.whole]
    if wholes:
        fitted = compare_whole_kernels([whole.judgement for whole in wholes], setup.validation)
    else:
        fitted = compare_curves(curves, in_folds, len(layers[0].sigmas))
    cv_errors, cv_errors_se = in_folds.error_and_standard_error(_stacked(curves)[0])
    classes = task.classes if isinstance(task, Classification) else None
    solvers = {spectrum.solver for layer in layers for spectrum in layer.spectra}
    approximated = "nystrom" in solvers or any(whole.clusters is not None for whole in wholes)
    fitted |= {
        "layers_": list(analyses),
        "dims_": np.array(setup.dims),
        "task_": task.name,
        "classes_": classes,
        "class_counts_": None
        if classes is None
        else np.bincount(task.values, minlength=len(classes)),
        "targets_": task.for_users(task.values),
        "baseline_error_": baseline_error(
            setup.validation if wholes else Validation(task, in_folds.clusters)
        ),
        "train_errors_": np.array([[point.train_error for point in curve] for curve in curves]),
        "cv_errors_": cv_errors,
        "cv_errors_se_": cv_errors_se,
        "sigmas_": np.array([[a.sigmas[point.basis] for point in a.curve] for a in layers]),
        "standardized_": np.array([layer.standardized for layer in layers]),
        "alignments_": np.array([layer.statistics.alignment for layer in layers]),
        "effective_ranks_": np.array([layer.statistics.effective_rank for layer in layers]),
        "solver_": "nystrom" if approximated else "exact",
        "approximation_errors_": np.array(
            [max(one.error(setup.n_components) for one in layer.spectra) for layer in layers]
        ),
        **_relevance(layers, setup),
    }
    return fitted | {"results_": _columns(fitted)}


def _relevance(layers: list[LayerAnalysis], setup: AnalysisSetup) -> dict[str, Any]:
    found, task = [layer.relevance for layer in layers], setup.validation.task
    spectra = np.full(
        (len(found), max(setup.n_components, *(len(r.shares) for r in found))), np.nan
    )
    for row, relevance in zip(spectra, found, strict=True):
        row[: len(relevance.shares)] = relevance.shares
    return {
        "relevant_dimensions_": np.array([relevance.dimension for relevance in found]),
        "relevant_dimension_intervals_": np.array([relevance.interval for relevance in found]),
        "dimension_reached_": np.array([relevance.reached for relevance in found]),
        "noise_levels_": np.array([task.noise_level(relevance.denoised) for relevance in found]),
        "denoised_targets_": task.for_users(np.stack([relevance.denoised for relevance in found])),
        "spectra_": spectra,
        "noise_beds_": np.array([relevance.noise_bed for relevance in found]),
    }


def _columns(fitted: Mapping[str, Any]) -> dict[str, np.ndarray]:
    dims = fitted["dims_"]
    by_layer = {column: np.repeat(fitted[name], len(dims)) for column, name in _BY_LAYER.items()}
    return {
        "layer": by_layer["layer"],
        "n_components": np.tile(dims, len(fitted["layers_"])),
        **{column: fitted[name].flatten() for column, name in _BY_D.items()},
        **by_layer,
    }
