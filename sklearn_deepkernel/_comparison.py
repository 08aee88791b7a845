"""Which of several networks to use, at which layer, and whether the difference is real."""

import copy
import gc
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ._analysis.significance import Observations
from ._analysis.tasks import make_task
from ._base import VersionedEstimator, clone_with
from ._comparing.costs import milliseconds_per_row, parameter_counts
from ._comparing.differences import LayerScores, compare_layers, selection_bias
from ._comparing.rows import SameSplits, fingerprints_as_given, task_of
from ._display.comparison_summary import summarise_comparison
from ._display.table import SummaryTable
from ._models.pickling import portable
from ._models.pretrained import is_name
from ._models.templates import clone_template
from ._predictors import LayerKernelClassifier, LayerKernelRegressor
from ._utils.checks import check_flag
from ._utils.modes import default_modes
from ._utils.progress import progress
from ._utils.randomness import seed_of
from ._utils.targets import encode

_READING = ("train_network", "batch_size", "dtype", "device", "verbose")
_SHARED = ("kernel", "standardize", "cv", "solver", *_READING)
_BY_NETWORK = ("layers", "pooling")
_OF_THE_DATA = ("classes_", "n_features_in_", "feature_names_in_", "baseline_error_", "held_out_")
_FROM_THE_BEST = (*_OF_THE_DATA, "error_se_")
# A garbage collection takes longer than judging a network of fewer parameters than this.
_LARGE = 10**6


def _has_classes(comparison: "NetworkComparison") -> bool:
    return vars(comparison).get("task_", comparison.task) != "regression"


