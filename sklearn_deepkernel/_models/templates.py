"""Training a copy of a skorch net that was given as a template."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier
from skorch.callbacks import InputShapeSetter
from skorch.dataset import ValidSplit
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._inputs.containers import is_array_like, is_tuple_of_inputs, take_rows
from .._inputs.conversion import split_labels
from .._inputs.sources import gather, open_source
from .._inputs.tables import PLAIN, Batch, Table, is_positional
from .._utils.arrays import to_numpy
from .._utils.memory import CPU
from .._utils.randomness import GENERATORS, Draws, OwnRandomness, is_only_thread, seed_of
from .._utils.targets import check_targets, encode
from .copies import eval_copy
from .feeding import Feeder, float_dtype
from .nets import fed_batches
from .unwrapping import feeding_steps, split_network, transformers_of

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


def indexable(template: Any, X: Any, y: Any) -> tuple[Any, Any]:
    """Return X so that its rows can be taken by position, with its y."""
    steps, net = split_network(template)
    if is_array_like(X) or is_tuple_of_inputs(X) or steps:
        return X, y
    custom = isinstance(net, NeuralNet) and _has_custom_feeding(net)
    if custom and isinstance(X, Mapping) and y is not None:
        return X, y
    if custom and isinstance(X, Dataset) and not isinstance(X, IterableDataset):
        labels = (split_labels(X[row])[1] for row in range(len(X)))  # type: ignore[arg-type]
        return X, np.array(list(labels)) if y is None else y
    table = gather(open_source(X, any_order=y is None))
    return _as_arrays(table.columns) if custom else table, table.labels if y is None else y


def _has_custom_feeding(net: NeuralNet) -> bool:
    """Tell a net that may change X on its way to the module, in training or afterwards."""
    own_loader = net.iterator_train is not DataLoader or hasattr(net, "iterator_train__collate_fn")
    return own_loader or bool(feeding_steps(net))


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
    groups: Any = None,
) -> tuple[list[Any], nn.Module]:
    """Fit a clone on some rows, and return its preprocessing steps and its module."""
    X = take_rows(X, rows)

    def prepare() -> tuple[list[Any], NeuralNet, Any, Any]:
        steps, net = split_network(clone(template))
        transformers, prepared = transformers_of(steps), X
        for transformer in transformers:
            prepared = transformer.fit_transform(prepared, take_rows(y, rows))
        inputs, dry_run = _dry_run(net, prepared, try_module)
        targets = None if y is None else take_rows(_targets_for(net, y, dry_run), rows)
        if groups is not None and _splits_by_groups(net.train_split):
            # As a parameter of fit, skorch would give them to the module too.
            net.train_split = partial(net.train_split, groups=take_rows(groups, rows))
        return transformers, net, inputs, targets

    def first_loss() -> Tensor:
        _, net, inputs, targets = prepare()
        training, _ = _initialized(net, inputs).get_split_datasets(inputs, targets)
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
    return transformers + feeding_steps(net), net.module_


def _dry_run(
    net: NeuralNet, X: Any, try_module: Callable[[nn.Module, Batch], DryRun]
) -> tuple[Any, DryRun]:
    """Try the untrained module, and return X in the form that the net is to be trained on."""
    trial = _initialized(clone(net).set_params(device="cpu"), X)
    module = eval_copy(trial.module_)
    with torch.no_grad():
        if _has_custom_feeding(trial):
            # The net's own code gets X as it is, but for the precision of floats.
            if getattr(X, "dtype", None) == np.float64 and float_dtype(module) == torch.float32:
                X = X.astype(np.float32)
            batches = fed_batches(trial, trial.get_iterator(trial.get_dataset(X)))
            source = open_source(batches, module)
            return X, try_module(source.bind(module), source.sample())
        table = gather(open_source(X, module))
        dry_run = try_module(module, table.sample())
    feeder = dry_run.feeder
    return _as_arrays(feeder.arguments(feeder.cast(table.take(slice(None)), device=CPU))), dry_run


def _initialized(net: NeuralNet, X: Any) -> NeuralNet:
    """Initialise the net, with the input size that its callbacks would give it in training."""
    for _, callback in net.initialize().callbacks_:
        if isinstance(callback, InputShapeSetter):
            callback.on_train_begin(net, _as_arrays(X.columns) if isinstance(X, Table) else X, None)
    return net


def _as_arrays(inputs: dict[str, Any]) -> Any:
    """Return named inputs as skorch takes them."""
    arrays = {
        name: to_numpy(rows) if isinstance(rows, Tensor) and rows.dtype != torch.bfloat16 else rows
        for name, rows in inputs.items()
    }
    return tuple(arrays.values()) if all(map(is_positional, arrays)) else arrays.get(PLAIN, arrays)


def _splits_by_groups(split: Any) -> bool:
    if not isinstance(split, ValidSplit):
        return callable(split) and "groups" in inspect.signature(split).parameters
    routing = get_routing_for_object(split.cv)
    of_the_user = hasattr(split.cv, "split") and not split.cv.__module__.startswith("sklearn.")
    return of_the_user or bool(routing.consumes("split", ["groups"]))


def _targets_for(net: NeuralNet, y: Any, dry_run: DryRun) -> np.ndarray:
    """Give y the dtype and shape that the net's loss needs."""
    criterion = net.criterion if isinstance(net.criterion, type) else type(net.criterion)
    binary = issubclass(criterion, nn.BCEWithLogitsLoss | nn.BCELoss)
    of_classes = issubclass(criterion, _LOSSES_OF_CLASSES)
    values = check_targets(y)
    labels = binary or of_classes or isinstance(net, NeuralNetClassifier)
    if labels and values.ndim == 1:
        if not binary and _are_outputs(values, dry_run.output_shape):
            return values.astype(np.int64)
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


def _are_outputs(labels: np.ndarray, output_shape: tuple[int, ...] | None) -> bool:
    """Tell labels that number the module's outputs, even if some number has no row."""
    numbers = labels.dtype.kind in "iuf" and output_shape
    return bool(numbers and np.isin(labels, np.arange(output_shape[0])).all())  # type: ignore[index]
