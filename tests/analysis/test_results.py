"""The best choice, its model, and the summary."""

import io
import sys
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_score
from torch import nn

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA
from sklearn_deepkernel._analysis import layers
from sklearn_deepkernel._utils.progress import progress


@pytest.fixture(scope="module")
def analysis(digits, digits_net):
    return KernelRelevantDimension(digits_net, n_components=15).fit(*(a[900:1500] for a in digits))


def test_training_makes_later_layers_simpler(analysis):
    at_five = analysis.cv_errors_[:, list(analysis.dims_).index(5)]
    assert analysis.layers_[0] == "input"
    assert at_five[-1] < at_five[0] - 0.03
    assert analysis.beats_baseline_.all()


def test_the_best_choice_is_the_simplest_within_one_standard_error(analysis):
    table = pd.DataFrame(analysis.results_)
    lowest = table.loc[table.cv_error.idxmin()]
    close = table[table.cv_error <= lowest.cv_error + lowest.cv_error_se]
    best = close.sort_values(["n_components", "cv_error"]).iloc[0]
    assert analysis.best_layer_ == best.layer
    assert (analysis.best_n_components_, analysis.best_sigma_) == (best.n_components, best.sigma)
    assert_array_equal(table.cv_error, analysis.cv_errors_.ravel())


def test_new_rows_get_the_best_components_and_their_model(analysis, digits, digits_net):
    X, y = digits
    kpca = LayerKernelPCA(
        digits_net,
        layer=analysis.best_layer_,
        sigma=analysis.best_sigma_,
        n_components=analysis.best_n_components_,
        whiten=True,
    )
    model = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-8)
    model.fit(kpca.fit_transform(X[900:1500]).astype(float), y[900:1500])
    expected = kpca.transform(X[1500:])
    assert_allclose(analysis.transform(X[1500:]), expected, atol=5e-3)
    assert (analysis.predict(X[1500:]) == model.predict(expected)).mean() > 0.99
    assert analysis.score(X[1500:], y[1500:]) == -np.mean(analysis.predict(X[1500:]) != y[1500:])


def test_regression_predicts_as_least_squares_does():
    X, y = load_diabetes(return_X_y=True)
    analysis = KernelRelevantDimension(n_components=50).fit(X[:300], y[:300])
    expected = LinearRegression().fit(analysis.transform(X[:300]), y[:300])
    expected = expected.predict(analysis.transform(X[300:]))
    assert_allclose(analysis.predict(X[300:]), expected)
    assert analysis.score(X[300:], y[300:]) == pytest.approx(-np.mean((expected - y[300:]) ** 2))


def test_score_is_weighted_like_the_curves(digits):
    X, y = digits[0][:300], digits[1][:300] == 3
    analysis = KernelRelevantDimension(n_components=[2], class_weight="balanced").fit(X, y)
    assert analysis.score(X, y) == pytest.approx(-analysis.train_errors_[0, 0])


def test_the_summary_has_each_layer_the_baseline_and_which_reading_holds(analysis):
    summary = analysis.summary()
    for layer, errors, line in zip(
        analysis.layers_, analysis.cv_errors_, summary.splitlines()[2:], strict=False
    ):
        assert line[2:].split()[:2] == [layer, f"{errors.min():.1%}"]
        assert line.startswith("*") == (layer == analysis.best_layer_)
    assert f"{analysis.baseline_error_:.1%}" in summary
    assert "never saw these rows" in summary
    assert repr(summary) == summary


def test_layer_names_stay_text_in_html(digits):
    network = nn.Sequential(OrderedDict({"<script>&": nn.Linear(64, 4)}))
    analysis = KernelRelevantDimension(network, layers=[0], n_components=2)
    markup = analysis.fit(digits[0][:99], digits[1][:99]).summary()._repr_html_()
    assert "<script>" not in markup
    assert "&lt;script&gt;&amp;" in markup


def test_progress_shows_on_a_terminal_but_not_in_logs_or_searches(digits, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    shown = []

    def spy(steps, *arguments):
        shown.append((wrapped := progress(steps, *arguments)) is not steps)
        return wrapped

    monkeypatch.setattr(layers, "progress", spy)
    X, y, analysis = digits[0][:200], digits[1][:200], KernelRelevantDimension(n_components=[2])
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    analysis.fit(X, y)
    monkeypatch.setattr(sys, "stderr", Terminal())
    analysis.fit(X, y)
    cross_val_score(analysis, X, y, cv=2)
    assert shown == [False, True, False, False]
    assert log.getvalue() == ""
