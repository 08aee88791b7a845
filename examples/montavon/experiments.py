"""The paper's experiments: which networks are trained, and how each is analysed."""

from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np
import torch
from sklearn.utils import Bunch

from examples.image_data import load
from examples.montavon.networks import Recipe, flip_half, train
from sklearn_deepkernel import KernelRelevantDimension

DATA_SETS = {"mnist": "MNIST-10K", "cifar": "CIFAR-bw-10K"}
ARCHITECTURES = ("MLP", "PMLP", "CNN")
TASKS = {"target": "target task", "flip": "transfer task"}

# Figure 5 varies one setting of the MNIST MLP at a time. The paper expects the work to move
# into the first layers along each of these lists.
VARIATIONS = {
    "Learning rate": ("lr_factor", (0.3, 1.0, 2.0), "{0.lr:g}"),
    "Capacity": ("width_factor", (1.0, 1 / 4, 1 / 16), "{0.width} units"),
    "Training time": ("stop_error", (0.1, 0.025, 0.001), "until {0.stop_error:.1%} error"),
    "Weight penalty": ("penalty", (1e-4, 1e-3, 3e-3), "{0.penalty:g}"),
}


def load_images(name, path):
    """Return the first 10,000 training images with their labels, and the test images."""
    X, y, X_test, y_test = load(name, path)
    X, y = X[:10_000], y[:10_000]
    if name == "cifar":
        # Gaussian visible units need this. It changes no analysis: the kernel ignores a shift,
        # and its width follows the scale.
        mean = X.mean(axis=0)
        scale = (X - mean).std()
        X, X_test = (X - mean) / scale, (X_test - mean) / scale
    return X, y, X_test, y_test


def generate_images(n_rows=120, side=16):
    """Return a small stand-in for `load_images`: noisy copies of three patterns."""
    rng = np.random.default_rng(0)
    y = np.arange(2 * n_rows) % 3
    X = (rng.random((3, side, side))[y] + rng.random((len(y), side, side))).astype(np.float32) / 2
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


@dataclass
class Study:
    """Trains and analyses networks on demand, and keeps what it found in `folder`."""

    images: dict
    folder: Path
    base: Recipe
    dims: tuple = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50)
    quantiles: tuple = (0.1, 0.5, 0.9)

    def network(self, data, architecture, task):
        """Return the result for one network of Figures 6 and 7."""
        return self.result(replace(self.base, data=data, architecture=architecture, task=task))

    def variation(self, title):
        """Return the results for one panel of Figure 5, by their labels."""
        setting, values, label = VARIATIONS[title]
        scale = self.base.width_factor if setting == "width_factor" else 1
        recipes = [replace(self.base, **{setting: value * scale}) for value in values]
        return {label.format(recipe): self.result(recipe) for recipe in recipes}

    def result(self, recipe):
        path = self.folder / f"{recipe.name}.joblib"
        if not path.exists():
            joblib.dump(self._measure(recipe), path)
        return joblib.load(path)

    def _measure(self, recipe):
        X, y, X_test, y_test = self.images[recipe.data]
        net = train(X, y, self.folder, recipe)
        # Section 3.1: the rows that the network was trained on, with the target task's labels
        # whatever it was trained for, and the kernel matrix as it is, uncentred.
        analysis = KernelRelevantDimension(
            net,
            layers=["input", "f1", "f2", "f3"],
            n_components=self.dims,
            quantiles=self.quantiles,
            cv=2,
            center=False,
            pooling="flatten",
            cache=False,
        ).fit(X, y)
        if recipe.task == "flip":
            X_test, y_test = flip_half(torch.as_tensor(X_test))
        # The curves are all that the figures need; the estimator also holds the weights and rows.
        curves = Bunch(**{name: getattr(analysis, name) for name in _SHOWN})
        return Bunch(
            curves=curves,
            epochs=len(net.history),
            cpu_seconds=sum(net.history[:, "cpu_seconds"]),
            train_error=net.history[-1, "train_error"],
            test_error=1 - net.score(X_test, np.asarray(y_test)),
        )


_SHOWN = (
    *("layers_", "dims_", "cv_errors_", "cv_errors_se_", "train_errors_", "baseline_error_"),
    *("relevant_dimensions_", "dimension_reached_", "best_layer_", "task_", "class_weight"),
)
