"""The one way in which estimators, callbacks and functions read a network's layers."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import _cache
from .._inputs.containers import count_rows, take_rows
from .._inputs.sources import Source, join_labels
from .._inputs.tables import Labels, Table
from .._inputs.validation import check_not_shuffled, check_one_target_each
from .._models.copies import Replicas, eval_copy, weights_of
from .._models.feeding import device_of
from .._models.steps import first_source, later_source
from .._models.templates import check_template, indexable, train
from .._models.unwrapping import unwrap
from .._utils import memory
from .._utils.checks import check_count, check_flag, resolve_device, resolve_dtype
from .._utils.devices import place_for_copy
from .._utils.output import stack_blocks
from .matrices import matrix_blocks, plan_without_network, unpooled_matrices
from .names import as_requests, check_one_layer
from .passes import ForwardPass
from .plans import Examples, Plan, Request, dry_run, plan_layers
from .pooling import check_pooling, describe
from .reader import Reader
from .storage import Block
from .tokens import TokenRows, check_not_tags, token_form_of, with_common_dtype

_Split = tuple[np.ndarray, np.ndarray]
_UNSTORED = frozenset(
    ("network", "module", "replicas", "search", "is_searched_network", "random_state", "verbose")
)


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
    keep_memory: bool = True
    """Whether a layer may be X's own memory, where there is no network."""
    token_targets: bool = False
    """Whether targets for each token make each labelled token a row."""
    one_layer: bool = False
    """Whether `layers` must come to one layer."""
    search: _cache.Key = None
    """The token of the search that this fit is part of."""
    is_searched_network: bool = False
    """Whether the search began with this network, which its token then stands for everywhere."""

    module: nn.Module | None = None
    transformers: list[Any] = field(default_factory=list)
    roles: dict[str, Any] = field(default_factory=dict)
    """What `fit` took the parts of X to be."""
    plan: Plan = field(default_factory=dict)  # type: ignore[assignment]
    widths: dict[str, int] = field(default_factory=dict)
    replicas: Replicas = field(default_factory=Replicas)

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Settle how the layers are read. Only a template uses y, or more than two rows."""
        source, y = self._prepare(X, y, None, groups, any_order=y is None)
        self._make_plan(source, y, self._key())
        sample = self._reader(source).read([source.sample()])
        self.widths = {name: rows.shape[1] for name, rows in sample.items()}
        return self

    def fit_read(
        self,
        X: Any,
        y: Any = None,
        *,
        split: _Split | None = None,
        groups: Any = None,
        in_order: bool = False,
        fingerprints: bool = False,
    ) -> Reading:
        """Fit, and read all the layers in one pass.

        `split` has the rows that train a template, and those that are read. `groups` are for the
        template's own split. `in_order` refuses a loader that shuffles.
        """
        source, y = self._prepare(X, y, split, groups, any_order=y is None and not in_order)
        self._make_plan(source, y, key := self._key())
        reading = self._read(source, y, self._tokens(y, labelled=True), lambda: key)
        self.widths = {name: rows.shape[1] for name, rows in reading.activations.items()}
        return reading._replace(fingerprints=source.fingerprints()) if fingerprints else reading

    def read(self, X: Any) -> Reading:
        """Read all the layers on new rows, in one pass."""
        return self._read(self._open(X, any_order=False), None, self._tokens(), self._key)

    def iter_blocks(self, X: Any, *, any_order: bool = False) -> Iterator[tuple[Block, Labels]]:
        """Yield consecutive blocks of new rows, each with the labels that X carries.

        The blocks are on the compute device, and must not be written to.
        """
        return self._blocks(X, self._tokens(), any_order=any_order)

    def apply(self, function: Callable[[Block], np.ndarray], X: Any) -> Any:
        """Return the function's answer for each row of X, worked out block by block.

        Answers for tokens are laid out as their targets were in fit.
        """
        tokens = self._tokens()
        answers = (function(block) for block, _ in self._blocks(X, tokens, any_order=False))
        if tokens is None:
            return stack_blocks(answers, count_rows(X))
        return tokens.shaped(stack_blocks(answers, None))

    def apply_with_targets(
        self, function: Callable[[Block], np.ndarray], X: Any, y: Any, *weights: Any
    ) -> tuple[Any, ...]:
        """Return the answers beside their targets: y, or else the labels that X carries.

        Any `weights` of the rows follow those. For tokens, all have one entry for each that is
        labelled.
        """
        check_one_target_each(count_rows(X), y)
        tokens = self._tokens(y, labelled=True)
        blocks = self._blocks(X, tokens, any_order=y is None)
        answers, labels = zip(*((function(block), labels) for block, labels in blocks), strict=True)
        if tokens is not None:
            y = with_common_dtype(join_labels(labels))
            weights = tuple(map(tokens.repeated, weights))
        return np.concatenate(answers), join_labels(labels) if y is None else y, *weights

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

    def indexable(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Return X so that its rows can be taken by position, as a template needs, with its y."""
        return indexable(self.network, X, y)

    def to_state(self) -> dict[str, Any]:
        """Return what reading new rows needs, as plain data. The estimator stores the module."""
        return {name: value for name, value in vars(self).items() if name not in _UNSTORED}

    @property
    def poolings(self) -> dict[str, str]:
        """Each layer's name, and the pooling that it gets."""
        return {name: describe(layer["pooling"]) for name, layer in self.plan["layers"].items()}

    @property
    def compute_device(self) -> torch.device:
        """Where the network runs, and the arithmetic after it."""
        asked = resolve_device(self.device) or memory.CPU
        return asked if self.module is None else device_of(self.module, asked)

    def _prepare(
        self, X: Any, y: Any, split: _Split | None, groups: Any, *, any_order: bool
    ) -> tuple[Source, Any]:
        """Hold a copy of the network, and return the rows to read with their targets."""
        self._check_parameters()
        if self.train_network:
            X, y = self.indexable(X, y)
        check_one_target_each(count_rows(X), y)
        training_rows, rows = split or (None, None)
        if self.network is not None:
            self._copy_network(X, y, training_rows, groups)
        X, y = take_rows(X, rows), take_rows(y, rows)
        source, self.roles = first_source(X, y, self.module, self.transformers, any_order=any_order)
        return source, y

    def _check_parameters(self) -> None:
        (check_one_layer if self.one_layer else as_requests)(self.layers)
        resolve_dtype(self.dtype)
        resolve_device(self.device)
        check_flag("train_network", self.train_network)
        check_flag("cache", self.cache)
        check_count("batch_size", self.batch_size, also=["auto"])
        check_pooling(self.pooling)
        if self.train_network:
            check_template(self.network)

    def _copy_network(self, X: Any, y: Any, training_rows: np.ndarray | None, groups: Any) -> None:
        if self.train_network:
            try_module = partial(dry_run, as_requests(self.layers))
            self.transformers, module = train(
                self.network, X, y, training_rows, try_module, self.random_state, groups
            )
        else:
            transformers, module = unwrap(self.network, X, self.search if self.cache else None)
            self.transformers = copy.deepcopy(transformers)
        device = resolve_device(self.device) or place_for_copy(weights_of(module))
        self.module = eval_copy(module, device)
        which = "" if self.is_searched_network else module
        self.search = _cache.search_key(self.search, which, self.pooling)

    def _make_plan(self, source: Source, y: Any, key: _cache.Key) -> None:
        request = Request(
            layers=as_requests(self.layers),
            pooling=self.pooling,
            dtype=resolve_dtype(self.dtype),
            tokens=token_form_of(source, y) if self.token_targets else "",
            # The padding of raw text is the tokenizer's, and no part of what the user gave.
            always_strip="text" in self.roles,
        )
        examples = Examples.of(source)

        def plan() -> Plan:
            with self._replica(source) as module:
                if module is None:
                    return plan_without_network(examples, request, source)
                return plan_layers(module, examples, request)

        key = None if callable(self.pooling) else _cache.subkey(key, "plan", examples, request)
        self.plan = _cache.remember(key, plan)
        if self.one_layer:
            check_one_layer(self.layers, self.plan["layers"])
        if self.token_targets and not request.tokens:
            check_not_tags(source, y, [] if "text" in self.roles else self.plan["paddings"])
        if random := self.plan["random"]:
            warnings.warn(
                f"Layer {random[0]!r} is random in eval mode, so a row's activations depend on "
                "what was drawn for it, from a fixed seed. Turn off the network's masking, noise "
                "or sampling to read it as a function of X.",
                stacklevel=2,
            )

    def _open(self, X: Any, *, any_order: bool) -> Source:
        return later_source(X, self.module, self.transformers, self.roles, any_order=any_order)

    def _read(
        self, source: Source, y: Any, tokens: TokenRows | None, key: Callable[[], _cache.Key]
    ) -> Reading:
        device, found, labels = self.compute_device, self._unpooled(source), source.labels
        if rest := [name for name in self.plan["layers"] if name not in found]:
            reader = self.select(rest)._reader(source)
            read, labels = ForwardPass(reader, source, tokens, key, self.verbose).whole()
        for name, rows in found.items():
            if isinstance(rows, Tensor) and memory.fits(len(found) * rows.nbytes, device):
                found[name] = rows.to(device)
        activations = {n: found[n] if n in found else read[n] for n in self.plan["layers"]}
        n_rows = tokens.n_rows if tokens else next(iter(activations.values())).shape[0]
        check_one_target_each(n_rows, y)
        if tokens is not None:
            y = with_common_dtype(labels)
        elif y is None:
            y = labels
        elif labels is not None and not source.exact:
            check_not_shuffled(y, labels)
        return Reading(activations, y, device, sentences=tokens.sentences() if tokens else None)

    def _blocks(
        self, X: Any, tokens: TokenRows | None, *, any_order: bool
    ) -> Iterator[tuple[Block, Labels]]:
        source = self._open(X, any_order=any_order)
        found = self._unpooled(source)
        if len(found) < len(self.plan["layers"]):
            forward = ForwardPass(self._reader(source), source, tokens, self._key, self.verbose)
            yield from forward.blocks(self.widths)
        else:
            yield from matrix_blocks(found, source.labels, self.compute_device)

    def _unpooled(self, source: Source) -> dict[str, Any]:
        if self.module is not None or not (self.keep_memory and isinstance(source, Table)):
            return {}
        return unpooled_matrices(source, self.plan, keep_sparse=self.keep_sparse)

    def _tokens(self, y: Any = None, *, labelled: bool = False) -> TokenRows | None:
        return TokenRows(self.plan, y, labelled=labelled) if self.plan["tokens"] else None

    def _reader(self, source: Source) -> Reader:
        borrow = partial(self._replica, source)
        return Reader(borrow, self.plan, self.compute_device, self.batch_size)

    @contextmanager
    def _replica(self, source: Source) -> Iterator[nn.Module | None]:
        if self.module is None:
            yield None
        else:
            with self.replicas.borrow(self.module) as twin:
                yield source.bind(twin)

    def _key(self) -> _cache.Key:
        if self.module is None or self.train_network or not self.cache:
            return None
        return _cache.weights_key(self.search, self.module)
