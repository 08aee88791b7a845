"""The one way in which estimators, callbacks and functions read a network's layers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import _cache
from .._inputs.sources import Source, count_rows, join_labels, take_rows
from .._inputs.tables import Batch, Labels
from .._models.copies import Replicas, eval_copy, replica
from .._models.feeding import device_of
from .._models.steps import first_source, later_source
from .._models.templates import DryRun, at_hand, check_template, train
from .._models.unwrapping import unwrap
from .._utils import memory
from .._utils.arrays import to_numpy
from .._utils.checks import check_count, check_flag, resolve_device, resolve_dtype
from .._utils.output import stack_blocks
from .names import as_requests, is_glob
from .passes import Pass
from .plans import Plan, find_sites, plan_layers, plan_without_network
from .pooling import check_pooling, describe
from .probe import ShapeProbe
from .reader import Reader, as_matrix_without_copy
from .storage import Block
from .tracing import OUTPUT


class Reading(NamedTuple):
    """Some layers' activations on the rows that were read."""

    activations: dict[str, Any]
    """A finite (rows, width) tensor or CSR matrix for each layer, in execution order. It may be
    the user's X, the cache's or a file's memory, so it must never be written to."""
    y: Any
    """The targets of those rows, in the type that they were given in, or None."""
    device: torch.device
    """Where to compute. Activations that are too large for it are on the CPU."""
    fingerprints: np.ndarray | None = None
    """If asked for: a number for each row, which is equal for equal rows of X."""
    sentences: np.ndarray | None = None
    """Where each row is a labelled token: the row of X that it is from."""


