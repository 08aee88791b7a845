"""Nets that change X on its way to the module, fixed and as templates."""

import pickle

import numpy as np
import pytest
import skorch
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.model_selection import GroupKFold
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback, InputShapeSetter
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from sklearn_deepkernel import KernelRelevantDimension, LayerActivations

X, y = make_blobs(60, n_features=4, centers=3, random_state=0)
X = X.astype(np.float32)
TRAINING = {"criterion": nn.CrossEntropyLoss, "max_epochs": 20, "lr": 0.1, "verbose": 0}


class Module(nn.Module):
    def __init__(self, input_dim=4, outputs=3):
        super().__init__()
        self.fc = nn.Linear(input_dim, outputs)

    def forward(self, x, shift=0):
        return self.fc(x + shift)


def changed(x):
    return 1 - x / 2


class OwnInfer(NeuralNetClassifier):
    def infer(self, x, **parameters):
        return super().infer(changed(x), **parameters)


class SecondArgument(NeuralNetClassifier):
    def infer(self, x):
        return self.module_(x, shift=changed(x))


class OwnGetDataset(NeuralNetClassifier):
    def get_dataset(self, X, y=None):
        return super().get_dataset(changed(X), y)


class OwnDataset(skorch.dataset.Dataset):
    def transform(self, X, y):
        return super().transform(changed(X), y)


class OwnLoader(DataLoader):
    def __iter__(self):
        return ((changed(x), labels) for x, labels in super().__iter__())


def collate(items):
    return default_collate([(changed(x), label) for x, label in items])


NETS = pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (OwnInfer, {}),
        (SecondArgument, {}),
        (OwnGetDataset, {}),
        (NeuralNetClassifier, {"dataset": OwnDataset}),
        (NeuralNetClassifier, {"iterator_train": OwnLoader, "iterator_valid": OwnLoader}),
        (NeuralNetClassifier, {f"iterator_{p}__collate_fn": collate for p in ("train", "valid")}),
    ],
    ids=["infer", "two arguments", "get_dataset", "dataset", "iterator", "collate_fn"],
)


def stored(estimator):
    return pickle.loads(pickle.dumps(estimator))


@NETS
def test_the_module_gets_rows_as_the_net_feeds_them(kind, parameters):
    net = kind(Module, **TRAINING | {"max_epochs": 1}, **parameters).fit(X, y)
    expected, state = net.forward(X), torch.get_rng_state()
    net.module_.train()
    estimator = LayerActivations(net)
    for fitted in (stored(clone(estimator)).fit(X), stored(estimator.fit(X))):
        assert_allclose(fitted.transform(X.astype(np.float64)), expected, atol=1e-5)
    assert net.module_.training
    assert torch.equal(torch.get_rng_state(), state)


@NETS
def test_a_template_is_trained_and_read_through_its_own_code(kind, parameters):
    template = kind(Module, train_split=None, **TRAINING, **parameters)
    fitted = stored(LayerActivations(template, train_network=True).fit(X.astype(np.float64), y))
    assert (fitted.transform(X).argmax(1) == y).mean() > 0.9


@pytest.mark.parametrize(
    "data",
    [
        (TensorDataset(torch.tensor(X), torch.tensor(y)),),
        (DataLoader(list(zip(X, y, strict=True)), 7),),
    ],
    ids=["Dataset", "DataLoader"],
)
def test_a_template_with_its_own_code_takes_rows_that_carry_their_labels(data):
    template = OwnInfer(Module, train_split=None, **TRAINING)
    analysis = KernelRelevantDimension(template, train_network=True, layers="output").fit(*data)
    assert (analysis.predict(X) == y).mean() > 0.85


def test_a_net_that_calls_its_module_twice_is_refused():
    class Averages(NeuralNetClassifier):
        def infer(self, x):
            return self.module_(x) + self.module_(-x)

    with pytest.raises(ValueError, match="infer calls its module 2 times"):
        LayerActivations(Averages(Module, **TRAINING).initialize()).fit(X)


@pytest.mark.filterwarnings("ignore:You set iterator_valid")
def test_a_net_that_shuffles_what_it_predicts_is_refused():
    net = OwnInfer(Module, iterator_valid__shuffle=True, **TRAINING).initialize()
    with pytest.raises(ValueError, match="iterator_valid"):
        LayerActivations(net).fit(X, y)


def test_a_template_keeps_labels_that_skip_a_number():
    template = NeuralNetClassifier(Module, module__outputs=5, **TRAINING)
    found = LayerActivations(template, train_network=True).fit_transform(X, 2 * y)
    assert (found.argmax(1) == 2 * y).mean() > 0.9


def test_a_template_may_set_its_input_size():
    setter = InputShapeSetter()
    template = NeuralNetClassifier(Module, module__input_dim=9, callbacks=[setter], **TRAINING)
    assert LayerActivations(template, train_network=True).fit(X, y).module_.fc.in_features == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cv", [GroupKFold(2), 2])
def test_a_template_that_splits_by_groups_gets_them(cv):
    groups, overlaps = np.arange(60) % 12, []

    class Overlap(Callback):
        def on_epoch_begin(self, net, dataset_train, dataset_valid):
            train, valid = ({int(x[0]) for x, _ in part} for part in (dataset_train, dataset_valid))
            overlaps.append(bool(train & valid))

    template = NeuralNetClassifier(
        Module, train_split=ValidSplit(cv), callbacks=[Overlap()], **TRAINING | {"max_epochs": 1}
    )
    analysis = KernelRelevantDimension(template, train_network=True, n_components=[2])
    analysis.fit(np.c_[groups, X[:, 1:]], y, groups=groups)
    assert overlaps == [cv == 2]
