"""The whole kernel through each interface, beside the tuned model that it replaces."""

from functools import partial

import numpy as np
import torch
from sklearn.datasets import make_friedman1, make_moons
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from skorch import NeuralNetClassifier
from torch import nn

import sklearn_deepkernel as dk
from benchmarks import baselines
from benchmarks.data import overlapping
from benchmarks.harness import Line, measure, race, values_within
from benchmarks.real import probe
from benchmarks.real.suite import with_wrong_labels
from benchmarks.wide import small_cnn, sparse_text, speedup_for

N_JUDGED = 2000
LARGE_CLUSTERS = {"linear": 1, "mixed": 5}


def split(X, y, n_judged=N_JUDGED):
    return X[:-n_judged], y[:-n_judged], X[-n_judged:], y[-n_judged:]


def no_worse(ours, theirs):
    """Compare accuracies or R², to half a point."""
    ours, theirs = 100 * np.mean(ours), 100 * np.mean(theirs)
    return f"{ours:.1f} ({theirs:.1f})", ours >= theirs - 0.5


def tuned_probe(X, y, groups=None):
    return probe.best_probe({"input": X}, y, probe.five_folds(y, groups), probe.QUICKEST)[1]


def tuned_svc(X, y):
    return GridSearchCV(SVC(), {"C": [1, 10, 100]}).fit(X, y)


def tuned_kernel_ridge(X, y):
    grid = {"alpha": [0.01, 0.1, 1], "gamma": np.array([0.3, 1]) / X.shape[1]}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid)
    return make_pipeline(StandardScaler(), search).fit(X, y)


def fit_and_score(name, estimator, theirs, X, y, new, new_y, target=None, **fit_params):
    return race(
        name,
        lambda: estimator.fit(X, y, **fit_params).score(new, new_y),
        lambda: theirs(X, y, **fit_params).score(new, new_y),
        compare=no_worse,
        target=target or speedup_for(len(y)),
    )


def classifier(name, theirs, X, y, **options):
    model = dk.LayerKernelClassifier()
    return fit_and_score(f"Classifier: {name}", model, theirs, *split(X, y), **options)