class NetworkComparison(VersionedEstimator):
    """Judge every layer of several networks on the same held-out rows, and keep the best model.

    Each network in turn gets a :class:`LayerKernelClassifier` or :class:`LayerKernelRegressor`.
    Only the best so far stays in memory. The best is the layer with the lowest held-out loss, and
    all others are paired with it row by row, which shows far smaller differences than their
    standard errors would.

    A network that fails is reported, and the others' results stand. So do the finished results
    after Ctrl-C.

    Parameters
    ----------
    networks : list of names, or dict
        Hugging Face names or folders; or a dict from a name of your own to anything that
        ``network=`` takes, None included. All get the same X, and none is changed.
    layers, pooling : as in :class:`KernelRelevantDimension`, or a dict of those, default="auto"
        A dict goes by the networks' names, and those that it leaves out get "auto".
    task : {"auto", "classification", "regression"}, default="auto"
        As in :class:`KernelRelevantDimension`.
    kernel, standardize, cv, class_weight, solver
        As in :class:`LayerKernelClassifier`. A splitter is asked once, for all networks.
    train_network : bool, default=False
        Train a clone of each skorch net on one half of the rows, and judge all on the other.
    batch_size, dtype, device, random_state, verbose
        As in :class:`LayerKernelClassifier`.

    Attributes
    ----------
    results_ : dict of ndarray
        Columns like ``cv_results_``, with a line for each "network" and "layer":

        - "error", "error_se": the held-out error and its standard error.
        - "difference", "difference_low", "difference_high": the error minus the best's, and a
          paired 95% interval for that.
        - "loss": the held-out log loss or squared error, which decides.
        - "tied_with_best": whether a paired test of the loss fails to tell it from the best,
          allowing for all the layers that were tried.
        - "beats_baseline": whether it is clearly better than the best constant answer.
        - "n_parameters", "ms_per_row": what the network needs to reach the layer. The time is that
          of a batch of rows of typical length, without their preparation.
    best_network_, best_layer_, best_index_
        The line with the lowest loss.
    cheapest_index_ : int
        The line with the fewest parameters among those that tie with it.
    best_estimator_ : LayerKernelClassifier or LayerKernelRegressor
        The best network's model, fitted on all rows. It may mix several layers.
    error_, error_se_ : float
        That model's error on new rows, allowing for the choice of network too.
    failures_ : dict
        Why each network that has no results has none.
    losses_, row_errors_ : ndarray of shape (n_lines, n_rows)
        Each line's held-out loss and error for each row, for tests of your own.
    task_, classes_, baseline_error_, held_out_
        As in :class:`KernelRelevantDimension`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from sklearn_deepkernel import NetworkComparison
    >>> networks = {"keeps all": nn.Identity(), "keeps little": nn.Threshold(6, 0)}
    >>> comparison = NetworkComparison(networks, layers="output").fit(*load_iris(return_X_y=True))
    >>> comparison.best_network_, comparison.results_["tied_with_best"].tolist()
    ('keeps all', [True, False])
    """

    __module__ = "sklearn_deepkernel"
    # Groups that a user routes are never silently dropped.
    __metadata_request__fit: ClassVar = {"groups": True}

    results_: dict[str, np.ndarray]
    best_estimator_: Any

    def __init__(
        self,
        networks: Sequence[Any] | Mapping[Any, Any],
        *,
        layers: Any = "auto",
        task: str = "auto",
        kernel: str = "auto",
        standardize: bool | str = "auto",
        cv: Any = "auto",
        class_weight: str | dict[Any, float] | None = None,
        solver: str = "auto",
        train_network: bool = False,
        pooling: Any = "auto",
        batch_size: int | str = "auto",
        dtype: Any = None,
        device: Any = None,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.networks = networks
        self.layers = layers
        self.task = task
        self.kernel = kernel
        self.standardize = standardize
        self.cv = cv
        self.class_weight = class_weight
        self.solver = solver
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @default_modes()
    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Judge each layer of each network.

        y may be left out when a Dataset or DataLoader carries the labels. Rows with the same
        entry of `groups`, such as one patient's, are held out together.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        in_search = self.__dict__.pop("_is_clone", False)
        check_flag("verbose", self.verbose, also=["auto"])
        verbose = False if in_search and self.verbose == "auto" else self.verbose
        task, seed = task_of(X, y, self.task), seed_of(self.random_state)
        networks = self._named_networks()
        fingerprints = None if self.train_network else fingerprints_as_given(X)
        cv = self.cv if isinstance(self.cv, str | Integral | None) else SameSplits(self.cv)
        judged: dict[Any, LayerScores] = {}
        failures: dict[Any, str] = {}
        try:
            for name in progress(networks, len(networks), "Comparing networks", verbose):
                model = self._predictor(name, networks[name], task, seed)
                if failures or any(one.n_parameters.max() > _LARGE for one in judged.values()):
                    gc.collect()  # Tracebacks and a network's own hooks may hold it in a cycle.
                try:
                    scores = _judge(model, X, y, groups, fingerprints, cv=cv, verbose=verbose)
                except Exception as error:
                    failures[name] = f"{type(error).__name__}: {error}"
                    if len(failures) < len(networks):
                        continue
                    if len(set(failures.values())) == 1:  # As with a fault in X or y.
                        raise
                    raise ValueError(f"No network could be judged.{_listed(failures)}") from error
                self._publish(name, model, scores, judged, seed)
        except KeyboardInterrupt:
            if in_search or not judged:
                raise
            left = [name for name in networks if name not in judged and name not in failures]
            failures |= dict.fromkeys(left, "Interrupted before it was judged.")
        finally:
            if judged:
                self.task_, self.failures_ = task, failures
        if failures:
            warnings.warn(f"These networks have no results:{_listed(failures)}", stacklevel=3)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the answers of `best_estimator_`."""
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    @available_if(_has_classes)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of `best_estimator_`, for each of `classes_`."""
        check_is_fitted(self)
        return self.best_estimator_.predict_proba(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy, or the R², of `best_estimator_`."""
        check_is_fitted(self)
        return self.best_estimator_.score(X, y, sample_weight=sample_weight)

    def summary(self) -> SummaryTable:
        """Return a table with each network's best layer, and the cheapest that ties with the best.

        It is text, which a notebook shows as HTML.
        """
        check_is_fitted(self)
        return summarise_comparison(self)

    def _named_networks(self) -> dict[Any, Any]:
        given: Any = self.networks
        if isinstance(given, Mapping):
            networks = dict(given)
        elif isinstance(given, Collection) and not is_name(given) and all(map(is_name, given)):
            networks = {str(os.fspath(name)): name for name in given}
        else:
            raise TypeError(
                "networks must be a list of Hugging Face names, or a dict such as "
                f"{{'small': module, 'large': other}}; got {given!r:.80}."
            )
        if not networks or len(networks) < len(given):
            raise ValueError(f"networks must hold one or more, each once; got {given!r}.")
        for key in _BY_NETWORK:
            value = getattr(self, key)
            if isinstance(value, Mapping) and not value.keys() <= networks.keys():
                raise ValueError(
                    f"A dict of {key} goes by the names {list(networks)}; got {value}."
                )
        return networks

    def _predictor(self, name: Any, network: Any, task: str, seed: int) -> Any:
        """Build it anew: clones would share a search, which keeps their models loaded."""
        params = {key: getattr(self, key) for key in (*_SHARED, *_BY_NETWORK)}
        for key in _BY_NETWORK:
            if isinstance(params[key], Mapping):
                params[key] = params[key].get(name, "auto")
        if task == "classification":
            params["class_weight"] = self.class_weight
            return LayerKernelClassifier(network, random_state=seed, **params)
        if self.class_weight is not None:
            raise ValueError("class_weight needs classes, but the task is regression. See `task`.")
        return LayerKernelRegressor(network, random_state=seed, **params)

    def _publish(
        self, name: Any, model: Any, scores: LayerScores, judged: dict[Any, LayerScores], seed: int
    ) -> None:
        """Publish the comparison so far, so that nothing which comes later can lose it."""
        best = vars(self).get("best_estimator_", model)
        _check_same_rows(name, model, best)
        observations, so_far = Observations(*model._observations), judged | {name: scores}
        task = make_task(encode(model.targets_, model._task), self.class_weight)
        fitted = compare_layers(so_far, observations, task)
        best = model if fitted["best_network_"] == name else best
        for key in _FROM_THE_BEST:
            self.__dict__.pop(key, None)
        fitted |= {key: value for key, value in vars(best).items() if key in _FROM_THE_BEST}
        fitted["error_"] = best.error_ + selection_bias(so_far, observations, seed)
        self.__dict__.update(fitted, best_estimator_=best)
        judged[name] = scores

    def __sklearn_clone__(self) -> Self:
        """Keep the networks themselves, whose weights a clone of a skorch net would lose."""
        twin = clone_with(self, networks=copy.copy(self.networks))
        twin._is_clone = True
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(self.networks, Mapping):
            stored = clone_template if self.train_network else portable
            state["networks"] = {name: stored(one) for name, one in self.networks.items()}
        return state

    def __sklearn_is_fitted__(self) -> bool:
        return "best_estimator_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = tags.input_tags.three_d_array = True
        # Until y has been seen it counts as a classifier, so that folds of classes are stratified.
        if _has_classes(self):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
            tags.target_tags.multi_output = True
        return tags


def _judge(
    model: Any, X: Any, y: Any, groups: Any, fingerprints: Any, **while_fitting: Any
) -> LayerScores:
    """Fit a predictor, and return how its layers do and what they cost."""
    own = {key: getattr(model, key) for key in while_fitting}
    extractor = model.set_params(**while_fitting)._fit(X, y, groups, fingerprints)
    model.set_params(**own)
    return LayerScores(
        np.array(model.layers_),
        model.errors_,
        model.errors_se_,
        parameter_counts(extractor),
        milliseconds_per_row(extractor, X),
        model.row_errors_,
        model.losses_,
    )


def _check_same_rows(name: Any, model: Any, earlier: Any) -> None:
    rows = ((one.targets_, *one._observations) for one in (model, earlier))
    if not all(map(np.array_equal, *rows)):
        raise ValueError(
            f"{name!r} got other rows than the networks before it, so they cannot be paired. X "
            "must give the same rows and targets, in one order, each time that it is read. If "
            "the networks' own steps make copies of different rows, pass groups."
        )


def _listed(failures: Mapping[Any, str]) -> str:
    return "".join(f"\n- {name}: {reason}" for name, reason in failures.items())
