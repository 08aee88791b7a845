"""Deep features and supervised initialisation, beside scikit-learn and swimnetworks."""

import warnings
from functools import partial

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Line, measure, race, ratio, untimed
from benchmarks.real.tables import boosting
from benchmarks.real.tasks import TABLES
from sklearn_deepkernel import DeepRBFFeatures, SupervisedKernelInit

PENALTIES = (0.01, 1.0)


def _flat(images):
    X, y, X_test, y_test = images
    return X.reshape(len(X), -1), y, X_test.reshape(len(X_test), -1), y_test


def _median_gamma(X):
    return 0.5 / np.median(pdist(X[:400])) ** 2


def _ridge_accuracies(mapped, y, mapped_test, y_test):
    """Return RidgeClassifier's accuracy at each penalty."""
    models = (RidgeClassifier(penalty).fit(mapped, y) for penalty in PENALTIES)
    return [100 * model.score(mapped_test, y_test) for model in models]


def s2(data):
    """The six tables, with RidgeCV on the features. Each figure is a mean over three seeds."""

    def score(name, *steps, **options):
        X, y, X_test, y_test = data.table(name)
        is_real = y.dtype.kind == "f"
        ridge = (RidgeCV if is_real else RidgeClassifierCV)(np.logspace(-4, 1, 6))
        task = "regression" if is_real else "classification"
        maps = (DeepRBFFeatures(task=task, random_state=seed, **options) for seed in range(3))
        models = (make_pipeline(*steps, features, ridge).fit(X, y) for features in maps)
        return 100 * np.mean([model.score(X_test, y_test) for model in models])

    results, scores = "raw {:.2f}, standardised {:.2f}, fitted {:.2f} (boosting {:.2f})".format, []
    for name in (name for name in TABLES if data.only in name):
        sampled = score(name), score(name, StandardScaler())
        scores.append([*sampled, score(name, method="fitted"), boosting(data, name)])
        yield untimed(f"S2 {name[4:]}", results(*scores[-1]))
    if scores:
        raw, scaled, fitted, boosted = np.mean(scores, axis=0)
        yield untimed(
            "S2 raw columns", f"{raw:.2f} ({scaled:.2f})", "within 0.5", raw >= scaled - 0.5
        )
        yield untimed("S2 fitted", f"{fitted:.2f} ({boosted:.2f})", "boosting", fitted >= boosted)


def w6(data):
    """1,000 features of MNIST: the time of fit_transform. `w6_accuracy` judges the defaults."""
    X, y, X_test, y_test = _flat(data.mnist)
    gamma = _median_gamma(X)

    def job(features):
        return lambda: (features, features.fit_transform(X, y))

    def kernel_errors(*results):
        truth = rbf_kernel(X_test[:1000], gamma=gamma)
        mapped = (features.transform(X_test[:1000]) for features, _ in results)
        ours, theirs = (np.sqrt(np.mean((rows @ rows.T - truth) ** 2)) for rows in mapped)
        return f"kernel error {ours:.4f} ({theirs:.4f})", ours < theirs

    def accuracy(features, mapped):
        return (
            RidgeClassifier(PENALTIES[0]).fit(mapped, y).score(features.transform(X_test), y_test)
        )

    def accuracies(*results):
        ours, theirs = (accuracy(*result) for result in results)
        return f"{ours:.2%} ({theirs:.2%})", ours >= theirs

    shallow = DeepRBFFeatures(depth=1, sigma=(2 * gamma) ** -0.5)
    sampler = RBFSampler(gamma=gamma, n_components=1000, random_state=0)
    name = "W6 `depth=1` against `RBFSampler`"
    yield race(name, job(shallow), job(sampler), compare=kernel_errors, target=1.5)
    nystroem = job(Nystroem(gamma=gamma, n_components=1000, random_state=0))
    name = "W6 defaults against `Nystroem`"
    yield race(name, job(DeepRBFFeatures()), nystroem, compare=accuracies, target=3)
    fitted = measure(job(DeepRBFFeatures(method="fitted")), repeats=1)
    score = accuracy(*fitted.result)
    yield Line('W6 `method="fitted"`', fitted, None, f"{score:.2%}", "97.3%", score >= 0.973)


def w6_accuracy(data):
    """The defaults beside Nystroem at two fixed ridge penalties, over five seeds."""
    for name in "mnist", "cifar":
        X, y, X_test, y_test = _flat(getattr(data, name))

        def score(features, X=X, y=y, X_test=X_test, y_test=y_test):
            return _ridge_accuracies(
                features.fit_transform(X), y, features.transform(X_test), y_test
            )

        nystroem = partial(Nystroem, gamma=_median_gamma(X), n_components=1000)
        ours = [score(DeepRBFFeatures(random_state=seed)) for seed in range(5)]
        theirs = [
            data.saved(f"{name}-nystroem-{seed}", partial(score, nystroem(random_state=seed)))
            for seed in range(5)
        ]
        for penalty, a, b in zip(PENALTIES, np.mean(ours, 0), np.mean(theirs, 0), strict=True):
            yield untimed(
                f"W6 {name}, penalty {penalty:g}", f"{a:.2f}% ({b:.2f}%)", "level", a >= b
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
    """Small problems, where overheads count. Accuracy is that on 397 other digits."""
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    X, y = X[order] / 16, y[order]
    for n_rows in (200, 1400):
        yield from _small(X[:n_rows], y[:n_rows], X[1400:], y[1400:])


def _small(X, y, X_test, y_test):
    def compare(*scores):
        """Allow for two standard errors of an accuracy on so few rows."""
        ours, theirs = scores
        allowance = 2 * np.sqrt(theirs * (1 - theirs) / len(y_test))
        return f"{ours:.1%} ({theirs:.1%})", ours >= theirs - allowance

    def of_models(*models):
        return compare(*(model.score(X_test, y_test) for model in models))

    def of_features(*results):
        ridge = RidgeClassifier(PENALTIES[0])
        return compare(
            *(ridge.fit(rows, y).score(f.transform(X_test), y_test) for f, rows in results)
        )

    def mapping(features):
        return lambda: (features, features.fit_transform(X))

    width, target = min(len(X), 1000), 2 if len(X) >= 1000 else 1  # Nystroem has no more columns.
    yield race(
        f"W8 `DeepRBFFeatures` against `Nystroem`, {len(X):,} rows, {width:,} columns",
        mapping(DeepRBFFeatures(n_components=width)),
        mapping(Nystroem(gamma=_median_gamma(X), n_components=width, random_state=0)),
        compare=of_features,
        target=target,
    )
    with warnings.catch_warnings(action="ignore"):  # The MLP may stop unconverged.
        line = race(
            f"W8 `SupervisedKernelInit` against `MLPClassifier`, {len(X):,} rows, 800 units",
            lambda: SupervisedKernelInit().fit(X, y),
            lambda: MLPClassifier((800,), random_state=0).fit(X, y),
            compare=of_models,
            target=target,
        )
    yield line


def _accuracies(ours, baseline):
    return f"{ours.result:.2f}% ({baseline.result:.2f}%)"
