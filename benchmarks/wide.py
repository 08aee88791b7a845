"""W8, and the paper's analysis and kernel PCA through every interface, on untuned inputs."""

import pickle
import subprocess
import sys
from functools import partial

import joblib
import numpy as np
import scipy.sparse
import torch
from sklearn.datasets import load_digits, make_friedman1, make_moons
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, normalize
from skorch import NeuralNetClassifier
from skorch.callbacks import EpochScoring
from torch import nn

from benchmarks import baselines
from benchmarks.analysis import two_folds
from benchmarks.data import embeddings
from benchmarks.harness import Line, errors_within, measure, race, untimed, values_within
from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA, LayerMonitor


def speedup_for(n_rows):
    """Small jobs are mostly overhead, and must only be no slower."""
    return 2 if n_rows >= 1000 else 1


def their_kernel_pca(X, k, solver):
    return baselines.kernel_pca(k, *baselines.widths(X, [0.5]), solver)


def norms_within(*components):
    results, agree = values_within(*(np.linalg.norm(Z, axis=0) for Z in components))
    return f"norms {results}", agree


def kernel_pca(name, X, k=10, target=None):
    def theirs(solver):
        return their_kernel_pca(X, k, solver).fit_transform(X)

    return race(
        f"Kernel PCA: {name}",
        partial(LayerKernelPCA(n_components=k).fit_transform, X),
        *(partial(theirs, solver) for solver in baselines.solvers(X.shape[0])),
        compare=norms_within,
        target=target or speedup_for(X.shape[0]),
    )


def their_analyses(layers, y, folds, dims=baselines.DIMS):
    """Return a job for each solver, that reads `layers()` and gives the held-out errors."""
    return [
        lambda solver=solver: baselines.analysis(layers(), y, folds, solver, dims)[1]
        for solver in baselines.solvers(len(y))
    ]


def same_errors(data, layers, y, folds, dims):
    """Return a comparison that blames no one for the baseline's loose default tolerance."""

    def compare(ours, theirs):
        results, agree = errors_within(ours, theirs)
        if agree:
            return results, agree
        problem = [X.astype(float) for X in layers()], y, folds, baselines.solvers(len(y))[0], dims
        converged = data.saved(
            f"converged.{joblib.hash(problem)}",
            lambda: baselines.analysis(*problem, tol=1e-7)[1].tolist(),
        )
        results, agree = errors_within(ours, converged)
        return f"{results} of the baseline run to convergence", agree

    return compare


def analysis(data, name, X, y, network=None, *, pool=lambda layer: layer, target=None, **options):
    regression = y.dtype.kind == "f"
    folds = two_folds(np.zeros(len(y)) if regression else y)
    dims = options.setdefault("n_components", baselines.DIMS)
    ours = KernelRelevantDimension(network, cv=folds, **options)

    def layers():
        return [X] if network is None else baselines.stages(network, X, pool)

    return race(
        f"Analysis: {name}",
        lambda: ours.fit(X, y).cv_errors_,
        *their_analyses(layers, y, folds, dims),
        compare=values_within if regression else same_errors(data, layers, y, folds, dims),
        target=target or speedup_for(len(y)),
    )


def small_cnn():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(1, 16), (16, 32)]]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def sparse_text(n_rows=1000, n_words=100_000, n_topics=10):
    """Return unit-length word counts. Words follow Zipf's law, in an order for each topic."""
    rng, length = np.random.default_rng(0), 60
    topics = rng.integers(n_topics, size=n_rows)
    ranks = (n_words ** rng.random((n_rows, length))).astype(int)
    words = (ranks + (rng.random(ranks.shape) < 0.3) * 1000 * topics[:, None]) % n_words
    entries = np.ones(words.size), (np.repeat(np.arange(n_rows), length), words.ravel())
    return normalize(scipy.sparse.csr_matrix(entries, shape=(n_rows, n_words))), topics


def w8(data):
    X, y = load_digits(return_X_y=True)
    for n in (200, 1797):
        name = f"{n:,} digits"
        for line in kernel_pca(name, X[:n], 50), analysis(data, name, X[:n], y[:n]):
            yield line._replace(workload=f"W8 {line.workload}")


def inputs(data):
    rng, (X, y) = np.random.default_rng(0), embeddings(3000)
    friedman = make_friedman1(3000, noise=1, random_state=0)
    cases = {
        "200 rows": embeddings(200),
        "2 columns, 2 classes": make_moons(3000, noise=0.3, random_state=0),
        "20,000 columns": embeddings(2000, 20_000),
        "float64": (X.astype(float), y),
    }
    for name, (rows, labels) in cases.items():
        yield kernel_pca(name, rows)
        yield analysis(data, name, rows, labels)
    yield analysis(data, "regression", friedman[0].astype(np.float32), friedman[1])
    yield analysis(data, "a perfect layer", np.eye(10, 128, dtype=np.float32)[y] + 0.02 * X, y)
    yield analysis(data, "an ignorant layer", X, rng.permutation(y))


