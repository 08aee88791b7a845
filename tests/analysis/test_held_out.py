"""Held-out answers that need no refit, against brute-force refits at the same settings."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import log_softmax
from sklearn import config_context
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    RepeatedKFold,
    TimeSeriesSplit,
)

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelRegressor
from sklearn_deepkernel._analysis.calibration import fit_softmax_link
from sklearn_deepkernel._analysis.ridge.layer_kernels import (
    KernelChoice,
    LayerKernels,
    Term,
    kernel_matrix,
    nystrom_basis,
)
from sklearn_deepkernel._analysis.ridge.solvers import (
    ExactRidge,
    NystromRidge,
    PrimalRidge,
    ridge_weights,
)
from sklearn_deepkernel._analysis.tasks import make_task
from sklearn_deepkernel._analysis.validation import Validation
from sklearn_deepkernel._utils.targets import encode

N = 90
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4)) * [1, 2, 0.5, 1]
REAL = np.sin(X[:, 0]) + X[:, 2] + 0.3 * rng.normal(size=N) + 50
CLASSES = np.digitize(REAL, np.quantile(REAL, [0.15, 0.4]))
GROUPS = np.sort(np.r_[np.arange(20), rng.integers(0, 20, N - 20)])
SCHEMES = {
    "rows": (None, LeaveOneOut()),
    "groups": (GROUPS, LeaveOneGroupOut()),
    "folds": (None, KFold(3, shuffle=True, random_state=0)),
    "repeated folds": (None, RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)),
    "time": (None, TimeSeriesSplit(4)),
}
EACH_SCHEME = pytest.mark.parametrize("scheme", SCHEMES)


def rbf(A, B, sigma):
    return np.exp(-cdist(A, B, "sqeuclidean") / (2 * sigma**2))


def refitted(K, Y, weights, penalty, folds):
    """Return each row's mean held-out answer, from the linear system with an intercept."""
    sums, counts = np.zeros(Y.shape), np.zeros((len(Y), 1))
    for train, test in folds:
        ones = np.ones((len(train), 1))
        system = np.block(
            [[K[train][:, train] + np.diag(penalty / weights[train]), ones], [ones.T, 0]]
        )
        solution = np.linalg.solve(system, np.r_[Y[train], 0 * Y[:1]])
        sums[test] += K[test][:, train] @ solution[:-1] + solution[-1]
        counts[test] += 1
    return sums / np.where(counts > 0, counts, np.nan)


def problem(scheme, class_weight):
    groups, splitter = SCHEMES[scheme]
    folds = list(splitter.split(X, CLASSES, groups))
    task, clusters = (
        make_task(encode(CLASSES), class_weight),
        np.arange(N) if groups is None else groups,
    )
    return Validation(task, clusters, None if scheme in ("rows", "groups") else folds), folds


@EACH_SCHEME
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-9), (np.float32, 2e-4)])
def test_exact_scores(scheme, class_weight, dtype, atol):
    validation, folds = problem(scheme, class_weight)
    term = Term(LayerKernels(X.astype(dtype), torch.device("cpu")), KernelChoice("rbf", "none", 2))
    scores = ExactRidge(kernel_matrix([term]), validation).fit(0.1).scores
    expected = refitted(rbf(X, X, 2), np.eye(3)[CLASSES], ridge_weights(validation), 0.1, folds)
    assert_allclose(validation.by_row(scores), expected, atol=atol)


@EACH_SCHEME
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("megabytes", [1024, 0.004], ids=["in memory", "on disk"])
def test_nystrom_scores_and_model(scheme, class_weight, megabytes):
    validation, folds = problem(scheme, class_weight)
    weights, Y = ridge_weights(validation), np.eye(3)[CLASSES]
    term = Term(LayerKernels(X, torch.device("cpu")), KernelChoice("rbf", "none", 2))
    with config_context(working_memory=megabytes):
        basis, clusters = nystrom_basis([term], 20, weights, seed=0)
        fit = NystromRidge(basis, validation).fit(0.1)
    members = clusters.labels.numpy() == np.arange(20)[:, None]
    landmarks = members @ X[clusters.rows] / members.sum(axis=1, keepdims=True)
    C = rbf(X, landmarks, 2)
    features = C @ np.linalg.inv(np.linalg.cholesky(rbf(landmarks, landmarks, 2))).T
    expected = refitted(features @ features.T, Y, weights, 0.1, folds)
    assert_allclose(validation.by_row(fit.scores), expected, atol=1e-6)
    on_all = Ridge(0.1).fit(features, Y, weights).predict(features)
    assert_allclose(C @ fit.coefficients.numpy().T + fit.intercept.numpy(), on_all, atol=1e-6)


