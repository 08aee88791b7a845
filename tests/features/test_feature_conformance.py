"""scikit-learn's own checks, and all four estimators in one search."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import (
    DeepRBFFeatures,
    KernelRelevantDimension,
    LayerKernelPCA,
    SupervisedKernelInit,
)


@parametrize_with_checks(
    [DeepRBFFeatures(), DeepRBFFeatures(method="fitted", n_components=16), SupervisedKernelInit()]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_all_four_estimators_compose_with_a_skorch_net_under_a_search():
    X, y = load_digits(return_X_y=True)
    X, y = (X[:450] / 16).astype(np.float32), y[:450]
    template = NeuralNetClassifier(
        nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10)),
        criterion=nn.CrossEntropyLoss,
        callbacks=[("start", SupervisedKernelInit(random_state=0))],
        max_epochs=1,
        train_split=None,
        verbose=0,
    )
    kpca = LayerKernelPCA(template, layer="1", train_network=True, n_components=20, random_state=0)
    start = SupervisedKernelInit(hidden_layer_sizes=(32,), random_state=0)
    pipeline = Pipeline(
        [
            ("union", FeatureUnion([("kpca", kpca), ("start", start)])),
            ("features", DeepRBFFeatures(n_components=200, random_state=0)),
            ("relevant", KernelRelevantDimension(n_components=[12, 20], quantiles=(0.5,))),
            ("classifier", RidgeClassifier()),
        ]
    )
    grid = {
        "union__kpca__network__callbacks__start__method": ["sampled", "fitted"],
        "features__depth": [1, 2],
    }
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y)
    assert search.cv_results_["mean_test_score"].min() > 0.75
    assert search.score(X, y) > 0.95
    assert not template.initialized_
