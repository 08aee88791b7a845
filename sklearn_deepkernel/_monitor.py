"""A skorch callback that analyses layers while the network trains."""

import copy
import math
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from sklearn.base import clone, is_classifier, is_regressor
from skorch.callbacks import Callback, EarlyStopping
from skorch.dataset import unpack_data
from skorch.utils import multi_indexing

from ._analysis.scoring import measure
from ._base import VersionedEstimator
from ._layers.extractor import LayerExtractor
from ._models.nets import fed_batches
from ._relevant_dimension import KernelRelevantDimension
from ._utils.checks import check_choice, check_count
from ._utils.modes import default_modes
from ._utils.randomness import OwnRandomness

_ATTRIBUTES = {
    "error": "errors_",
    "dimension": "relevant_dimensions_",
    "noise_level": "noise_levels_",
    "alignment": "alignments_",
    "effective_rank": "effective_ranks_",
}


class LayerMonitor(VersionedEstimator, Callback):
    """Analyse a skorch net's layers on its validation split, and write to ``net.history``.

    Each epoch's row of the history gets

    - ``"kernel_error/<layer>"``: the layer's held-out error, as in the analysis's ``errors_``;
    - ``"kernel_error"``: the lowest of those;
    - each of these keys with ``"_best"`` appended: whether it is lower than ever before.

    Between analyses the latest values are repeated, so `EarlyStopping`, `Checkpoint` and the
    loggers find their key in every epoch. List the monitor before them.

    Training goes exactly as it would without the monitor. It analyses a copy of the module, on
    the batches that validation loaded anyway. While the validation loss is not finite, the values
    are NaN.

    Parameters
    ----------
    layers : "auto", str, int or a sequence of them, default="auto"
        The layers, named as for :class:`KernelRelevantDimension`. "auto" is the network's
        stages, without the input.
    every : int, default=1
        Analyse after the first epoch, and after each whose number is a multiple of this.
    analysis : KernelRelevantDimension, default=None
        The analysis's settings, such as `n_components` or `pooling`. Its `network` and `layers`
        are not used. None means the defaults, with balanced class weights for a classifier.
    record : sequence of str, default=("error",)
        What to record for each layer, as ``"kernel_<what>/<layer>"``: any of "error",
        "dimension", "noise_level", "alignment" and "effective_rank". The error alone is far
        quicker, since it needs no curves.
    max_rows : int or None, default=1000
        The most validation rows to analyse, drawn once at random. None means all.
    prefix : str, default="kernel"
        What the keys start with. Two monitors on one net need different prefixes.

    Attributes
    ----------
    layers_ : list of str or None
        The layers that are followed. None until they are known.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skorch import NeuralNetClassifier
    >>> from torch import nn
    >>> from sklearn_deepkernel import LayerMonitor
    >>> X, y = load_iris(return_X_y=True)
    >>> module = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3), nn.Softmax(dim=1))
    >>> monitor = LayerMonitor(layers=["1"], every=2)
    >>> net = NeuralNetClassifier(module, callbacks=[monitor], max_epochs=4, verbose=0)
    >>> len(net.fit(X.astype("float32"), y).history[:, "kernel_error/1"])
    4
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        layers: str | int | Sequence[str | int] = "auto",
        *,
        every: int = 1,
        analysis: KernelRelevantDimension | None = None,
        record: Sequence[str] = ("error",),
        max_rows: int | None = 1000,
        prefix: str = "kernel",
    ) -> None:
        self.layers = layers
        self.every = every
        self.analysis = analysis
        self.record = record
        self.max_rows = max_rows
        self.prefix = prefix

    def initialize(self) -> Self:
        """Forget the layers of an earlier run."""
        self.layers_: list[str] | None = None
        self._batches: list[Any] | None = None
        return self

    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        """Check the parameters, and the callbacks that depend on this one."""
        check_count("every", self.every)
        check_count("max_rows", self.max_rows, also=[None])
        if isinstance(self.record, str):
            raise ValueError(f"record must be a sequence, such as [{self.record!r}].")
        for quantity in self.record:
            check_choice("Each of record", quantity, _ATTRIBUTES)
        if not isinstance(self.analysis, KernelRelevantDimension | None):
            raise TypeError(
                f"analysis must be a KernelRelevantDimension or None; got {self.analysis!r}."
            )
        self._check_other_callbacks([callback for _, callback in net.callbacks_])

    def on_epoch_begin(
        self, net: Any, dataset_train: Any = None, dataset_valid: Any = None, **kwargs: Any
    ) -> None:
        """Decide whether to keep this epoch's validation batches."""
        if dataset_valid is None:
            raise ValueError(
                "LayerMonitor analyses the validation split, and this net has none. Give it a "
                "train_split, such as ValidSplit(5) or predefined_split(dataset)."
            )
        epoch = len(net.history)
        can_repeat = epoch > 1 and self.layers_ and set(self._keys()) <= set(net.history[-2])
        self._batches = None if can_repeat and epoch % self.every else []
        self._rows_seen = 0
        self._chosen = _choose_rows(dataset_valid, self.max_rows)

    def on_batch_begin(
        self, net: Any, batch: Any = None, training: bool | None = None, **kwargs: Any
    ) -> None:
        """Keep the chosen rows of a validation batch."""
        if training or self._batches is None:
            return
        X, y = unpack_data(batch)
        rows = torch.arange(len(y))
        if self._chosen is not None:
            rows = rows[torch.isin(rows + self._rows_seen, self._chosen)]
        self._rows_seen += len(y)
        # Both ways copy, because the module may overwrite its input.
        if len(rows) == len(y):
            self._batches.append(copy.deepcopy((X, y)))
        elif len(rows):
            self._batches.append((multi_indexing(X, rows.numpy()), multi_indexing(y, rows.numpy())))

    def on_batch_end(
        self, net: Any, batch: Any = None, training: bool | None = None, **kwargs: Any
    ) -> None:
        """Look up the layers after the first step, so that a wrong name costs no epoch."""
        if self.layers_ is None:
            self.layers_ = self._find_layers(net, batch)

    def on_epoch_end(
        self, net: Any, dataset_train: Any = None, dataset_valid: Any = None, **kwargs: Any
    ) -> None:
        """Record new values, or repeat the last ones."""
        batches, self._batches = self._batches, None
        history = net.history
        if batches is None:
            values = {key: history[-2][key] for key in self._keys()}
        elif math.isfinite(history[-1].get("valid_loss", 0)):
            values = self._analyse(net, batches)
        else:
            values = dict.fromkeys(self._keys(), math.nan)
        for key, value in values.items():
            history.record(key, value)
            if key.partition("/")[0] == f"{self.prefix}_error":
                earlier = (row.get(key, math.inf) for row in list(history)[:-1])
                best = value < min(filter(math.isfinite, earlier), default=math.inf)
                history.record(f"{key}_best", best)

    def on_train_end(self, net: Any, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        """Let go of the batches of an interrupted epoch."""
        self._batches = None

    def _keys(self) -> list[str]:
        layers = self.layers_ or []
        by_layer = [f"{self.prefix}_{what}/{layer}" for what in self.record for layer in layers]
        return [f"{self.prefix}_error", *by_layer]

    def _check_other_callbacks(self, callbacks: list[Callback]) -> None:
        own_keys = tuple(f"{self.prefix}_{what}" for what in _ATTRIBUTES)
        for position, other in enumerate(callbacks):
            if (
                other is not self
                and isinstance(other, LayerMonitor)
                and other.prefix == self.prefix
            ):
                raise ValueError(f"Two monitors have prefix={self.prefix!r}. Give each its own.")
            key = getattr(other, "monitor", None)
            if not (isinstance(key, str) and key.startswith(own_keys)):
                continue
            if position < callbacks.index(self):
                raise ValueError(
                    f"{type(other).__name__} reads {key!r} before LayerMonitor writes it. "
                    "Put LayerMonitor first in the list of callbacks."
                )
            if isinstance(other, EarlyStopping) and other.patience < self.every:
                raise ValueError(
                    f"EarlyStopping(patience={other.patience}) counts epochs, so it would stop "
                    f"between two analyses of LayerMonitor(every={self.every}). "
                    f"Set patience to {self.every} or more."
                )

    @default_modes()
    def _find_layers(self, net: Any, batch: Any) -> list[str]:
        pooling = "auto" if self.analysis is None else self.analysis.pooling
        extractor = LayerExtractor(net.module_, self.layers, pooling)
        names = list(extractor.fit(fed_batches(net, [batch])).widths)
        # The input never improves, and would hide the progress of layers that are still worse.
        automatic = isinstance(self.layers, str) and self.layers == "auto"
        return [name for name in names if not (automatic and name == "input")]

    @default_modes()
    def _analyse(self, net: Any, batches: list[Any]) -> dict[str, float]:
        analysis = KernelRelevantDimension() if self.analysis is None else clone(self.analysis)
        analysis.set_params(
            network=net.module_,
            layers=self.layers_,
            train_network=False,
            cache=False,  # The weights differ every time, so it would only fill up.
            verbose=False,
        )
        if analysis.task == "auto" and (is_classifier(net) or is_regressor(net)):
            analysis.set_params(task="classification" if is_classifier(net) else "regression")
        if self.analysis is None and is_classifier(net):
            # With a rare class, the plain error stays at the baseline while a layer improves.
            analysis.set_params(class_weight="balanced")
        try:
            with _own_randomness(analysis.cv):
                reading, setup = analysis._read_stages(fed_batches(net, batches))
        except ValueError as error:
            error.add_note(
                "LayerMonitor analyses at most max_rows rows of the validation split. If those "
                "lack a class, raise max_rows or use ValidSplit(stratified=True)."
            )
            raise
        found = measure(reading, setup, errors_only=set(self.record) <= {"error"})
        values = [found["errors_"].min(), *(v for w in self.record for v in found[_ATTRIBUTES[w]])]
        # The history is saved as JSON, which takes no NumPy numbers.
        return {key: value.item() for key, value in zip(self._keys(), values, strict=True)}


def _choose_rows(dataset: Any, max_rows: int | None) -> torch.Tensor | None:
    """Return the positions to analyse, or None for all. A stream gives its first rows."""
    if max_rows is None:
        return None
    if not isinstance(dataset, Sized):
        return torch.arange(max_rows)
    return torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:max_rows]


def _own_randomness(cv: Any) -> AbstractContextManager[None]:
    """Keep what an unseeded splitter draws out of training's streams."""
    draws = getattr(cv, "random_state", 0) is None and getattr(cv, "shuffle", True)
    return OwnRandomness(names=["numpy"]).active() if draws else nullcontext()
