"""W1, W2 and W3: the paper's analysis, one kernel PCA, and a grid search."""

from functools import partial

import numpy as np
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import baselines
from benchmarks.harness import Line, errors_within, measure, race, ratio, values_within
from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA, clear_cache


def two_folds(y):
    return list(StratifiedKFold(2, shuffle=True, random_state=0).split(y, y))


def curves_of(analysis):
    return np.stack([analysis.train_errors_, analysis.cv_errors_])


def w1(data, n_rows=10_000):
    X, y = data.mnist_rows(n_rows)
    mlp, folds = data.mlp, two_folds(y)
    ours = KernelRelevantDimension(mlp, n_components=baselines.DIMS, cv=folds, device=data.device)

    def theirs(solver):
        return baselines.analysis(baselines.stages(mlp, X), y, folds, solver)

    yield race(
        "W1 the paper's analysis",
        lambda: curves_of(ours.fit(X, y)),
        *(partial(theirs, solver) for solver in baselines.solvers(n_rows)),
        compare=errors_within,
        target=20,
        patience=10,
    )


def w2(data, n_rows=10_000):
    hidden = baselines.forward(data.mlp[:1], data.mnist_rows(n_rows)[0])
    (sigma,) = baselines.widths(hidden, [0.5])

    def eigenvalues(model):
        model.fit_transform(hidden)
        return model.eigenvalues_

    def compare(ours, theirs):
        gap = np.abs(ours / theirs - 1).max()
        return f"eigenvalues within {gap:.0e}", gap <= 1e-4

    rivals = (baselines.kernel_pca(50, sigma, solver) for solver in baselines.solvers(n_rows))
    models = LayerKernelPCA(n_components=50, sigma=sigma), *rivals
    jobs = (partial(eigenvalues, model) for model in models)
    line = race("W2 one kernel PCA", *jobs, compare=compare, target=5, patience=4)
    met = line.met and line.ours.peak_mib < line.baseline.peak_mib
    yield line._replace(target=f"{line.target}, less memory", met=met)


class Searches:
    """One search over 3 widths and 4 dimensions, with our kernel PCA and with scikit-learn's."""

    DIMS = (5, 10, 20, 40)

    def __init__(self, data, n_rows):
        (self.X, self.y), self.mlp = data.mnist_rows(n_rows), data.mlp
        self.forwards = {f"f{i}": partial(baselines.forward, self.mlp[:i]) for i in (1, 2)}
        self.sigmas = baselines.widths(self.forwards["f2"](self.X), [0.1, 0.5, 0.9]).astype(float)

    def ours(self, search=GridSearchCV, layers=("f2",)):
        steps = [("kpca", LayerKernelPCA(self.mlp))]
        grid = {"kpca__layer": layers, "kpca__n_components": self.DIMS, "kpca__sigma": self.sigmas}
        return self._scores(search, steps, grid, self.X)

    def theirs(self, search=GridSearchCV, layers=("f2",)):
        steps = [("forward", FunctionTransformer()), ("kpca", baselines.kernel_pca(1, 1, "arpack"))]
        grid = [
            point | {"forward__func": [self.forwards[layer]]}
            for layer in layers
            for point in self._their_grid()
        ]
        return self._scores(search, steps, grid, self.X)

    def theirs_reading_once(self):
        steps = [("kpca", baselines.kernel_pca(1, 1, "arpack"))]
        return self._scores(GridSearchCV, steps, self._their_grid(), self.forwards["f2"](self.X))

    def _their_grid(self):
        # scikit-learn orders candidates by parameter name. Listing them keeps both sides in step.
        gammas = 1 / (2 * self.sigmas**2)
        return [{"kpca__n_components": [d], "kpca__gamma": gammas} for d in self.DIMS]

    def _scores(self, search, steps, grid, X):
        pipeline = Pipeline([*steps, ("ridge", RidgeClassifier())])
        return search(pipeline, grid, cv=3).fit(X, self.y).cv_results_["mean_test_score"]


same_scores = partial(errors_within, points=0.05)


def w3(data, n_rows=6000):
    searches = Searches(data, n_rows)
    line = race(
        "W3 grid search", searches.ours, searches.theirs, compare=same_scores, target=15, patience=6
    )
    yield line
    once = measure(searches.theirs_reading_once)
    results, _ = same_scores(line.ours.result, once.result)
    yield Line("W3 against a baseline that runs the network once", line.ours, once, results)


def w3_variants(data, n_rows=6000):
    searches = Searches(data, n_rows)
    for name, options in {
        "randomised, 6 of the 12": {
            "search": partial(RandomizedSearchCV, n_iter=6, random_state=0)
        },
        "over two layers as well": {"layers": ("f1", "f2")},
    }.items():
        jobs = partial(searches.ours, **options), partial(searches.theirs, **options)
        yield race(f"W3 {name}", *jobs, compare=same_scores)


def _stop_workers():
    """Workers that lived on would start the next run with full caches."""
    clear_cache()
    get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _start_new_workers():
    _stop_workers()
    Parallel(2, batch_size=1)(delayed(clear_cache)() for _ in range(8))


def w3_jobs(data, n_rows=6000):
    searches = Searches(data, n_rows)
    alone = measure(searches.ours)
    for name, prepare, target in [
        ("starting its workers", _stop_workers, "never slower"),
        ("its workers started", _start_new_workers, ""),
    ]:
        run = measure(partial(searches.ours, partial(GridSearchCV, n_jobs=2)), prepare=prepare)
        results, agree = same_scores(run.result, alone.result)
        met = not target or (agree and ratio(run, alone) >= 1)
        yield Line(f"W3 n_jobs=2, {name}, against one process", run, alone, results, target, met)
    _stop_workers()


def w3_cache(data, n_rows=4000):
    X, _ = data.mnist_rows(n_rows)
    models = (LayerKernelPCA(data.mlp, layer="f2", cache=cache) for cache in (True, False))
    jobs = (lambda model=model: model.fit(X).eigenvalues_ for model in models)
    name = "W3 one fit, against cache=False"
    line = race(name, *jobs, compare=values_within, target=1 / 1.05)
    yield line._replace(target="costs under 5%")
