"""W4 and W5, the analysis of all of MNIST, and how each estimator grows with the rows."""

import numpy as np

from benchmarks import baselines
from benchmarks.analysis import curves_of
from benchmarks.harness import Line, measure, ratio
from sklearn_deepkernel import (
    DeepRBFFeatures,
    KernelRelevantDimension,
    LayerKernelPCA,
    SupervisedKernelInit,
)


def embeddings(n, width=128, n_classes=10):
    """Return class clusters whose variance decays across directions, as embeddings' does."""
    rng = np.random.default_rng(0)
    y, X = rng.integers(n_classes, size=n), rng.standard_normal((n, width), dtype=np.float32)
    X += rng.standard_normal((n_classes, width), dtype=np.float32)[y]
    X /= np.sqrt(np.arange(1, width + 1, dtype=np.float32))
    return X, y


def _our_eigenvalues(X, sigma, **parameters):
    kpca = LayerKernelPCA(n_components=50, sigma=sigma, **parameters)
    kpca.fit_transform(X)
    return kpca.eigenvalues_


def _their_eigenvalues(X, sigma):
    pipeline = baselines.nystroem_pca(50, sigma)
    pipeline.fit_transform(X)
    return pipeline[-1].singular_values_ ** 2


def w4(data):
    X, y = data.mnist_rows(60_000)
    (sigma,), mlp = baselines.widths(X, [0.5]), data.mlp
    exact = measure(lambda: _our_eigenvalues(X, sigma, solver="exact"))
    ours = measure(lambda: _our_eigenvalues(X, sigma))
    baseline = measure(lambda: _their_eigenvalues(X, sigma))
    error, theirs = (np.abs(run.result / exact.result - 1).max() for run in (ours, baseline))
    met = ratio(ours, baseline) >= 3 and error <= theirs
    results = f"eigenvalues off by {error:.2%} ({theirs:.2%})"
    yield Line("W4 60,000 rows", ours, baseline, results, "3×, no greater error", met)
    yield Line("W4 exact solver", exact, None, "the reference", "4 GiB", exact.peak_mib < 4096)

    whole = measure(lambda: KernelRelevantDimension(mlp).fit(X, y))
    results = f"residuals up to {whole.result.approximation_errors_.max():.1%}"
    met = whole.seconds < 120 and whole.peak_mib < 4096
    yield Line("W4 analysis of 60,000 rows", whole, None, results, "2 minutes, 4 GiB", met)

    approximate, exact = (
        measure(
            lambda s=solver: KernelRelevantDimension(mlp, solver=s).fit(X[:10_000], y[:10_000]), 1
        )
        for solver in ("nystrom", "exact")
    )
    gap = 100 * np.abs(curves_of(approximate.result) - curves_of(exact.result)).max()
    name, results = "W4 Nyström against exact, 10,000 rows", f"curves within {gap:.2f} points"
    yield Line(name, approximate, exact, results, "0.5 points", gap <= 0.5)


def w5(data):
    X, _ = embeddings(1_000_000)
    (sigma,) = baselines.widths(X, [0.5])
    part = measure(lambda: _our_eigenvalues(X[:250_000], sigma))
    baseline = measure(lambda: _their_eigenvalues(X[:250_000], sigma))
    gap = np.abs(part.result / baseline.result - 1).max()
    yield Line("W5 250,000 × 128", part, baseline, f"eigenvalues within {gap:.1%}")
    whole = measure(lambda: _our_eigenvalues(X, sigma), patience=30)  # As many runs as the part.
    growth = whole.seconds / part.seconds
    met = growth <= 4.4 and whole.peak_mib < 2048
    results = f"{growth:.1f}× the time for 4× the rows"
    yield Line("W5 1,000,000 × 128", whole, None, results, "linear, 2 GiB", met)


def growth(data):
    for estimator in (
        LayerKernelPCA,
        KernelRelevantDimension,
        DeepRBFFeatures,
        SupervisedKernelInit,
    ):
        for n in (1000, 10_000, 100_000):
            X, y = embeddings(n)
            model = estimator()
            run = measure(lambda model=model, X=X, y=y: model.fit_transform(X, y).shape)
            name = f"{estimator.__name__}, {n:,} × 128"
            yield Line(name, run, None, getattr(model, "solver_", ""))
