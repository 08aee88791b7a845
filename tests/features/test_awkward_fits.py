"""Regressors whose output is not their last layer's, outliers, and noisy targets."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from torch import nn

from sklearn_deepkernel import DeepRBFFeatures, SupervisedKernelInit, deep_kernel

X, y = make_friedman1(1000, noise=0.5, random_state=0)
X = X.astype(np.float32)


class Regressor(nn.Module):
    def __init__(self, output):
        super().__init__()
        torch.manual_seed(0)
        self.deep = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))
        self.wide, self.output = nn.Linear(10, 1), output

    def forward(self, x):
        return self.output(self, x)


@pytest.mark.parametrize(
    "output",
    [
        lambda net, x: 10 * x[:, -1:] + net.deep(x),
        lambda net, x: net.deep(x) * 5 + 14,
        lambda net, x: net.wide(x) + net.deep(x),
        lambda net, x: net.deep(x) + net.wide(x),
    ],
    ids=["skip", "units", "wide first", "deep first"],
)
def test_the_head_allows_for_what_follows_it(output):
    start = SupervisedKernelInit(Regressor(output), random_state=0).fit(X[:500], y[:500])
    assert start.score(X[500:], y[500:]) > 0.87


def test_a_head_that_is_followed_by_a_curve_is_refused():
    with pytest.raises(ValueError, match="not linear"):
        SupervisedKernelInit(Regressor(lambda net, x: net.deep(x).exp())).fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        SupervisedKernelInit(hidden_layer_sizes=100, random_state=0),
        make_pipeline(
            DeepRBFFeatures(n_components=200, method="fitted", random_state=0), Ridge(0.01)
        ),
    ],
    ids=["start", "features"],
)
def test_a_few_sentinel_values_do_not_spoil_the_weights(model):
    dirty = X[:500].copy()
    dirty[[3, 50, 200], [0, 1, 3]] = -999
    assert model.fit(dirty, y[:500]).score(X[500:], y[500:]) > 0.87


def test_fitted_features_do_not_memorise_noisy_targets():
    def score(method):
        features = DeepRBFFeatures(n_components=400, method=method, random_state=0)
        model = make_pipeline(features, RidgeCV(np.logspace(-4, 2, 13)))
        return cross_val_score(model, *load_diabetes(return_X_y=True), cv=4).mean()

    assert score("fitted") > score("sampled") - 0.08


def test_landmarks_with_columns_in_another_order_are_refused():
    table = pd.DataFrame(X[:20]).add_prefix("x")
    with pytest.raises(ValueError, match="column names"):
        deep_kernel(table, landmarks=table.iloc[:, ::-1])
