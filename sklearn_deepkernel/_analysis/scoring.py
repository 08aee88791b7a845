"""What a scorer analyses of an estimator, and the figure that it gives for explicit features."""

from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._kernels.rows import as_dense, as_rows
from .._kpca.feature_bases import ordered_basis, principal_basis
from .layers import AnalysisSetup, fit_bases
from .results import compare_curves

METRICS = ("error", "area", "dimension")


def transformed(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the output of the estimator's last transformer, and that transformer (or None)."""
    if isinstance(estimator, FrozenEstimator):
        return transformed(estimator.estimator, X)
    if not isinstance(estimator, Pipeline):
        return (estimator.transform(X), estimator) if hasattr(estimator, "transform") else (X, None)
    last = None
    for _, step in estimator.steps:
        X, transformer = transformed(step, X)
        last = last if transformer is None else transformer
    return X, last


def measure_features(
    features: Any, device: torch.device, setup: AnalysisSetup, ordered: bool
) -> dict[str, Any]:
    """Analyse features that stand for a kernel: in their order, or by principal components."""
    basis_of, validation = ordered_basis if ordered else principal_basis, setup.curve_validation
    rows = as_dense(as_rows(features)).to(device)
    basis = basis_of(rows, setup.n_components, center=bool(setup.kpca.center))
    curve, relevance = fit_bases([basis], setup)
    return compare_curves([curve], validation, 1) | {
        "cv_errors_": validation.observations.mean(np.array([[point.errors for point in curve]])),
        "relevant_dimensions_": [relevance.dimension],
    }


def figure(metric: str, found: dict[str, Any]) -> float:
    """Reduce an analysis's attributes to one figure, where lower is better."""
    best = found["best_index_"]
    if metric == "area":
        return float(found["cv_errors_"].mean(axis=1).min())
    if metric == "error":
        return float(
            found["errors_"][best] if found["whole_kernel_"] else found["cv_errors_"].min()
        )
    # Noise has a small dimension too, so only a layer that knows the task has its own counted.
    knows = found["beats_baseline_"][best]
    return float(found["relevant_dimensions_"][best] if knows else found["losses_"].shape[1])
