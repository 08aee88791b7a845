import pickle

import numpy as np
import pytest
import torch
from reading import assert_close, fit_read
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Callback
from torch import nn
from torch.utils.data import DataLoader

from sklearn_deepkernel import LayerActivations

pd = pytest.importorskip("pandas")

X, y = make_blobs(60, n_features=4, centers=2, random_state=0)
TRAINING = {"max_epochs": 3, "lr": 0.05, "train_split": None, "verbose": 0}


class Linear(nn.Module):
    def __init__(self, outputs=2, squeeze=False):
        super().__init__()
        self.fc, self.squeeze = nn.LazyLinear(outputs), squeeze

    def forward(self, x):
        return self.fc(x)[:, 0] if self.squeeze else self.fc(x)


def classifier():
    return NeuralNetClassifier(Linear, criterion=nn.CrossEntropyLoss, **TRAINING)


def outputs(template, X, y, random_state=0):
    reader = LayerActivations(template, train_network=True, random_state=random_state)
    return reader.fit(X, y).transform(X)


def test_a_seeded_copy_of_a_template_is_trained():
    template, before = classifier().set_params(max_epochs=30), torch.get_rng_state()
    found = outputs(template, X, y)
    assert (found.argmax(axis=1) == y).mean() > 0.95
    assert not template.initialized_
    assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(outputs(template, X, y), found)
    assert not np.allclose(outputs(template, X, y, random_state=1), found)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["cat", "dog"])[y],
        y.astype(bool),
        y.astype(np.int32),
        y + 1.0,
        y[:, None],
        pd.Series(y + 5).astype("category"),
        torch.tensor(y),
        y.tolist(),
    ],
    ids=["text", "bool", "int32", "1 and 2", "column", "categorical", "tensor", "list"],
)
def test_labels_of_any_type_train_the_same_net(labels):
    binary = NeuralNetBinaryClassifier(Linear, module__outputs=1, **TRAINING)
    for template in (classifier(), binary):
        np.testing.assert_array_equal(outputs(template, X, labels), outputs(template, X, y))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("squeeze", [False, True])
def test_regression_targets_take_the_shape_of_the_output(squeeze):
    settings = TRAINING | {"max_epochs": 30, "lr": 0.2}
    net = NeuralNetRegressor(Linear, module__outputs=1, module__squeeze=squeeze, **settings)
    target = X[:, 0] - X[:, 1]
    found = outputs(make_pipeline(StandardScaler(), net), X, target)
    assert np.corrcoef(found[:, 0], target)[0, 1] > 0.99


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_split_trains_on_some_rows_and_reads_the_others(as_loader):
    first, second = np.arange(0, 60, 2), np.arange(1, 60, 2)
    data = (DataLoader(list(zip(X, y, strict=True)), 7), None) if as_loader else (X, y)
    reader = LayerActivations(classifier(), train_network=True, random_state=0)
    _, reading = fit_read(classifier(), *data, split=(first, second), train_network=True)
    np.testing.assert_array_equal(reading.y, y[second])
    expected = clone(reader).fit(X[first], y[first]).transform(X[second])
    assert_close(reading.activations["output"], expected)


def test_a_misspelt_layer_is_refused_before_training():
    class Untrainable(Callback):
        def on_train_begin(self, net, **kwargs):
            raise AssertionError("Training began.")

    template = classifier().set_params(callbacks=[Untrainable()])
    with pytest.raises(ValueError, match="no layer 'fx'"):
        LayerActivations(template, layer="fx", train_network=True).fit(X, y)


def test_a_template_can_be_searched_without_resetting_the_users_net():
    net = classifier().fit(X.astype(np.float32), y)
    weights = net.module_.fc.weight.clone()
    reader = LayerActivations(net).set_params(train_network=True, network__module__outputs=5)
    assert reader.get_params()["network__module__outputs"] == 5
    assert pickle.loads(pickle.dumps(reader.fit(X, y))).transform(X).shape == (60, 5)
    assert torch.equal(net.module_.fc.weight, weights)