def many_rows(data, n_rows=100_000):
    X, y = embeddings(n_rows)
    yield kernel_pca(f"{n_rows:,} rows", X)
    yield analysis(data, f"{n_rows:,} rows", X, y)


def many_classes(data, n_rows=6000, n_classes=1000):
    fewer = n_classes // 10
    yield analysis(data, f"{fewer} classes", *embeddings(n_rows * 5 // 6, n_classes=fewer))
    X, y = embeddings(n_rows, n_classes=n_classes)
    name = f"{n_classes:,} classes"
    yield analysis(data, name, X, y, n_components=[20], task="classification", target=5)


def sparse(data):
    X, _ = sparse_text()
    name, target = "sparse text, 1,000 × 100,000", "level, within 10%"
    yield kernel_pca(name, X, target=1 / 1.1)._replace(target=target)
    models = LayerKernelPCA(), their_kernel_pca(X, 10, "arpack")
    ours, theirs = (len(pickle.dumps(model.fit(X))) / 2**20 for model in models)
    results = f"{ours:.2f} MiB ({theirs:.2f} MiB)"
    yield untimed(f"Kernel PCA's pickle: {name}", results, target, ours <= 1.1 * theirs)


def networks(data, n_rows=2000):
    images, labels = data.mnist[0][:n_rows, None], data.mnist[1][:n_rows]
    layers = ["input", 0, 1]
    yield analysis(data, "a CNN", images, labels, small_cnn(), layers=layers)
    blocks = [nn.TransformerEncoderLayer(28, 4, 128, batch_first=True) for _ in range(2)]
    options = {"layers": layers, "pooling": "mean", "pool": lambda layer: layer.mean(dim=1)}
    yield analysis(data, "a transformer", images[:, 0], labels, nn.Sequential(*blocks), **options)


def monitor(X, y):
    def trained(callback):
        torch.manual_seed(0)
        mlp = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10), nn.Softmax(dim=1))
        net = NeuralNetClassifier(mlp, lr=0.1, max_epochs=3, verbose=0, callbacks=[callback])
        return net.fit(X, y).history[:, "kernel_error"]

    def theirs(solver):
        def lowest_error(net, rows, labels):
            hidden = baselines.forward(net.module_[:2], np.asarray(rows))
            return baselines.analysis([hidden], labels, folds, solver)[1].min()

        return EpochScoring(lowest_error, name="kernel_error", use_caching=False)

    torch.optim.SGD(nn.Linear(1, 1).parameters())  # The first optimiser costs a second of imports.
    n_valid = len(y) // 5
    folds = two_folds(np.zeros(n_valid))
    ours = KernelRelevantDimension(n_components=baselines.DIMS, cv=folds)
    callbacks = LayerMonitor(["1"], analysis=ours), *map(theirs, baselines.solvers(n_valid))
    jobs = (partial(trained, callback) for callback in callbacks)
    name = "Three epochs with `LayerMonitor`"
    return race(name, *jobs, compare=errors_within, target=speedup_for(len(y)))


def interfaces(data, n_rows=3000):
    X, y = embeddings(2 * n_rows)
    X, new, y, new_y = X[:n_rows], X[n_rows:], y[:n_rows], y[n_rows:]
    on_errors = partial(race, compare=errors_within, target=speedup_for(n_rows))
    ours, theirs = LayerKernelPCA().fit(X), their_kernel_pca(X, 10, "arpack").fit(X)
    for name, rows in [(f"{n_rows:,} rows", new), ("one row", new[:1])]:
        jobs = (partial(model.transform, rows) for model in (ours, theirs))
        target = speedup_for(len(rows))
        yield race(f"`transform`: {name}", *jobs, compare=values_within, target=target)

    fitted = KernelRelevantDimension(n_components=[10], quantiles=[0.5]).fit(X, y)
    model = make_pipeline(theirs, StandardScaler(), LogisticRegression(C=100)).fit(X, y)
    yield on_errors(
        "`score`", lambda: 1 + fitted.score(new, new_y), lambda: model.score(new, new_y)
    )

    steps = ours, *(their_kernel_pca(X, 10, solver) for solver in baselines.solvers(n_rows))
    jobs = (partial(cross_val_score, make_pipeline(s, RidgeClassifier()), X, y) for s in steps)
    yield on_errors("`cross_val_score` of a Pipeline", *jobs)

    folds, identity = two_folds(y), FunctionTransformer().fit(X)
    scorer = KernelRelevantDimension(n_components=baselines.DIMS, cv=folds)
    rivals = (lambda job=job: job().min() for job in their_analyses(lambda: [X], y, folds))
    yield on_errors("The scorer", lambda: -scorer(identity, X, y), *rivals)
    yield monitor(X, y)


def importing(data):
    def job(names):
        return partial(subprocess.run, [sys.executable, "-c", f"import {names}"], check=True)

    peers = "skorch, sklearn.decomposition, sklearn.linear_model, sklearn.pipeline"
    run, baseline = (measure(job(names), patience=4) for names in ("sklearn_deepkernel", peers))
    yield Line("`import`", run, baseline, "against skorch and scikit-learn")
