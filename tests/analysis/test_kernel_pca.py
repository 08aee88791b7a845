"""LayerKernelPCA against scikit-learn's KernelPCA, and where the numerics are hard."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn import config_context
from sklearn.decomposition import PCA, KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_deepkernel import LayerKernelPCA

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def reference(X, k, sigma):
    return KernelPCA(k, kernel="rbf", gamma=1 / (2 * sigma**2), eigen_solver="dense").fit(X)


def assert_same_up_to_signs(ours, theirs, tolerance):
    signs = np.sign((ours * theirs).sum(axis=0))
    assert_allclose(ours * signs, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 5e-3)])
@pytest.mark.parametrize("n", [120, 1300], ids=["dense", "krylov"])
def test_equals_kernel_pca_on_training_and_new_rows(digits, n, dtype, tolerance):
    X, new = digits[0][:n], digits[0][-200:]
    theirs, ours = reference(X, 12, 2.5), LayerKernelPCA(n_components=12, sigma=2.5)
    components = ours.fit_transform(X.astype(dtype))
    assert components.dtype == ours.transform(new).dtype == dtype
    assert_allclose(ours.eigenvalues_, theirs.eigenvalues_, rtol=tolerance / 100)
    assert_same_up_to_signs(components, theirs.transform(X), tolerance)
    assert_same_up_to_signs(ours.transform(new), theirs.transform(new), tolerance)


def test_a_layer_is_kernel_pca_of_its_activations(digits, digits_net):
    X = digits[0][900:1200]
    with torch.no_grad():
        hidden = digits_net.module_[:4](torch.tensor(X, dtype=torch.float32)).double().numpy()
    ours = LayerKernelPCA(digits_net, layer="3", n_components=5).fit(X)
    assert_same_up_to_signs(
        ours.transform(X), reference(hidden, 5, ours.sigma_).transform(hidden), 1e-3
    )


def test_a_kernel_too_large_to_store_gives_the_same_components(digits):
    X = digits[0][:700]
    with config_context(working_memory=1):
        kpca = LayerKernelPCA(sigma=3.0, cache=False)
        components, again = kpca.fit_transform(X), kpca.transform(X)
    assert_same_up_to_signs(components, reference(X, 10, 3.0).transform(X), 1e-6)
    assert_allclose(again, components, atol=1e-10)


@pytest.mark.parametrize("n", [100, 600])
def test_uncentred_whitened_components_are_the_papers_eigenvectors(digits, n):
    X = digits[0][:n]
    values, vectors = np.linalg.eigh(rbf_kernel(X, gamma=1 / 8))
    kpca = LayerKernelPCA(n_components=6, sigma=2, center=False, whiten=True)
    assert_same_up_to_signs(kpca.fit_transform(X), np.sqrt(n) * vectors[:, :-7:-1], 1e-6)
    assert_allclose(kpca.eigenvalues_, values[:-7:-1])


def test_the_largest_entry_of_each_component_is_positive(digits):
    components = LayerKernelPCA().fit_transform(digits[0][:500])
    assert_array_equal(components.max(axis=0), np.abs(components).max(axis=0))


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("n", [100, 1000])
def test_automatic_width_is_a_quantile_of_the_nonzero_distances(digits, n, quantile):
    for X in (digits[0][:n], digits[0][np.arange(n) % 30]):
        distances = pdist(X)
        expected = np.quantile(distances[distances > 0], quantile)
        assert LayerKernelPCA(quantile=quantile).fit(X).sigma_ == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dtype", "shift", "scale"),
    [
        (np.float64, 1e6, 1),
        (np.float32, 100, 1),
        *[(dtype, 0, scale) for dtype in (np.float32, np.float64) for scale in (1e12, 1e-12, 1e30)],
    ],
)
def test_shift_and_scale_change_nothing(digits, dtype, shift, scale):
    X = digits[0][:500].astype(dtype)
    moved = LayerKernelPCA().fit_transform(X * dtype(scale) + dtype(shift))
    assert_allclose(moved, LayerKernelPCA().fit_transform(X), atol=1e-3)


def test_a_huge_constant_column_and_an_outlier_do_not_blur_the_rest(digits):
    X = np.c_[digits[0][:300], np.full(300, 1e9)]
    X[0, 0] = 1e9
    kpca = LayerKernelPCA(n_components=5).fit(X.astype(np.float32))
    K = np.exp(-np.square(X[:, None] - X).sum(axis=2) / (2 * kpca.sigma_**2))
    assert kpca.sigma_ == pytest.approx(np.median(pdist(X)), rel=1e-4)
    assert_allclose(
        kpca.eigenvalues_, KernelPCA(5, kernel="precomputed").fit(K).eigenvalues_, rtol=1e-4
    )


@pytest.mark.parametrize("spread", [1e-4, 1e-9])
def test_tight_clusters_are_resolved_by_a_narrow_kernel(spread):
    """A confident softmax layer looks like this, and |x|² - 2x·y + |y|² cancels on it."""
    rng = np.random.default_rng(0)
    X = np.eye(3)[np.arange(450) % 3] + spread * rng.normal(size=(450, 3))
    X = X.astype(np.float32 if spread > 1e-6 else np.float64)
    kpca = LayerKernelPCA(quantile=0.1).fit(X)
    K = np.exp(-np.square(X[:, None] - X.astype(float)).sum(axis=2) / (2 * kpca.sigma_**2))
    assert kpca.sigma_ < 3 * spread
    assert_allclose(
        kpca.eigenvalues_, KernelPCA(10, kernel="precomputed").fit(K).eigenvalues_, rtol=1e-4
    )


def test_a_very_wide_kernel_is_linear_pca_even_in_float32(digits):
    X = digits[0][:500]
    ours = LayerKernelPCA(n_components=5, sigma=1e5).fit_transform(X.astype(np.float32))
    assert_same_up_to_signs(ours * 1e5, PCA(5).fit_transform(X), 5e-3)


@FLOATS
@pytest.mark.parametrize("solver", ["exact", "nystrom"])
@pytest.mark.parametrize("sigma", [1e-300, 1e-8, 1e8, 1e300])
@pytest.mark.parametrize("n", [40, 400])
def test_extreme_widths_give_the_columns_asked_for(digits, n, sigma, solver, dtype):
    X, kpca = digits[0][:n].astype(dtype), LayerKernelPCA(sigma=sigma, solver=solver)
    components = kpca.fit_transform(X)
    assert components.shape == (n, 10)
    assert np.isfinite(components).all()
    assert_allclose(kpca.transform(X), components, atol=1e-4)
    if sigma < 1:
        assert_allclose(kpca.eigenvalues_, 1, rtol=1e-4)


@FLOATS
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n", [6, 600])
def test_components_past_the_rank_are_zero(digits, n, whiten, dtype):
    X = digits[0][np.arange(n) % 5].astype(dtype)
    kpca = LayerKernelPCA(n_components=12, whiten=whiten)
    components = kpca.fit_transform(X)
    assert_array_equal(components.any(axis=0), np.arange(12) < 4)
    assert_array_equal(kpca.eigenvalues_ > 0, np.arange(12) < 4)
    assert_allclose(kpca.transform(X), components, atol=1e-4)


def test_every_copy_of_a_tied_eigenvalue_is_found():
    X = np.r_[np.repeat(np.arange(40.0), 3), np.arange(40, 700)][:, None]
    kpca = LayerKernelPCA(n_components=39, sigma=0.01).fit(X.astype(np.float32))
    assert_allclose(kpca.eigenvalues_, 3, rtol=1e-4)


def test_a_nearly_constant_column_of_exactly_low_rank_converges():
    rng = np.random.default_rng(32)
    X = rng.normal(size=(700, 1)) * (rng.random((700, 1)) < 0.02)
    kpca = LayerKernelPCA(n_components=40, quantile=0.1).fit(X)
    assert_allclose(kpca.eigenvalues_, reference(X, 40, kpca.sigma_).eigenvalues_, atol=1e-9)


def test_a_flat_spectrum_converges_through_restarts():
    X = np.random.default_rng(0).normal(size=(600, 400))
    kpca = LayerKernelPCA().fit(X)
    assert_allclose(kpca.eigenvalues_, reference(X, 10, kpca.sigma_).eigenvalues_, rtol=1e-9)


def test_reduced_precision_settings_do_not_reach_the_result(digits):
    X = digits[0][:600].astype(np.float32)
    expected = LayerKernelPCA(cache=False).fit_transform(X)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            components = LayerKernelPCA(cache=False).fit(X).transform(X)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_allclose(components, expected, atol=3e-4)


@pytest.mark.parametrize(
    "parameter",
    [
        {"n_components": 0},
        {"n_components": 2.5},
        {"sigma": -1},
        {"sigma": "median"},
        {"sigma": np.nan},
        {"quantile": 1.5},
        {"solver": "arpack"},
        {"center": "no"},
        {"whiten": None},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(digits, parameter):
    with pytest.raises(ValueError, match=next(iter(parameter))):
        LayerKernelPCA(**parameter).fit(digits[0])
