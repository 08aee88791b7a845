"""SupervisedKernelInit as a skorch callback."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Checkpoint, Freezer, LoadInitState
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


class MLP(nn.Module):
    def __init__(self, width=32, xavier=False):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, width), nn.Linear(width, 10)
        if xavier:
            nn.init.xavier_uniform_(self.hidden.weight)

    def forward(self, x):
        return self.head(self.hidden(x).relu())


def mlp_net(*callbacks, module=MLP, kind=NeuralNetClassifier, **options):
    callbacks = [("start", SupervisedKernelInit()), *callbacks]
    defaults = {"criterion": nn.CrossEntropyLoss, "max_epochs": 0, "verbose": 0}
    return kind(module, callbacks=callbacks, **defaults | options)


def test_rows_are_those_that_the_nets_own_infer_gives(rows):
    class Inverts(NeuralNetClassifier):
        def infer(self, x, **fit_params):
            return super().infer(1 - x, **fit_params)

    assert mlp_net(kind=Inverts).fit(*rows).score(*rows) > 0.95


@pytest.mark.parametrize("max_epochs", [0, 1])
def test_a_freezer_is_obeyed_wherever_it_is_listed(rows, max_epochs):
    net = mlp_net(Freezer("hidden.*"), Freezer("head.*", at=2), max_epochs=max_epochs).initialize()
    before = net.module_.hidden.weight.clone()
    net.partial_fit(*rows)
    assert torch.equal(net.module_.hidden.weight, before)
    assert dict(net.callbacks_)["start"].skipped_layers_ == {"hidden": "frozen"}
    assert net.score(*rows) > 0.85


@pytest.mark.parametrize("max_epochs", [0, 1])
def test_a_module_that_set_params_makes_is_started(rows, max_epochs):
    net = mlp_net(max_epochs=max_epochs, warm_start=True, module__xavier=True).fit(*rows)
    net = pickle.loads(pickle.dumps(net))
    assert net.set_params(module__width=40).fit(*rows).score(*rows) > 0.95


@pytest.mark.parametrize("make", [lambda: MLP, MLP], ids=["class", "instance"])
def test_loaded_weights_are_kept(rows, make, tmp_path):
    X, y = rows
    saved = mlp_net().fit(X[:200], y[:200])
    saved.save_params(f_params=tmp_path / "weights.pt")
    net = mlp_net(module=make()).initialize()
    net.load_params(f_params=tmp_path / "weights.pt")
    assert torch.equal(net.partial_fit(X, y).module_.head.weight, saved.module_.head.weight)


def test_a_new_head_is_started_on_loaded_layers(rows):
    net, backbone = mlp_net().initialize(), MLP().hidden.state_dict()
    net.module_.hidden.load_state_dict(backbone)
    assert net.partial_fit(*rows).score(*rows) > 0.85
    assert torch.equal(net.module_.hidden.weight, backbone["weight"])


def test_an_instance_with_an_initialisation_of_its_own_is_started(rows):
    assert mlp_net(module=MLP(xavier=True)).fit(*rows).score(*rows) > 0.95


def test_unscaled_inputs_are_warned_of(rows, recwarn):
    mlp_net().fit(*rows)
    assert not recwarn
    with pytest.warns(UserWarning, match="unscaled"):
        mlp_net().fit(255 * rows[0], rows[1])
