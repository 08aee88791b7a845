"""W8, and every interface on inputs that nothing was tuned on."""

import subprocess
import sys

import numpy as np
import torch
from sklearn.datasets import load_digits, make_friedman1, make_moons
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import EpochScoring
from torch import nn

from benchmarks import baselines
from benchmarks.analysis import two_folds
from benchmarks.harness import Line, measure, ratio
from benchmarks.scale import embeddings
from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA, LayerMonitor


def race(name, ours, *rivals, compare, repeats=20):
    """Time ours against the quickest rival. `compare` describes how the two results differ."""
    run = measure(ours, repeats, patience=2)
    baseline = min((measure(r, repeats, patience=2) for r in rivals), key=lambda r: r.seconds)
    results = compare(run.result, baseline.result)
    return Line(name, run, baseline, results, "never slower", ratio(run, baseline) >= 1)


def errors_within(ours, theirs):
    return f"errors within {100 * np.abs(np.subtract(ours, theirs)).max():.2f} points"


def values_within(ours, theirs):
    return f"within {np.abs(np.abs(ours) - np.abs(theirs)).max() / np.abs(theirs).max():.0e}"


def their_kernel_pca(X, k, solver):
    return baselines.kernel_pca(k, *baselines.widths(X, [0.5]), solver)


def kernel_pca(name, X, k=10):
    def theirs(solver):
        if solver == "nystroem":
            return baselines.nystroem_pca(k, *baselines.widths(X, [0.5])).fit_transform(X)
        return their_kernel_pca(X, k, solver).fit_transform(X)

    def norms_within(*components):
        return "norms " + values_within(*(np.linalg.norm(Z, axis=0) for Z in components))

    solvers = ["nystroem"] if len(X) > 20_000 else ["randomized", "arpack"]
    solvers += ["dense"] * (len(X) <= 500)
    rivals = [lambda solver=solver: theirs(solver) for solver in solvers]
    ours = LayerKernelPCA(n_components=k)
    return race(f"Kernel PCA: {name}", lambda: ours.fit_transform(X), *rivals, compare=norms_within)


def analysis(name, X, y, network=None, dims=baselines.DIMS, pool=lambda layer: layer, **options):
    regression = y.dtype.kind == "f"
    folds = two_folds(np.zeros(len(y)) if regression else y)
    ours = KernelRelevantDimension(network, n_components=dims, cv=folds, **options)

    def theirs():
        layers = [X] if network is None else baselines.stages(network, X, pool)
        solver = "nystroem" if len(X) > 20_000 else "randomized"
        return baselines.analysis(layers, y, folds, dims, solver)[1]

    compare = values_within if regression else errors_within
    return race(f"Analysis: {name}", lambda: ours.fit(X, y).cv_errors_, theirs, compare=compare)


def w8(data):
    X, y = load_digits(return_X_y=True)
    for n in (200, 1797):
        for line in kernel_pca(f"{n:,} digits", X[:n], 50), analysis(f"{n:,} digits", X[:n], y[:n]):
            yield line._replace(workload=f"W8 {line.workload}")


def inputs(data):
    rng, (X, y) = np.random.default_rng(0), embeddings(3000)
    moons, friedman = (
        make_moons(3000, noise=0.3, random_state=0),
        make_friedman1(3000, noise=1, random_state=0),
    )
    cases = {
        "200 rows": embeddings(200),
        "100,000 rows": embeddings(100_000),
        "2 columns, 2 classes": moons,
        "20,000 columns": embeddings(2000, 20_000),
        "float64": (X.astype(float), y),
    }
    for name, (rows, labels) in cases.items():
        yield kernel_pca(name, rows)
        yield analysis(name, rows, labels)
    yield analysis("100 classes", *embeddings(5000, n_classes=100))
    yield analysis(
        "1,000 classes", *embeddings(6000, n_classes=1000), dims=[20], task="classification"
    )
    yield analysis("regression", friedman[0].astype(np.float32), friedman[1])
    yield analysis("a perfect layer", np.eye(10, 128, dtype=np.float32)[y] + 0.02 * X, y)
    yield analysis("an ignorant layer", X, rng.permutation(y))

    torch.manual_seed(0)
    images, labels = data.mnist[0][:2000, None], data.mnist[1][:2000]
    blocks = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(1, 16), (16, 32)]]
    cnn = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
    yield analysis("a CNN", images, labels, cnn, layers=["input", 0, 1])
    blocks = [nn.TransformerEncoderLayer(28, 4, 128, batch_first=True) for _ in range(2)]
    options = {
        "layers": ["input", 0, 1],
        "pooling": "mean",
        "pool": lambda layer: layer.mean(dim=1),
    }
    yield analysis("a transformer", images[:, 0], labels, nn.Sequential(*blocks), **options)


def monitor(X, y):
    def trained(callback):
        torch.manual_seed(0)
        mlp = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10), nn.Softmax(dim=1))
        net = NeuralNetClassifier(mlp, lr=0.1, max_epochs=3, verbose=0, callbacks=[callback])
        return net.fit(X, y).history[:, "kernel_error"]

    def lowest_error(net, rows, labels):
        hidden = baselines.forward(net.module_[:2], np.asarray(rows))
        return baselines.analysis([hidden], labels, folds)[1].min()

    folds = two_folds(np.zeros(len(y) // 5))
    ours = LayerMonitor(["1"], analysis=KernelRelevantDimension(cv=folds))
    theirs = EpochScoring(lowest_error, name="kernel_error", use_caching=False)
    jobs = lambda: trained(ours), lambda: trained(theirs)
    return race("Three epochs with `LayerMonitor`", *jobs, compare=errors_within)


def interfaces(data):
    X, y = embeddings(6000)
    X, new, y, new_y = X[:3000], X[3000:], y[:3000], y[3000:]
    ours, theirs = LayerKernelPCA().fit(X), their_kernel_pca(X, 10, "arpack").fit(X)
    for name, rows in [("3,000 rows", new), ("one row", new[:1])]:
        jobs = [lambda model=model, rows=rows: model.transform(rows) for model in (ours, theirs)]
        yield race(f"`transform`: {name}", *jobs, compare=values_within)

    fitted = KernelRelevantDimension(n_components=[10], quantiles=[0.5]).fit(X, y)
    model = make_pipeline(theirs, StandardScaler(), LogisticRegression(C=100)).fit(X, y)
    jobs = lambda: 1 + fitted.score(new, new_y), lambda: model.score(new, new_y)
    yield race("`score`", *jobs, compare=errors_within)

    pipelines = (make_pipeline(kpca, RidgeClassifier()) for kpca in (ours, theirs))
    jobs = [lambda pipeline=pipeline: cross_val_score(pipeline, X, y) for pipeline in pipelines]
    yield race("`cross_val_score` of a Pipeline", *jobs, compare=errors_within)

    folds, identity = two_folds(y), FunctionTransformer().fit(X)
    scorer = KernelRelevantDimension(cv=folds)
    jobs = lambda: -scorer(identity, X, y), lambda: baselines.analysis([X], y, folds)[1].min()
    yield race("The scorer", *jobs, compare=errors_within)
    yield monitor(X, y)

    def importing(names):
        return lambda: subprocess.run([sys.executable, "-c", f"import {names}"], check=True)

    peers = "skorch, sklearn.decomposition, sklearn.linear_model, sklearn.pipeline"
    run, baseline = (
        measure(importing(names), patience=10) for names in ("sklearn_deepkernel", peers)
    )
    yield Line("`import`", run, baseline, "against skorch and scikit-learn")
