"""What the estimators that take a network share: cloning, pickling, and their extractor."""

from dataclasses import replace
from typing import Any, Self, TypedDict, TypeVar
from uuid import UUID

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import nn

from ._cache import new_token
from ._inputs.validation import validate
from ._layers.extractor import LayerExtractor
from ._migrations import FORMAT, migrate
from ._models.copies import eval_copy, sharing_equal_weights, weights_of
from ._models.pickling import portable, pruned, with_plain_weights
from ._models.pretrained import is_name
from ._models.templates import clone_template
from ._models.unwrapping import ends_in_skorch_net, split_network, takes_raw_rows
from ._utils.devices import pack, supports, unpack

_READING = ("pooling", "batch_size", "dtype", "device", "cache", "train_network", "random_state")


E = TypeVar("E", bound=BaseEstimator)


class _Search(TypedDict):
    """What a clone knows, until it is fitted, of the search that it may be part of."""

    token: UUID
    network: Any
    """The one that the search began with."""
    is_candidate: bool
    """Whether it is a clone of a clone."""


def clone_with(estimator: E, **kept: Any) -> E:
    """Clone all parameters but these, which take the values given."""
    stand_in = object.__new__(type(estimator))
    stand_in.__dict__.update(vars(estimator) | dict.fromkeys(kept))
    twin = BaseEstimator.__sklearn_clone__(stand_in)
    twin.__dict__.update(kept)
    return twin


class VersionedEstimator(BaseEstimator):
    """Pickles with a format version, and opens the pickles of earlier formats."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate(state))


class NetworkEstimator(VersionedEstimator):
    """Keeps a fixed network's weights out of scikit-learn's reach, and holds its extractor.

    ``clone`` would drop a fitted skorch net's weights, and ``set_params`` would randomise them
    in place. A template is cloned and searched like any other nested estimator.
    """

    network: Any
    train_network: bool = False
    _extractor: LayerExtractor
    _search: _Search

    def __sklearn_clone__(self) -> Self:
        network = clone_template(self.network) if _is_set(self.train_network) else self.network
        twin = clone_with(self, network=network)
        # A search clones its estimator once, and then clones that clone for each fit.
        if (search := vars(self).get("_search")) is None:
            twin._search = _Search(token=new_token(), network=self.network, is_candidate=False)
        else:
            twin._search = search | {"is_candidate": True}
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
        state = super().__getstate__()
        if not _is_set(self.train_network):
            state["network"] = portable(self.network)
        elif ends_in_skorch_net(self.network, fitted=True):
            state["network"] = clone_template(self.network)
        if search := state.get("_search"):  # A worker can then tell that it is still that network.
            same = search["network"] is self.network
            state["_search"] = search | {"network": state["network"] if same else None}
        if "_extractor" in state:
            state["_extractor"] = self._extractor.to_state()
        if state.get("module_") is not None:
            _, original = split_network(state["network"])
            module = with_plain_weights(state["module_"])
            if is_name(original) and "_extractor" in state:
                plan = self._extractor.plan
                n_reached = max(layer["n_calls"] for layer in plan["layers"].values())
                module = pruned(module, plan["calls"], n_reached)
            state["module_"] = sharing_equal_weights(module, original)
        held: dict[str, Any] = {
            name: state[name] for name in ("network", "module_") if name in state
        }
        ends = (split_network(network)[1] for network in held.values())
        modules = [end for end in ends if isinstance(end, nn.Module)]
        return state | pack(held, (tensor for end in modules for tensor in weights_of(end)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(unpack(state))
        if (module := vars(self).get("module_")) is not None:
            self.module_: Any = eval_copy(module)  # In the pickle it shares the network's weights.
        if (stored := vars(self).get("_extractor")) is not None:
            self._extractor = LayerExtractor(**stored, module=self.module_)
            if not supports(self._extractor.device):  # It was fitted on another machine.
                self._extractor.device = None

    def __sklearn_is_fitted__(self) -> bool:
        return "_extractor" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _is_candidate(self) -> bool:
        return vars(self).get("_search", {}).get("is_candidate", False)

    def _new_extractor(self, layers: Any, **options: Any) -> LayerExtractor:
        """Start a fit. Until `_keep_extractor` ends it, the estimator is not fitted."""
        self.__dict__.pop("_extractor", None)
        search = self.__dict__.pop("_search", {})
        verbose = vars(self).get("verbose", False)
        parameters = {name: value for name, value in vars(self).items() if name in _READING}
        return LayerExtractor(
            self.network,
            layers,
            **parameters | options,
            one_layer="layer" in vars(self),
            search=search.get("token"),
            is_searched_network=search.get("network") is self.network,
            verbose=False if search and verbose == "auto" else verbose,
        )

    def _keep_extractor(self, extractor: LayerExtractor, layers: list[str] | None = None) -> None:
        """End a fit. New rows are read at these layers, or at all that `fit` read."""
        self.pooling_ = extractor.poolings
        self._extractor = extractor if layers is None else extractor.select(layers)
        self.module_ = self._extractor.module

    def _fitted_extractor(self) -> LayerExtractor:
        """Return the extractor, with the parameters that may change after `fit`."""
        check_is_fitted(self)
        changing = {
            name: vars(self)[name] for name in ("batch_size", "cache") if name in vars(self)
        }
        return replace(self._extractor, **changing, module=self.module_, verbose=False)

    def _validate(self, X: Any, *, reset: bool) -> Any:
        """Check X, and note or compare its features."""
        plain = (self.network if reset else self.module_) is None
        return validate(self, X, reset=reset, plain=plain, raw=takes_raw_rows(self.network))


def _is_set(flag: Any) -> bool:
    """Read a flag that fit has not checked yet."""
    return flag is True or flag is np.True_
