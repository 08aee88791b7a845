"""Targets and weights inside X never become features."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader

from sklearn_deepkernel import LayerActivations

x, y = torch.randn(40, 4, generator=torch.Generator().manual_seed(0)), torch.arange(40) // 20


class Network(nn.Module):
    """Takes one further entry of any name, and ignores it, needs it for a loss, or uses it."""

    def __init__(self, way):
        super().__init__()
        self.fc, self.way = nn.Linear(4, 2), way

    def forward(self, x, **others):
        if self.way == "loss":
            (other,) = others.values()
            return {"loss": (self.fc(x)[:, 0] * other).mean(), "logits": x * 2}
        if self.way == "needed":
            (other,) = others.values()
            return self.fc(x + other[:, None])
        return self.fc(
            x + sum(others.values(), torch.zeros(len(x)))[:, None] * (self.way == "used")
        )


def as_loader(X):
    return DataLoader([{name: rows[i] for name, rows in X.items()} for i in range(40)], 8)


FORMS = pytest.mark.parametrize("form", [dict, as_loader])
ENTRIES = pytest.mark.parametrize(
    ("name", "values"), [("label", y), ("labels", y), ("sample_weight", y + 1.0), ("answer", y)]
)


@FORMS
@ENTRIES
@pytest.mark.parametrize("way", [None, "ignored", "loss"])
def test_they_stay_out_of_the_input_and_need_not_come_again(way, name, values, form):
    X, network = form({"x": x, name: values}), way and Network(way)
    fitted = pickle.loads(pickle.dumps(LayerActivations(network, layer="input").fit(X, y)))
    for later in (X, {"x": x}, {"x": x, name: values.flip(0)}):
        assert_allclose(fitted.transform(later), x)


@FORMS
@ENTRIES
@pytest.mark.parametrize("way", ["used", "needed"])
def test_one_that_reaches_a_layer_is_refused_by_name(way, name, values, form):
    with pytest.raises(ValueError, match=rf"X\['{name}'\].*layers change"):
        LayerActivations(Network(way)).fit(form({"x": x, name: values}), y)


@FORMS
def test_an_input_that_equals_y_on_most_rows_is_an_input(form):
    nearly = torch.where(torch.arange(40) == 38, 0, y)
    X = form({"x": x, "hint": nearly})
    assert_allclose(LayerActivations().fit_transform(X, y)[:, -1], nearly)


def test_an_input_named_y_is_an_input():
    X, network = {"x": x, "y": x[:, 0]}, Network("used")
    assert LayerActivations(layer="input").fit(X, y).transform(X).shape == (40, 5)
    for targets in (y, None):
        found = LayerActivations(network).fit(X, targets).transform(X)
        assert_allclose(found, network(**X).detach(), atol=1e-6)


def test_without_y_an_entry_named_like_it_is_no_feature():
    assert_allclose(LayerActivations().fit_transform({"x": x, "target": y}), x)


def test_real_targets_are_found_after_a_cast():
    targets = np.random.default_rng(0).normal(size=40)
    X = {"x": x, "price": targets.astype(np.float32)[:, None]}
    assert_allclose(LayerActivations().fit_transform(X, targets), x)
