"""What the estimators that read a network have in common."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from .._support import memory
from .._support.arrays import to_numpy
from .copies import eval_copy
from .feeding import device_of
from .names import as_requests, is_glob
from .parameters import NetworkParameters, check_reading, resolve_device, resolve_dtype
from .passes import FEWEST_ROWS_TO_CACHE, Pass, cached_plan
from .plain import as_it_is, validate
from .plans import plan_without_network
from .pooling import describe
from .reader import Reader
from .snapshots import content_of, snapshot
from .sources import Source, count_rows, gather, is_array_like, open_source
from .tables import Labels, Table
from .templates import take_rows, train
from .unwrapping import preprocess, split_network, unwrap

Split = Callable[[Any], tuple[np.ndarray, np.ndarray]]


@dataclass
class Reading:
    """Some layers' activations on the rows that were read."""

    activations: dict[str, Tensor]
    """A finite (rows, width) matrix for each layer, in execution order. It may be the user's
    X, the cache's or a file's memory, so it must never be written to."""
    y: Any
    """The targets of those rows, in the type that they were given in, or None."""
    rows: np.ndarray | None
    """The positions in X that were read, or None for all."""
    device: torch.device
    """Where to compute. Activations that are too large for it are on the CPU."""


class NetworkMixin(NetworkParameters):
    """Reads layers of ``network``, in fit and on new rows.

    It sets ``module_`` (the eval-mode snapshot, or None), ``pooling_`` (the choice for each
    layer), ``n_features_in_`` and ``feature_names_in_``.
    """

    pooling: Any
    batch_size: int | str
    dtype: Any
    device: Any
    cache: bool
    random_state: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        return tags

    def _fit_network(
        self,
        X: Any,
        y: Any,
        layers: Any,
        *,
        split: Split | None = None,
        check_y: Callable[[Any], object] | None = None,
        one_layer: bool = False,
        in_order: bool = False,
        keep_sparse: bool = False,
    ) -> Reading:
        """Train a template, take the snapshot, and read all the layers in one pass.

        `split(y)` gives the rows that a template is trained on and those that are read.
        `check_y(y)` is called as soon as y is known. `in_order` refuses a shuffling
        loader. `keep_sparse` hands sparse X over as a CSR matrix where there is no network.
        """
        requests = _check_layers(layers, one_layer)
        check_reading(self)
        dtype, device = resolve_dtype(self.dtype), resolve_device(self.device)
        self.__dict__.pop("pooling_", None)  # A refit that fails must not look fitted.
        any_order = y is None and not in_order
        may_carry_y = y is None and not is_array_like(X)
        X = validate(self, X, reset=True, plain=self.network is None)
        if self.train_network and not (is_array_like(X) or split_network(self.network)[0]):
            X = gather(open_source(X, any_order=any_order))  # It is needed more than once.
            y, may_carry_y = X.labels if y is None else y, False
        _check_lengths(count_rows(X), y)
        if check_y is not None and not may_carry_y:
            check_y(y)

        training, rows = split(y) if split is not None and self.train_network else (None, None)
        content = self._keep_network(X, y, training, requests, device)
        X, y = preprocess(self._transformers, take_rows(X, rows)), take_rows(y, rows)
        source = open_source(X, self.module_, any_order=any_order)
        request = (source.sample(), requests, self.pooling, dtype)
        if self.module_ is None:
            self._plan = plan_without_network(*request)
        else:
            self._plan = cached_plan(self.module_, content, *request)
        activations, labels = self._read_whole(source, content, keep_sparse)

        if y is not None and labels is not None and not isinstance(source, Table):
            _check_not_shuffled(y, labels)
        y = labels if may_carry_y else y
        _check_lengths(next(iter(activations.values())).shape[0], y)
        if check_y is not None and may_carry_y:
            check_y(y)
        self._widths = {name: matrix.shape[1] for name, matrix in activations.items()}
        self.pooling_ = {n: describe(one["pooling"]) for n, one in self._plan["layers"].items()}
        return Reading(activations, y, rows, self._compute_device())

    def _keep_network(
        self,
        X: Any,
        y: Any,
        training: np.ndarray | None,
        layers: list[str | int],
        device: torch.device | None,
    ) -> bytes | None:
        """Store the module and the steps ahead of it. Return its hash, if results may be reused."""
        self.module_: nn.Module | None = None
        self._transformers: list[Any] = []
        if self.train_network:
            self._transformers, module = train(
                self.network, X, y, training, layers, self.random_state
            )
            self.module_ = eval_copy(module).to(device)
        elif self.network is not None:
            transformers, module = unwrap(self.network)
            self._transformers = copy.deepcopy(transformers)
            if device is None and device_of(module).type == "mps":  # It has no float64.
                device = memory.CPU
            self.module_, content = snapshot(module, device, retain=self.cache)
            return content if self.cache else None
        return None

    def _read_whole(
        self, source: Source, content: bytes | None, keep_sparse: bool
    ) -> tuple[dict[str, Tensor], Labels]:
        if self.module_ is None:
            X = as_it_is(source, self._plan, self._compute_device(), keep_sparse)
            if X is not None:
                return {"input": X}, None
        reader = Reader(self.module_, self._plan, self._compute_device())
        verbose = getattr(self, "verbose", False)
        return Pass(reader, source, self.batch_size, content, verbose).whole()

    def _read_blocks(
        self, X: Any, layer: str, *, any_order: bool = False, keep_sparse: bool = False
    ) -> Iterator[tuple[Tensor, Labels]]:
        """Return consecutive blocks of a fitted layer, each with the labels that X carries.

        The blocks are on the compute device, and must not be written to.
        """
        check_is_fitted(self, "pooling_")
        layer = "input" if self.module_ is None else layer
        X = validate(self, X, reset=False, plain=self.module_ is None)
        X = preprocess(self._transformers, X)
        source = open_source(X, self.module_, any_order=any_order)
        plan = self._plan | {"layers": {layer: self._plan["layers"][layer]}}
        device, width = self._compute_device(), self._widths[layer]
        if self.module_ is None and (X := as_it_is(source, plan, None, keep_sparse)) is not None:
            size = memory.block_rows(width * plan["dtype"].itemsize)
            if not isinstance(X, Tensor):
                return iter([(X, None)])
            return ((X[rows].to(device), None) for rows in memory.blocks(len(X), size))
        reuse = self.cache and not self.train_network and self.module_ is not None
        worthwhile = (source.n_rows or 0) >= FEWEST_ROWS_TO_CACHE
        content = content_of(self.module_) if reuse and worthwhile else None
        reader = Reader(self.module_, plan, device)
        return Pass(reader, source, self.batch_size, content).blocks(layer, width)

    def _count_rows(self, X: Any) -> int | None:
        """Return the number of rows in X without reading them, or None if it is unknown."""
        return count_rows(X)

    def _compute_device(self) -> torch.device:
        asked = resolve_device(self.device) or memory.CPU
        return asked if self.module_ is None else device_of(self.module_, asked)


def _check_layers(layers: Any, one_layer: bool) -> list[str | int]:
    requests = as_requests(layers, "layer" if one_layer else "layers")
    if one_layer and (not np.isscalar(layers) or layers == "auto" or is_glob(requests[0])):
        raise ValueError(f"layer must be one layer's name or index; got {layers!r}.")
    return requests


def _check_not_shuffled(y: Any, carried: np.ndarray) -> None:
    """Catch a dataset that shuffles by itself, where its own labels give it away."""
    given = to_numpy(y) if isinstance(y, Tensor) else np.asarray(y)
    comparable = given.shape == carried.shape and {given.dtype.kind, carried.dtype.kind} <= set(
        "iuf"
    )
    if comparable and (given != carried).any() and (np.sort(given) == np.sort(carried)).all():
        raise ValueError(
            "X yields the labels of y in another order, so it seems to shuffle its rows. Leave y "
            "out to use the labels that X yields; to test permuted labels, let X yield none."
        )


def _check_lengths(n_rows: int | None, y: Any) -> None:
    n_targets = count_rows(y)
    if None not in (n_rows, n_targets) and n_rows != n_targets:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows "
            f"and y has {n_targets}."
        )
