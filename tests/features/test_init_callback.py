"""SupervisedKernelInit as a skorch callback."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Checkpoint, LoadInitState
from skorch.dataset import ValidSplit
from torch import nn

from sklearn_deepkernel import SupervisedKernelInit


def net_of(kind, n_inputs, n_outputs, *more_callbacks, **options):
    module = nn.Sequential(nn.Linear(n_inputs, 48), nn.ReLU(), nn.LazyLinear(n_outputs))
    callbacks = [("start", SupervisedKernelInit(random_state=0)), *more_callbacks]
    return kind(module, callbacks=callbacks, **{"max_epochs": 0, "verbose": 0} | options)


def classifier(*callbacks, **options):
    options["criterion"] = nn.CrossEntropyLoss
    return net_of(NeuralNetClassifier, 64, 10, *callbacks, **options)


@pytest.fixture
def rows(digits):
    return digits[0][:500].astype(np.float32), digits[1][:500].copy()


@pytest.mark.parametrize("max_epochs", [0, 1])
def test_validation_rows_are_never_seen(rows, max_epochs):
    X, y = rows
    spoilt = X.copy(), y.copy()
    spoilt[0][:100], spoilt[1][:100] = 7, 0
    nets = [classifier(max_epochs=max_epochs, train_split=ValidSplit(5)) for _ in "ab"]
    for net, data in zip(nets, (rows, spoilt), strict=True):
        torch.manual_seed(0)
        net.fit(*data)
    assert torch.equal(nets[0].module_[2].weight, nets[1].module_[2].weight)
    assert nets[0].score(X[:100], y[:100]) > 0.88


@pytest.mark.parametrize("max_epochs", [0, 1])
def test_it_runs_once_for_each_set_of_new_weights(rows, max_epochs):
    X, y = rows
    net = classifier(max_epochs=max_epochs, lr=0, warm_start=True).fit(X, y)
    weight = net.module_[0].weight.clone()
    assert net.optimizer_.param_groups[0]["params"][0] is net.module_[0].weight
    net.partial_fit(X, 9 - y).fit(X, 9 - y)
    assert torch.equal(net.module_[0].weight, weight)
    assert net.set_params(warm_start=False).fit(X, 9 - y).score(X, 9 - y) > 0.9


def test_a_resumed_run_is_not_initialised_again(rows, tmp_path):
    X, y = rows
    checkpoint = Checkpoint(dirname=tmp_path, monitor=None)
    first = classifier(checkpoint, max_epochs=1).fit(X, y)
    resumed = classifier(LoadInitState(checkpoint), max_epochs=0).fit(X, 9 - y)
    resumed.set_params(max_epochs=1, lr=0).partial_fit(X, 9 - y)
    assert torch.equal(resumed.module_[0].weight, first.module_[0].weight)


def test_binary_classifier_and_regressor(rows):
    X, y = rows[0], (rows[1] % 2).astype(np.float32)
    binary = net_of(NeuralNetBinaryClassifier, 64, 1).fit(X[:400], y[:400])
    assert binary.score(X[400:], y[400:]) > 0.88
    X, y = make_friedman1(700, random_state=0)
    X, y = X.astype(np.float32), (y[:, None] / 3).round().astype(np.float32)
    regressor = net_of(NeuralNetRegressor, 10, 1).fit(X[:500], y[:500])
    assert regressor.score(X[500:], y[500:]) > 0.8


def test_it_can_be_searched(rows):
    grid = {
        "callbacks__start__readout": ["centroid", "ridge"],
        "callbacks__start__method": ["sampled"],
    }
    search = GridSearchCV(classifier(), grid, cv=2, error_score="raise").fit(*rows)
    assert search.best_params_["callbacks__start__readout"] == "ridge"
