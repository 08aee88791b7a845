"""An analysis as a scorer: how well a fitted estimator represents the rows given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._kpca.feature_bases import ordered_basis, principal_basis
from .._models.unwrapping import ends_in_skorch_net
from .curves import CurvePoint
from .layers import analyse_layers, best_choice, probe_bases
from .relevance import Relevance
from .setup import log_grid

METRICS = ("error", "area", "dimension")


def score(scorer: Any, estimator: Any, X: Any, y: Any, groups: Any) -> float:
    """Analyse the estimator's representation of X, with the scorer's parameters."""
    if scorer.network is not None:
        raise ValueError("A scorer analyses the estimator that it is given: leave network=None.")
    analysis = clone(scorer).set_params(cache=False, verbose=scorer.verbose is True)
    is_network = isinstance(estimator, torch.nn.Module) or ends_in_skorch_net(
        estimator, fitted=True
    )
    transformer = None
    if is_network:
        analysis.set_params(network=estimator)
    else:
        X, transformer = _transformed(estimator, X)
        if transformer is None:
            raise TypeError(
                "This scorer needs a fitted skorch net, a transformer, or a Pipeline with one of "
                f"those; got {type(estimator).__name__}, which has no representation to analyse."
            )
    reading, study = analysis._read_for_study(
        analysis._new_extractor(analysis.layers), X, y, groups
    )
    activations = dict(reading.activations)
    if is_network and np.array_equal(scorer.layers, "auto") and len(activations) > 1:
        activations.pop("input", None)

    if features := getattr(transformer, "_kernel_features", None):
        (rows,) = activations.values()
        if features == "ordered" and np.array_equal(scorer.n_components, "auto"):
            top = min(rows.shape[1], len(rows) // 2)  # All that the transformer gave, to see its d.
            study = study._replace(dims=log_grid(top), n_components=top)
        basis_of = ordered_basis if features == "ordered" else principal_basis
        basis = basis_of(rows.to(reading.device), study.n_components, center=study.center)
        layers = [probe_bases([basis], study)]
    else:
        found = analyse_layers(activations, reading.device, study, analysis).values()
        layers = [([choice.point for choice in layer.curve], layer.relevance) for layer in found]
    return _reduce(scorer.metric, layers, len(study.rows))


def _transformed(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the output of the estimator's last transformer, and that transformer (or None)."""
    if isinstance(estimator, FrozenEstimator):
        return _transformed(estimator.estimator, X)
    if not isinstance(estimator, Pipeline):
        return (estimator.transform(X), estimator) if hasattr(estimator, "transform") else (X, None)
    last = None
    for _, step in estimator.steps:
        X, transformer = _transformed(step, X)
        last = last if transformer is None else transformer
    return X, last


def _reduce(metric: str, layers: Sequence[tuple[list[CurvePoint], Relevance]], n: int) -> float:
    """Reduce the layers' curves and dimensions to one figure, where higher is better."""
    curves = [curve for curve, _ in layers]
    errors = np.array([[point.cv_error for point in curve] for curve in curves])
    if metric == "error":
        return -float(errors.min())
    if metric == "area":
        return -float(errors.mean(axis=1).min())
    # Noise has a small dimension too, so only a layer that knows the task has its own counted.
    curve, relevance = layers[best_choice(curves)[0]]
    return -float(relevance.dimension if any(point.beats_baseline for point in curve) else n)
