import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import clear_cache


@pytest.fixture(autouse=True)
def _empty_cache():
    clear_cache()


@pytest.fixture(scope="session")
def digits():
    """Shuffled, read-only float64 digits with pixels in [0, 1]."""
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    X, y = X[order] / 16, y[order]
    X.flags.writeable = y.flags.writeable = False
    return X, y


@pytest.fixture(scope="session")
def digits_net(digits):
    """A skorch net that was trained on the first 900 digits. Its layers are "0" to "4"."""
    X, y = digits
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10)
    )
    net = NeuralNetClassifier(
        module,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=0.01,
        max_epochs=15,
        train_split=None,
        verbose=0,
    )
    return net.fit(X[:900].astype(np.float32), y[:900].copy())
