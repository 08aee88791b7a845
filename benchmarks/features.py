"""Deep features and supervised initialisation, beside scikit-learn and swimnetworks."""

import warnings

import numpy as np
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from benchmarks.harness import Line, measure, ratio
from sklearn_deepkernel import DeepRBFFeatures, SupervisedKernelInit


def _flat(images):
    X, y, X_test, y_test = images
    return X.reshape(len(X), -1), y, X_test.reshape(len(X_test), -1), y_test


def _median_gamma(X):
    sigma = DeepRBFFeatures(depth=1, n_components=2, random_state=0).fit(X).sigma_
    return 0.5 / sigma**2


def w6(data):
    """1,000 features of MNIST. The time is that of fit_transform, without the classifier.

    Each map's ridge penalty is chosen on the last 10,000 training rows.
    """
    X, y, X_test, y_test = _flat(data.mnist)
    gamma = _median_gamma(X)

    def run(features):
        timed = measure(lambda: features.fit_transform(X, y), repeats=5)
        split = PredefinedSplit(np.where(np.arange(len(y)) < len(y) - 10_000, -1, 0))
        classifier = GridSearchCV(RidgeClassifier(), {"alpha": [0.01, 0.1, 1]}, cv=split)
        classifier.fit(timed.result, y)
        return timed._replace(result=100 * classifier.score(features.transform(X_test), y_test))

    def kernel_error(features):
        rows = features.transform(X_test[:1000])
        return np.sqrt(np.mean((rows @ rows.T - rbf_kernel(X_test[:1000], gamma=gamma)) ** 2))

    pair = (
        DeepRBFFeatures(depth=1, random_state=0),
        RBFSampler(gamma=gamma, n_components=1000, random_state=0),
    )
    ours, baseline = map(run, pair)
    errors = [kernel_error(features) for features in pair]
    yield Line(
        "W6 `depth=1` against `RBFSampler`",
        ours,
        baseline,
        f"kernel error {errors[0]:.4f} ({errors[1]:.4f}), {_accuracies(ours, baseline)}",
        "1.5×, lower error",
        ratio(ours, baseline) >= 1.5 and errors[0] < errors[1],
    )
    baseline = run(Nystroem(gamma=gamma, n_components=1000, random_state=0))
    ours = run(DeepRBFFeatures(random_state=0))
    met = ratio(ours, baseline) >= 2 and ours.result >= 96.3
    yield Line(
        "W6 defaults against `Nystroem`",
        ours,
        baseline,
        _accuracies(ours, baseline),
        "2×, 96.3%",
        met,
    )
    ours = run(DeepRBFFeatures(method="fitted", random_state=0))
    yield Line(
        'W6 `method="fitted"`',
        ours,
        baseline,
        _accuracies(ours, baseline),
        "97.3%",
        ours.result >= 97.3,
    )


def w7(data):
    """800 ReLU units on MNIST: the time of fit, and the test accuracy before any training."""
    from swimnetworks import Dense, Linear  # Only this workload needs it.

    X, y, X_test, y_test = _flat(data.mnist)

    def run(**options):
        timed = measure(lambda: SupervisedKernelInit(random_state=0, **options).fit(X, y))
        return timed._replace(result=100 * timed.result.score(X_test, y_test))

    ours = run(method="sampled", readout="centroid")
    yield Line("W7 the paper's method", ours, None, f"{ours.result:.2f}%", "75%", ours.result >= 75)

    # Its "tanh" sampler puts each threshold between two rows, which suits ReLU units here too.
    hidden = Dense(layer_width=800, activation="relu", parameter_sampler="tanh", is_classifier=True)
    swim = make_pipeline(hidden, Linear(is_classifier=True))
    baseline = measure(lambda: swim.fit(X, y))
    baseline = baseline._replace(result=100 * np.mean(swim.predict(X_test)[:, 0] == y_test))
    ours = run()
    met = ratio(ours, baseline) >= 1 and ours.result >= 97.5
    yield Line(
        "W7 defaults against swimnetworks",
        ours,
        baseline,
        _accuracies(ours, baseline),
        "1×, 97.5%",
        met,
    )


def w8(data):
    """Small problems, where overheads count."""
    digits, labels = load_digits(return_X_y=True)
    for n in (200, 1797):
        yield from _small(digits[:n] / 16, labels[:n])


def _small(X, y):
    width = min(len(X), 1000)  # Nystroem has no more columns than rows.
    nystroem = Nystroem(gamma=_median_gamma(X), n_components=width, random_state=0)
    jobs = {
        "`DeepRBFFeatures` against `Nystroem`": (
            lambda: DeepRBFFeatures(n_components=width, random_state=0).fit_transform(X),
            lambda: nystroem.fit_transform(X),
            f"{width:,} columns each",
        ),
        "`SupervisedKernelInit` against `MLPClassifier`": (
            lambda: SupervisedKernelInit(random_state=0).fit(X, y),
            lambda: MLPClassifier((800,), random_state=0).fit(X, y),
            "800 units each",
        ),
    }
    if width < 1000:
        jobs["`DeepRBFFeatures`, 1,000 columns, against `Nystroem`"] = (
            lambda: DeepRBFFeatures(random_state=0).fit_transform(X),
            lambda: nystroem.fit_transform(X),
            f"`Nystroem` gives only {width:,}",
        )
    for name, (our_job, their_job, note) in jobs.items():
        with warnings.catch_warnings(action="ignore"):  # The MLP may stop unconverged.
            ours, baseline = (measure(job, repeats=20, patience=2) for job in (our_job, their_job))
        yield Line(
            f"W8 {name}, {len(X):,} rows",
            ours,
            baseline,
            note,
            "never slower",
            ratio(ours, baseline) >= 1,
        )


def _accuracies(ours, baseline):
    return f"{ours.result:.2f}% ({baseline.result:.2f}%)"
