"""What each workload is given: the data sets, and a folder for results that are slow to get."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.real.tasks import load_table
from examples.image_data import load
from examples.montavon.networks import train


class NoDataError(Exception):
    """A workload needs files that cannot be downloaded for it."""


@dataclass(eq=False)
class Data:
    """Each data set is loaded when a workload first needs it."""

    given: Path | None
    """The folder of data files. Without one, the images come from OpenML."""
    cache: Path
    judged: str = "test"
    """The real tasks' rows to judge on: "test", or "tune" while a method is being chosen."""
    only: str = ""
    """Keeps the pairs and tables whose name contains it."""
    device: str = "cpu"
    """Where W1's analysis, and the network of R5's text and of R6, run."""

    @property
    def folder(self):
        if self.given is None:
            raise NoDataError("needs --data; see docs/benchmarks.md")
        return self.given

    @cached_property
    def mnist(self):
        return load("mnist", self.given and self.given / "mnist.npz")

    @cached_property
    def cifar(self):
        return load("cifar", self.given and self.given / "cifar10_bw.npz")

    def mnist_rows(self, n):
        return self.mnist[0][:n].reshape(n, -1), self.mnist[1][:n]

    @cached_property
    def mlp(self):
        X, y, _, _ = self.mnist
        return train(X[:10_000], y[:10_000], self.cache / "montavon").module_.eval()

    def table(self, name):
        """Return X and y to fit, and X and y to judge. Tuning splits the rows to fit."""
        X, y, X_test, y_test = load_table(self.folder, name)
        if self.judged == "test":
            return X, y, X_test, y_test
        n_fit = 3 * len(y) // 4
        return X[:n_fit], y[:n_fit], X[n_fit:], y[n_fit:]

    def saved(self, name, compute):
        """Return a baseline's result from the cache. Our own results and times are never kept."""
        path = self.cache / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())


def embeddings(n, width=128, n_classes=10):
    """Return class clusters whose variance decays across directions, as embeddings' does."""
    return _clusters(n, width, n_classes, spread=1)


def overlapping(n, width=128, n_classes=10, clusters=1):
    """Return embeddings on which every model errs, with that many clusters in each class.

    With one cluster, logistic regression is the true model.
    """
    distance = 2 * np.sqrt(2 * np.log(n_classes * clusters))
    X, cluster = _clusters(n, width, n_classes * clusters, spread=distance / np.sqrt(2 * width))
    return X, cluster % n_classes


def _clusters(n, width, n_clusters, spread):
    rng = np.random.default_rng(0)
    y, X = rng.integers(n_clusters, size=n), rng.standard_normal((n, width), dtype=np.float32)
    X += np.float32(spread) * rng.standard_normal((n_clusters, width), dtype=np.float32)[y]
    X /= np.sqrt(np.arange(1, width + 1, dtype=np.float32))
    return X, y
