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
    losses = np.stack([one.losses for one in judgements])
    beats = validation.observations.beats(losses, validation.baseline.losses, len(losses))
    compared = _compare(np.stack([one.errors for one in judgements]), losses, validation)
    return compared | {"whole_kernel_": True, "beats_baseline_": beats}


def _compare(errors: np.ndarray, losses: np.ndarray, validation: Validation) -> dict[str, Any]:
    means, standard_errors = validation.error_and_standard_error(errors)
    best = int(validation.observations.mean(losses).argmin())
    return {
        "errors_": means,
        "errors_se_": standard_errors,
        "losses_": losses,
        "row_errors_": errors,
        "best_index_": best,
        "tied_with_best_": validation.observations.tied_with(losses, best),
    }


class Curves:
    """Some layers' held-out errors and losses, with shape (layers, dims, rows)."""

    def __init__(self, curves: Sequence[Sequence[CurvePoint]], validation: Validation) -> None:
        self.errors = np.array([[point.errors for point in curve] for curve in curves], float)
        self.losses = np.array([[point.losses for point in curve] for curve in curves], float)
        self._validation, self._has_classes = validation, validation.strata is not None
        # The paper compares layers by the error, which for real targets has a sounder stand-in.
        self._values = self.errors if self._has_classes else self.losses

    def compare(self, n_widths: int) -> dict[str, Any]:
        """Return the attributes that compare layers by each curve's lowest point."""
        validation, each = self._validation, np.arange(len(self.errors))
        observations, baseline = validation.observations, validation.baseline
        errors, values = (
            stack[each, observations.mean(stack).argmin(axis=1)]
            for stack in (self.errors, self._values)
        )
        if self._has_classes:
            # A curve starts at d = 0. Held out, noise is worse: the others lack a row's own class.
            worse = observations.mean(errors) > observations.mean(baseline.errors)
            errors[worse] = values[worse] = baseline.errors
        constant = baseline.errors if self._has_classes else baseline.losses
        beats = observations.beats(self._values, constant, self.errors[..., 0].size * n_widths)
        compared, (best, _) = _compare(errors, values, validation), self.simplest_choice()
        compared["tied_with_best_"][best] = True
        return compared | {
            "whole_kernel_": False,
            "best_index_": best,
            "beats_baseline_": beats.any(axis=1),
        }

    def simplest_choice(self) -> tuple[int, int]:
        """Return the indices of the layer and the least d within a standard error of the best."""
        validation, values = self._validation, self._values
        observations, task = validation.observations, validation.task
        means = observations.mean(values)
        lowest = values[np.unravel_index(means.argmin(), means.shape)]
        # An outlier's loss is huge under every choice, and only pairing takes it out of the noise.
        paired = isinstance(task, Regression) and task.has_outliers
        limit = means.min() + observations.standard_error(values - lowest if paired else lowest)
        if self._has_classes and limit >= baseline_error(validation):
            # The error cannot tell layers apart, as with a rare class, where the log loss can.
            means = observations.mean(self.losses)
            limit = means.min()
        j, _, i = min((j, means[i, j], i) for i, j in np.argwhere(means <= limit).tolist())
        return i, j


def baseline_error(validation: Validation) -> float:
    """Return e(0), the error of the best constant answer on the tested rows."""
    return float(validation.observations.mean(validation.baseline.errors))


def fitted_attributes(
    analyses: Mapping[str, LayerAnalysis], setup: AnalysisSetup
) -> dict[str, Any]:
    """Return each attribute under its name. `KernelRelevantDimension` documents them."""
    layers, task, in_folds = list(analyses.values()), setup.validation.task, setup.curve_validation
    curves, wholes = [layer.curve for layer in layers], [a.whole for a in layers if a.whole]
    held_out = Curves(curves, in_folds)
    if wholes:
        fitted = compare_whole_kernels([whole.judgement for whole in wholes], setup.validation)
    else:
        fitted = held_out.compare(len(layers[0].sigmas))
    cv_errors, cv_errors_se = in_folds.error_and_standard_error(held_out.errors)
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
