"""W8, and the paper's analysis and kernel PCA through every interface, on untuned inputs."""

import pickle
import subprocess
import sys
from functools import partial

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
        patience=1,
    )


def their_analyses(layers, y, folds, dims=baselines.DIMS):
    """Return a job for each solver, that reads `layers()` and gives the held-out errors."""
    return [
        lambda solver=solver: baselines.analysis(layers(), y, folds, solver, dims)[1]
        for solver in baselines.solvers(len(y))
    ]


def analysis(name, X, y, network=None, pool=lambda layer: layer, **options):
    regression = y.dtype.kind == "f"
    folds = two_folds(np.zeros(len(y)) if regression else y)
    ours = KernelRelevantDimension(network, n_components=baselines.DIMS, cv=folds, **options)

    def layers():
        return [X] if network is None else baselines.stages(network, X, pool)

    return race(
        f"Analysis: {name}",
        lambda: ours.fit(X, y).cv_errors_,
        *their_analyses(layers, y, folds),
        compare=values_within if regression else errors_within,
        target=speedup_for(len(y)),
        patience=1,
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
        for line in kernel_pca(f"{n:,} digits", X[:n], 50), analysis(f"{n:,} digits", X[:n], y[:n]):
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
        yield analysis(name, rows, labels)
    yield analysis("regression", friedman[0].astype(np.float32), friedman[1])
    yield analysis("a perfect layer", np.eye(10, 128, dtype=np.float32)[y] + 0.02 * X, y)
    yield analysis("an ignorant layer", X, rng.permutation(y))


def many_rows(data, n_rows=100_000):
    X, y = embeddings(n_rows)
    yield kernel_pca(f"{n_rows:,} rows", X)
    yield analysis(f"{n_rows:,} rows", X, y)


def converged_errors(data, n_rows=6000, n_classes=1000):
    """With this many classes, the baseline's default tolerance stops short of the optimum."""

    def compute():
        X, y = embeddings(n_rows, n_classes=n_classes)
        errors = baselines.analysis([X.astype(float)], y, two_folds(y), "arpack", [20], tol=1e-7)
        return errors[1].tolist()

    return data.saved(f"embeddings{n_rows}x{n_classes}.errors", compute)


def many_classes(data, n_rows=6000, n_classes=1000):
    yield analysis(f"{n_classes // 10} classes", *embeddings(n_rows * 5 // 6, 128, n_classes // 10))

    X, y = embeddings(n_rows, n_classes=n_classes)
    folds = two_folds(y)
    ours = KernelRelevantDimension(n_components=[20], cv=folds, task="classification")
    converged = converged_errors(data, n_rows, n_classes)
    yield race(
        f"Analysis: {n_classes:,} classes",
        lambda: ours.fit(X, y).cv_errors_,
        *their_analyses(lambda: [X], y, folds, [20]),
        compare=lambda errors, _: errors_within(errors, converged),
        target=5,
    )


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
    yield analysis("a CNN", images, labels, small_cnn(), layers=layers)
    blocks = [nn.TransformerEncoderLayer(28, 4, 128, batch_first=True) for _ in range(2)]
    options = {"layers": layers, "pooling": "mean", "pool": lambda layer: layer.mean(dim=1)}
    yield analysis("a transformer", images[:, 0], labels, nn.Sequential(*blocks), **options)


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
    on_errors = partial(race, compare=errors_within, target=speedup_for(n_rows), patience=1)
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
