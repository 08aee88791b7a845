"""Every layer of every network beside the best one, on the same held-out rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._analysis.significance import Observations
from .._analysis.tasks import Classification, Regression
from .._analysis.validation import Validation


class LayerScores(NamedTuple):
    """What is kept of a network. Each field has an entry for each of its layers."""

    layer: np.ndarray
    error: np.ndarray
    error_se: np.ndarray
    n_parameters: np.ndarray
    ms_per_row: np.ndarray
    row_errors: np.ndarray
    losses: np.ndarray


def compare_layers(
    networks: Mapping[Any, LayerScores],
    observations: Observations,
    task: Classification | Regression,
) -> dict[str, Any]:
    """Return the attributes that compare the networks. `NetworkComparison` documents them."""
    joined = LayerScores(*map(np.concatenate, zip(*networks.values(), strict=True)))
    names = np.repeat(np.fromiter(networks, object), [len(one.layer) for one in networks.values()])
    loss = observations.mean(joined.losses)
    best = int(loss.argmin())
    differences = joined.row_errors - joined.row_errors[best]
    difference, critical = observations.mean(differences), observations.paired_margin
    # To see no row on which two classifiers differ is about as telling as to see one.
    floor = isinstance(task, Classification) / (observations.n_clusters + 1)
    margin = critical * np.maximum(observations.standard_error(differences), floor)
    margin[best] = 0
    tied = observations.tied_with(joined.losses, best)
    baseline = Validation(task, observations.clusters).baseline.losses
    return {
        "results_": {
            "network": names,
            "layer": joined.layer,
            "error": joined.error,
            "error_se": joined.error_se,
            "difference": difference,
            "difference_low": difference - margin,
            "difference_high": difference + margin,
            "loss": loss,
            "tied_with_best": tied,
            "beats_baseline": observations.beats(joined.losses, baseline, len(loss)),
            "n_parameters": joined.n_parameters,
            "ms_per_row": joined.ms_per_row,
        },
        "losses_": joined.losses,
        "row_errors_": joined.row_errors,
        "best_index_": best,
        "best_network_": names[best],
        "best_layer_": str(joined.layer[best]),
        "cheapest_index_": int(np.lexsort((loss, joined.n_parameters, ~tied))[0]),
    }


def selection_bias(
    networks: Mapping[Any, LayerScores], observations: Observations, seed: int
) -> float:
    """Estimate by how much the best network's error is low because it was chosen as the best."""
    lines = [(one, observations.mean(one.losses).argmin()) for one in networks.values()]
    errors = np.stack([one.row_errors[layer] for one, layer in lines])
    losses = np.stack([one.losses[layer] for one, layer in lines])
    apparent = observations.mean(errors[observations.mean(losses).argmin()])
    return max(observations.error_of_choosing(errors, losses, seed) - float(apparent), 0.0)
