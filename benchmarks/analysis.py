"""W1, W2 and W3: the paper's analysis, one kernel PCA, and a grid search."""

from functools import partial

import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import baselines
from benchmarks.harness import Line, measure, ratio
from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA


def two_folds(y):
    return list(StratifiedKFold(2, shuffle=True, random_state=0).split(y, y))


def curves_of(analysis):
    return np.stack([analysis.train_errors_, analysis.cv_errors_])


def w1(data):
    X, y = data.mnist_rows(10_000)
    mlp, folds = data.mlp, two_folds(y)
    ours = measure(lambda: curves_of(KernelRelevantDimension(mlp, cv=folds).fit(X, y)), patience=30)
    baseline = measure(lambda: baselines.analysis(baselines.stages(mlp, X), y, folds))
    gap = 100 * np.abs(ours.result - baseline.result).max()
    met = ratio(ours, baseline) >= 10 and gap <= 0.5
    results = f"curves within {gap:.2f} points"
    yield Line("W1 the paper's analysis", ours, baseline, results, "10×, 0.5 points", met)


def w2(data):
    hidden = baselines.forward(data.mlp[:1], data.mnist_rows(10_000)[0])
    (sigma,) = baselines.widths(hidden, [0.5])

    def eigenvalues(model):
        model.fit_transform(hidden)
        return model.eigenvalues_

    ours = measure(lambda: eigenvalues(LayerKernelPCA(n_components=50, sigma=sigma)))
    randomized, arpack = (
        measure(lambda s=solver: eigenvalues(baselines.kernel_pca(50, sigma, s)))
        for solver in ("randomized", "arpack")
    )
    baseline = min(randomized, arpack, key=lambda run: run.seconds)
    gap = np.abs(ours.result / arpack.result - 1).max()
    met = ratio(ours, baseline) >= 3 and gap <= 1e-4 and ours.peak_mib < baseline.peak_mib
    results = f"eigenvalues within {gap:.0e}"
    yield Line("W2 one kernel PCA", ours, baseline, results, "3×, 1e-4, less memory", met)


def w3(data):
    X, y = data.mnist_rows(6000)
    mlp = data.mlp
    sigmas = baselines.widths(baselines.forward(mlp[:2], X), [0.1, 0.5, 0.9]).astype(float)
    forwards = {
        "f1": partial(baselines.forward, mlp[:1]),
        "f2": partial(baselines.forward, mlp[:2]),
    }
    ours = Pipeline([("kpca", LayerKernelPCA(mlp, layer="f2")), ("ridge", RidgeClassifier())])
    theirs = Pipeline(
        [
            ("forward", FunctionTransformer(forwards["f2"])),
            ("kpca", baselines.kernel_pca(10, 1, "arpack")),
            ("ridge", RidgeClassifier()),
        ]
    )
    dims = {"kpca__n_components": [5, 10, 20, 40]}
    our_grid = dims | {"kpca__sigma": sigmas}
    their_grid = dims | {"kpca__gamma": 1 / (2 * sigmas**2)}
    sampled = partial(RandomizedSearchCV, n_iter=6, random_state=0)

    def compare(name, search, our_grid, their_grid, target=None):
        def scores(pipeline, grid):
            fitted = search(pipeline, grid, cv=3).fit(X, y)
            if fitted.n_jobs:  # Workers that lived on would start the next run with full caches.
                get_reusable_executor(reuse=True).shutdown(kill_workers=True)
            return fitted.cv_results_["mean_test_score"]

        run = measure(lambda: scores(ours, our_grid), patience=20)
        baseline = measure(lambda: scores(theirs, their_grid))
        gap = 100 * np.abs(run.result - baseline.result).max()
        met = not target or (ratio(run, baseline) >= target and gap <= 0.05)
        results = f"scores within {gap:.2f} points"
        return Line(name, run, baseline, results, f"{target}×" if target else "", met)

    # scikit-learn orders candidates by parameter name. Listing them keeps both sides in step.
    def in_our_order(grid):
        return [grid | {"kpca__n_components": [d]} for d in dims["kpca__n_components"]]

    listed = in_our_order(their_grid)
    yield compare("W3 grid search", GridSearchCV, our_grid, listed, target=10)
    yield compare("W3 randomised, 6 of the 12", sampled, our_grid, listed)
    yield compare(
        "W3 over two layers as well",
        GridSearchCV,
        our_grid | {"kpca__layer": list(forwards)},
        [grid | {"forward__func": [func]} for func in forwards.values() for grid in listed],
    )
    yield compare("W3 with n_jobs=2", partial(GridSearchCV, n_jobs=2), our_grid, listed)

    cached, uncached = (
        measure(lambda c=cache: LayerKernelPCA(mlp, layer="f2", cache=c).fit(X[:4000]), repeats=9)
        for cache in (True, False)
    )
    cost = cached.seconds / uncached.seconds - 1
    results = f"the cache costs {cost:.1%}"
    yield Line(
        "W3 one fit, against cache=False", cached, uncached, results, "under 5%", cost < 0.05
    )
