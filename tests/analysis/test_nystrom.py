"""Nyström's method against the exact solver."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA
from sklearn_deepkernel._kpca import decomposition, nystrom
from sklearn_deepkernel._kpca.spectrum import Projection, Spectrum


@pytest.fixture(scope="module")
def data():
    X, y = make_classification(3000, 24, n_informative=12, n_classes=4, random_state=0)
    return X.astype(np.float32), y


@pytest.mark.parametrize("center", [True, False])
def test_the_published_error_is_the_true_residual(data, center):
    X, kpca = data[0], LayerKernelPCA(n_components=30, solver="nystrom", whiten=True, center=center)
    U = kpca.fit_transform(X).astype(float) / np.sqrt(len(X))
    K = rbf_kernel(X.astype(float), gamma=1 / (2 * kpca.sigma_**2))
    images = (KernelCenterer().fit_transform(K) if center else K) @ U
    residual = (np.linalg.norm(images - U * kpca.eigenvalues_, axis=0) / kpca.eigenvalues_).max()
    exact = LayerKernelPCA(n_components=30, center=center).fit(X)
    assert (kpca.solver_, exact.solver_, exact.approximation_error_) == ("nystrom", "exact", 0)
    assert 0.7 * residual < kpca.approximation_error_ < 0.05
    assert_allclose(kpca.eigenvalues_, exact.eigenvalues_, rtol=0.01)
    assert_allclose(U.T @ U, np.eye(30), atol=1e-3)
    assert_allclose(kpca.transform(X) / np.sqrt(len(X)), U, atol=1e-4)


def test_a_correction_that_changes_the_order_takes_the_vectors_along():
    vectors = torch.tensor([[0.5, 0.5], [0.5, -0.5], [-0.5, 0.5], [-0.5, -0.5]])
    true_values, estimates = torch.tensor([2.0, 2.5]), torch.tensor([2.0, 1.9])
    projection = Projection(None, torch.eye(2), torch.tensor([7.0, 8.0]))
    spectrum = Spectrum(estimates, vectors.clone(), projection, errors=torch.tensor([0.01, 0.02]))
    found = nystrom._corrected(spectrum, vectors * true_values, torch.arange(4), center=True)
    assert_allclose(found.values, [2.5, 2.0])
    assert_allclose(found.vectors, vectors.flip(1))
    assert_allclose(found.projection.coefficients, [[0, 1], [1, 0]])
    assert_allclose(found.projection.offset, [8, 7])
    assert_allclose(found.errors, [0.02, 0.01])


def test_curves_are_close_to_the_exact_ones_and_say_that_they_are_approximate(data):
    exact, approximate = (
        KernelRelevantDimension(n_components=[3, 10, 20], solver=solver).fit(*data)
        for solver in ("exact", "nystrom")
    )
    assert_allclose(approximate.cv_errors_, exact.cv_errors_, atol=0.005)
    assert "Nyström" in approximate.summary()
    assert approximate.score(*data) == pytest.approx(exact.score(*data), abs=0.005)


def test_streaming_gives_what_keeping_the_distances_does(data):
    kpca = LayerKernelPCA(solver="nystrom", cache=False)
    kept = kpca.fit_transform(data[0])
    with config_context(working_memory=8):
        assert_allclose(kpca.fit_transform(data[0]), kept, atol=2e-3)


def test_five_repeated_points_reproduce_their_kernel(digits):
    X = digits[0][np.arange(3000) % 5].astype(np.float32)
    kpca = LayerKernelPCA(solver="nystrom", center=False).fit(X)
    Z = kpca.transform(X[:5])
    assert kpca.solver_ == "nystrom"
    assert_allclose(Z @ Z.T, rbf_kernel(X[:5], gamma=1 / (2 * kpca.sigma_**2)), atol=1e-5)


def test_small_eigenvalues_of_low_dimensional_float32_rows_are_accurate():
    X = np.random.default_rng(0).uniform(size=(2000, 2)).astype(np.float32)
    kpca = LayerKernelPCA(n_components=22, solver="nystrom").fit(X)
    exact = LayerKernelPCA(n_components=22, dtype="float64").fit(X)
    assert kpca.solver_ == "nystrom"
    assert exact.eigenvalues_[-1] < 1e-4 * exact.eigenvalues_[0]
    assert_allclose(kpca.eigenvalues_, exact.eigenvalues_, rtol=1e-3)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(decomposition, "_EXACT_ROWS", 100)
    monkeypatch.setattr(decomposition.nystrom, "landmark_counts", lambda n, k: [64, 256])


@pytest.mark.usefixtures("low_limits")
def test_auto_approximates_unless_a_narrow_kernel_defeats_the_landmarks(data, monkeypatch):
    X = data[0][:1500]
    assert LayerKernelPCA(n_components=3).fit(X).solver_ == "nystrom"
    narrow = LayerKernelPCA(n_components=3, sigma=1.5).fit(X)
    assert narrow.solver_ == "exact"
    monkeypatch.setattr(decomposition, "_FALLBACK_ROWS", 1000)
    with pytest.raises(ValueError, match=r"too narrow.*Raise sigma"):
        narrow.fit(X)


@pytest.mark.usefixtures("low_limits")
def test_a_small_cluster_that_landmarks_miss_is_not_overlooked():
    X = np.r_[np.arange(1500.0), [2000.0] * 3][:, None]
    kpca = LayerKernelPCA(n_components=1, sigma=0.01).fit(X)
    assert kpca.eigenvalues_[0] == pytest.approx(3, rel=0.01)
