"""The error curves against a naive reading of Montavon's equations 1 to 4."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.spatial.distance import pdist, squareform
from scipy.special import log_softmax
from sklearn import config_context
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris, make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, StratifiedKFold
from sklearn.preprocessing import KernelCenterer, scale

from sklearn_deepkernel import KernelRelevantDimension

DIMS = [1, 2, 5, 12]


def kernel(X, sigma, center=True):
    K = np.exp(-squareform(pdist(X, "sqeuclidean")) / (2 * sigma**2))
    return KernelCenterer().fit_transform(K) if center else K


def eigenvectors(X, sigma, center=True):
    return np.linalg.eigh(kernel(X, sigma, center))[1][:, ::-1]


def logistic_losses(Z, y, train, test, weights=None, **parameters):
    model = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-10, **parameters)
    model.fit(Z[train], y[train], None if weights is None else weights[train])
    return model.predict(Z[test]) != y[test]


def squared_losses(Z, Y, train, test):
    Z = np.c_[np.ones(len(Z)), Z]
    residuals = Z[test] @ np.linalg.lstsq(Z[train], Y[train], rcond=None)[0] - Y[test]
    return np.square(residuals).reshape(len(test), -1).sum(axis=1)


def naive_curves(X, y, sigma, folds, losses, weights=None, center=True):
    """Return the training and cross-validated errors at each of DIMS."""
    Z, everything = np.sqrt(len(X)) * eigenvectors(X, sigma, center), np.arange(len(X))
    w = np.ones(len(X)) if weights is None else weights
    tested = np.concatenate([test for _, test in folds])
    train = [np.average(losses(Z[:, :d], y, everything, everything), weights=w) for d in DIMS]
    held_out = [np.concatenate([losses(Z[:, :d], y, *fold) for fold in folds]) for d in DIMS]
    return np.array(train), np.average(held_out, axis=1, weights=w[tested])


def assert_curves(analysis, expected, atol=1e-9):
    assert_allclose(analysis.train_errors_[0], expected[0], rtol=1e-7, atol=atol)
    assert_allclose(analysis.cv_errors_[0], expected[1], rtol=1e-7, atol=atol)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-9), (np.float32, 0.005)])
def test_classes_match_logistic_regression(digits, dtype, atol, center):
    X, y = digits[0][:600], digits[1][:600]
    folds = list(StratifiedKFold(2).split(X, y))
    analysis = KernelRelevantDimension(n_components=DIMS, sigma=3, cv=folds, center=center)

    def losses(*arguments):
        return logistic_losses(*arguments, fit_intercept=center)

    expected = naive_curves(X, y, 3, folds, losses, center=center)
    assert_curves(analysis.fit(X.astype(dtype), y), expected, atol)


def test_two_weighted_classes_match_logistic_regression():
    X, y = load_breast_cancer(return_X_y=True)
    X, folds = scale(X), list(ShuffleSplit(3, test_size=0.4, random_state=0).split(X))
    weights = len(y) / (2 * np.bincount(y)[y])
    analysis = KernelRelevantDimension(
        n_components=DIMS, sigma=6, cv=folds, class_weight="balanced"
    )
    expected = naive_curves(X, y, 6, folds, lambda *a: logistic_losses(*a, weights), weights)
    assert_curves(analysis.fit(X, y), expected)
    assert analysis.baseline_error_ == pytest.approx(0.5)


def test_a_class_that_a_fold_lacks_is_never_predicted():
    X, y = load_iris(return_X_y=True)
    folds = [*KFold(4).split(X), *KFold(3).split(X)]
    analysis = KernelRelevantDimension(n_components=DIMS, sigma=2, cv=folds).fit(X, y)
    assert_curves(analysis, naive_curves(X, y, 2, folds, logistic_losses))


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_regression_matches_least_squares(n_outputs):
    X, y = load_diabetes(return_X_y=True)
    y = y if n_outputs == 1 else np.c_[y, 500 * X[:, 0] ** 2]
    folds = list(KFold(3, shuffle=True, random_state=0).split(X))
    analysis = KernelRelevantDimension(n_components=DIMS, sigma=0.2, cv=folds).fit(X, y)
    assert analysis.task_ == "regression"
    assert_curves(analysis, naive_curves(X, y, 0.2, folds, squared_losses))
    assert analysis.baseline_error_ == pytest.approx(y.var(axis=0).sum())


def test_equations_1_and_3_as_the_paper_writes_them():
    X, y = load_diabetes(return_X_y=True)
    U = eigenvectors(X, 0.2, center=False)
    expected = [np.mean((U[:, :d] @ (U[:, :d].T @ y) - y) ** 2) for d in DIMS]
    analysis = KernelRelevantDimension(n_components=DIMS, sigma=0.2, center=False).fit(X, y)
    assert_allclose(analysis.train_errors_[0], expected)


def test_equations_2_and_4_as_the_paper_writes_them():
    X, y = make_blobs(300, centers=3, cluster_std=6, random_state=0)
    U = np.sqrt(300) * eigenvectors(X, 8, center=False)[:, :5]
    fitted = minimize(
        lambda b: -log_softmax(U @ b.reshape(5, 3), axis=1)[range(300), y].sum(), np.zeros(15)
    )
    expected = np.mean((U @ fitted.x.reshape(5, 3)).argmax(axis=1) != y)
    analysis = KernelRelevantDimension(n_components=[5], sigma=8, center=False, C=1e9).fit(X, y)
    assert analysis.train_errors_[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize("narrow", [0.01, 0.05], ids=["distances lost", "distances kept"])
def test_a_width_gives_the_same_curve_after_a_narrower_one(narrow):
    X, y = load_diabetes(return_X_y=True)
    alone, after = (
        KernelRelevantDimension(n_components=[5], sigma=sigma, cache=False).fit(X, y)
        for sigma in (0.3, [narrow, 0.3])
    )
    assert after.sigmas_[0, 0] == 0.3
    assert_allclose(after.cv_errors_, alone.cv_errors_)


def test_each_d_keeps_the_width_with_the_lowest_cross_validated_error():
    X, y = load_diabetes(return_X_y=True)
    folds = list(KFold(2, shuffle=True, random_state=0).split(X))
    widths = np.quantile(pdist(X), [0.1, 0.5, 0.9])
    train, cv = np.stack([naive_curves(X, y, s, folds, squared_losses) for s in widths], axis=1)
    best, analysis = cv.argmin(axis=0), KernelRelevantDimension(n_components=DIMS, cv=folds)
    assert len(set(best)) > 1
    assert_curves(analysis.fit(X, y), (train[best, range(4)], cv.min(axis=0)))
    assert_allclose(analysis.sigmas_[0], widths[best])


@pytest.mark.parametrize("group_size", [1, 13])
def test_standard_errors_come_from_independent_rows_or_groups(group_size):
    X, y = load_diabetes(return_X_y=True)
    groups = np.arange(len(y)) // group_size
    folds = list(GroupKFold(2).split(X, y, groups))
    Z, losses = eigenvectors(X, 0.2)[:, :5], np.empty(len(y))
    for train, test in folds:
        losses[test] = squared_losses(Z, y, train, test)
    means = losses.reshape(-1, group_size).mean(axis=1)
    analysis = KernelRelevantDimension(n_components=[5], sigma=0.2, cv=folds * 2).fit(X, y, groups)
    assert analysis.cv_errors_se_[0, 0] == pytest.approx(means.std(ddof=1) / np.sqrt(len(means)))


@pytest.mark.parametrize(
    ("solver", "megabytes", "rtol"),
    [("exact", 1024, 1e-8), ("exact", 1, 1e-8), ("nystrom", 1024, 1e-5)],
)
@pytest.mark.parametrize("center", [True, False])
def test_alignment_and_effective_rank_match_their_formulas(digits, center, solver, megabytes, rtol):
    X, y = digits[0][:520], digits[1][:520]
    K, Y = kernel(X, 3), np.eye(10)[y]
    L, values = KernelCenterer().fit_transform(Y @ Y.T), np.linalg.eigvalsh(K)
    analysis = KernelRelevantDimension(
        n_components=[2], sigma=[2, 3, 4], solver=solver, center=center
    )
    with config_context(working_memory=megabytes):
        analysis.fit(X, y)
    alignment = (K * L).sum() / np.linalg.norm(K) / np.linalg.norm(L)
    assert_allclose(analysis.alignments_, alignment, rtol=rtol)
    assert_allclose(analysis.effective_ranks_, values.sum() ** 2 / (values**2).sum(), rtol=rtol)


@pytest.mark.parametrize(
    ("n_components", "n", "n_classes", "expected"),
    [
        ("auto", 400, 2, [1, 2, 3, 5, 7, 10, 15, 20, 30, 50]),
        ("auto", 24, 2, [1, 2, 3, 5, 6]),
        ("auto", 400, 40, [1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 80]),
        (12, 40, 2, [1, 2, 3, 5, 7, 10, 12]),
        ([100, 4], 40, 2, [4, 100]),
    ],
)
def test_the_grid_of_d(n_components, n, n_classes, expected):
    X, y = make_blobs(n, n_features=10, centers=n_classes, random_state=0)
    analysis = KernelRelevantDimension(n_components=n_components, sigma=20, cv=2).fit(X, y)
    assert_array_equal(analysis.dims_, expected)
    assert np.isfinite(analysis.cv_errors_).all()
