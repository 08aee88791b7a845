"""What depth is worth: DeepRBFFeatures and SupervisedKernelInit on four problems.

    python -m examples.depth_table --data mnist.npz --cifar cifar10_bw.npz

Cells are test accuracy in percent, or 100 R² for the regression.
"""

import argparse

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.datasets import make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline

from examples.image_data import load
from sklearn_deepkernel import DeepRBFFeatures, SupervisedKernelInit


def digit_pairs(images, labels):
    """Put two digits side by side, at half their resolution, which makes 100 classes."""
    n = len(images) // 2
    small = images[: 2 * n].reshape(2 * n, 14, 2, 14, 2).mean(axis=(2, 4))
    return small.reshape(n, -1), 10 * labels[: 2 * n : 2] + labels[1 : 2 * n : 2]


def problems(mnist, cifar, n_rows):
    X, y = make_friedman1(2 * n_rows, noise=1, random_state=0)
    X = X.astype(np.float32)
    found = {
        "MNIST": mnist,
        "CIFAR-bw": cifar,
        "Digit pairs": (*digit_pairs(*mnist[:2]), *digit_pairs(*mnist[2:])),
        "Friedman 1": (X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]),
    }
    return {
        name: (X.reshape(len(X), -1)[:n_rows], y[:n_rows], T.reshape(len(T), -1), t)
        for name, (X, y, T, t) in found.items()
    }


def ridge_score(features, X, y, X_test, y_test):
    model = (Ridge if y.dtype.kind == "f" else RidgeClassifier)(alpha=0.01)
    return make_pipeline(features, model).fit(X, y).score(X_test, y_test)


def rows(width):
    """Yield each row's name, and the function that scores it on a problem."""

    def nystroem(X, *rest):
        sigma = np.median(pdist(X[:400]))
        features = Nystroem(gamma=0.5 / sigma**2, n_components=width, random_state=0)
        return ridge_score(features, X, *rest)

    def deep(**options):
        features = DeepRBFFeatures(n_components=width, random_state=0, **options)
        return lambda *problem: ridge_score(features, *problem)

    def start(**options):
        initializer = SupervisedKernelInit(random_state=0, **options)
        return lambda X, y, *test: initializer.fit(X, y).score(*test)

    yield "`Nystroem`", nystroem
    for depth in (1, 2, 3, 4):
        yield f"Sampled, depth {depth}", deep(depth=depth)
    yield "Sampled, depth 4, `tempering=0`", deep(depth=4, tempering=0)
    for depth in (1, 2, 3, 4):
        yield f"Fitted, depth {depth}", deep(depth=depth, method="fitted")
    units = width * 4 // 5
    paper = {"method": "sampled", "readout": "centroid"}
    yield f"Start: {units} units, sampled, centroid", start(hidden_layer_sizes=units, **paper)
    yield f"Start: {units} units", start(hidden_layer_sizes=units)
    yield f"Start: 4 × {units // 4} units", start(hidden_layer_sizes=[units // 4] * 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="MNIST as an .npz file; from OpenML if not given")
    parser.add_argument("--cifar", help="grey CIFAR-10 as an .npz file; from OpenML if not given")
    parser.add_argument("--quick", action="store_true", help="20 features of 300 rows")
    arguments = parser.parse_args()
    n_rows, width = (300, 20) if arguments.quick else (10_000, 1000)
    data = problems(load("mnist", arguments.data), load("cifar", arguments.cifar), n_rows)
    print(f"| | {' | '.join(data)} |\n| --- |" + " ---: |" * len(data))
    for name, score in rows(width):
        cells = (f"{100 * score(*problem):.1f}" for problem in data.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
