"""Reading a fixed network's layers from outside an estimator."""

from typing import Any

from sklearn.base import BaseEstimator

from . import NetworkMixin, Reading


class _Reader(NetworkMixin, BaseEstimator):
    def __init__(
        self,
        network: Any,
        *,
        train_network: bool = False,
        pooling: Any = "auto",
        batch_size: int | str = "auto",
        dtype: Any = None,
        device: Any = None,
        cache: bool = True,
        random_state: int = 0,
    ) -> None:
        self.network = network
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.random_state = random_state


def read_layers(network: Any, X: Any, layers: Any, **parameters: Any) -> Reading:
    """Read layers in one forward pass, exactly as the estimators do with these parameters."""
    return _Reader(network, **parameters)._fit_network(X, None, layers)
