"""W4 and W5, the analysis of all of MNIST, and how each estimator grows with the rows."""

from functools import partial

import numpy as np

import sklearn_deepkernel as dk
from benchmarks import baselines
from benchmarks.analysis import curves_of
from benchmarks.data import embeddings
from benchmarks.harness import Line, errors_within, measure, race


def _our_eigenvalues(X, sigma, **parameters):
    kpca = dk.LayerKernelPCA(n_components=50, sigma=sigma, **parameters)
    kpca.fit_transform(X)
    return kpca.eigenvalues_


def _their_eigenvalues(X, sigma):
    pipeline = baselines.nystroem_pca(50, sigma)
    pipeline.fit_transform(X)
    return pipeline[-1].singular_values_ ** 2


def _exact_eigenvalues(X):
    (sigma,) = baselines.widths(X, [0.5])
    return _our_eigenvalues(X, sigma, solver="exact")


def w4(data, n_rows=60_000):
    X, _ = data.mnist_rows(n_rows)
    (sigma,) = baselines.widths(X, [0.5])
    exact = data.saved(f"mnist{n_rows}.eigenvalues", lambda: _exact_eigenvalues(X).tolist())

    def compare(*eigenvalues):
        ours, theirs = (np.abs(values / exact - 1).max() for values in eigenvalues)
        return f"eigenvalues off by {ours:.2%} ({theirs:.2%})", ours <= theirs

    jobs = partial(_our_eigenvalues, X, sigma), partial(_their_eigenvalues, X, sigma)
    yield race(f"W4 {n_rows:,} rows", *jobs, compare=compare, target=10, patience=3)


def w4_exact(data, n_rows=60_000):
    run = measure(partial(_exact_eigenvalues, data.mnist_rows(n_rows)[0]))
    data.saved(f"mnist{n_rows}.eigenvalues", run.result.tolist)
    yield Line("W4 exact solver", run, None, "the reference", "4 GiB", run.peak_mib < 4096)


def w4_analysis(data, n_rows=60_000):
    X, y = data.mnist_rows(n_rows)
    analysis = partial(dk.KernelRelevantDimension, data.mlp, n_components=baselines.DIMS)
    whole = measure(lambda: analysis().fit(X, y))
    results = f"residuals up to {whole.result.approximation_errors_.max():.1%}"
    met = whole.seconds < 120 and whole.peak_mib < 4096
    yield Line(f"W4 analysis of {n_rows:,} rows", whole, None, results, "2 minutes, 4 GiB", met)

    X, y = X[: n_rows // 6], y[: n_rows // 6]
    approximate, exact = (
        measure(lambda solver=solver: curves_of(analysis(solver=solver).fit(X, y)), repeats=1)
        for solver in ("nystrom", "exact")
    )
    results, agree = errors_within(approximate.result, exact.result)
    name = f"W4 Nyström against exact, {len(y):,} rows"
    yield Line(name, approximate, exact, results, "0.5 points", agree)


def w5(data, n_rows=1_000_000):
    X, _ = embeddings(n_rows)
    (sigma,), quarter = baselines.widths(X, [0.5]), X[: n_rows // 4]
    # The quickest of two runs on each side, since their ratio is judged.
    part = measure(partial(_our_eigenvalues, quarter, sigma), repeats=2, patience=60)
    baseline = measure(partial(_their_eigenvalues, quarter, sigma))
    gap = np.abs(part.result / baseline.result - 1).max()
    yield Line(f"W5 {len(quarter):,} × 128", part, baseline, f"eigenvalues within {gap:.1%}")
    whole = measure(partial(_our_eigenvalues, X, sigma), repeats=2, patience=60)
    growth = whole.seconds / part.seconds
    met = growth <= 4.4 and whole.peak_mib < 2048
    results = f"{growth:.1f}× the time for 4× the rows"
    yield Line(f"W5 {n_rows:,} × 128", whole, None, results, "linear, 2 GiB", met)


def growth(data, sizes=(1000, 10_000, 100_000)):
    for estimator in (
        dk.LayerKernelPCA,
        dk.KernelRelevantDimension,
        dk.LayerKernelClassifier,
        dk.DeepRBFFeatures,
        dk.SupervisedKernelInit,
    ):
        for n in sizes:
            model = estimator()
            fit = getattr(model, "fit_transform", model.fit)
            run = measure(partial(fit, *embeddings(n)), patience=2)
            name = f"{estimator.__name__}, {n:,} × 128"
            yield Line(name, run, None, getattr(model, "solver_", ""))
