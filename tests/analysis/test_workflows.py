"""Pipelines, searches and scorers, as a user would type them."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import DeepRBFFeatures, KernelRelevantDimension, LayerKernelPCA


@pytest.fixture
def rows(digits):
    """Rows that `digits_net` was not trained on."""
    return digits[0][900:1500].astype(np.float32), digits[1][900:1500].copy()


def skorch_net(module, **parameters):
    torch.manual_seed(0)
    defaults = {"optimizer": torch.optim.Adam, "lr": 0.02, "train_split": None, "verbose": 0}
    return NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, **defaults | parameters)


def test_a_grid_over_sigma_d_and_layer_is_the_same_for_any_n_jobs(rows, digits_net):
    weights = copy.deepcopy(digits_net.module_.state_dict())
    kpca = LayerKernelPCA(digits_net, whiten=True)
    pipeline = Pipeline([("kpca", kpca), ("clf", LogisticRegression())])
    grid = {"kpca__sigma": [0.01, 10], "kpca__n_components": [2, 12], "kpca__layer": ["1", "3"]}
    one, two = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(*rows) for n in (None, 2))
    assert (one.best_params_["kpca__sigma"], one.best_params_["kpca__n_components"]) == (10, 12)
    assert one.best_score_ > 0.9
    wide = one.cv_results_["param_kpca__sigma"] == 10  # At 0.01 all eigenvalues are tied.
    scores = [search.cv_results_["mean_test_score"][wide] for search in (one, two)]
    assert_allclose(*scores, atol=0.002)
    torch.testing.assert_close(digits_net.module_.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_d_can_be_searched_ahead_of_a_skorch_net(rows, digits_net, n_jobs):
    head = skorch_net(nn.LazyLinear, module__out_features=10, lr=0.1)
    pipeline = make_pipeline(LayerKernelPCA(digits_net, layer="3", whiten=True), head)
    search = GridSearchCV(pipeline, {"layerkernelpca__n_components": [2, 12]}, cv=2, n_jobs=n_jobs)
    assert search.fit(*rows).best_params_ == {"layerkernelpca__n_components": 12}
    assert search.best_score_ > 0.85


def test_a_template_is_trained_in_each_fold_and_can_be_searched(rows):
    template = skorch_net(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)))
    kpca = LayerKernelPCA(template, n_components=4, whiten=True, train_network=True)
    grid = {"layerkernelpca__network__lr": [1e-6, 0.02]}
    search = GridSearchCV(make_pipeline(kpca, LogisticRegression()), grid, cv=2).fit(*rows)
    untrained, trained = search.cv_results_["mean_test_score"]
    assert trained > untrained + 0.1
    assert not template.initialized_


def test_the_analysis_itself_can_be_cross_validated_and_searched(rows, digits_net):
    analysis = KernelRelevantDimension(digits_net, layers=["3"], n_components=[10], quantiles=[0.5])
    scores = cross_val_score(analysis, *rows, cv=2, n_jobs=2)
    assert_allclose(scores, cross_val_score(analysis, *rows, cv=2), atol=0.004)
    assert scores.mean() > -0.1
    search = GridSearchCV(analysis, {"n_components": [[1], [10]]}, cv=2).fit(*rows)
    assert search.best_params_ == {"n_components": [10]}


@pytest.mark.parametrize("layers", [["3"], ["input", "1", "3"]], ids=["widths", "layers"])
def test_spreading_the_analysis_changes_nothing(rows, digits_net, layers):
    one, two = (
        KernelRelevantDimension(
            digits_net, layers=layers, n_components=7, dtype="float64", n_jobs=n
        ).fit(*rows)
        for n in (None, 2)
    )
    pd.testing.assert_frame_equal(pd.DataFrame(one.results_), pd.DataFrame(two.results_))
    assert_allclose(one.transform(rows[0]), two.transform(rows[0]), atol=1e-6)


@pytest.mark.parametrize("estimator", [LayerKernelPCA, KernelRelevantDimension])
def test_pickles_and_pandas_output(rows, digits_net, estimator):
    X = pd.DataFrame(rows[0], index=np.arange(600) + 1000).add_prefix("pixel")
    fitted = estimator(digits_net, n_components=3).set_output(transform="pandas").fit(X, rows[1])
    stored = pickle.dumps(fitted)
    assert b"sklearn_deepkernel._" not in stored
    out = pickle.loads(stored).transform(X)
    pd.testing.assert_frame_equal(out, fitted.transform(X))
    assert out.columns[0] == f"{estimator.__name__.lower()}0"
    assert_array_equal(out.index, X.index)


class TestScorer:
    def test_a_net_is_scored_by_its_layers_without_the_input(self, rows, digits_net):
        analysis = KernelRelevantDimension(digits_net, n_components=5).fit(*rows)
        errors = analysis.cv_errors_
        for metric, expected in [("error", errors[1:].min()), ("area", errors[1:].mean(1).min())]:
            scorer = KernelRelevantDimension(n_components=5, metric=metric)
            before = dict(vars(scorer))
            assert scorer(digits_net, *rows) == pytest.approx(-expected)
            assert vars(scorer) == before
        named = KernelRelevantDimension(layers=["input"], n_components=5)
        assert named(FrozenEstimator(digits_net), *rows) == pytest.approx(-errors[0].min())

    @pytest.mark.parametrize("n_jobs", [None, 2])
    def test_it_tunes_a_net_at_the_end_of_a_pipeline(self, rows, n_jobs):
        net = skorch_net(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)))
        pipeline = Pipeline([("scale", StandardScaler()), ("net", net)])
        scorer = KernelRelevantDimension(layers=["1"], n_components=[5])
        search = GridSearchCV(
            pipeline, {"net__lr": [1e-6, 0.02]}, scoring=scorer, cv=2, n_jobs=n_jobs
        )
        assert search.fit(*rows).best_params_ == {"net__lr": 0.02}

    def test_it_sees_the_sigma_and_d_of_kernel_pca(self, rows):
        grid = {"sigma": [0.05, 3], "n_components": [2, 15]}
        search = GridSearchCV(LayerKernelPCA(), grid, scoring=KernelRelevantDimension(), cv=2)
        assert search.fit(*rows).best_params_ == {"sigma": 3, "n_components": 15}
        assert np.sort(search.cv_results_["mean_test_score"])[-2] < search.best_score_ - 0.1

    def test_kernel_features_get_no_second_kernel(self, rows):
        (X, y), folds = rows, [(np.arange(300), np.arange(300, 600))]
        kpca = LayerKernelPCA(n_components=6, whiten=True).fit(X)
        Z = kpca.transform(X).astype(float)
        model = LogisticRegression(C=100, solver="newton-cholesky").fit(Z[:300], y[:300])
        pipeline = make_pipeline(LayerKernelPCA(n_components=6), LogisticRegression()).fit(X, y)
        scorer = KernelRelevantDimension(n_components=[6], cv=folds)
        assert scorer(kpca, X, y) == pytest.approx(model.score(Z[300:], y[300:]) - 1, abs=0.004)
        assert scorer(pipeline, X, y) == pytest.approx(scorer(kpca, X, y), abs=0.004)

    def test_it_sees_the_sigma_of_random_features(self, rows):
        features = DeepRBFFeatures(n_components=200, depth=1, random_state=0)
        scorer = KernelRelevantDimension(n_components=[15])
        narrow, wide = (scorer(features.set_params(sigma=s).fit(rows[0]), *rows) for s in (0.1, 3))
        assert narrow < -0.8
        assert wide > -0.2

    def test_any_other_transformer_is_analysed_as_a_layer(self, rows):
        scaler, scorer = StandardScaler().fit(rows[0]), KernelRelevantDimension(n_components=5)
        expected = KernelRelevantDimension(n_components=5).fit(scaler.transform(rows[0]), rows[1])
        assert scorer(scaler, *rows) == -expected.cv_errors_.min()

    def test_the_dimension_of_noise_scores_worst(self, rows):
        scorer, (X, y) = KernelRelevantDimension(n_components=20, metric="dimension"), rows
        identity = FunctionTransformer().fit(X)
        assert -20 <= scorer(identity, X, y) <= -9
        assert scorer(identity, X, np.random.default_rng(0).permutation(y)) == -len(y)

    def test_a_plain_predictor_is_refused(self, rows):
        with pytest.raises(TypeError, match="no representation"):
            KernelRelevantDimension()(LogisticRegression(), *rows)


def test_routed_groups_reach_fit_and_the_scorer():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 8)
    X, y = rng.normal(size=(40, 30))[groups] + 0.05 * rng.normal(size=(320, 30)), groups // 2 % 2
    analysis, routed = KernelRelevantDimension(n_components=[25]), {"groups": groups}
    with config_context(enable_metadata_routing=True):
        fits = cross_validate(
            analysis, X, y, cv=GroupKFold(2), params=routed, return_estimator=True
        )
        scores = cross_val_score(
            StandardScaler(), X, y, cv=GroupKFold(2), params=routed, scoring=analysis
        )
    assert min(fitted.cv_errors_.min() for fitted in fits["estimator"]) > 0.25
    assert scores.max() < -0.25
