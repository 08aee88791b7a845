"""Pickle an estimator of each kind into this release's folder: `python tests/stored/store.py`.

Beside each `.pickle` goes a `.expected`, with its data and outputs. No file is ever replaced.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits, load_iris, make_friedman1
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skorch import NeuralNetClassifier
from skorch.dataset import ValidSplit
from stored_networks import Perceptron, TextEncoder
from stored_outputs import outputs
from torch import nn

import sklearn_deepkernel as dk


def flowers():
    X, y = load_iris(return_X_y=True)
    return X[::2].astype(np.float32), y[::2], X[1::10].astype(np.float32)


def named_flowers():
    X, y, new = flowers()
    return X, load_iris().target_names[y], new


def pictures():
    X, y = load_digits(n_class=3, return_X_y=True)
    X = (X / 16).reshape(-1, 1, 8, 8).astype(np.float32)
    return X[:45], y[:45], X[45:53]


def few_pictures():
    """Few enough to keep with 140 channels, which are too wide to be flattened."""
    X, y, new = pictures()
    return X[:4], y[:4], new


def padded_text():
    rng, topic = np.random.default_rng(0), np.arange(68) % 2
    mask = (np.arange(10) < rng.integers(3, 11, (68, 1))).astype(int)
    ids = (rng.integers(1, 14, (68, 10)) + 6 * topic[:, None]) * mask
    X, new = ({"input_ids": ids[s], "attention_mask": mask[s]} for s in (np.s_[:60], np.s_[60:]))
    return X, topic[:60], new


def real_targets():
    X, y = make_friedman1(70, n_features=5, noise=0.5, random_state=0)
    return X[:60], y[:60], X[60:]


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    )


def net(**parameters):
    training = {"optimizer": torch.optim.Adam, "lr": 0.02, "max_epochs": 3, "verbose": 0}
    return NeuralNetClassifier(Perceptron, criterion=nn.CrossEntropyLoss, **training, **parameters)


def fitted_pipeline():
    X, y, _ = flowers()
    return make_pipeline(StandardScaler(), FunctionTransformer(np.float32), net()).fit(X, y)


def kinds():
    """Return each kind's data, and a function that builds its estimator."""
    features = {"n_components": 12, "n_landmarks": 5, "random_state": 0}
    return {
        "padded_text": (
            padded_text,
            lambda: dk.KernelRelevantDimension(TextEncoder(), n_components=[2, 4]),
        ),
        "padded_text_last_token": (
            padded_text,
            lambda: dk.LayerKernelPCA(TextEncoder(), layer="norm", pooling="last", n_components=3),
        ),
        "feature_maps": (pictures, lambda: dk.LayerKernelPCA(cnn(), layer="2", n_components=3)),
        "feature_maps_averaged": (
            few_pictures,
            lambda: dk.LayerKernelPCA(nn.Sequential(nn.Conv2d(1, 140, 1)), n_components=2),
        ),
        "pipeline_as_network": (
            flowers,
            lambda: dk.LayerKernelPCA(fitted_pipeline(), layer="relu", n_components=3),
        ),
        "pipeline_step": (
            named_flowers,
            lambda: make_pipeline(
                dk.LayerKernelPCA(Perceptron(), layer="relu", n_components=4, whiten=True),
                LogisticRegression(),
            ),
        ),
        "template": (
            flowers,
            lambda: dk.LayerKernelPCA(
                net(), layer="relu", n_components=3, train_network=True, random_state=0
            ),
        ),
        "default_analysis": (named_flowers, lambda: dk.KernelRelevantDimension(Perceptron())),
        "regression_nystrom": (real_targets, lambda: dk.KernelRelevantDimension(solver="nystrom")),
        "deep_features": (flowers, lambda: dk.DeepRBFFeatures(depth=3, **features)),
        "fitted_features": (flowers, lambda: dk.DeepRBFFeatures(method="fitted", **features)),
        "initialized_cnn": (pictures, lambda: dk.SupervisedKernelInit(cnn(), random_state=0)),
        "activations": (padded_text, lambda: dk.LayerActivations(TextEncoder(), layer="norm")),
        "classifier": (named_flowers, lambda: dk.LayerKernelClassifier(Perceptron())),
        "regressor": (real_targets, lambda: dk.LayerKernelRegressor()),
        "comparison": (
            named_flowers,
            lambda: dk.NetworkComparison({"narrow": Perceptron(2), "wide": Perceptron(8)}),
        ),
        "net_with_callbacks": (
            flowers,
            lambda: net(
                train_split=ValidSplit(2, stratified=True),
                callbacks=[
                    ("start", dk.SupervisedKernelInit(random_state=0)),
                    ("monitor", dk.LayerMonitor(["relu"], record=["error", "dimension"])),
                ],
            ),
        ),
    }


def store(folder):
    folder.mkdir(exist_ok=True)
    for name, (data, build) in kinds().items():
        path = folder / f"{name}.pickle"
        if path.exists():
            continue
        torch.manual_seed(0)
        X, y, new = data()
        stored = pickle.dumps(build().fit(X, y))
        expected = {"data": (X, y, new), "outputs": outputs(pickle.loads(stored), X, y, new)}
        path.write_bytes(stored)
        path.with_suffix(".expected").write_bytes(pickle.dumps(expected))


if __name__ == "__main__":
    store(Path(__file__).parent / dk.__version__)
