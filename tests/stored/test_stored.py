"""Estimators that a released version pickled must open, whole, in every later one.

`python tests/stored/test_stored.py` adds a folder for the current version.
"""

import pickle
import pickletools
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_iris
from torch import nn

import sklearn_deepkernel as dk

HERE = Path(__file__).parent
STORED = pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/*.pickle")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
X, y = load_iris(return_X_y=True)
X, NEW, y = X[::2], X[1::10], np.array(["setosa", "versicolor", "virginica"])[y[::2]]


@STORED
def test_it_opens_and_gives_the_same_output(path):
    fitted, expected = pickle.loads(path.read_bytes()), np.load(path.with_suffix(".npz"))
    assert_allclose(fitted.transform(NEW), expected["transform"], atol=1e-3)
    assert set(expected["attributes"]) <= set(vars(fitted))
    if hasattr(fitted, "score"):
        assert fitted.score(X, y) == pytest.approx(expected["score"])
    if hasattr(fitted, "summary"):
        assert fitted.best_layer_ in fitted.summary()
    assert clone(fitted).fit(X, y).transform(NEW).shape[0] == len(NEW)


@STORED
def test_it_names_no_private_module_of_ours(path):
    texts = [text for _, text, _ in pickletools.genops(path.read_bytes()) if isinstance(text, str)]
    assert {text for text in texts if "deepkernel" in text} == {"sklearn_deepkernel"}


def store():
    folder = HERE / version("sklearn-deepkernel")
    folder.mkdir()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    for name, estimator in {
        "kernel_pca": dk.LayerKernelPCA(network, layer="1", n_components=3),
        "kernel_pca_nystrom": dk.LayerKernelPCA(n_components=3, solver="nystrom", whiten=True),
        "relevant_dimension": dk.KernelRelevantDimension(network, n_components=5),
        "features": dk.DeepRBFFeatures(
            network, layer="1", n_components=8, n_landmarks=5, random_state=0
        ),
        "initializer": dk.SupervisedKernelInit(network, random_state=0),
    }.items():
        estimator.fit(X, y)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        np.savez(
            folder / name,
            transform=estimator.transform(NEW),
            score=estimator.score(X, y) if hasattr(estimator, "score") else np.nan,
            attributes=[key for key in vars(estimator) if not key.startswith("_")],
        )


if __name__ == "__main__":
    store()
