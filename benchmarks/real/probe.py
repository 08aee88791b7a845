"""The linear probe: `StandardScaler` and `LogisticRegression`, tuned by five folds."""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

CS = (0.01, 0.1, 1.0)
# Accuracy is compared with the optimum, and time with the default solver, which stops sooner.
CONVERGED = {"solver": "newton-cg", "tol": 1e-5}
QUICKEST = {"solver": "lbfgs"}


class Tuned(NamedTuple):
    C: float
    cv_accuracy: float
    cv_proba: np.ndarray


def five_folds(y, groups=None):
    splitter = StratifiedKFold if groups is None else StratifiedGroupKFold
    with warnings.catch_warnings(action="ignore"):  # Some classes have fewer than five rows.
        return list(splitter(5, shuffle=True, random_state=0).split(y, y, groups))


def tune(X, y, folds, solver=CONVERGED):
    """Choose C by held-out accuracy. Each fit starts from that with the next smaller C."""
    classes, codes = np.unique(y, return_inverse=True)
    proba = np.zeros((len(CS), len(y), len(classes)))
    for train, test in folds:
        scaler = StandardScaler()
        known, new = scaler.fit_transform(X[train]), scaler.transform(X[test])
        model = LogisticRegression(max_iter=1000, warm_start=True, **solver)
        for C, held_out in zip(CS, proba, strict=True):
            model.set_params(C=C).fit(known, codes[train])
            held_out[np.ix_(test, model.classes_)] = model.predict_proba(new)
    accuracies = (proba.argmax(axis=2) == codes).mean(axis=1)
    best = accuracies.argmax()
    return Tuned(CS[best], float(accuracies[best]), proba[best])


def fit(X, y, C, solver=CONVERGED):
    model = LogisticRegression(C=C, max_iter=1000, **solver)
    return make_pipeline(StandardScaler(), model).fit(X, y)


def best_probe(layers, y, folds, solver=CONVERGED):
    """Return the layer with the best held-out accuracy, and the probe fitted to it."""
    tuned = {name: tune(X, y, folds, solver) for name, X in layers.items()}
    best = max(tuned, key=lambda name: tuned[name].cv_accuracy)
    return best, fit(layers[best], y, tuned[best].C, solver)


def fresh_scores(model, X, y):
    """Return the accuracy on all rows, and the log loss on those of a class that `fit` saw."""
    proba, seen = model.predict_proba(X).astype(float), np.isin(y, model.classes_)
    proba /= proba.sum(axis=1, keepdims=True)
    return {
        "accuracy": float(np.mean(model.classes_[proba.argmax(axis=1)] == y)),
        "log_loss": float(log_loss(y[seen], proba[seen], labels=model.classes_)),
    }


def probe_layers(layers, y, groups, fresh):
    """Tune a probe on each layer, and judge it on each of `fresh`, which is {part: (layers, y)}."""
    folds = five_folds(y, groups)
    found = {"layers": list(layers), "C": [], "cv_accuracy": []}
    found |= {part: {"accuracy": [], "log_loss": []} for part in fresh}
    for name, X in layers.items():
        tuned = tune(X, y, folds)
        found["C"].append(tuned.C)
        found["cv_accuracy"].append(tuned.cv_accuracy)
        model = fit(X, y, tuned.C)
        for part, (new, new_y) in fresh.items():
            for measure, score in fresh_scores(model, new[name], new_y).items():
                found[part][measure].append(score)
    return found | {"chosen": found["layers"][np.argmax(found["cv_accuracy"])]}
