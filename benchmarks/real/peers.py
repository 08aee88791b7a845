"""What the probe, transformer-ranker and cleanlab make of each pair. All of it is cached."""

from functools import partial

import torch
from sklearn.metrics import average_precision_score
from sklearn.random_projection import GaussianRandomProjection

from benchmarks.real import probe, suite

RANKERS = {"3-NN": "NearestNeighbors", "H-score": "HScore", "LogME": "LogME"}
CLEANLAB_METHODS = ("self_confidence", "normalized_margin")
WIDEST_FOR_H_SCORE = 2048


def probed(data, pair, n_rows=None):
    """Return the probe's C and accuracies for each layer, and the layer that it chose."""

    def compute():
        fresh = {part: suite.activations(data, pair, part)[:2] for part in ("tune", "test")}
        return probe.probe_layers(*suite.activations(data, pair, "fit", n_rows), fresh)

    return data.saved(f"{pair}.probe{n_rows or ''}", compute)


def rank(ranker, layers, y):
    """Score each layer with one of transformer-ranker's estimators. Higher is better."""
    from transformer_ranker import estimators

    estimator, scores = getattr(estimators, RANKERS[ranker])(), []
    labels = torch.from_numpy(y).unique(return_inverse=True)[1]
    for X in layers.values():
        # It inverts the columns' covariance, which takes minutes for a flattened feature map.
        if ranker == "H-score" and X.shape[1] > WIDEST_FOR_H_SCORE:
            X = GaussianRandomProjection(WIDEST_FOR_H_SCORE, random_state=0).fit_transform(X)
        scores.append(estimator.fit(embeddings=torch.from_numpy(X), labels=labels))
    return scores


def ranked(data, pair, n_rows=None):
    def compute():
        layers, y, _ = suite.activations(data, pair, "fit", n_rows)
        return {ranker: rank(ranker, layers, y) for ranker in RANKERS}

    return data.saved(f"{pair}.rankers{n_rows or ''}", compute)


def n_parameters(data, model):
    """Count the weights that reading runs, which for T5 are its encoder's."""

    def count():
        from transformers import AutoModel

        module = AutoModel.from_pretrained(suite.MODELS[model])
        return (module.encoder if module.config.is_encoder_decoder else module).num_parameters()

    return data.saved(f"{model}.parameters", count)


def wrong_labels(data, pair):
    """Return the rows to fit with some labels wrong, and which. Tuning has other wrong labels."""
    rows = suite.activations(data, pair)
    y, wrong = suite.with_wrong_labels(rows.y, seed=["test", "tune"].index(data.judged))
    return rows._replace(y=y), wrong


def cleanlab_precisions(data, pair):
    """Return cleanlab's average precisions, on a probe that is tuned with the wrong labels."""

    def compute():
        from cleanlab.rank import get_label_quality_scores

        (layers, y, groups), wrong = wrong_labels(data, pair)
        tune = partial(probe.tune, y=y, folds=probe.five_folds(y, groups), solver=probe.QUICKEST)
        tuned = [tune(X) for X in layers.values()]
        probes = {"best": max(tuned, key=lambda t: t.cv_accuracy), "last": tuned[-1]}
        return {
            layer: [
                average_precision_score(
                    wrong, -get_label_quality_scores(y, found.cv_proba, method=method)
                )
                for method in CLEANLAB_METHODS
            ]
            for layer, found in probes.items()
        }

    return data.saved(f"{pair}.cleanlab.{data.judged}", compute)


def prepare(data):
    for pair in suite.pairs(data):
        n_parameters(data, pair.model)
        cleanlab_precisions(data, pair)
        for n_rows in (None, suite.FEW_ROWS):
            probed(data, pair, n_rows)
            ranked(data, pair, n_rows)
