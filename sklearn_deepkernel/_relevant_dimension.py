"""The layer-wise kernel analysis of Montavon, Braun and Müller (2011)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ._analysis import scoring
from ._analysis.folds import fingerprints_of
from ._analysis.layers import (
    AnalysisSetup,
    LayerAnalysis,
    analyse_layer,
    dims_to_try,
    for_each_layer,
)
from ._analysis.results import Curves, fitted_attributes
from ._analysis.ridge.layer_kernels import LayerKernels, Term, model_outputs, model_state
from ._analysis.ridge.search import WholeKernelParams
from ._analysis.setup import LabelledLayers, ValidationSetup
from ._analysis.tasks import Classification
from ._analysis.validation import Validation
from ._base import NetworkEstimator
from ._display.summary import SummaryTable, summarise
from ._kpca.decomposition import Decomposition, KernelPCAParams
from ._kpca.projection import project, projection_state
from ._layers.extractor import LayerExtractor, Reading
from ._models.unwrapping import ends_in_skorch_net
from ._utils.arrays import to_numpy
from ._utils.checks import check_choice, check_each, check_flag, check_fraction, check_positive
from ._utils.modes import default_modes
from ._utils.randomness import seed_of
from ._utils.targets import TASKS, check_classes_seen, check_targets


class KernelRelevantDimension(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """Measure how simply and how accurately each layer of a network represents a task.

    *How simply:* for each layer, a linear model is fitted on the d leading kernel principal
    components. Its training error bounds the curve e(d) from below, and its cross-validated error
    from above. *How accurately:* the curve's end point is the held-out error of the whole kernel,
    under ridge regression. That chooses the best layer, and is the model of `predict`.

    To choose a layer, fit on rows that the network was not trained on: on its training rows, a
    layer that memorised the labels looks perfect. An instance also works as ``scoring=``.

    Parameters
    ----------
    network : str, path, nn.Module, skorch net, Pipeline ending in one, or None, default=None
        As in :class:`LayerKernelPCA`. With None, X is the representation already.
    layers : "auto", str, int or a sequence of those, default="auto"
        Names from `list_layers`, globs, or indices of direct children. "auto" is the input and
        the network's natural stages.
    n_components : "auto", int, sequence of int or None, default="auto"
        The d to try: exactly a sequence, or a log-spaced grid up to an int. "auto" goes up to 50
        or twice the classes, but at most to 200 and to a quarter of the rows. An int or a sequence
        asks for the paper's analysis alone: no whole kernel, and a relevant dimension sought
        only that far. None is "auto", with that dimension sought exactly at every width.
    kernel : {"rbf", "laplace", "linear"}, default="rbf"
        As in `LayerKernelPCA`.
    standardize : bool or "auto", default="auto"
        Whether a layer's columns get unit variance. "auto" tries both where `n_components` and
        `sigma` are automatic, and is False otherwise.
    sigma : "auto", float or sequence of float, default="auto"
        The kernel's widths. "auto" takes `quantiles` of each layer's non-zero distances for
        the curves, and tunes the whole kernel's.
    quantiles : sequence of float, default=(0.1, 0.5, 0.9)
        The quantiles that ``sigma="auto"`` takes.
    cv : "auto", int, splitter or iterable of splits, default="auto"
        "auto" holds out one row or group at a time from the whole kernel. For the curves it is two
        folds, repeated up to five times where rows are few. Those and an int's are shuffled and
        stratified, and keep together a group's rows, or else copies of a row.
    task : {"auto", "classification", "regression"}, default="auto"
        "auto" takes text and categories as classes, and fractions as regression. Whole numbers
        are judged by how they repeat, and refused where that is ambiguous.
    C : float, default=100.0
        The inverse penalty of the softmax model, as in `LogisticRegression`.
    class_weight : "balanced", dict or None, default=None
        Weights both the model and the error.
    method : {"tcm", "loo"}, default="tcm"
        The relevant dimension's criterion: the two-component model, or leave-one-out error.
    center : bool, default=True
        False uses the kernel as the paper writes it, with no intercept and y not centred.
    metric : {"error", "area", "dimension"}, default="error"
        What a scorer returns the negative of: the best layer's error, the lowest mean of a
        curve, or the best layer's relevant dimension (the number of rows if it is no better than
        chance).
    solver : {"auto", "exact", "nystrom"}, default="auto"
        As in `LayerKernelPCA`. For the whole kernel, as in `LayerKernelClassifier`; beyond 4,096
        rows, "auto" seeks its relevant dimension among Nyström's components.
    train_network : bool, default=False
        Train a clone of the skorch net on half the rows, and analyse the other half.
    pooling, batch_size, dtype, device, cache
        As in `LayerKernelPCA`.
    n_jobs : int or None, default=None
        Workers that layers are spread over. One worker already uses all cores.
    random_state : int, RandomState or None, default=0
        Seeds the folds, a template and Nyström's landmarks. None is a fixed seed.
    verbose : bool or "auto", default="auto"
        "auto" shows progress of long work on a terminal or in a notebook, outside searches.

    Attributes
    ----------
    layers_ : list of str
        In execution order.
    errors_, errors_se_ : ndarray of shape (n_layers,)
        Each layer's held-out error and its standard error: the whole kernel's, or with explicit
        `n_components` the curve's lowest. It is the share of wrong classes, or the mean of
        ``|ŷ - y|²``.
    losses_, row_errors_ : ndarray of shape (n_layers, n_rows)
        The held-out loss that layers are compared by, and the error, for each row. The loss is the
        log loss (the error, for explicit `n_components`), or the squared error with all targets
        counting equally. Rows that `cv` never tests have NaN.
    best_layer_, best_index_ : str, int
        The layer with the lowest loss, and its position. With explicit `n_components` it is that
        of the smallest d within one standard error of the lowest cross-validated error.
    best_sigma_, best_n_components_ : float, int
        The width and the smallest such d on the best layer's curve, which `transform` uses.
    tied_with_best_ : ndarray of bool of shape (n_layers,)
        Whether a paired test over rows, or groups, fails to tell the layer from the best.
    beats_baseline_ : ndarray of bool of shape (n_layers,)
        Whether the layer is significantly better than the best constant answer. On pure noise, at
        most 5% of analyses have any such layer.
    baseline_error_ : float
        e(0): the error of that constant answer.
    standardized_ : ndarray of bool of shape (n_layers,)
        Whether the layer's columns were standardised, for its curve and its widths too.
    whole_kernel_ : bool
        Whether `errors_` and `predict` are the whole kernel's.
    held_out_ : {"rows", "copies", "groups", "sentences", "splits"}
        What was held out together.
    dims_ : ndarray of shape (n_dims,)
        The d that were tried.
    train_errors_, cv_errors_, cv_errors_se_, sigmas_ : ndarray of shape (n_layers, n_dims)
        The curves, the standard error of the cross-validated one, and the width that each d kept.
    relevant_dimensions_, noise_levels_ : ndarray of shape (n_layers,)
        The components that carry the labels' signal; and the share of labels that projecting
        on them changes, or of y's variance that it leaves.
    relevant_dimension_intervals_ : ndarray of shape (n_layers, 2)
        A 95% interval for the dimension. It grows with the rows, so compare it on equal rows.
    dimension_reached_ : ndarray of bool of shape (n_layers,)
        False where the dimension is only a lower bound, because the search ended there.
    denoised_targets_ : ndarray of shape (n_layers, n_rows) or (n_layers, n_rows, n_outputs)
        That projection, in the user's labels.
    spectra_ : ndarray of shape (n_layers, n_components)
        Each component's share of the labels; NaN past the numerical rank.
    noise_beds_ : ndarray of shape (n_layers,)
        The mean share of the components past the relevant dimension.
    alignments_, effective_ranks_ : ndarray of shape (n_layers,)
        At the middle width: the centred kernel-target alignment, and ``(Σλ)² / Σλ²``.
    results_ : dict of ndarray
        One entry for each layer and d, in columns like ``cv_results_``.
    task_ : {"classification", "regression"}
    classes_, class_counts_ : ndarray of shape (n_classes,), or None for regression
    targets_ : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        The targets of the rows analysed, in the order of `denoised_targets_`.
    analysed_rows_ : ndarray of int of shape (n_rows,), or None
        Their positions in X: all, unless half trained a template. None if a loader shuffled them.
    solver_ : {"exact", "nystrom"}
        "nystrom" if any kernel was approximated.
    approximation_errors_ : ndarray of shape (n_layers,)
        As ``LayerKernelPCA.approximation_error_``, at the worst width.
    module_ : nn.Module or None
        An eval-mode copy of the network.
    pooling_ : dict
        The pooling that each layer got.

    References
    ----------
    Montavon, Braun and Müller (2011). Kernel Analysis of Deep Networks. JMLR 12, 2563-2581.

    Braun, Buhmann and Müller (2008). On Relevant Dimensions in Kernel Feature Spaces. JMLR 9.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn_deepkernel import KernelRelevantDimension
    >>> X, y = load_iris(return_X_y=True)
    >>> analysis = KernelRelevantDimension(n_components=[1, 2, 5]).fit(X, y)
    >>> analysis.cv_errors_.shape
    (1, 3)
    >>> bool(analysis.cv_errors_.min() < 0.1 < analysis.baseline_error_)
    True
    """

    __module__ = "sklearn_deepkernel"
    _kernel_features = "ordered"  # A scorer probes these columns as they are.
    # Groups that a user routes are never silently dropped. A scorer's request is that of `score`.
    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__score: ClassVar = {"groups": True}

    layers_: list[str]
    dims_: np.ndarray
    classes_: np.ndarray | None
    best_index_: int
    errors_: np.ndarray

    def __init__(
        self,
        network: Any = None,
        *,
        layers: str | int | Sequence[str | int] = "auto",
        n_components: str | int | Sequence[int] | None = "auto",
        kernel: str = "rbf",
        standardize: bool | str = "auto",
        sigma: str | float | Sequence[float] = "auto",
        quantiles: Sequence[float] = (0.1, 0.5, 0.9),
        cv: Any = "auto",
        task: str = "auto",
        C: float = 100.0,
        class_weight: str | dict[Any, float] | None = None,
        method: str = "tcm",
        center: bool = True,
        metric: str = "error",
        solver: str = "auto",
        train_network: bool = False,
        pooling: Any = "auto",
        batch_size: int | str = "auto",
        dtype: Any = None,
        device: Any = None,
        cache: bool = True,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.network = network
        self.layers = layers
        self.n_components = n_components
        self.kernel = kernel
        self.standardize = standardize
        self.sigma = sigma
        self.quantiles = quantiles
        self.cv = cv
        self.task = task
        self.C = C
        self.class_weight = class_weight
        self.method = method
        self.center = center
        self.metric = metric
        self.solver = solver
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @default_modes()
    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Analyse each layer.

        y may be left out when a Dataset or DataLoader carries the labels. It may also have a
        target for each token: as lists, or as a matrix with -100 where there is none. Rows with the
        same entry of `groups`, such as one patient's, stay on one side of every split.
        """
        extractor = self._new_extractor(self.layers, keep_sparse=True, token_targets=True)
        data, setup = self._read(extractor, X, y, groups)
        analyses = for_each_layer(analyse_layer, data.reading, setup)
        self.__dict__.update(fitted_attributes(analyses, setup))
        self.best_layer_ = self.layers_[self.best_index_]
        self.held_out_, self.analysed_rows_ = data.held_out, data.rows
        self._keep_best_model(list(analyses.values()), data, setup)
        self._keep_extractor(extractor, [self.best_layer_])
        return self

    @default_modes()
    def transform(self, X: Any) -> np.ndarray:
        """Return the best layer's whitened components, `best_n_components_` for each row."""
        extractor = self._fitted_extractor()
        components = partial(project, self._projection, self.cache)
        return extractor.apply(components, self._validate(X, reset=False))

    @default_modes()
    def predict(self, X: Any) -> np.ndarray:
        """Return the answer of the best layer's model."""
        return self._fitted_extractor().apply(self._answer, self._validate(X, reset=False))

    @default_modes()
    def score(self, X: Any, y: Any = None, groups: Any = None, sample_weight: Any = None) -> float:
        """Return minus the error of `predict`, weighted by `class_weight`. Groups play no part."""
        extractor = self._fitted_extractor()
        answers, y, sample_weight = extractor.apply_with_targets(
            self._answer, self._validate(X, reset=False), y, sample_weight
        )
        y = check_targets(y)
        if y.shape != answers.shape:
            raise ValueError(f"y has shape {y.shape}, but the predictions have {answers.shape}.")
        if self.classes_ is None:
            errors = np.square(answers - y).reshape(len(y), -1).sum(axis=1)
            return -float(np.average(errors, weights=sample_weight))
        check_classes_seen(self.classes_, y)
        labels, indices = np.unique(y, return_inverse=True)
        weights = np.array([self._class_weights.get(label, 1.0) for label in labels.tolist()])
        weights = weights[indices] * (1 if sample_weight is None else np.asarray(sample_weight))
        return -float(np.average(answers != y, weights=weights))

    def summary(self) -> SummaryTable:
        """Return a table with one line for each layer: text, which a notebook shows as HTML."""
        check_is_fitted(self)
        return summarise(self)

    @default_modes()
    def __call__(self, estimator: Any, X: Any, y: Any = None, groups: Any = None) -> float:
        """Score a fitted estimator by its representation of these rows. Higher is better.

        That is a skorch net's layers (without the input, unless `layers` names it), a
        transformer's output, or either at the end of a Pipeline. The scorer keeps no state.
        """
        if self.network is not None:
            raise ValueError(
                "A scorer analyses the estimator that it is given: leave network=None."
            )
        analysis = clone(self).set_params(cache=False, verbose=self.verbose is True)
        if isinstance(estimator, torch.nn.Module) or ends_in_skorch_net(estimator, fitted=True):
            reading, setup = analysis.set_params(network=estimator)._read_stages(X, y, groups)
            return -scoring.figure(self.metric, reading, setup, kind=None)
        features, transformer = scoring.transformed(estimator, X)
        if transformer is None:
            raise TypeError(
                "This scorer needs a fitted skorch net, a transformer, or a Pipeline with one of "
                f"those; got {type(estimator).__name__}, which has no representation to analyse."
            )
        kind = getattr(transformer, "_kernel_features", None)
        reading, setup = analysis._read_stages(features, y, groups, fingerprints_of(X))
        return -scoring.figure(self.metric, reading, setup, kind)

    def _read(
        self, extractor: LayerExtractor, X: Any, y: Any, groups: Any, fingerprints: Any = None
    ) -> tuple[LabelledLayers, AnalysisSetup]:
        """Check everything that can be checked, and only then run the network."""
        self._check_parameters()
        folds = ValidationSetup(self.task, self.class_weight, self.cv, seed_of(self.random_state))

        def require_memory(validation: Validation) -> None:
            self._setup(validation, folds).require_memory()

        X = self._validate(X, reset=True)
        data = folds.read(extractor, X, y, groups, require_memory, fingerprints)
        setup = self._setup(data.validation, folds)
        has_copies = data.held_out == "copies"
        return data, setup._replace(has_copies=has_copies, verbose=extractor.verbose)

    def _check_parameters(self) -> None:
        if isinstance(self.sigma, str):
            check_positive("sigma", self.sigma, also=["auto"])
        else:
            check_each(check_positive, "sigma", np.atleast_1d(self.sigma).tolist())
        check_each(check_fraction, "quantiles", self.quantiles)
        check_flag("standardize", self.standardize, also=["auto"])
        check_choice("task", self.task, TASKS)
        check_positive("C", self.C)
        check_choice("method", self.method, ("tcm", "loo"))
        check_choice("metric", self.metric, scoring.METRICS)
        check_flag("verbose", self.verbose, also=["auto"])
        if not (self.n_jobs is None or (isinstance(self.n_jobs, Integral) and self.n_jobs != 0)):
            raise ValueError(f"n_jobs must be None or a non-zero integer; got {self.n_jobs!r}.")

    def _setup(self, validation: Validation, folds: ValidationSetup) -> AnalysisSetup:
        n, dims = len(validation.clusters), dims_to_try(self.n_components, validation)
        standardize = self.standardize != "auto" and bool(self.standardize)
        kpca = KernelPCAParams(
            self.kernel, standardize, self.center, self.solver, folds.seed, self.cache
        )
        whole = None
        if self.n_components is None or isinstance(self.n_components, str):
            scalings, sigmas = ["standard" if standardize else "none"], None
            if not isinstance(self.sigma, str):
                sigmas = sorted(set(np.atleast_1d(self.sigma).astype(float).tolist()))
            elif self.standardize == "auto":
                scalings.append("standard")
            quantile = sorted(self.quantiles)[len(self.quantiles) // 2]
            whole = WholeKernelParams(
                [self.kernel], scalings, sigmas, quantile, self.solver, folds.seed
            )
        return AnalysisSetup(
            validation,
            folds.in_folds(validation, 2, repeats=min(5, max(1, 1000 // n))),
            dims,
            max(dims[-1], n // 2 if self.n_components is None else 0),
            self.sigma,
            self.quantiles,
            float(self.C),
            self.method,
            kpca,
            whole,
            is_automatic=isinstance(self.n_components, str),
            n_jobs=self.n_jobs,
        )

    def _keep_best_model(
        self, analyses: list[LayerAnalysis], data: LabelledLayers, setup: AnalysisSetup
    ) -> None:
        best, task = analyses[self.best_index_], setup.validation.task
        rivals = [best] if best.whole else analyses
        _, j = Curves([layer.curve for layer in rivals], setup.curve_validation).simplest_choice()
        point, self.best_n_components_ = best.curve[j], setup.dims[j]
        self.best_sigma_, spectrum = best.sigmas[point.basis], best.spectra[point.basis]

        layer = LayerKernels(data.reading.activations[self.best_layer_], data.reading.device)
        params = replace(setup.kpca, standardize=best.standardized)
        scales = np.full(setup.dims[j], len(layer.rows) ** 0.5, to_numpy(spectrum.values).dtype)
        decomposition = Decomposition(layer.rows, layer.device, params)
        self._projection = projection_state(decomposition, spectrum, scales)
        self._class_weights = task.class_weights() if isinstance(task, Classification) else {}
        self._weights, self._intercept, self._model = point.weights, point.intercept, None
        if best.whole is not None and best.choice is not None:
            self._model = model_state(
                {self.best_layer_: Term(layer, best.choice)}, *best.whole.model
            )
            stored = self._model["layers"][self.best_layer_]
            if _same_array(stored["anchors"], self._projection["anchors"]):
                stored["anchors"] = self._projection["anchors"]

    def _answer(self, block: dict[str, Any]) -> np.ndarray:
        if self._model is None:
            components = project(self._projection, self.cache, block)
            outputs = components[:, : len(self._weights)] @ self._weights + self._intercept
        else:
            outputs = model_outputs(self._model, block)
        if self.classes_ is not None:
            return self.classes_[outputs.argmax(axis=1)]
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _read_stages(
        self, X: Any, y: Any = None, groups: Any = None, fingerprints: Any = None
    ) -> tuple[Reading, AnalysisSetup]:
        """Read for a scorer or a monitor. The input never improves, so "auto" leaves it out."""
        extractor = self._new_extractor(self.layers, keep_sparse=True, token_targets=True)
        data, setup = self._read(extractor, X, y, groups, fingerprints)
        layers = data.reading.activations
        if self.network is not None and np.array_equal(self.layers, "auto") and len(layers) > 1:
            layers.pop("input", None)
        return data.reading, setup

    @property
    def _n_features_out(self) -> int:
        return self.best_n_components_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _same_array(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) and a.dtype == b.dtype and np.array_equal(a, b)
