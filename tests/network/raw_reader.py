"""The thinnest estimator on the mixin, whose output can be compared exactly."""

import torch
from sklearn.base import BaseEstimator, TransformerMixin

from sklearn_deepkernel._network import NetworkMixin
from sklearn_deepkernel._support.arrays import to_numpy


class RawReader(NetworkMixin, TransformerMixin, BaseEstimator):
    def __init__(
        self,
        network=None,
        *,
        layer="output",
        train_network=False,
        pooling="auto",
        batch_size="auto",
        dtype=None,
        device=None,
        cache=True,
        random_state=None,
    ):
        self.network = network
        self.layer = layer
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.random_state = random_state

    def fit(self, X, y=None):
        self._fit_network(X, y, self.layer, one_layer=True)
        return self

    def transform(self, X):
        layer = next(iter(getattr(self, "pooling_", ["input"])))
        return to_numpy(torch.cat([rows for rows, _ in self._read_blocks(X, layer)]))

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def read_all(network, X, layers="auto", y=None, **parameters):
    """Return the activations of several layers, by name."""
    return RawReader(network, **parameters)._fit_network(X, y, layers).activations


def read(network, X, layer="output", **parameters):
    """Return the activations of one layer."""
    (activations,) = read_all(network, X, layer, **parameters).values()
    return activations


def assert_close(actual, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=1e-4, atol=1e-5)
