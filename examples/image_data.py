"""The image data sets of the examples and benchmarks.

MNIST is by LeCun, Cortes and Burges, and CIFAR-10 by Krizhevsky, Nair and Hinton.
"""

import numpy as np
from sklearn.datasets import fetch_openml


def load(name, path=None):
    """Return ``X_train, y_train, X_test, y_test``, with grey float32 images in [0, 1].

    `name` is "mnist" or "cifar". `path` is an .npz file with those four arrays and uint8
    images; without it the data comes from OpenML.
    """
    data = np.load(path) if path else _download(name)
    return (
        data["X_train"].astype(np.float32) / 255,
        data["y_train"].astype(np.int64),
        data["X_test"].astype(np.float32) / 255,
        data["y_test"].astype(np.int64),
    )


def _download(name):
    openml_name = {"mnist": "mnist_784", "cifar": "CIFAR_10"}[name]
    X, y = fetch_openml(openml_name, version=1, return_X_y=True, as_frame=False)
    if name == "mnist":
        X, train, test = X.reshape(-1, 28, 28), slice(60_000), slice(60_000, None)
    else:
        X = np.einsum("nchw,c->nhw", X.reshape(-1, 3, 32, 32), [0.299, 0.587, 0.114])
        train, test = slice(10_000), slice(50_000, 52_000)
    return {"X_train": X[train], "y_train": y[train], "X_test": X[test], "y_test": y[test]}
