"""Each kernel, on dense and sparse rows and under each solver, against a dense reference."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist
from sklearn import config_context
from sklearn.decomposition import KernelPCA
from sklearn.preprocessing import StandardScaler

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA

KERNELS = {
    "rbf": lambda A, B, sigma: np.exp(-cdist(A, B, "sqeuclidean") / (2 * sigma**2)),
    "laplace": lambda A, B, sigma: np.exp(-cdist(A, B) / sigma),
    "linear": lambda A, B, sigma: A @ B.T,
}
EACH_KERNEL = pytest.mark.parametrize("kernel", KERNELS)


def assert_like_reference(kpca, X, new, tolerance, given=lambda rows: rows):
    kernel = KERNELS[kpca.kernel]
    found = kpca.fit(given(X)).transform(given(new))
    reference = KernelPCA(kpca.n_components, kernel="precomputed", eigen_solver="dense")
    expected = reference.fit(kernel(X, X, kpca.sigma_)).transform(kernel(new, X, kpca.sigma_))
    assert_allclose(kpca.eigenvalues_, reference.eigenvalues_, rtol=tolerance)
    gram = expected @ expected.T
    assert np.linalg.norm(found @ found.T - gram) < tolerance * np.linalg.norm(gram)


@pytest.fixture(scope="module")
def words():
    """Counts of 2,000 words in 700 texts on six topics, of which the last ten repeat the first."""
    rng = np.random.default_rng(0)
    topics = rng.choice(6, 700, p=np.arange(1, 7) / 21)
    counts = np.zeros((700, 2000))
    for row, topic in zip(counts, topics, strict=True):
        np.add.at(row, np.r_[rng.integers(0, 2000, 8), 5 * topic + rng.integers(0, 5, 12)], 1)
    counts[590:600] = counts[:10]
    return counts, topics


@EACH_KERNEL
@pytest.mark.parametrize(
    ("solver", "dtype", "megabytes", "tolerance"),
    [
        ("exact", "float64", 1024, 1e-7),
        ("exact", "float32", 1024, 1e-3),
        ("exact", "float64", 1, 1e-7),
        ("nystrom", "float32", 1024, 0.02),
    ],
)
def test_components_match_the_dense_reference(digits, kernel, solver, dtype, megabytes, tolerance):
    X = digits[0][: 1500 if solver == "nystrom" else 600] + 7
    kpca = LayerKernelPCA(n_components=4, kernel=kernel, solver=solver, dtype=dtype)
    with config_context(working_memory=megabytes):
        assert_like_reference(kpca, X, np.r_[X[:5], digits[0][1500:1550] + 7], tolerance)
    assert kpca.solver_ == solver


@EACH_KERNEL
@pytest.mark.parametrize("solver", ["exact", "nystrom"])
def test_an_uncentred_kernel_is_decomposed_as_it_is(digits, kernel, solver):
    X = digits[0][:300]
    kpca = LayerKernelPCA(n_components=4, kernel=kernel, center=False, solver=solver).fit(X)
    expected = np.linalg.eigvalsh(KERNELS[kernel](X, X, kpca.sigma_))[::-1]
    assert_allclose(kpca.eigenvalues_, expected[:4], rtol=1e-5)


@EACH_KERNEL
@pytest.mark.parametrize("solver", ["exact", "nystrom"])
def test_sparse_rows_match_the_reference_and_stay_sparse(words, kernel, solver):
    X, new = words[0][:600], words[0][600:]
    kpca = LayerKernelPCA(n_components=4, kernel=kernel, solver=solver)
    assert_like_reference(kpca, X, new, 1e-5, scipy.sparse.csr_matrix)
    assert kernel == "linear" or kpca.sigma_ == pytest.approx(np.median(pdist(X[:600])), rel=1e-3)
    stored = pickle.dumps(kpca)
    assert len(stored) < X.nbytes / 20
    assert_allclose(
        pickle.loads(stored).transform(new), kpca.transform(scipy.sparse.coo_array(new))
    )


def test_many_sparse_rows_get_sparse_landmarks(words):
    X = scipy.sparse.csr_array(np.tile(words[0], (2, 1)) * np.linspace(1, 1.1, 1400)[:, None])
    exact, nystrom = (LayerKernelPCA(n_components=3, solver=s).fit(X) for s in ("exact", "nystrom"))
    assert nystrom.solver_ == "nystrom"
    assert_allclose(nystrom.eigenvalues_, exact.eigenvalues_, rtol=0.01)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_standardize_equals_a_scaler_ahead(words, form):
    X = words[0][:300, :400] * np.logspace(-3, 3, 400)
    expected = LayerKernelPCA().fit(StandardScaler().fit_transform(X))
    kpca = LayerKernelPCA(standardize=True).fit(form(X))
    assert kpca.sigma_ == pytest.approx(expected.sigma_)
    assert_allclose(kpca.eigenvalues_, expected.eigenvalues_, rtol=1e-6)


@EACH_KERNEL
@pytest.mark.parametrize("solver", ["exact", "nystrom"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_analysis_projects_on_that_kernels_components(words, kernel, solver, form):
    X, y = words[0][:300], words[1][:300] + np.linspace(0, 1, 300)
    K = KERNELS[kernel](X, X, 9)
    K = K - K.mean(0) - K.mean(1)[:, None] + K.mean()
    U, centred = np.linalg.eigh(K)[1][:, -4:], y - y.mean()
    analysis = KernelRelevantDimension(n_components=[4], kernel=kernel, sigma=9, solver=solver)
    analysis.fit(form(X), y)
    assert_allclose(
        analysis.train_errors_, np.mean((centred - U @ (U.T @ centred)) ** 2), rtol=1e-5
    )
    alignment = centred @ K @ centred / np.linalg.norm(K) / (centred @ centred)
    assert_allclose(analysis.alignments_, alignment, rtol=1e-5)
    assert_allclose(analysis.effective_ranks_, np.trace(K) ** 2 / np.sum(K**2), rtol=1e-5)
