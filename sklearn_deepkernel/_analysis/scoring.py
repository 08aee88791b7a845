"""What a scorer or a monitor measures: an analysis that keeps no model."""

from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._kernels.rows import as_dense, as_rows
from .._kpca.feature_bases import ordered_basis, principal_basis
from .._layers.extractor import Reading
from .curves import log_grid
from .layers import AnalysisSetup, Bases, analyse_layer, for_each_layer, judge_layer
from .results import Curves, compare_whole_kernels, fitted_attributes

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


def measure(reading: Reading, setup: AnalysisSetup, *, errors_only: bool) -> dict[str, Any]:
    """Return the attributes of a fit. The errors alone need no curves."""
    if errors_only and setup.whole is not None:
        judgements = for_each_layer(judge_layer, reading, setup)
        return compare_whole_kernels(list(judgements.values()), setup.validation)
    return fitted_attributes(for_each_layer(analyse_layer, reading, setup), setup)


def _measure_features(reading: Reading, setup: AnalysisSetup, *, ordered: bool) -> dict[str, Any]:
    """Analyse features that stand for a kernel: in their order, or by principal components."""
    (features,) = reading.activations.values()
    if ordered and setup.is_automatic:  # All that the transformer gave, to see its d.
        top = min(features.shape[1], features.shape[0] // 2)
        setup = setup._replace(dims=log_grid(top), n_components=top)
    basis_of, validation = ordered_basis if ordered else principal_basis, setup.curve_validation
    rows = as_dense(as_rows(features)).to(reading.device)
    basis = basis_of(rows, setup.n_components, center=bool(setup.kpca.center))
    bases = Bases([basis], setup._replace(is_automatic=False))
    curves = Curves([bases.curve()], validation)
    return curves.compare(n_widths=1) | {
        "cv_errors_": validation.observations.mean(curves.errors),
        "relevant_dimensions_": [bases.relevance().dimension],
    }


def figure(metric: str, reading: Reading, setup: AnalysisSetup, kind: str | None) -> float:
    """Reduce an analysis to one figure, where lower is better.

    `kind` says that the layer holds a kernel's features, and whether those are "ordered".
    """
    if kind is not None:
        found = _measure_features(reading, setup, ordered=kind == "ordered")
    elif metric == "area":
        found = measure(reading, setup._replace(whole=None, is_automatic=False), errors_only=False)
    else:
        found = measure(reading, setup, errors_only=metric == "error")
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
