"""Activations as tensors, which can be compared exactly."""

import torch

from sklearn_deepkernel._layers.extractor import LayerExtractor
from sklearn_deepkernel._utils.modes import default_modes


@default_modes()
def fit_read(network, X, y=None, layers="output", split=None, **parameters):
    """Return a fitted extractor, and what it read."""
    extractor = LayerExtractor(network, layers, **parameters)
    return extractor, extractor.fit_read(X, y, split=split)


def read_all(network, X, layers="auto", y=None, **parameters):
    """Return the activations of several layers, by name."""
    return fit_read(network, X, y, layers, **parameters)[1].activations


def read(network, X, layer="output", **parameters):
    """Return the activations of one layer."""
    (activations,) = read_all(network, X, layer, **parameters).values()
    return activations


def assert_close(actual, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=1e-4, atol=1e-5)