@EACH_SCHEME
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_primal_scores(scheme, class_weight):
    validation, folds = problem(scheme, class_weight)
    layer, choice = LayerKernels(X, torch.device("cpu")), KernelChoice("linear", "none", np.inf)
    scores = PrimalRidge(layer.linear_features(choice, slice(None)), validation).fit(0.1).scores
    K = layer.matrix(choice, slice(None)).numpy()
    expected = refitted(K, np.eye(3)[CLASSES], ridge_weights(validation), 0.1, folds)
    assert_allclose(validation.by_row(scores), expected, atol=1e-8)


def test_degrees_of_freedom_are_the_trace_of_the_hat_matrix():
    validation, K = problem("rows", "balanced")[0], rbf(X, X, 2)
    hat = K @ np.linalg.inv(K + np.diag(0.1 / ridge_weights(validation)))
    fit = ExactRidge(torch.tensor(K), validation).fit(0.1)
    assert fit.degrees_of_freedom == pytest.approx(hat.trace())


def test_exact_scores_of_more_rows_than_one_factor_takes():
    rows = np.random.default_rng(1).normal(size=(700, 5))
    validation = Validation(make_task(encode(rows[:, 0] > 0), None), np.arange(700) % 7)
    K, folds = rbf(rows, rows, 2), LeaveOneGroupOut().split(rows, groups=validation.clusters)
    expected = refitted(K, np.eye(2)[validation.task.values], np.ones(700), 0.05, folds)
    assert_allclose(ExactRidge(torch.tensor(K), validation).fit(0.05).scores, expected, atol=1e-9)


@EACH_SCHEME
@pytest.mark.parametrize("solver", ["exact", "nystrom"])
def test_a_regressors_published_settings_give_its_answers(scheme, solver):
    groups, splitter = SCHEMES[scheme]
    cv = "auto" if scheme in ("rows", "groups") else splitter
    model = LayerKernelRegressor(kernel="rbf", standardize=True, cv=cv, solver=solver)
    model.fit(X, REAL, groups)
    Z, new = np.split((np.r_[X, X[:5] + 0.3] - X.mean(axis=0)) / X.std(axis=0), [N])
    K, Y = rbf(np.r_[Z, new], np.r_[Z, new], model.sigmas_[0]), np.r_[REAL, np.zeros(5)][:, None]
    on_new = refitted(K, Y, np.ones(N), model.alpha_, [(np.arange(N), np.arange(N, N + 5))])
    assert_allclose(model.predict(X[:5] + 0.3), on_new[N:, 0], atol=1e-5)
    held_out = refitted(K, Y, np.ones(N), model.alpha_, splitter.split(X, REAL, groups))[:N, 0]
    assert_allclose(model.cv_predictions_, held_out, atol=1e-5)
    if scheme != "repeated folds":
        assert model.errors_[0] == pytest.approx(np.nanmean((held_out - REAL) ** 2), rel=1e-4)


@pytest.mark.parametrize("scheme", ["rows", "groups", "time"])
def test_the_analysis_and_the_predictors_share_their_errors(scheme):
    groups, splitter = SCHEMES[scheme]
    options = {
        "cv": splitter if scheme == "time" else "auto",
        "kernel": "rbf",
        "standardize": False,
    }
    analysis = KernelRelevantDimension(**options).fit(X, REAL, groups)
    model = LayerKernelRegressor(**options).fit(X, REAL, groups)
    assert_allclose(analysis.losses_, model.losses_)
    assert_allclose(analysis.predict(X + 0.1), model.predict(X + 0.1))
    assert_allclose(np.nanmean(analysis.losses_, axis=1), analysis.errors_)


def test_float64_rows_are_searched_in_float32_but_fitted_in_full():
    rows = np.random.default_rng(1).normal(size=(600, 3))
    y, cv = (
        np.sin(rows[:, :1]) + rows[:, 1:2] + np.random.default_rng(2).normal(size=(600, 1)),
        KFold(3),
    )
    model = LayerKernelRegressor(kernel="rbf", standardize=False, cv=cv).fit(rows, y)
    K = rbf(rows, rows, model.sigmas_[0])
    expected = refitted(K, y, np.ones(600), model.alpha_, cv.split(rows))
    assert_allclose(model.cv_predictions_, expected[:, 0], atol=1e-9)


def test_the_temperature_is_that_of_least_log_loss():
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    scores = 0.3 * np.eye(3)[labels] + 0.2 * rng.normal(size=(600, 3))
    best = minimize_scalar(lambda t: -log_softmax(t * scores, axis=1)[range(600), labels].mean())
    given = map(torch.tensor, (scores, labels, np.ones(600), np.full(3, 1 / 3)))
    assert_allclose(fit_softmax_link(*given, thorough=True).slope, best.x, rtol=0.01)
