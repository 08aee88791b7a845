"""Kernel machines on the best layers of a network."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from ._analysis.results import baseline_error, compare_whole_kernels
from ._analysis.ridge.layer_kernels import model_outputs
from ._analysis.ridge.mixture import fit_mixture, held_out_answers, shrunk_state
from ._analysis.ridge.search import WholeKernelParams
from ._analysis.setup import ValidationSetup
from ._analysis.validation import Validation
from ._base import NetworkEstimator
from ._display.summary import SummaryTable, summarise_predictor
from ._kernels.kernels import KERNELS
from ._kpca.decomposition import SOLVERS
from ._layers.extractor import LayerExtractor
from ._layers.tokens import is_token_targets
from ._utils.checks import check_choice, check_flag
from ._utils.modes import default_modes
from ._utils.randomness import seed_of
from ._utils.targets import check_targets

_Layers = str | int | Sequence[str | int]


class _LayerKernelPredictor(NetworkEstimator):
    """What the classifier and the regressor share."""

    # Groups that a user routes are never silently dropped.
    __metadata_request__fit: ClassVar = {"groups": True}

    _task: ClassVar[str]
    layers: _Layers
    kernel: str
    standardize: bool | str
    cv: Any
    solver: str
    random_state: Any
    verbose: bool | str
    errors_: np.ndarray
    best_index_: int

    @default_modes()
    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Judge each layer, and fit a model on the best.

        y may be left out when a Dataset or DataLoader carries the labels. It may also have a
        target for each token: as lists, or as a matrix with -100 where there is none. Rows with the
        same entry of `groups`, such as one patient's, are held out together.
        """
        self._fit(X, y, groups)
        return self

    def _fit(self, X: Any, y: Any, groups: Any, fingerprints: Any = None) -> LayerExtractor:
        """Fit, and return the extractor of every layer. `fingerprints` are those of X's rows."""
        extractor = self._new_extractor(self.layers, keep_sparse=True, token_targets=True)
        params = self._params()
        setup = ValidationSetup(self._task, vars(self).get("class_weight"), self.cv, params.seed)
        X = self._validate(X, reset=True)
        data = setup.read(
            extractor, X, self._check_y(y), groups, partial(_check, params), fingerprints
        )
        (activations, _, device, *_), validation = data.reading, data.validation

        mixture = fit_mixture(activations, device, validation, params, extractor.verbose)
        answers = held_out_answers(mixture, activations, device, validation, params)

        self.__dict__.update(compare_whole_kernels(list(mixture.judgements.values()), validation))
        state = shrunk_state(mixture.state, answers.shrinkage, validation.task.constant_output)
        if answers.is_in_doubt and data.held_out == "copies" and _will_recur(validation.clusters):
            # Nothing carries over to unseen rows, but a model can still know those that come again.
            by_row = Validation(validation.task, np.arange(len(validation.clusters)))
            mixture = fit_mixture(activations, device, by_row, params)
            state = mixture.state
        self.layers_ = list(activations)
        self.best_layer_ = self.layers_[self.best_index_]
        self.layer_weights_ = np.array([mixture.weights.get(name, 0.0) for name in self.layers_])
        self.kernels_, self.scalings_, self.sigmas_ = map(
            np.array, zip(*mixture.choices.values(), strict=True)
        )
        self.alpha_ = mixture.penalty * float(validation.task.weights.mean())
        self.solver_, self.baseline_error_ = mixture.solver, baseline_error(validation)
        self.error_, self.error_se_ = answers.error, answers.standard_error
        self.targets_ = validation.task.for_users(validation.task.values)
        self.held_out_, self.analysed_rows_ = data.held_out, data.rows
        self._keep_held_out(answers.outputs, answers.validation)
        self._model, self._observations = state, tuple(validation.observations)
        self._keep_extractor(extractor, list(mixture.weights))
        return extractor

    @default_modes()
    def predict(self, X: Any) -> np.ndarray:
        """Return the answer for each row. The network runs only as far as the mixed layers."""
        return self._apply(self._answer, X)

    def summary(self) -> SummaryTable:
        """Return a table of each layer's held-out error, kernel and share of the model.

        It is text, which a notebook shows as HTML.
        """
        check_is_fitted(self)
        return summarise_predictor(self)

    def suspects(self) -> dict[str, np.ndarray]:
        """Rank the rows of `fit` by how much their held-out answers doubt their targets.

        Returns
        -------
        columns : dict of ndarray
            Most doubtful first: "row", the position in X; "given", the target; "suggested", the
            held-out answer; and "score". That is the probability of another class, or the
            distance in the targets' standard deviations. With a target for each token, "token"
            is the position among that row's labelled tokens.
        """
        check_is_fitted(self)
        rows = self.analysed_rows_
        if rows is None:
            raise ValueError(
                "fit read a DataLoader that shuffles, so the rows' positions are lost. "
                "Fit on one with shuffle=False."
            )
        columns = {"row": rows}
        if self._extractor.token_targets and self._extractor.plan["tokens"]:
            columns["token"] = np.arange(len(rows)) - np.searchsorted(rows, rows)
        columns |= {"given": self.targets_, "suggested": self._suggested(), "score": self._doubts}
        order = np.argsort(-self._doubts, kind="stable")[: np.isfinite(self._doubts).sum()]
        return {name: column[order] for name, column in columns.items()}

    def _params(self) -> WholeKernelParams:
        check_choice("kernel", self.kernel, ["auto", *KERNELS])
        check_flag("standardize", self.standardize, also=["auto"])
        check_choice("solver", self.solver, SOLVERS)
        check_flag("verbose", self.verbose, also=["auto"])
        scalings = ["standard" if self.standardize else "none"]
        return WholeKernelParams(
            list(KERNELS) if self.kernel == "auto" else [self.kernel],
            ["none", "standard", "ranks"] if self.standardize == "auto" else scalings,
            solver=self.solver,
            seed=seed_of(self.random_state),
        )

    def _outputs(
        self, then: Callable[[np.ndarray], np.ndarray], block: dict[str, Any]
    ) -> np.ndarray:
        return then(model_outputs(self._model, block))

    def _apply(self, then: Callable[[np.ndarray], np.ndarray], X: Any) -> np.ndarray:
        extractor = self._fitted_extractor()
        return extractor.apply(partial(self._outputs, then), self._validate(X, reset=False))

    def _score(self, metric: Callable[..., Any], X: Any, y: Any, weights: Any) -> float:
        extractor, answer = self._fitted_extractor(), partial(self._outputs, self._answer)
        X = self._validate(X, reset=False)
        answers, y, weights = extractor.apply_with_targets(answer, X, y, weights)
        return float(metric(check_targets(y), answers, sample_weight=weights))

    def _check_y(self, y: Any) -> Any:
        return y

    _doubts: np.ndarray

    def _answer(self, outputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _suggested(self) -> np.ndarray:
        raise NotImplementedError

    def _keep_held_out(self, outputs: Tensor, validation: Validation) -> None:
        raise NotImplementedError


def _will_recur(copies: np.ndarray) -> bool:
    """Tell whether new rows will mostly be copies too: few of these occur only once."""
    return bool(np.sum(np.bincount(copies) == 1) < 0.1 * len(copies))


def _check(params: WholeKernelParams, validation: Validation) -> None:
    params.require_memory(validation)
    if (
        validation.strata is not None
        and (alone := validation.clusters_of_own_class() == 1).mean() > 0.5
    ):
        raise ValueError(
            f"{alone.mean():.0%} of the rows have a class with only one distinct row or group. "
            "Held out, it leaves nothing to learn that class from, so the model cannot be tuned "
            "or calibrated. Each class needs at least 2. If equal rows are separate cases, pass "
            "groups=np.arange(len(y))."
        )


class LayerKernelClassifier(ClassifierMixin, _LayerKernelPredictor):
    """A kernel classifier on the layers of a network that serve the task best.

    Each layer gets a kernel ridge model, whose scaling, kernel, width and penalty are chosen by
    its exact held-out log loss. The best layers' kernels are then mixed, where that lowers the
    loss. No parameter needs a search, and the probabilities are calibrated.

    Like an `SVC`, a fitted model contains its training rows' features and labels.

    Parameters
    ----------
    network : str, path, nn.Module, skorch net, Pipeline ending in one, or None, default=None
        As in :class:`LayerKernelPCA`. With None this is a kernel machine for tables and embeddings.
    layers : "auto", str, int or a sequence of those, default="auto"
        The layers to choose from, as in :class:`KernelRelevantDimension`.
    kernel : {"auto", "rbf", "laplace", "linear"}, default="auto"
        "auto" chooses "rbf" or "laplace" for each layer or, up to 128 columns, "linear".
    standardize : bool or "auto", default="auto"
        Whether columns get unit variance. "auto" tries both and, on layers of up to 128 columns,
        also the columns beside their ranks.
    cv : "auto", int, splitter or iterable of splits, default="auto"
        What is held out. "auto" is one row or group at a time, with copies of a row together.
    class_weight : "balanced", dict or None, default=None
        Weights the fit, the probabilities, the loss and the error.
    solver : {"auto", "exact", "nystrom"}, default="auto"
        "auto" is exact up to 4,096 rows, or up to 16,384 for a model with many degrees of freedom
        if memory allows, and Nyström's method beyond.
    train_network : bool, default=False
        Train a clone of the skorch net on half the rows, and fit the kernels on the other half.
    pooling, batch_size, dtype, device, cache
        How the network is read, as in :class:`LayerKernelPCA`.
    random_state : int, RandomState or None, default=0
        Seeds any folds and landmarks. None is a fixed seed.
    verbose : bool or "auto", default="auto"
        "auto" shows progress of long work on a terminal or in a notebook, outside searches.

    Attributes
    ----------
    error_, error_se_ : float
        The model's error rate on new rows, allowing for all its choices, and the standard error.
    cv_proba_ : ndarray of shape (n_rows, n_classes)
        Each row's held-out probabilities, as cleanlab takes them. NaN where `cv` never tests a row.
    classes_ : ndarray of shape (n_classes,)
    layers_ : list of str
        The layers that were judged, in execution order.
    layer_weights_ : ndarray of shape (n_layers,)
        Each layer's share of the model's kernel.
    kernels_, scalings_, sigmas_ : ndarray of shape (n_layers,)
        Each layer's kernel; "none", "standard" or "ranks"; and its width in those units.
    alpha_ : float
        The ridge penalty, as in `KernelRidge`. A linear kernel is scaled to a mean diagonal of 1.
    errors_, errors_se_, losses_, row_errors_, beats_baseline_, tied_with_best_, best_layer_
        How each layer does alone, as in :class:`KernelRelevantDimension`.
    best_index_, baseline_error_, targets_, analysed_rows_, held_out_, solver_, module_, pooling_
        As in :class:`KernelRelevantDimension`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_deepkernel import LayerKernelClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = LayerKernelClassifier().fit(X[:900:2], y[:900:2])
    >>> model.error_ < 0.04 and model.score(X[1:900:2], y[1:900:2]) > 0.96
    True
    """

    __module__ = "sklearn_deepkernel"
    _task = "classification"

    def __init__(
        self,
        network: Any = None,
        *,
        layers: _Layers = "auto",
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
        cache: bool = True,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.network = network
        self.layers = layers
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
        self.cache = cache
        self.random_state = random_state
        self.verbose = verbose

    @default_modes()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, with shape (n_samples, n_classes)."""
        return self._apply(partial(scipy.special.softmax, axis=1), X)

    @default_modes()
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict`. y may be left out if X carries the labels."""
        return self._score(accuracy_score, X, y, sample_weight)

    def _check_y(self, y: Any) -> Any:
        if y is None or is_token_targets(y):
            return y
        labels = check_targets(y)
        if labels.ndim == 1 and len(getattr(y, "shape", ())) == 2:
            column_or_1d(labels[:, None], warn=True)
        if labels.dtype.kind == "f" and str(getattr(y, "dtype", "")) != "category":
            check_classification_targets(labels)
        return y

    def _answer(self, outputs: np.ndarray) -> np.ndarray:
        return self.classes_[outputs.argmax(axis=1)]

    def _suggested(self) -> np.ndarray:
        return self._answer(self.cv_proba_)

    def _keep_held_out(self, outputs: Tensor, validation: Validation) -> None:
        task: Any = validation.task
        self.classes_: np.ndarray = task.classes
        self.cv_proba_ = validation.by_row(outputs.double().softmax(dim=1))
        self._doubts = 1 - self.cv_proba_[np.arange(len(task.values)), task.values]


class LayerKernelRegressor(RegressorMixin, _LayerKernelPredictor):
    """Kernel ridge regression on the layers of a network that serve the task best.

    This is :class:`LayerKernelClassifier` for one or several real targets. Choices go by the
    held-out squared error, in which several targets count equally whatever their units. A few
    outlying targets that X does not explain decide neither the choices nor the model.

    Like an `SVR`, a fitted model contains its training rows' features and targets.

    Parameters
    ----------
    network, layers, kernel, standardize, cv, solver, train_network
        As in :class:`LayerKernelClassifier`.
    pooling, batch_size, dtype, device, cache, random_state, verbose
        As in :class:`LayerKernelClassifier`.

    Attributes
    ----------
    error_, error_se_ : float
        The mean of ``|ŷ - y|²`` on new rows, allowing for all choices, and its standard error.
    cv_predictions_ : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        Each row's held-out prediction. NaN where `cv` never tests a row.
    layers_, layer_weights_, errors_
        These and the other attributes are those of :class:`LayerKernelClassifier`.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from sklearn_deepkernel import LayerKernelRegressor
    >>> X, y = make_friedman1(600, 5, random_state=0)
    >>> LayerKernelRegressor().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.99
    True
    """

    __module__ = "sklearn_deepkernel"
    _task = "regression"

    def __init__(
        self,
        network: Any = None,
        *,
        layers: _Layers = "auto",
        kernel: str = "auto",
        standardize: bool | str = "auto",
        cv: Any = "auto",
        solver: str = "auto",
        train_network: bool = False,
        pooling: Any = "auto",
        batch_size: int | str = "auto",
        dtype: Any = None,
        device: Any = None,
        cache: bool = True,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.network = network
        self.layers = layers
        self.kernel = kernel
        self.standardize = standardize
        self.cv = cv
        self.solver = solver
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.random_state = random_state
        self.verbose = verbose

    @default_modes()
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the R² of `predict`. y may be left out if X carries the targets."""
        return self._score(r2_score, X, y, sample_weight)

    def _answer(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _suggested(self) -> np.ndarray:
        return self.cv_predictions_

    def _keep_held_out(self, outputs: Tensor, validation: Validation) -> None:
        task: Any = validation.task
        predictions = validation.by_row(outputs)
        self.cv_predictions_ = self._answer(predictions)
        self._doubts = task.standardized_distances(predictions)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
