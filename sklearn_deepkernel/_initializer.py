"""Supervised initialisation, as a transformer and as a skorch callback."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    is_classifier,
    is_regressor,
)
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_consistent_length
from skorch.callbacks import Callback
from torch import Tensor, nn

from ._base import NetworkEstimator
from ._deep.draws import generator_for
from ._deep.objectives import count_outputs
from ._init import callback
from ._init.head import class_probabilities
from ._init.initialization import Initialization, InitParams
from ._init.modules import copy_state, mlp, weight_name
from ._init.output_layer import READOUTS
from ._init.patches import mean_vector
from ._init.sample import Sample
from ._init.wiring import SETTABLE
from ._inputs.loaders import check_fixed_order
from ._inputs.sources import Source
from ._inputs.validation import validate
from ._layers.extractor import LayerExtractor
from ._layers.probe import ShapeProbe
from ._models.copies import eval_copy, weights_of
from ._models.nets import fed_batches
from ._models.steps import first_source
from ._models.unwrapping import unwrap
from ._utils.arrays import to_numpy
from ._utils.checks import check_choice, check_count, resolve_device
from ._utils.devices import place_for_copy
from ._utils.modes import default_modes
from ._utils.targets import TASKS, check_classes_seen, check_targets, encode

_LOADED = "its weights were loaded or trained"


class SupervisedKernelInit(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator, Callback
):
    """Set a network's weights from labelled data, without back-propagation.

    Layer by layer, each unit becomes a combination of landmarks' representations at that layer
    (Mitrovic, Sejdinovic and Teh, 2017). By default the combinations are solved for. ``Linear`` and
    ``Conv1d/2d/3d`` layers are set, and batch normalisations follow them. Frozen parameters are
    never touched.

    As a transformer, it initialises a copy of ``network``. As a skorch callback, it initialises
    each new module of the net in place, from the training split, and keeps loaded weights.

    Parameters
    ----------
    network : None, torch module, initialised skorch net or Pipeline, default=None
        The network to copy. None builds a ReLU MLP. A callback needs None.
    layers : "auto", str, int or a sequence of those, default="auto"
        Names, indices or globs of the modules to set, with all that they contain.
    hidden_layer_sizes : int or sequence of int, default=(800,)
        The hidden layers of the MLP that ``network=None`` builds.
    method : {"fitted", "sampled"}, default="fitted"
        ``"sampled"`` is the paper's: Gaussian combinations of landmarks of one class, or of one
        range of the target. ``"fitted"`` solves for the combinations.
    readout : {"ridge", "centroid"}, default="ridge"
        The output layer is solved for, or holds the class means of the last hidden layer.
        Either way its logits are calibrated.
    task : {"auto", "classification", "regression"}, default="auto"
        How y is read. A callback takes ``"auto"`` from a classifier or regressor net.
    n_landmarks : int, default=100
        The landmarks of each class for ``method="sampled"``.
    max_samples : int or "auto", default="auto"
        The most rows that a layer is fitted to. ``"auto"`` is 100,000, or fewer where its inputs
        and outputs would exceed 2²⁸ numbers.
    device : str or torch.device, default=None
        Where to compute. None means where the network is.
    random_state : int, RandomState or None, default=None
        Seeds the weights and the sample of rows. None is a fixed seed.

    Attributes
    ----------
    module_ : torch.nn.Module
        The initialised copy, in eval mode. A callback has none.
    initialized_layers_ : list of str
        The layers that were set, in execution order.
    skipped_layers_ : dict
        Every other module with parameters, and why they were left as they are.
    task_ : {"classification", "regression"}
    classes_ : ndarray or None
        None for regression.
    n_features_in_ : int
    feature_names_in_ : ndarray of str

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_deepkernel import SupervisedKernelInit
    >>> X, y = load_digits(return_X_y=True)
    >>> start = SupervisedKernelInit(hidden_layer_sizes=(200,), random_state=0).fit(X[::2], y[::2])
    >>> start.initialized_layers_
    ['0', '2']
    >>> start.score(X[1::2], y[1::2]) > 0.96
    True
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        network: Any = None,
        *,
        layers: Any = "auto",
        hidden_layer_sizes: Any = (800,),
        method: str = "fitted",
        readout: str = "ridge",
        task: str = "auto",
        n_landmarks: int = 100,
        max_samples: int | str = "auto",
        device: Any = None,
        random_state: Any = None,
    ) -> None:
        self.network = network
        self.layers = layers
        self.hidden_layer_sizes = hidden_layer_sizes
        self.method = method
        self.readout = readout
        self.task = task
        self.n_landmarks = n_landmarks
        self.max_samples = max_samples
        self.device = device
        self.random_state = random_state

    @default_modes()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Initialise a copy of the network. y may be left out if X yields the labels."""
        self.initialize()
        is_bare = self.network is None or isinstance(self.network, nn.Module)  # It may be lazy.
        transformers, module = ([], self.network) if is_bare else unwrap(self.network, X)
        X = self._validate(X, reset=True)
        source, roles = first_source(X, y, module, transformers, any_order=y is None)
        start = self._prepare(module, source, y, self.task, kept={})
        self.initialized_layers_, self.skipped_layers_ = start.set_layers(), start.skipped
        self.module_, self._head = start.probe.module, start.head
        self._link = start.wirings[start.head].link if start.head else None
        extractor = start.reader.extractor([start.head, None])
        self._extractor = replace(extractor, transformers=copy.deepcopy(transformers), roles=roles)
        self._n_features_out = start.reader.read(start.head, 2, self._hidden_pooling()).shape[1]
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the last hidden layer of X."""
        check_fixed_order(X)
        return self.fit(X, y).transform(X)

    @default_modes()
    def transform(self, X: Any) -> np.ndarray:
        """Return what enters the output layer, averaged over any positions or tokens."""
        extractor, X = self._reader(X, hidden=True)
        hidden = extractor.apply(_only_layer, X)
        if hidden.shape[1] != self._n_features_out:
            raise ValueError(
                f"These rows give {hidden.shape[1]} features, and those of fit gave "
                f"{self._n_features_out}. Resize them to the shape that fit saw."
            )
        return hidden

    @default_modes()
    def predict(self, X: Any) -> np.ndarray:
        """Return the classes or targets that the network gives as it was initialised."""
        extractor, X = self._reader(X, hidden=False)
        return self._predictions(extractor.apply(_only_layer, X))

    @available_if(lambda self: vars(self).get("task_", self.task) != "regression")
    @default_modes()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the network's probability of each of ``classes_``."""
        extractor, X = self._reader(X, hidden=False)
        return class_probabilities(extractor.apply(_only_layer, X), self.classes_, self._link)

    @default_modes()
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy or R² of the network as it was initialised."""
        extractor, X = self._reader(X, hidden=False)
        outputs, y = extractor.apply_with_targets(_only_layer, X, y)
        y = check_targets(y)
        check_consistent_length(outputs, y, sample_weight)
        if self.classes_ is None:
            return float(r2_score(y, self._predictions(outputs), sample_weight=sample_weight))
        check_classes_seen(self.classes_, y)
        return float(np.average(self._predictions(outputs) == y, weights=sample_weight))

    def initialize(self) -> Self:
        """Forget the last fit. skorch calls this whenever the net is initialised."""
        for name in [n for n in vars(self) if n.endswith("_") or n in ("_extractor", "_trained")]:
            delattr(self, name)
        return self

    def on_epoch_begin(self, net: Any, dataset_train: Any = None, **kwargs: Any) -> None:
        """Initialise a new module before its first epoch, when its training split is known."""
        if self._is_new(net, n_past_epochs=len(net.history) - 1):
            self._initialize_net(net, dataset_train)
        self._mark(net)

    def on_train_end(self, net: Any, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        """Initialise a new module that was fitted for no epochs."""
        if self._is_new(net, n_past_epochs=len(net.history)):
            self._initialize_net(net, net.get_split_datasets(X, y)[0])
        self._mark(net)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.classifier_tags = ClassifierTags()  # Expected wherever there is predict_proba.
        return tags

    def _is_new(self, net: Any, n_past_epochs: int) -> bool:
        if "_trained" in vars(self):  # set_params makes a new module, and tells no callback.
            return not callback.is_marked(net.module_)
        return n_past_epochs == 0 and not hasattr(self, "initialized_layers_")

    def _mark(self, net: Any) -> None:
        self._trained = True
        callback.mark(net.module_)

    @default_modes()
    def _initialize_net(self, net: Any, dataset: Any) -> None:
        if self.network is not None:
            raise ValueError("As a callback, this sets the net's own module. Leave network=None.")
        kind = "classification" if is_classifier(net) else "regression" if is_regressor(net) else ""
        task = kind if self.task == "auto" and kind else self.task
        module, loaded = net.module_, callback.loaded_parameters(net)
        settable = [name for name, part in module.named_modules() if isinstance(part, SETTABLE)]
        if not (loaded and loaded.issuperset(map(weight_name, settable))):
            kept = dict.fromkeys(loaded, _LOADED)
            kept |= dict.fromkeys(callback.frozen_in_first_epoch(net), "frozen")
            X = fed_batches(net, net.get_iterator(dataset, training=True))
            start = self._prepare(module, first_source(X, None, module, [])[0], None, task, kept)
            if not (callback.may_be_trained(net) and start.predicts_already()):
                self.initialized_layers_, self.skipped_layers_ = start.set_layers(), start.skipped
                copy_state(start.probe.module, start.steps, module)
                callback.warn_if_unscaled(start.input_rms)
                return
        self.initialized_layers_, self.skipped_layers_ = [], dict.fromkeys(settable, _LOADED)

    def _prepare(
        self, module: nn.Module | None, source: Source, y: Any, task: str, kept: dict[str, str]
    ) -> Initialization:
        """Plan the run on a copy of the module. `kept` says why some parameters must stay."""
        check_choice("method", self.method, ["fitted", "sampled"])
        check_choice("readout", self.readout, list(READOUTS))
        check_choice("task", self.task, TASKS)
        check_count("n_landmarks", self.n_landmarks)
        check_count("max_samples", self.max_samples, also=["auto"])
        device, generator = resolve_device(self.device), generator_for(self.random_state)
        sample = Sample(source, module, self.max_samples, generator)
        targets = encode(sample.labels if y is None else y, task)
        check_consistent_length(range(sample.n_total), targets.values)

        if module is None:
            module = mlp(
                sample.two_rows, self.hidden_layer_sizes, count_outputs(targets), generator
            )
        else:
            module = eval_copy(module, device or place_for_copy(weights_of(module)))
        for name, parameter in module.named_parameters():
            parameter.requires_grad &= name not in kept
        probe = ShapeProbe(module.to(device), sample.two_rows)
        params = InitParams(*(getattr(self, name) for name in InitParams._fields))
        self.task_ = targets.task
        self.classes_: Any = targets.classes
        return Initialization(probe, sample, targets, params, generator, kept)

    def _validate(self, X: Any, *, reset: bool) -> Any:
        return validate(self, X, reset=reset, plain=self.network is None)

    def _hidden_pooling(self) -> Callable[[Tensor], Tensor]:
        if self._head is None:
            return _unchanged
        return partial(mean_vector, self.module_.get_submodule(self._head))

    def _reader(self, X: Any, *, hidden: bool) -> tuple[LayerExtractor, Any]:
        """Return an extractor of the last hidden layer or of the output, and X as it takes it."""
        extractor = self._fitted_extractor()
        X = self._validate(X, reset=False)
        name, pooling = (0, self._hidden_pooling()) if hidden else (-1, _unchanged)
        if not extractor.plan:  # A pickle of 0.1.0 has none, and only rows can give one.
            network = make_pipeline(*extractor.transformers, self.module_)
            extractor = replace(extractor, network=network).fit(X)
        return extractor.select([extractor.layers[name]], pooling), X

    def _predictions(self, outputs: np.ndarray) -> np.ndarray:
        if self.classes_ is None:
            return outputs[:, 0] if outputs.shape[1] == 1 else outputs
        return self.classes_[class_probabilities(outputs, self.classes_, self._link).argmax(1)]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _only_layer(block: dict[str, Tensor]) -> np.ndarray:
    (rows,) = block.values()
    return to_numpy(rows)