def inputs(data, n_rows=3000):
    """Kernel machines for tables and embeddings, against scikit-learn's tuned kernel machines."""
    n = n_rows + N_JUDGED
    X, y = overlapping(n, clusters=3)
    yield classifier("200 rows", tuned_svc, X[-200 - N_JUDGED :], y[-200 - N_JUDGED :])
    yield classifier(f"{n_rows:,} rows", tuned_svc, X, y)
    yield classifier("float64", tuned_svc, X.astype(float), y)
    yield classifier("2 columns, 2 classes", tuned_svc, *make_moons(n, noise=0.3, random_state=0))
    yield classifier("sparse text", tuned_svc, *sparse_text(n_rows // 3 + N_JUDGED))
    for rows in (200, n_rows):
        friedman = split(*make_friedman1(rows + N_JUDGED, noise=1, random_state=0))
        name = f"Regressor: {rows:,} rows"
        yield fit_and_score(name, dk.LayerKernelRegressor(), tuned_kernel_ridge, *friedman)


def against_the_probe(data, n_rows=3000, n_classes=1000):
    n = n_rows + N_JUDGED
    X, y = overlapping(n, 768, clusters=3)
    yield classifier("768 columns, against the probe", tuned_probe, X, y)
    groups = np.arange(n_rows) // 10
    yield classifier("groups of 10 rows, against the probe", tuned_probe, X, y, groups=groups)
    X, y = overlapping(n + n_rows, n_classes=n_classes)
    yield classifier(f"{n_classes:,} classes, against the probe", tuned_probe, X, y, target=5)


def networks(data, n_rows=2000):
    """From a network and rows to its best layer's answers, against a probe on every layer."""
    unseen = (rows[10_000:] for rows in data.mnist_rows(10_000 + n_rows + N_JUDGED))
    X, y, new, new_y = split(*unseen)
    mlp = data.mlp

    def theirs(networks):
        layers, new_layers = (
            {
                (i, depth): layer
                for i, network in enumerate(networks)
                for depth, layer in enumerate(baselines.stages(network, rows))
            }
            for rows in (X, new)
        )
        best, model = probe.best_probe(layers, y, probe.five_folds(y), probe.QUICKEST)
        return model.score(new_layers[best], new_y)

    def line(name, estimator, networks):
        return race(
            f"{name}, against the probe",
            lambda: np.mean(estimator.fit(X, y).predict(new) == new_y),
            partial(theirs, networks),
            compare=no_worse,
            target=speedup_for(n_rows),
        )

    yield line("Default analysis: the MLP", dk.KernelRelevantDimension(mlp), [mlp])
    yield line("Classifier: the MLP", dk.LayerKernelClassifier(mlp), [mlp])
    torch.manual_seed(0)
    small = {
        f"width {w}": nn.Sequential(nn.Sequential(nn.Linear(784, w), nn.ReLU())) for w in (32, 256)
    }
    yield line("`NetworkComparison`: two networks", dk.NetworkComparison(small), small.values())

    yield race(
        "`read_layers` against a plain loop",
        lambda: dk.read_layers(mlp, X)["f2"],
        lambda: baselines.stages(mlp, X)[2],
        compare=values_within,
    )
    transformer = dk.LayerActivations(mlp, layer="f2").fit(X)
    for name, rows in [(f"{len(new):,} rows", new), ("one row", new[:1])]:
        jobs = partial(transformer.transform, rows), partial(baselines.forward, mlp[:2], rows)
        yield race(f"`LayerActivations`: {name}", *jobs, compare=values_within)


def interfaces(data, n_rows=3000):
    from cleanlab.rank import get_label_quality_scores

    X, y, new, new_y = split(*overlapping(n_rows + N_JUDGED, clusters=3))
    ours, theirs = dk.LayerKernelClassifier().fit(X, y), tuned_svc(X, y).best_estimator_
    accuracies = ours.score(new, new_y), theirs.score(new, new_y)
    for name, rows in [(f"{len(new):,} rows", new), ("one row", new[:1])]:
        for method, rival in [("predict", "predict"), ("predict_proba", "decision_function")]:
            yield race(
                f"`{method}` against `SVC`: {name}",
                partial(getattr(ours, method), rows),
                partial(getattr(theirs, rival), rows),
                compare=lambda *_: no_worse(*accuracies),
                target=speedup_for(len(rows)),
            )

    few = X[: n_rows // 2], y[: n_rows // 2]
    models = dk.LayerKernelClassifier(), GridSearchCV(SVC(), {"C": [1, 10, 100]})
    jobs = (partial(cross_val_score, model, *few) for model in models)
    name = "`cross_val_score` of the classifier"
    yield race(name, *jobs, compare=no_worse, target=speedup_for(n_rows // 2))

    noisy, wrong = with_wrong_labels(y, seed=0)

    def our_doubts():
        return -np.argsort(dk.LayerKernelClassifier().fit(X, noisy).suspects()["row"])

    def their_doubts():
        tuned = probe.tune(X, noisy, probe.five_folds(noisy), probe.QUICKEST)
        return -get_label_quality_scores(noisy, tuned.cv_proba)

    def precisions(*doubts):
        return no_worse(*(average_precision_score(wrong, doubt) for doubt in doubts))

    name = "`suspects` against cleanlab on the probe"
    yield race(name, our_doubts, their_doubts, compare=precisions, target=speedup_for(n_rows))


def large_rows(clusters, n_rows):
    return split(*overlapping(n_rows + 10_000, 768, clusters=clusters), n_judged=10_000)


def large_probe(data, clusters, n_rows=100_000):
    def compute():
        X, y, new, new_y = large_rows(clusters, n_rows)
        return tuned_probe(X, y).score(new, new_y)

    return data.saved(f"overlapping{n_rows}x{clusters}.probe", compute)


def large(data, classes, n_rows=100_000):
    theirs = large_probe(data, LARGE_CLUSTERS[classes], n_rows)
    X, y, new, new_y = large_rows(LARGE_CLUSTERS[classes], n_rows)
    run = measure(lambda: dk.LayerKernelClassifier().fit(X, y), repeats=1)
    ours = run.result.score(new, new_y)
    yield Line(
        f"Classifier: {n_rows:,} × 768, {classes} classes",
        run,
        None,
        f"{ours:.2%} (the probe {theirs:.2%})",
        "a minute, 4 GiB, no less accurate",
        run.seconds < 60 and run.peak_mib < 4096 and ours >= theirs,
    )


def landmarks(data):
    """What Nyström's method would cost in accuracy, on rows that are still solved exactly."""
    X, y, new, new_y = data.cifar
    pixels = X.reshape(len(X), -1), y, new.reshape(len(new), -1), new_y

    def approximate(X, y):
        return dk.LayerKernelClassifier(solver="nystrom").fit(X, y)

    name = f'Classifier: {len(y):,} CIFAR images, against `solver="nystrom"`'
    line = fit_and_score(name, dk.LayerKernelClassifier(), approximate, *pixels)
    yield line._replace(target="", met=True)


def monitor(data, n_rows=10_000, epochs=2):
    """The default monitor, on every stage of a small CNN and a validation split of a fifth."""
    X, y = data.mnist[0][:n_rows, None], data.mnist[1][:n_rows]

    def trained(*callbacks):
        net = NeuralNetClassifier(
            small_cnn().append(nn.Sequential(nn.Flatten(), nn.Linear(512, 10))),
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            lr=0.001,
            batch_size=64,
            max_epochs=epochs,
            callbacks=list(callbacks),
            verbose=0,
        )
        return net.fit(X, y).history[:, "train_loss"]

    line = race(
        f"{epochs} epochs of a small CNN, with `LayerMonitor` and without",
        lambda: trained(dk.LayerMonitor()),
        trained,
        compare=values_within,
        target=0.5,
    )
    cost = line.ours.seconds / line.baseline.seconds - 1
    results = f"an analysis costs {cost:.2f} epochs; losses {line.results}"
    yield line._replace(results=results, target="under one epoch")
