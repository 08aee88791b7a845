"""Regressors whose output is not their last layer's, outliers, and noisy targets."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F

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
        lambda net, x: 10 * x[:, -1:] - net.deep(x),
        lambda net, x: net.deep(x) * 5 + 14,
        lambda net, x: net.wide(x) + net.deep(x),
        lambda net, x: net.deep(x) + net.wide(x),
    ],
    ids=["skip", "subtracted", "units", "wide first", "deep first"],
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


@pytest.mark.parametrize(
    "end",
    [
        lambda h: 30 * h,
        lambda h: h / -20,
        lambda h: (-100 * h).softmax(1),
        lambda h: (h / 7).softmax(1).log(),
        lambda h: 5 * h - (5 * h).logsumexp(1, keepdim=True),
        lambda h: h * torch.linspace(-2, 3, 10) + torch.arange(10),
    ],
)
def test_a_classifiers_head_is_solved_through_what_follows_it(digits, end):
    class Ended(nn.Sequential):
        def forward(self, x):
            return end(super().forward(x))

    rows, labels = digits[0][:300].astype(np.float32), digits[1][:300]
    layers = nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10)
    plain, ended = (
        SupervisedKernelInit(kind(*layers)).fit(rows, labels).predict_proba(rows)
        for kind in (nn.Sequential, Ended)
    )
    np.testing.assert_allclose(ended, plain, atol=1e-3)


@pytest.mark.parametrize("sentinels", [False, True])
@pytest.mark.parametrize("signs", [(1,), (-1, 1)])
def test_rare_large_values_that_carry_the_target_are_kept(signs, sentinels):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 4))
    rows[::80, 0] = rng.uniform(100, 300, 38) * rng.choice(signs, 38)
    targets = rows[:, 1] + 0.1 * rows[:, 0]
    rows[[5, 17], 1] = -999 if sentinels else rows[[5, 17], 1]
    start = SupervisedKernelInit(hidden_layer_sizes=50).fit(rows[:2000], targets[:2000])
    assert start.score(rows[2000:], targets[2000:]) > 0.97


@pytest.mark.parametrize("method", ["sampled", "fitted"])
@pytest.mark.parametrize("width", [10, 100])
def test_columns_in_any_units_do_as_well_as_standardised_ones(method, width):
    rows, targets = make_friedman1(600, width, random_state=0)
    units = np.random.default_rng(0).permutation(np.logspace(-3, 3, width))
    features = DeepRBFFeatures(n_components=200, method=method)
    raw, standardised = (
        make_pipeline(*steps, features, Ridge(0.01))
        .fit(rows[:400] * units, targets[:400])
        .score(rows[400:] * units, targets[400:])
        for steps in ([], [StandardScaler()])
    )
    assert raw > max(standardised - 0.02, 0.45)


def test_the_width_of_each_column_gives_the_limit_and_pixels_share_one(digits):
    rows = X[:200] * np.logspace(-3, 3, 10)
    fitted = DeepRBFFeatures(n_components=8000, n_landmarks=20).fit(rows)
    mapped = fitted.transform(rows)
    limit = deep_kernel(rows, landmarks=fitted.landmarks_, sigma=fitted.sigma_)
    np.testing.assert_allclose(mapped @ mapped.T, limit, atol=0.05)
    assert np.ndim(DeepRBFFeatures(n_components=2).fit(digits[0]).sigma_) == 0
    with pytest.raises(ValueError, match="3 values for 10 columns"):
        deep_kernel(rows, landmarks=rows, sigma=[1, 2, 3])


@pytest.mark.parametrize(
    ("end", "unit"),
    [
        (F.softplus, 1e-4),
        (F.softplus, 0.03),
        (F.softplus, 1e4),
        (lambda h: F.elu(h) + 1, 0.2),
        (lambda h: 100 * h.relu(), 1),
        (F.gelu, 1),
    ],
)
def test_positive_targets_are_solved_through_a_rectifier(end, unit):
    start = SupervisedKernelInit(Regressor(lambda net, x: end(net.deep(x))))
    assert start.fit(X[:500], unit * y[:500]).score(X[500:], unit * y[500:]) > 0.85


class Recurrent(nn.Module):
    def __init__(self, n_outputs, output):
        super().__init__()
        torch.manual_seed(0)
        self.gru = nn.GRU(5, 32, batch_first=True, bidirectional=True)
        self.head, self.output = nn.Linear(64, n_outputs), output

    def forward(self, x):
        return self.output(self.head, self.gru(x.view(-1, 2, 5))[0])


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize(("targets", "n_outputs"), [(y, 1), (np.digitize(y, [12, 17]), 3)])
def test_a_position_may_be_picked_after_the_head_as_well_as_before(position, targets, n_outputs):
    before, after = (
        SupervisedKernelInit(Recurrent(n_outputs, output)).fit(X, targets).module_(torch.tensor(X))
        for output in (lambda head, z: head(z[:, position]), lambda head, z: head(z)[:, position])
    )
    assert torch.allclose(after, before, atol=0.01)


@pytest.mark.parametrize(
    ("network", "targets"),
    [
        (nn.Sequential(nn.Linear(10, 1), nn.BatchNorm1d(1)), y),
        (Recurrent(3, lambda head, z: head(z[:, 0]).roll(1, 1)), np.digitize(y, [12, 17])),
    ],
    ids=["normalised", "reordered"],
)
def test_an_output_that_undoes_the_head_is_warned_of(network, targets):
    with pytest.warns(UserWarning, match="What follows the last layer"):
        SupervisedKernelInit(network).fit(X, targets)


def test_a_number_of_landmarks_is_told_from_their_rows():
    with pytest.raises(ValueError, match="set n_landmarks"):
        DeepRBFFeatures(landmarks=50).fit(X)
    with pytest.raises(ValueError, match="must be rows"):
        deep_kernel(X, landmarks=50)
