"""Training a copy of a skorch net that was given as a template."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import Tensor, nn

from .._inputs.sources import gather, open_source
from .._inputs.tables import PLAIN, Batch, Table
from .._utils.arrays import to_numpy
from .._utils.memory import CPU
from .._utils.randomness import GENERATORS, Draws, OwnRandomness, is_only_thread, seed_of
from .._utils.targets import check_targets, encode
from .copies import eval_copy
from .feeding import Feeder, float_dtype
from .unwrapping import check_feeds_rows_unchanged, split_network, transformers_of

_LOSSES_OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_TRAINED = "_trained_by_skorch"


def check_template(network: Any) -> None:
    """Refuse a network that cannot be trained."""
    end = network
    while isinstance(end, Pipeline) and end.steps:
        end = end.steps[-1][1]
    if not isinstance(end, NeuralNet):
        advice = "Set train_network=False to read it as it is."
        if isinstance(end, nn.Module):
            advice += " To train it, wrap it, as in NeuralNetClassifier(module)."
        kind = "a FrozenEstimator" if isinstance(end, FrozenEstimator) else type(end).__name__
        raise ValueError(
            f"train_network=True needs a skorch net, or a Pipeline that ends in one; got {kind}. "
            + advice
        )
    check_feeds_rows_unchanged(end)
    if holds_trained_weights(end):
        raise ValueError(
            "The template has been fitted, and skorch trained its module in place. Every clone "
            "would start from weights that may have seen the rows held out. Build the template "
            "from a new module or from its class, or set train_network=False to read it as it is."
        )


def holds_trained_weights(template: Any) -> bool:
    """Tell a template that was built on a module instance, and then fitted."""
    _, net = split_network(template)
    if not (isinstance(net, NeuralNet) and isinstance(net.module, nn.Module)):
        return False
    return bool(net.initialized_ and net.history) or hasattr(net.module, _TRAINED)


def clone_template(template: Any) -> Any:
    """Clone it. That keeps a module instance's weights, so keep the fact that they are trained."""
    twin = clone(template, safe=False)
    if holds_trained_weights(template):
        setattr(split_network(twin)[1].module, _TRAINED, True)
    return twin


def take_rows(data: Any, rows: np.ndarray | None) -> Any:
    """Return some rows of X or y in the type that they came in, or all for None."""
    if rows is None or data is None:
        return data
    if isinstance(data, Table):
        return Table({name: column[rows] for name, column in data.columns.items()})
    if hasattr(data, "tocsr"):
        return data.tocsr()[rows]
    if isinstance(data, Mapping):
        return {name: take_rows(value, rows) for name, value in data.items()}
    return data[rows] if isinstance(data, Tensor) else _safe_indexing(data, rows)


class DryRun(NamedTuple):
    """What the untrained module showed on two rows."""

    feeder: Feeder
    output_shape: tuple[int, ...] | None


def train(
    template: Any,
    X: Any,
    y: Any,
    rows: np.ndarray | None,
    try_module: Callable[[nn.Module, Batch], DryRun],
    random_state: Any,
) -> tuple[list[Any], nn.Module]:
    """Fit a clone on some rows, and return its preprocessing steps and its module."""
    X = take_rows(X, rows)

    def prepare() -> tuple[list[Any], NeuralNet, Any, Any]:
        steps, net = split_network(clone(template))
        transformers, prepared = transformers_of(steps), X
        for transformer in transformers:
            prepared = transformer.fit_transform(prepared, take_rows(y, rows))
        untrained = eval_copy(clone(net).initialize().module_)
        table = gather(open_source(prepared, untrained))
        with torch.no_grad():
            dry_run = try_module(untrained, table.sample())
        targets = None if y is None else take_rows(_targets_for(net, y, dry_run), rows)
        return transformers, net, _inputs_for(dry_run.feeder, table), targets

    def first_loss() -> Tensor:
        _, net, inputs, targets = prepare()
        training, _ = net.initialize().get_split_datasets(inputs, targets)
        return net.train_step_single(next(iter(net.get_iterator(training, training=True))))["loss"]

    device = torch.device(split_network(template)[1].device or "cpu")
    names = {*GENERATORS}
    with torch.enable_grad():
        if not is_only_thread():  # Rehearse a step, to leave the others what it does not use.
            with OwnRandomness(device, names=["torch"]).active():
                draws = Draws(device)
                first_loss()
                names = {"torch", *draws.found(first_loss)}
        with OwnRandomness(device, seed_of(random_state), list(names)).active():
            transformers, net, inputs, targets = prepare()
            net.fit(inputs, targets)
    return transformers, net.module_


def _inputs_for(feeder: Feeder, table: Table) -> Any:
    inputs = feeder.arguments(feeder.cast(table.take(slice(None)), device=CPU))
    arrays = {n: t if t.dtype == torch.bfloat16 else to_numpy(t) for n, t in inputs.items()}
    return arrays.get(PLAIN, arrays)


def _targets_for(net: NeuralNet, y: Any, dry_run: DryRun) -> np.ndarray:
    """Give y the dtype and shape that the net's loss needs."""
    criterion = net.criterion if isinstance(net.criterion, type) else type(net.criterion)
    binary = issubclass(criterion, nn.BCEWithLogitsLoss | nn.BCELoss)
    of_classes = issubclass(criterion, _LOSSES_OF_CLASSES)
    values = check_targets(y)
    labels = binary or of_classes or isinstance(net, NeuralNetClassifier)
    if labels and values.ndim == 1:
        values = encode(y, "classification").values
        if not binary:
            return values
    elif values.dtype.kind in "USO":
        raise ValueError(f"y holds text, but the template's loss is {criterion.__name__}.")
    double = float_dtype(dry_run.feeder.module) == torch.float64
    values = values.astype(np.float64 if double else np.float32)
    # A loss would silently broadcast (n,) against (n, 1).
    column = dry_run.output_shape == (1,)
    squeezes = isinstance(net, NeuralNetBinaryClassifier)
    return values[:, None] if values.ndim == 1 and column and not squeezes else values