@dataclass(eq=False)
class LayerExtractor:
    """Reads layers of a network as matrices, with one row for each sample.

    `fit` copies the network, or trains a template, and tries it on two rows to make a plan.
    `read`, `iter_blocks` and `apply` follow that plan. The parameters are the estimators'.
    """

    network: Any = None
    layers: Any = "auto"
    pooling: Any = "auto"
    batch_size: int | str = "auto"
    dtype: Any = None
    device: Any = None
    cache: bool = True
    train_network: bool = False
    random_state: Any = None
    verbose: bool | str = False
    keep_sparse: bool = False
    """Whether sparse X comes out as a CSR matrix, where there is no network."""
    search: _cache.Key = None
    """The token of the search that this fit is part of."""

    module: nn.Module | None = None
    transformers: list[Any] = field(default_factory=list)
    roles: dict[str, Any] = field(default_factory=dict)
    """What `fit` took the parts of X to be."""
    plan: Plan = field(default_factory=dict)  # type: ignore[assignment]
    widths: dict[str, int] = field(default_factory=dict)
    replicas: Replicas = field(default_factory=Replicas)

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Settle how the layers are read. Only a template uses y, or more than two rows."""
        source, _ = self._fit(X, y, None, groups, any_order=y is None)
        with self._reader(source) as reader:
            sample = reader.read(source.sample())
        self.widths = {name: rows.shape[1] for name, rows in sample.items()}
        return self

    def fit_read(
        self,
        X: Any,
        y: Any = None,
        *,
        split: tuple[np.ndarray, np.ndarray] | None = None,
        groups: Any = None,
        in_order: bool = False,
        fingerprints: bool = False,
    ) -> Reading:
        """Fit, and read all the layers in one pass.

        `split` has the rows that train a template, and those that are read. `groups` are for the
        template's own split. `in_order` refuses a loader that shuffles.
        """
        source, y = self._fit(X, y, split, groups, any_order=y is None and not in_order)
        reading = self._read(source, y, fingerprints)
        self.widths = {name: rows.shape[1] for name, rows in reading.activations.items()}
        return reading

    def read(self, X: Any) -> Reading:
        """Read all the layers on new rows, in one pass."""
        return self._read(self._open(X, any_order=False), None, fingerprints=False)

    def iter_blocks(self, X: Any, *, any_order: bool = False) -> Iterator[tuple[Block, Labels]]:
        """Yield consecutive blocks of new rows, each with the labels that X carries.

        The blocks are on the compute device, and must not be written to.
        """
        source = self._open(X, any_order=any_order)
        matrix = self._as_matrix(source, None)
        if matrix is None:
            with self._reader(source) as reader:
                yield from self._pass(reader, source).blocks(self.widths)
        elif isinstance(matrix, Tensor):
            for rows in matrix.split(memory.block_rows(matrix[0].nbytes)):
                yield {"input": rows.to(self.compute_device)}, None
        else:
            yield {"input": matrix}, None

    def apply(self, function: Callable[[Block], np.ndarray], X: Any) -> np.ndarray:
        """Return the function's answer for each row of X, worked out block by block."""
        return stack_blocks((function(block) for block, _ in self.iter_blocks(X)), count_rows(X))

    def apply_with_targets(
        self, function: Callable[[Block], np.ndarray], X: Any, y: Any
    ) -> tuple[np.ndarray, Any]:
        """Return the answers beside the rows' targets: y, or else the labels that X carries."""
        blocks = self.iter_blocks(X, any_order=y is None)
        answers, labels = zip(*((function(block), labels) for block, labels in blocks), strict=True)
        return np.concatenate(answers), join_labels(labels) if y is None else y

    def select(self, layers: list[str], pooling: Callable[[Tensor], Any] | None = None) -> Self:
        """Return an extractor of some of the layers, which runs the network only as far as those.

        It shares the module. `pooling` takes the place of the layers' own.
        """
        planned: Any = {name: self.plan["layers"][name] for name in layers}
        if pooling is None:
            return replace(self, layers=layers, plan=self.plan | {"layers": planned})
        for name, layer in planned.items():
            planned[name] = layer | {"pooling": layer["pooling"] | {"method": pooling}}
        plan = self.plan | {"layers": planned}
        return replace(self, layers=layers, plan=plan, widths={}, search=None)

    def at_hand(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Return X so that its rows can be taken by position, as a template needs, with its y."""
        return at_hand(self.network, X, y)

    def to_state(self) -> dict[str, Any]:
        """Return what reading new rows needs, as plain data. The estimator stores the module."""
        unstored = ("network", "module", "search", "random_state", "verbose", "replicas")
        return {name: value for name, value in vars(self).items() if name not in unstored}

    @property
    def poolings(self) -> dict[str, str]:
        """Each layer's name, and the pooling that it gets."""
        return {name: describe(layer["pooling"]) for name, layer in self.plan["layers"].items()}

    @property
    def compute_device(self) -> torch.device:
        """Where the network runs, and the arithmetic after it."""
        asked = resolve_device(self.device) or memory.CPU
        return asked if self.module is None else device_of(self.module, asked)

    def _fit(
        self,
        X: Any,
        y: Any,
        split: tuple[np.ndarray, np.ndarray] | None,
        groups: Any,
        *,
        any_order: bool,
    ) -> tuple[Source, Any]:
        requests, dtype = as_requests(self.layers), resolve_dtype(self.dtype)
        self._check_parameters()
        if self.train_network:
            X, y = self.at_hand(X, y)
        _check_lengths(count_rows(X), y)
        training_rows, rows = split or (None, None)
        self._keep_network(X, y, training_rows, groups, requests)
        X, y = take_rows(X, rows), take_rows(y, rows)
        source, self.roles = first_source(X, y, self.module, self.transformers, any_order=any_order)
        sample, module = source.sample(), self.module
        if module is None:
            self.plan = plan_without_network(sample, requests, self.pooling, dtype)
        else:
            key = None if callable(self.pooling) else self._key()
            self.plan = _cache.remember(
                _cache.subkey(key, "plan", sample, requests, dtype),
                lambda: plan_layers(
                    source.bind(replica(module)), sample, requests, self.pooling, dtype
                ),
            )
        return source, y

    def _check_parameters(self) -> None:
        check_flag("train_network", self.train_network)
        check_flag("cache", self.cache)
        check_count("batch_size", self.batch_size, also=["auto"])
        check_pooling(self.pooling)
        if self.train_network:
            check_template(self.network)

    def _keep_network(
        self, X: Any, y: Any, training_rows: np.ndarray | None, groups: Any, layers: list[str | int]
    ) -> None:
        """Hold a copy of the module, and of the steps ahead of it."""
        device = resolve_device(self.device)
        if self.network is None:
            return
        if self.train_network:
            self.transformers, module = train(
                self.network,
                X,
                y,
                training_rows,
                partial(_dry_run, layers),
                self.random_state,
                groups,
            )
        else:
            transformers, module = unwrap(self.network, X, self.search if self.cache else None)
            self.transformers = copy.deepcopy(transformers)
        if device is None and device_of(module).type == "mps":  # It has no float64.
            device = memory.CPU
        self.module = eval_copy(module, device)
        self.search = _cache.search_key(self.search, module, self.pooling)

    def _open(self, X: Any, *, any_order: bool) -> Source:
        return later_source(X, self.module, self.transformers, self.roles, any_order=any_order)

    def _read(self, source: Source, y: Any, fingerprints: bool) -> Reading:
        device, matrix = self.compute_device, self._as_matrix(source, self.compute_device)
        if matrix is None:
            with self._reader(source) as reader:
                activations, labels = self._pass(reader, source).whole()
        else:
            activations, labels = {"input": matrix}, None
        if y is not None and labels is not None and not source.exact:
            _check_not_shuffled(y, labels)
        y = labels if y is None else y
        _check_lengths(next(iter(activations.values())).shape[0], y)
        return Reading(activations, y, device, source.fingerprints() if fingerprints else None)

    def _as_matrix(self, source: Source, device: torch.device | None) -> Any:
        if self.module is not None:
            return None
        return as_matrix_without_copy(source, self.plan, device, self.keep_sparse)

    @contextmanager
    def _reader(self, source: Source) -> Iterator[Reader]:
        with nullcontext() if self.module is None else self.replicas.borrow(self.module) as module:
            yield Reader(
                None if module is None else source.bind(module), self.plan, self.compute_device
            )

    def _pass(self, reader: Reader, source: Source) -> Pass:
        return Pass(reader, source, self.batch_size, self._key(), self.verbose)

    def _key(self) -> _cache.Key:
        if self.module is None or self.train_network or not self.cache:
            return None
        return _cache.weights_key(self.search, self.module)


def check_one_layer(layer: Any) -> None:
    """Refuse a request that may stand for several layers."""
    (request, *_) = as_requests(layer, "layer")
    if not np.isscalar(layer) or layer == "auto" or is_glob(request):
        raise ValueError(f"layer must be one layer's name or index; got {layer!r}.")


def _dry_run(layers: list[str | int], untrained: nn.Module, sample: Batch) -> DryRun:
    probe = ShapeProbe(untrained, sample)
    probe.require_full_pass()
    find_sites(probe, layers)  # A misspelt layer is refused before the training.
    return DryRun(probe.feeder, probe.row_shape(OUTPUT) if probe.row_axis(OUTPUT) else None)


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
