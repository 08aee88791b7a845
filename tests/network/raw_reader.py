"""Activations as tensors, which can be compared exactly."""

import torch

from sklearn_deepkernel import LayerActivations as RawReader  # noqa: F401
from sklearn_deepkernel._layers.extractor import LayerExtractor
from sklearn_deepkernel._utils.modes import default_modes


@default_modes()
def read_all(network, X, layers="auto", y=None, **parameters):
    """Return the activations of several layers, by name."""
    return LayerExtractor(network, layers, **parameters).fit_read(X, y).activations


def read(network, X, layer="output", **parameters):
    """Return the activations of one layer."""
    (activations,) = read_all(network, X, layer, **parameters).values()
    return activations


def assert_close(actual, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=1e-4, atol=1e-5)
