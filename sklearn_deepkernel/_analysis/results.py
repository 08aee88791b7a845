"""An analysis's findings as the fitted attributes that users read."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from .._kpca.spectrum import KernelStatistics
from .._utils.arrays import to_numpy
from .layers import Choice, LayerAnalysis
from .setup import Study

_BY_D = {
    "sigma": "sigmas_",
    "train_error": "train_errors_",
    "cv_error": "cv_errors_",
    "cv_error_se": "cv_errors_se_",
}
_BY_LAYER = {
    "layer": "layers_",
    "relevant_dimension": "relevant_dimensions_",
    "dimension_reached": "dimension_reached_",
    "noise_level": "noise_levels_",
    "alignment": "alignments_",
    "effective_rank": "effective_ranks_",
}


def fitted_attributes(analyses: Mapping[str, LayerAnalysis], study: Study) -> dict[str, Any]:
    """Return each attribute under its name. `KernelRelevantDimension` documents them."""
    layers, (task, values, classes) = list(analyses.values()), study.targets
    summaries = [cast(KernelStatistics, layer.summary) for layer in layers]

    def by_d(figure: Callable[[Choice], Any]) -> np.ndarray:
        return np.array([[figure(choice) for choice in layer.curve] for layer in layers])

    fitted = {
        "layers_": list(analyses),
        "dims_": np.array(study.dims),
        "task_": task,
        "classes_": classes,
        "class_counts_": None if classes is None else np.bincount(values, minlength=len(classes)),
        "targets_": study.targets.decode(values),
        "baseline_error_": float(np.average(study.baseline_losses(), weights=study.weights)),
        "train_errors_": by_d(lambda choice: choice.point.train_error),
        "cv_errors_": by_d(lambda choice: choice.point.cv_error),
        "cv_errors_se_": by_d(lambda choice: choice.point.standard_error),
        "sigmas_": by_d(lambda choice: choice.sigma),
        "beats_baseline_": by_d(lambda choice: choice.point.beats_baseline).any(axis=1),
        "alignments_": np.array([summary.alignment for summary in summaries], dtype=float),
        "effective_ranks_": np.array(
            [summary.effective_rank for summary in summaries], dtype=float
        ),
        "solver_": "nystrom" if any("nystrom" in layer.solvers for layer in layers) else "exact",
        "approximation_errors_": np.array([layer.approximation_error for layer in layers]),
        **_relevance(layers, study),
    }
    return fitted | {"results_": _columns(fitted)}


def _relevance(layers: list[LayerAnalysis], study: Study) -> dict[str, Any]:
    found, (_, values, classes) = [layer.relevance for layer in layers], study.targets
    denoised = np.stack([to_numpy(relevance.denoised) for relevance in found])
    if classes is None:
        noise_levels = np.square(denoised - values).sum(axis=(1, 2)) / study.baseline_losses().sum()
    else:
        noise_levels = (denoised != values).mean(axis=1)
    spectra = np.full((len(found), study.n_components), np.nan)
    for row, relevance in zip(spectra, found, strict=True):
        row[: len(relevance.shares)] = to_numpy(relevance.shares)
    return {
        "relevant_dimensions_": np.array([relevance.dimension for relevance in found]),
        "dimension_reached_": np.array([relevance.reached for relevance in found]),
        "noise_levels_": noise_levels,
        "denoised_targets_": study.targets.decode(denoised),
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
