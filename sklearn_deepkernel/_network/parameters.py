"""How an estimator's `network` behaves under clone, set_params and pickling."""

import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone

from .._support.checks import check_count, check_flag
from .pooling import check_pooling
from .templates import check_template, clone_template
from .unwrapping import ends_in_skorch_net, portable


class NetworkParameters(BaseEstimator):
    """Keeps a fixed network's weights out of scikit-learn's reach.

    ``clone`` would drop a fitted skorch net's weights, and ``set_params`` would randomise them
    in place. A template is cloned and searched like any other nested estimator.
    """

    network: Any
    train_network: bool = False

    def __sklearn_clone__(self) -> Self:
        if self.network is None:
            return super().__sklearn_clone__()
        stand_in = copy.copy(self)
        stand_in.network = None
        twin = clone(stand_in)
        twin.network = clone_template(self.network) if _is_set(self.train_network) else self.network
        return twin

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get this estimator's parameters. Those of a fixed network are not among them."""
        if not deep or _is_set(self.train_network):
            return super().get_params(deep=deep)
        return {k: v for k, v in super().get_params().items() if not k.startswith("network__")}

    def set_params(self, **params: Any) -> Self:
        """Set this estimator's parameters. Those of a fixed network cannot be set."""
        if nested := [name for name in params if name.startswith("network__")]:
            if not _is_set(params.get("train_network", self.train_network)):
                raise ValueError(
                    f"Cannot set {nested[0]!r}: the network is fixed, and skorch would reset its "
                    "weights. Set train_network=True to train a copy of it in every fit."
                )
            params["network"] = clone_template(params.get("network", self.network))
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if not _is_set(self.train_network):
            state["network"] = portable(self.network)
        elif ends_in_skorch_net(self.network, fitted=True):
            state["network"] = clone_template(self.network)
        return state


def _is_set(flag: Any) -> bool:
    """Read a flag that fit has not checked yet."""
    return flag is True or flag is np.True_


def check_reading(estimator: Any) -> None:
    """Check the parameters that say how the network is read, other than dtype and device."""
    check_flag("train_network", estimator.train_network)
    check_flag("cache", estimator.cache)
    check_count("batch_size", estimator.batch_size, also=["auto"])
    check_pooling(estimator.pooling)
    if estimator.train_network:
        check_template(estimator.network)


def resolve_dtype(dtype: Any) -> torch.dtype | None:
    """Return float32, float64 or None, given in NumPy's or torch's terms."""
    if dtype is None:
        return None
    for name in ("float32", "float64"):
        if dtype is getattr(torch, name) or name == _numpy_name(dtype):
            return getattr(torch, name)
    raise ValueError(f"dtype must be None, 'float32' or 'float64'; got {dtype!r}.")


def _numpy_name(dtype: Any) -> str | None:
    try:
        return np.dtype(dtype).name
    except (TypeError, ValueError):
        return None


def resolve_device(device: Any) -> torch.device | None:
    """Return the device with its index, or None, and refuse one that is not there."""
    if device is None:
        return None
    try:  # Parts of the arithmetic are always in float64, which Apple's GPUs lack.
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} cannot be used here: {error}") from error
