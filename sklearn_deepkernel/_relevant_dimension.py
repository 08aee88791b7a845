"""The layer-wise kernel analysis of Montavon, Braun and Müller (2011)."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ._analysis import scoring
from ._analysis.layers import analyse_layers, best_choice, params_of
from ._analysis.results import fitted_attributes
from ._analysis.setup import Study
from ._base import NetworkEstimator
from ._display.summary import SummaryTable, summarise
from ._inputs.sources import check_distinct_rows, is_array_like, keeps_order
from ._kernels.rows import as_rows
from ._kpca.decomposition import Decomposition
from ._kpca.projection import project, projection_state
from ._layers.extractor import Reading
from ._utils.arrays import to_numpy
from ._utils.checks import check_choice, check_each, check_flag, check_fraction, check_positive
from ._utils.modes import default_modes
from ._utils.targets import TASKS, check_classes_seen, check_targets


class KernelRelevantDimension(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """Measure how simply and how accurately each layer of a network represents a task.

    For each layer and kernel width, a linear model is fitted on the d leading kernel principal
    components. Its training error bounds e(d) from below, and its cross-validated error from
    above. Each d keeps the width with the lowest cross-validated error.

    To choose a layer, fit on rows that the network was not trained on: on its training rows, a
    layer that memorised the labels looks perfect. An instance also works as ``scoring=``.

    Parameters
    ----------
    network : nn.Module, skorch net, Pipeline ending in one, or None, default=None
        It is never trained or changed, unless `train_network` makes it a template, and its
        weights survive `clone`. With None, X is the representation already.
    layers : "auto", str, int or a sequence of those, default="auto"
        Names from `list_layers`, globs, or indices of direct children. "auto" is the input and
        the network's natural stages.
    n_components : "auto", int, sequence of int or None, default="auto"
        The d to try: exactly a sequence, or a log-spaced grid up to an int. "auto" goes up to 50
        or twice the classes, but at most to 200 and to a quarter of the rows. None has that
        grid, and seeks the relevant dimension up to half the rows.
    kernel : {"rbf", "laplace", "linear"}, default="rbf"
        As in `LayerKernelPCA`.
    sigma : "auto", float or sequence of float, default="auto"
        The kernel's widths. "auto" takes `quantiles` of each layer's non-zero distances.
    quantiles : sequence of float, default=(0.1, 0.5, 0.9)
        The quantiles that ``sigma="auto"`` takes.
    cv : "auto", int, splitter or iterable of splits, default="auto"
        "auto" is two folds, repeated up to five times where rows are few. It and an int are
        shuffled and stratified, and keep groups together.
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
        What a scorer returns the negative of: the lowest error, the lowest mean of a curve, or
        the best layer's relevant dimension (the number of rows if it is no better than chance).
    solver : {"auto", "exact", "nystrom"}, default="auto"
        As in `LayerKernelPCA`.
    train_network : bool, default=False
        Train a clone of the skorch net on half the rows, and analyse the other half.
    pooling, batch_size, dtype, device, cache
        As in `LayerKernelPCA`.
    n_jobs : int or None, default=None
        Workers that layers and widths are spread over. One worker already uses all cores.
    random_state : int, RandomState or None, default=0
        Seeds the folds and Nyström's landmarks.
    verbose : bool or "auto", default="auto"
        "auto" shows progress of long work on a terminal or in a notebook, outside searches.

    Attributes
    ----------
    layers_ : list of str
        In execution order.
    dims_ : ndarray of shape (n_dims,)
        The d that were tried.
    train_errors_, cv_errors_, cv_errors_se_, sigmas_ : ndarray of shape (n_layers, n_dims)
        The share of wrong classes or the mean of ``|ŷ - y|²``; the standard error of the
        cross-validated one; and the width that each d kept.
    baseline_error_ : float
        e(0): the error of the best constant answer.
    beats_baseline_ : ndarray of bool of shape (n_layers,)
        Whether some d is better than that, by more than 2.5 standard errors of the difference.
    relevant_dimensions_, noise_levels_ : ndarray of shape (n_layers,)
        The components that carry the labels' signal; and the share of labels that projecting
        on them changes, or of y's variance that it leaves.
    dimension_reached_ : ndarray of bool of shape (n_layers,)
        False where the dimension is only a lower bound, because `n_components` cut the search.
    denoised_targets_ : ndarray of shape (n_layers, n_rows) or (n_layers, n_rows, n_outputs)
        That projection, in the user's labels.
    spectra_ : ndarray of shape (n_layers, n_components)
        Each component's share of the labels; NaN past the numerical rank.
    noise_beds_ : ndarray of shape (n_layers,)
        The mean share of the components past the relevant dimension.
    alignments_, effective_ranks_ : ndarray of shape (n_layers,)
        At the middle width: the centred kernel-target alignment, and ``(Σλ)² / Σλ²``.
    best_layer_, best_sigma_, best_n_components_ : str, float, int
        Of the choices within one standard error of the lowest cross-validated error, the one
        with the smallest d, then the lowest error.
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
        An eval-mode snapshot of the network.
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

    def __init__(
        self,
        network: Any = None,
        *,
        layers: str | int | Sequence[str | int] = "auto",
        n_components: str | int | Sequence[int] | None = "auto",
        kernel: str = "rbf",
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

        y may be left out when a Dataset or DataLoader carries the labels. Rows with the same
        entry of `groups`, such as one patient's, stay on one side of every split.
        """
        extractor = self._new_extractor(self.layers, keep_sparse=True)
        reading, study = self._read_for_study(extractor, X, y, groups)
        analyses = analyse_layers(
            reading.activations, reading.device, study, self, extractor.verbose
        )
        for name, value in fitted_attributes(analyses, study).items():
            setattr(self, name, value)
        self.analysed_rows_ = study.rows if keeps_order(X) else None

        i, j = best_choice([[choice.point for choice in a.curve] for a in analyses.values()])
        self.best_layer_: str = self.layers_[i]
        self.best_n_components_ = study.dims[j]
        point, self.best_sigma_, spectrum = analyses[self.best_layer_].curve[j]
        rows = as_rows(reading.activations[self.best_layer_])
        scales = np.full(self.best_n_components_, len(rows) ** 0.5, to_numpy(spectrum.values).dtype)
        decomposition = Decomposition(rows, reading.device, params_of(self))
        self._projection = projection_state(decomposition, spectrum, scales)
        self._weights = to_numpy(point.weights).T
        self._intercept = to_numpy(point.intercept) + study.target_offset()
        self._class_weights = study.class_weights()
        self._keep_extractor(extractor, [self.best_layer_])
        return self

    @default_modes()
    def transform(self, X: Any) -> np.ndarray:
        """Return the best choice's whitened components: shape (n_samples, best_n_components_)."""
        extractor = self._fitted_extractor()
        return extractor.apply(
            partial(project, self._projection, self.cache), self._validate(X, reset=False)
        )

    @default_modes()
    def predict(self, X: Any) -> np.ndarray:
        """Return the answer of the best choice's linear model."""
        return self._fitted_extractor().apply(self._answer, self._validate(X, reset=False))

    @default_modes()
    def score(self, X: Any, y: Any = None, groups: Any = None) -> float:
        """Return minus the error of `predict`, weighted by `class_weight`. Groups play no part."""
        extractor = self._fitted_extractor()
        answers, y = extractor.apply_with_targets(self._answer, self._validate(X, reset=False), y)
        y = check_targets(y)
        if y.shape != answers.shape:
            raise ValueError(f"y has shape {y.shape}, but the predictions have {answers.shape}.")
        if self.classes_ is None:
            return -float(np.square(answers - y).sum() / len(y))
        check_classes_seen(self.classes_, y)
        labels, indices = np.unique(y, return_inverse=True)
        weights = np.array([self._class_weights.get(label, 1.0) for label in labels.tolist()])
        return -float(np.average(answers != y, weights=weights[indices]))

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
        return scoring.score(self, estimator, X, y, groups)

    def _read_for_study(self, extractor: Any, X: Any, y: Any, groups: Any) -> tuple[Reading, Study]:
        """Check everything that can be checked, and only then run the network."""
        if not isinstance(self.sigma, str):
            check_each(check_positive, "sigma", np.atleast_1d(self.sigma).tolist())
        else:
            check_positive("sigma", self.sigma, also=["auto"])
        check_each(check_fraction, "quantiles", self.quantiles)
        check_choice("task", self.task, TASKS)
        check_choice("metric", self.metric, scoring.METRICS)
        check_flag("verbose", self.verbose, also=["auto"])
        if not (self.n_jobs is None or (isinstance(self.n_jobs, Integral) and self.n_jobs != 0)):
            raise ValueError(f"n_jobs must be None or a non-zero integer; got {self.n_jobs!r}.")
        check_distinct_rows(X)
        X = self._validate(X, reset=True)
        if self.train_network:
            X, y = extractor.at_hand(X, y)
        study = (
            None
            if y is None and not is_array_like(X) and not self.train_network
            else Study.plan(self, y, groups)
        )
        if study:
            params_of(self).require_memory(len(study.rows), study.n_components)
        split = (study.training_rows, study.rows) if study and self.train_network else None
        in_order = groups is not None or not isinstance(self.cv, str | int)
        reading = extractor.fit_read(X, y, split=split, in_order=in_order)
        return reading, study or Study.plan(self, reading.y, groups)

    def _answer(self, block: Any) -> np.ndarray:
        components = project(self._projection, self.cache, block)
        scores = components[:, : len(self._weights)] @ self._weights + self._intercept
        if self.classes_ is not None:
            return self.classes_[scores.argmax(axis=1)]
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @property
    def _n_features_out(self) -> int:
        return self.best_n_components_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
