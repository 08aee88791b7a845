"""DeepRBFFeatures and deep_kernel, against each other and against independent references."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist
from sklearn import config_context
from sklearn.datasets import make_friedman1, make_regression
from sklearn.kernel_approximation import RBFSampler
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from sklearn_deepkernel import DeepRBFFeatures, deep_kernel

ACTIVATIONS = ["rbf", "relu", "erf"]
METHODS = ["sampled", "fitted"]


def features(**options):
    return DeepRBFFeatures(**{"n_components": 40, "random_state": 0} | options)


def relative_error(estimate, truth):
    return np.linalg.norm(estimate - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("depth", "tempering"), [(1, 0), (2, 0), (2, "auto"), (3, "auto")])
def test_gram_matrix_converges_to_the_deep_kernel(digits, activation, depth, tempering):
    X, landmarks = digits[0][:40], digits[0][40:60]
    options = {"depth": depth, "activation": activation, "tempering": tempering}
    limit = deep_kernel(X, landmarks=landmarks, **options)
    errors = []
    for width in (100, 10_000):
        mapped = features(n_components=width, landmarks=landmarks, **options).fit_transform(X)
        errors.append(relative_error(mapped @ mapped.T, limit))
    assert errors[1] < min(0.04, errors[0] / 3)


def test_published_landmarks_and_width_give_the_limit(digits):
    X = digits[0][:200]
    fitted = features(n_components=8000, n_landmarks=20).fit(X)
    limit = deep_kernel(X[:50], landmarks=fitted.landmarks_, sigma=fitted.sigma_)
    mapped = fitted.transform(X[:50])
    assert relative_error(mapped @ mapped.T, limit) < 0.04


def test_one_level_estimates_the_rbf_kernel_better_than_rbf_sampler(digits):
    X = digits[0][:150]
    ours = features(depth=1, n_components=1000).fit(X)
    assert ours.sigma_ == pytest.approx(np.median(pdist(X)))
    gamma = 0.5 / ours.sigma_**2
    truth = rbf_kernel(X, gamma=gamma)
    assert_allclose(deep_kernel(X, landmarks=X, depth=1), truth)
    mapped = ours.transform(X)
    theirs = RBFSampler(gamma=gamma, n_components=1000, random_state=0).fit_transform(X)
    assert relative_error(mapped @ mapped.T, truth) < relative_error(theirs @ theirs.T, truth) / 2


def test_an_odd_column_is_unbiased():
    X = np.array([[0.0], [1.0]])
    draws = [
        features(depth=1, n_components=1, sigma=1, random_state=seed).fit_transform(X)
        for seed in range(300)
    ]
    assert_allclose(np.mean([d @ d.T for d in draws], 0), rbf_kernel(X, gamma=0.5), atol=0.13)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_depth_eight_is_positive_semidefinite_and_classifies(digits, activation):
    X, y = digits[0][:800], digits[1][:800]
    K = deep_kernel(X, X[:500], landmarks=X[:100], depth=8, activation=activation)
    values = np.linalg.eigvalsh(K[:500])
    assert values[0] > -1e-7 * values[-1]
    assert SVC(kernel="precomputed", C=10).fit(K[:500], y[:500]).score(K[500:], y[500:800]) > 0.93


def test_kernel_ridge_can_call_the_kernel(digits):
    X, y = digits[0][:8], digits[1][:8]
    options = {"landmarks": digits[0][8:20]}
    called = KernelRidge(kernel=deep_kernel, kernel_params=options).fit(X, y)
    given = KernelRidge(kernel="precomputed").fit(deep_kernel(X, **options), y)
    assert_allclose(called.dual_coef_, given.dual_coef_)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fitted_features_beat_sampled_ones(digits, activation):
    X, y = digits
    scores = [
        make_pipeline(features(method=method, activation=activation), RidgeClassifier(0.01))
        .fit(X[:900], y[:900])
        .score(X[900:], y[900:])
        for method in METHODS
    ]
    assert scores[1] > max(scores[0], 0.92)


def test_fitted_features_find_signal_outside_the_principal_axes():
    X, y = make_regression(1500, 300, n_informative=300, noise=1, random_state=0)
    model = make_pipeline(features(method="fitted"), Ridge(0.01)).fit(X[:1200], y[:1200])
    assert model.score(X[1200:], y[1200:]) > 0.8


def test_fitted_features_ignore_the_units_of_a_table():
    X, y = make_friedman1(900, random_state=0)
    X = (X * np.logspace(-4, 4, 10)).astype(np.float32)
    model = make_pipeline(features(method="fitted", n_components=100), Ridge(0.01))
    assert model.fit(X[:600], 1e9 * y[:600]).score(X[600:], 1e9 * y[600:]) > 0.95


def test_wide_sparse_rows_are_fitted_without_being_made_dense():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    words = np.column_stack([rng.integers(20_000, size=(400, 5)), y])
    X = scipy.sparse.csr_array((np.ones(2400, "f4"), words.ravel(), np.arange(0, 2401, 6)))
    model = make_pipeline(features(method="fitted", depth=1), RidgeClassifier())
    assert model.fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95


class Rows(IterableDataset):
    def __init__(self, X):
        self.X = X

    def __iter__(self):
        return iter(torch.tensor(self.X))


def memory_mapped(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "convert",
    [
        lambda X, _: pd.DataFrame(X),
        lambda X, _: X.tolist(),
        lambda X, _: torch.tensor(X, requires_grad=True),
        lambda X, _: np.asfortranarray(X),
        lambda X, _: X[::-1].copy()[::-1],
        lambda X, _: scipy.sparse.coo_matrix(X),
        lambda X, _: X.reshape(-1, 8, 8),
        lambda X, _: DataLoader(TensorDataset(torch.tensor(X)), batch_size=7),
        lambda X, _: DataLoader(Rows(X), batch_size=7),
        memory_mapped,
    ],
)
def test_every_container_and_block_size_gives_the_same_features(digits, convert, tmp_path):
    X = digits[0][:120] + 1e-3 * np.sin(np.arange(120))[:, None]  # No ties between centres.
    expected = features().fit_transform(X)
    with config_context(working_memory=0.2):
        given = convert(X, tmp_path)
        assert_allclose(features().fit(given).transform(given), expected, atol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_a_networks_layer_is_read_and_survives_pickling(digits, digits_net, method):
    X, y = digits[0][:200].astype(np.float32), digits[1][:200]
    hidden = digits_net.module_[:2](torch.tensor(X)).detach().numpy()
    fitted = features(network=digits_net, layer="1", method=method).fit(X, y)
    expected = features(method=method).fit_transform(hidden, y)
    stored = pickle.dumps(fitted)
    assert b"sklearn_deepkernel._" not in stored
    assert_allclose(pickle.loads(stored).transform(X), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [("f8", 1, 1e6), ("f4", 1, 100), ("f4", 1e12, 0), ("f4", 1e-12, 0)],
)
def test_shift_and_scale_change_nothing(dtype, scale, shift):
    X = np.random.default_rng(0).normal(size=(150, 10))
    moved = (X * scale + shift).astype(dtype)
    assert_allclose(features().fit_transform(moved), features().fit_transform(X), atol=1e-3)
    kernels = [deep_kernel(rows, landmarks=rows[:30]) for rows in (moved, X)]
    assert_allclose(*kernels, atol=1e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("distinct", "sigma"), [(30, 1e-300), (30, 1e300), (5, "auto"), (1, "auto")]
)
def test_degenerate_problems_stay_finite(digits, activation, method, distinct, sigma):
    X, y = digits[0][np.arange(30) % distinct].astype(np.float32), np.arange(30) % 2
    options = {"activation": activation, "sigma": sigma, "depth": 3}
    mapped = features(method=method, n_components=9, **options).fit_transform(X, y)
    assert mapped.shape == (30, 9)
    assert np.isfinite(mapped).all()
    assert np.isfinite(deep_kernel(X, landmarks=X, **options)).all()


def test_bad_input_is_refused_with_its_cause(digits):
    X, y = digits[0][:20], digits[1][:20]
    for name, value in {"depth": 0, "tempering": 2, "activation": "sin", "sigma": -1}.items():
        with pytest.raises(ValueError, match=name):
            features(**{name: value}).fit(X)
        with pytest.raises(ValueError, match=name):
            deep_kernel(X, landmarks=X, **{name: value})
    for options in ({"n_landmarks": 1}, {"landmarks": X[:1]}):
        with pytest.raises(ValueError, match="at least 2"):
            features(**options).fit(X)
    with pytest.raises(ValueError, match="requires y"):
        features(method="fitted").fit(X)
    with pytest.raises(ValueError, match="1 sample"):
        features().fit(X[:1])
    with pytest.raises(ValueError, match="landmarks have 3"):
        deep_kernel(X, landmarks=X[:, :3])
    with pytest.raises(ValueError, match="shuffles"):
        features().fit_transform(DataLoader(TensorDataset(torch.tensor(X)), shuffle=True))
    for method in METHODS:
        with pytest.raises(MemoryError, match=r"GiB.*Lower"):
            features(method=method, n_components=10**11).fit(X, y)
    with pytest.raises(MemoryError, match="DeepRBFFeatures"):
        deep_kernel(np.zeros((10**6, 1)), landmarks=X[:, :1])


def reference_kernel(rows, landmarks, depth, sigma, tempering):
    """The documented recursion in SciPy, with the landmarks as the last rows."""
    M = len(landmarks)
    K = rbf_kernel(np.vstack([rows, landmarks]), gamma=0.5 / sigma**2)
    for _ in range(depth - 1):
        H = np.eye(M) - 1 / M
        centred = (K[:, -M:] - K[-M:, -M:].mean(0)) @ H
        # Adding the constant vector makes G invertible, and the centred rows do not see it.
        power = scipy.linalg.fractional_matrix_power(centred[-M:] + 1 / M, -tempering)
        C = centred @ power.real @ centred.T / M
        C *= (0.5 * 2 ** (1 / (depth - 1))) ** 2 / C.diagonal()[-M:].mean()
        K = np.exp(C - (C.diagonal()[:, None] + C.diagonal()) / 2)
    return K[:-M, :-M]


@pytest.mark.parametrize(("depth", "tempering"), [(2, 0), (2, 0.5), (2, 1), (4, 0.8)])
def test_tempering_follows_its_formula_in_the_kernel_and_the_features(digits, depth, tempering):
    X, landmarks = digits[0][:30], digits[0][30:50]
    options = {"depth": depth, "sigma": 3, "tempering": tempering}
    expected = reference_kernel(X, landmarks, **options)
    assert_allclose(deep_kernel(X, landmarks=landmarks, **options), expected, rtol=1e-6)
    mapped = features(n_components=20_000, landmarks=landmarks, **options).fit_transform(X)
    assert relative_error(mapped @ mapped.T, expected) < 0.01
