"""LayerKernelClassifier and LayerKernelRegressor, as users meet them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn import config_context
from sklearn.datasets import make_friedman1
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score, log_loss
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_val_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelClassifier, LayerKernelRegressor
from sklearn_deepkernel._analysis import layers
from sklearn_deepkernel._analysis.ridge import search


def on_layers(layers, y, groups=None, kind=LayerKernelClassifier, **parameters):
    named = {f"layer{i}": rows for i, rows in enumerate(layers)}
    return kind(layers=list(named), **parameters).fit(named, y, groups)


@pytest.fixture(scope="module")
def classifier(digits, digits_net):
    X, y = digits
    return LayerKernelClassifier(digits_net).fit(
        X[900:1200], np.array(list("abcdefghij"))[y[900:1200]]
    )


def test_it_beats_a_probe_and_knows_its_error(classifier, digits):
    X, y = digits[0], classifier.classes_[digits[1]]
    probe = LogisticRegression(C=10, max_iter=500).fit(X[900:1200], y[900:1200])
    accuracy = classifier.score(X[1200:], y[1200:])
    assert accuracy > probe.score(X[1200:], y[1200:]) + 0.01
    assert abs(classifier.error_ - (1 - accuracy)) < 2.5 * classifier.error_se_
    probabilities = classifier.predict_proba(X[1200:])
    assert_array_equal(
        classifier.classes_[probabilities.argmax(axis=1)], classifier.predict(X[1200:])
    )
    assert log_loss(y[1200:], probabilities) < log_loss(y[1200:], probe.predict_proba(X[1200:]))


def test_a_pickle_gives_the_same_answers(classifier, digits):
    stored = pickle.dumps(classifier)
    assert b"sklearn_deepkernel._" not in stored
    X = digits[0][:50]
    assert_array_equal(pickle.loads(stored).predict_proba(X), classifier.predict_proba(X))


@pytest.mark.parametrize("bias", [0, -2.5], ids=["even", "rare"])
def test_probabilities_are_those_of_the_true_model(bias):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2600, 3))
    truth = expit(1.5 * X[:, 0] + bias)
    model = LayerKernelClassifier().fit(X[:600], rng.random(600) < truth[:600])
    found = model.predict_proba(X[600:])[:, 1]
    for rows in np.array_split(found.argsort(), 4):
        assert found[rows].mean() == pytest.approx(truth[600:][rows].mean(), abs=0.07)
    assert found.mean() == pytest.approx(truth[600:].mean(), abs=0.03)


def test_layers_that_each_know_a_part_are_mixed():
    rng = np.random.default_rng(0)
    a, noise, b = rng.normal(size=(3, 400, 2))
    y = a[:, 0] + b[:, 0] > 0
    model = on_layers([a[:200], noise[:200], b[:200]], y[:200])
    assert model.layer_weights_[[0, 2]].min() >= 1 / 3
    assert model.error_ < 0.1 < 0.18 < model.errors_.min()
    assert model.score({"layer0": a[200:], "layer1": noise[200:], "layer2": b[200:]}, y[200:]) > 0.9


def test_predict_runs_the_network_only_as_far_as_it_needs(digits):
    class Dead(nn.Module):
        calls = 0

        def forward(self, x):
            Dead.calls += 1
            return 0 * x

    X, y = digits[0][:100], digits[1][:100]
    model = LayerKernelClassifier(nn.Sequential(nn.Tanh(), Dead()), layers=["0", "1"]).fit(X, y)
    before = Dead.calls
    model.predict(X)
    assert (Dead.calls, list(model.layer_weights_)) == (before, [1, 0])


def test_on_random_labels_every_figure_is_at_chance():
    figures = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = rng.permutation(80) % 2
        model = on_layers(rng.normal(size=(6, 80, 3)), y, kernel="rbf", standardize=False)
        wrong = np.mean(model.cv_proba_.argmax(axis=1) != y)
        figures.append([model.error_, wrong, log_loss(y, model.cv_proba_), model.errors_.min()])
    error, wrong, loss, flattered = np.mean(figures, axis=0)
    assert flattered < 0.45 < 0.48 < min(error, wrong) <= max(error, wrong) < 0.52
    assert loss == pytest.approx(np.log(2), abs=0.01)


def test_on_random_targets_a_regressor_explains_nothing():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(4):
        y = rng.normal(size=60)
        model = on_layers(rng.normal(size=(4, 60, 3)), y, kind=LayerKernelRegressor, kernel="rbf")
        ratios.append(model.error_ / y.var())
    assert 0.99 < np.mean(ratios) < 1.15


def test_a_drift_that_x_cannot_follow_shows_in_the_error():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 2)), np.linspace(0, 1, 120)
    model = LayerKernelRegressor(cv=TimeSeriesSplit(3)).fit(X, y)
    assert model.error_ > 1.5 * y.var()
    assert (model.cv_predictions_[30:] < y[30:]).mean() > 0.95


def test_groups_and_copies_cannot_leak():
    rng, groups = np.random.default_rng(0), np.arange(150) % 30
    X, y = rng.normal(size=(30, 8))[groups], (rng.permutation(30) % 2)[groups]
    jittered = X + 0.01 * rng.normal(size=X.shape)
    model = LayerKernelClassifier(kernel="rbf", standardize=False)
    assert model.fit(jittered, y).error_ < 0.05
    assert model.fit(jittered, y, groups).error_ > 0.3
    assert model.fit(X, y).error_ > 0.3
    with config_context(enable_metadata_routing=True):
        scores = cross_val_score(model, jittered, y, cv=GroupKFold(2), params={"groups": groups})
    assert scores.mean() < 0.75


def test_rows_that_a_splitter_never_tests_have_no_answer():
    X = np.random.default_rng(0).normal(size=(120, 2))
    model = LayerKernelClassifier(cv=TimeSeriesSplit(3)).fit(X, X[:, 0] > 0)
    assert_array_equal(np.isnan(model.cv_proba_[:, 0]), np.arange(120) < 30)
    assert sorted(model.suspects()["row"]) == list(range(30, 120))


def test_class_weights_move_the_answers_and_the_error():
    rng, y = np.random.default_rng(0), np.arange(2400) % 20 == 0
    X = rng.normal(size=(2400, 2)) + 1.1 * y[:, None]
    plain, weighted = (
        LayerKernelClassifier(class_weight=w).fit(X[:400], y[:400]) for w in (None, "balanced")
    )
    before, after = (
        balanced_accuracy_score(y[400:], m.predict(X[400:])) for m in (plain, weighted)
    )
    assert after > before + 0.1
    assert weighted.error_ == pytest.approx(1 - after, abs=2 * weighted.error_se_)


def test_flipped_labels_head_the_suspects(digits):
    X, y = digits[0][:400], digits[1][:400].copy()
    y[::10] = (y[::10] + 3) % 10
    model = LayerKernelClassifier().fit(X, y)
    table = pd.DataFrame(model.suspects())
    assert average_precision_score(table.row % 10 == 0, table.score) > 0.9
    assert_array_equal(table.given, y[table.row])
    assert np.mean(table.suggested[:30] == digits[1][table.row[:30]]) > 0.9
    assert_allclose(model.cv_proba_.sum(axis=1), 1)


def test_several_targets_keep_their_units_and_show_their_mistakes():
    X, y = make_friedman1(400, 5, noise=0.3, random_state=0)
    Y = np.c_[1e6 + 1e3 * y, 1e-3 * X[:, 0]]
    given = Y[:200].copy()
    given[7, 0] += 2e4
    given[50, 1] += 1e-3
    model = LayerKernelRegressor().fit(X[:200], given)
    assert set(model.suspects()["row"][:2]) == {7, 50}
    assert model.score(X[200:], Y[200:]) > 0.9


def test_a_skewed_column_is_helped_by_its_ranks():
    Z = np.random.default_rng(0).normal(size=(500, 2))
    X, y = np.exp(4 * Z), np.sin(2 * Z[:, 0]) + Z[:, 1]
    model = LayerKernelRegressor().fit(X[:250], y[:250])
    assert model.scalings_[0] == "ranks"
    plain = LayerKernelRegressor(standardize=True).fit(X[:250], y[:250])
    assert model.score(X[250:], y[250:]) > plain.score(X[250:], y[250:]) + 0.1


@pytest.mark.parametrize("solver", ["exact", "nystrom"])
def test_sparse_rows_give_the_answers_of_dense_ones(solver):
    X = scipy.sparse.random(200, 300, density=0.04, format="csr", random_state=0)
    y = X[:, :100].sum(axis=1).A1 - X[:, 100:200].sum(axis=1).A1
    sparse, dense = (LayerKernelRegressor(solver=solver).fit(rows, y) for rows in (X, X.toarray()))
    assert_allclose(sparse.predict(X[:20] / 2), dense.predict(X[:20].toarray() / 2), atol=1e-4)


def test_a_loader_may_carry_the_labels(digits):
    X, y = digits[0][:100], digits[1][:100]
    rows = TensorDataset(torch.tensor(X), torch.tensor(y))
    model = LayerKernelClassifier().fit(DataLoader(rows, 32))
    assert_allclose(model.cv_proba_, LayerKernelClassifier().fit(X, y).cv_proba_)
    assert model.score(DataLoader(rows, 32, shuffle=True)) == model.score(X, y)
    with pytest.raises(ValueError, match="shuffles"):
        model.fit(DataLoader(rows, 32, shuffle=True)).suspects()


@pytest.mark.parametrize("kind", [LayerKernelClassifier, KernelRelevantDimension])
def test_many_rows_are_tuned_on_a_sample_and_fitted_on_landmarks(monkeypatch, kind):
    monkeypatch.setattr(search, "_SEARCHED_ROWS", 150)
    monkeypatch.setattr(search, "EXACT_ROWS", 300)
    monkeypatch.setattr(search, "landmark_count", lambda n: 100)
    a, b = np.random.default_rng(0).normal(size=(2, 3000, 2)).astype("float32")
    y = np.hypot(*a.T) + 0.7 * b[:, 0] > 1.2
    model = on_layers([a[:1000], b[:1000]], y[:1000], np.arange(1000) // 4, kind)
    fresh = np.mean(model.predict({"layer0": a[1000:], "layer1": b[1000:]}) != y[1000:])
    assert model.solver_ == "nystrom"
    if kind is LayerKernelClassifier:
        assert model.error_ == pytest.approx(fresh, abs=0.015)
        assert fresh < model.errors_.min() / 3
    else:
        assert model.errors_[model.best_index_] == pytest.approx(fresh, abs=0.04)


@pytest.mark.parametrize("kind", [LayerKernelRegressor, KernelRelevantDimension])
def test_a_rich_model_of_many_rows_is_solved_exactly_if_memory_allows(monkeypatch, kind):
    monkeypatch.setattr(search, "EXACT_ROWS", 100)
    monkeypatch.setattr(layers, "EXACT_ROWS", 100)
    X = np.random.default_rng(0).uniform(size=(500, 4))
    y = np.sin(7 * X).prod(axis=1)
    model, exact = kind().fit(X, y), kind(solver="exact").fit(X, y)
    assert model.solver_ == "exact"
    assert_array_equal(model.errors_, exact.errors_)
    assert kind().fit(X[:, :1], X[:, 0] + y).solver_ == "nystrom"
    with config_context(working_memory=1):
        assert kind().fit(X, y).solver_ == "nystrom"


def test_one_row_of_each_class_is_refused(digits):
    first = np.unique(digits[1], return_index=True)[1]
    with pytest.raises(ValueError, match="Each class needs at least 2"):
        LayerKernelClassifier().fit(digits[0][first], digits[1][first])


def test_a_job_past_memory_is_refused_before_the_network_runs():
    class Unreachable(nn.Module):
        def forward(self, x):
            raise AssertionError

    X, y = np.zeros((400_000, 1), dtype=np.float32), np.arange(400_000) % 2
    with pytest.raises(MemoryError, match="solver='auto'"):
        LayerKernelClassifier(Unreachable(), solver="exact").fit(X, y)


@pytest.mark.parametrize(
    "parameter", [{"kernel": "poly"}, {"standardize": "yes"}, {"cv": 1}, {"solver": "svd"}], ids=str
)
def test_a_bad_parameter_is_named(digits, parameter):
    with pytest.raises(ValueError, match=next(iter(parameter))):
        LayerKernelClassifier(**parameter).fit(*digits)


def test_a_model_of_noise_is_not_confident():
    rng, losses = np.random.default_rng(0), []
    for _ in range(4):
        layers, y = rng.normal(size=(6, 400, 3)), np.arange(400) % 2
        model = on_layers(layers[:, :80], y[:80], kernel="rbf", standardize=False)
        new = {f"layer{i}": rows[80:] for i, rows in enumerate(layers)}
        losses.append(log_loss(y[80:], model.predict_proba(new)))
    assert np.mean(losses) < np.log(2) + 0.03


def test_two_rows_of_each_class_give_a_model_and_a_fair_error():
    rng, y = np.random.default_rng(0), np.arange(210) % 5
    X = 4 * np.eye(5)[y] + rng.normal(size=(210, 5))
    model = LayerKernelClassifier().fit(X[:10], y[:10])
    assert model.score(X[10:], y[10:]) > 0.8
    assert model.error_ < 0.4


def test_categories_that_will_come_again_are_learnt():
    rng = np.random.default_rng(0)
    categories = rng.integers(35, size=600)
    X, y = np.eye(35)[categories], rng.integers(2, size=35)[categories]
    assert LayerKernelClassifier().fit(X[:300], y[:300]).score(X[300:], y[300:]) == 1


def test_a_linear_truth_holds_beyond_the_rows():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1.5, (1200, 10))
    y = X @ rng.normal(size=10) + rng.normal(size=1200)
    model = LayerKernelRegressor().fit(X[:200], y[:200])
    assert np.mean((model.predict(X[200:]) - y[200:]) ** 2) < 1.3


def test_a_smooth_target_gets_the_wide_kernel_that_a_whole_grid_finds():
    X, y = make_friedman1(800, noise=0.5, random_state=0)
    squared = cdist(X, X, "sqeuclidean")

    def leave_one_out(sigma, penalty):
        inverse = np.linalg.inv(np.exp(-squared / (2 * sigma**2)) + penalty * np.eye(len(y)))
        return np.mean(np.square(inverse @ (y - y.mean()) / inverse.diagonal()))

    lowest = min(leave_one_out(s, p) for s in (1, 2, 4) for p in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6))
    assert LayerKernelRegressor(standardize=False).fit(X, y).errors_[0] < 1.05 * lowest


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [200, 1500])
def test_a_straight_line_without_noise_holds_beyond_the_rows(dtype, n):
    X = np.random.default_rng(0).normal(size=(n, 3)).astype(dtype)
    model = LayerKernelRegressor().fit(X, X @ [1.0, -2, 3])
    assert model.kernels_ == ["linear"]
    assert_allclose(model.predict(np.full((1, 3), 10, dtype)), 20, rtol=0.01)
