"""What the estimators that read a network have in common."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from .arrays import to_tensor
from .unwrapping import unwrap


@dataclass
class Reading:
    """The layers' activations on the rows that were read."""

    activations: dict[str, Tensor]
    y: np.ndarray | None
    rows: np.ndarray | None
    device: torch.device


class NetworkMixin(BaseEstimator):
    """Reads layers of `network`."""

    def __sklearn_clone__(self) -> Any:
        params = self.get_params(deep=False)
        return type(self)(
            **{k: v if k == "network" else clone(v, safe=False) for k, v in params.items()}
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_network(
        self, X, y, layers, *, split=None, check_y=None, one_layer=False, keep_sparse=False
    ):
        y = None if y is None else np.asarray(y)
        if check_y is not None:
            check_y(y)
        self.module_ = None
        if self.network is not None:
            self.module_ = copy.deepcopy(unwrap(self.network)[1]).eval()
        self._dtype = None
        found = self._read(X, True)
        check_consistent_length(found["input"], y)
        if layers != "auto" and self.module_ is not None:
            names = [layers] if isinstance(layers, str | int) else layers
            names = [list(self.module_._modules)[n] if isinstance(n, int) else n for n in names]
            found = {name: found[name] for name in names}
        elif self.module_ is not None:
            del found["output"]
        self._dtype = next(iter(found.values())).dtype
        self.pooling_ = dict.fromkeys(found, "flatten")
        return Reading(found, y, None, torch.device("cpu"))

    def _read(self, X, reset):
        X = validate_data(
            self,
            X,
            reset=reset,
            accept_sparse="csr",
            allow_nd=True,
            dtype=[np.float32, np.float64]
            if getattr(X, "dtype", np.dtype("f8")).kind in "iub"
            else [np.float64, np.float32],
        )
        X = to_tensor(X.toarray() if scipy.sparse.issparse(X) else X)
        found = {}
        if self.module_ is not None:
            X = X.to(next(self.module_.parameters()).dtype)
            module = copy.deepcopy(self.module_)
            found["input"] = X
            for name, child in module.named_children():
                child.register_forward_hook(
                    lambda m, i, o, name=name: found.update({name: o.clone()})
                )
            with torch.no_grad():
                found["output"] = module(X.clone())
        else:
            found["input"] = X
        return {k: v.flatten(1).to(self._dtype or v.dtype).contiguous() for k, v in found.items()}

    def _read_blocks(self, X, layer, *, any_order=False, keep_sparse=False):
        check_is_fitted(self)
        yield self._read(X, False)[layer], None

    def _count_rows(self, X):
        return X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
