"""Montavon's Algorithm 1 for one layer, and the end point that its curve gets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from joblib import effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed
from torch import Tensor

from .._kernels.rows import as_array, as_rows
from .._kpca.decomposition import Decomposition, KernelPCAParams
from .._kpca.feature_bases import orthonormalize
from .._kpca.spectrum import KernelStatistics, Spectrum
from .._layers.extractor import Reading
from .._utils import memory
from .._utils.arrays import to_tensor
from .._utils.checks import check_count, check_each
from .._utils.modes import default_modes
from .._utils.progress import progress
from .curves import CurvePoint, error_curve, log_grid
from .relevance import DimensionSearch, GroupDimensionSearch, Relevance
from .ridge.layer_kernels import KernelChoice, LayerKernels, Term, nystrom_basis
from .ridge.search import EXACT_ROWS, Search, WholeKernel, WholeKernelParams, landmark_count
from .tasks import Classification
from .validation import Judgement, Validation

T = TypeVar("T")


class AnalysisSetup(NamedTuple):
    """What an analysis asks of every layer."""

    validation: Validation
    """For the whole kernel. `curve_validation` has the folds of the curves."""
    curve_validation: Validation
    dims: list[int]
    n_components: int
    """How many components are found at every width."""
    sigma: Any
    quantiles: Sequence[float]
    C: float
    method: str
    kpca: KernelPCAParams
    whole: WholeKernelParams | None
    """None for the paper's analysis alone."""
    is_automatic: bool
    """Whether the relevant dimension is the whole kernel's, and one width serves a softmax."""
    n_jobs: int | None = None
    verbose: bool | str = False
    has_copies: bool = False
    """Whether the clusters are copies of rows, which are no further evidence."""

    def require_memory(self) -> None:
        """Refuse an analysis that cannot fit, whatever the layers are."""
        n, n_outputs = len(self.validation.clusters), self.validation.task.n_outputs
        self.kpca.require_memory(n, self.n_components)
        memory.require(
            8 * n * (6 * n_outputs + 3 * self.n_components + 9 * len(self.dims)),
            f"Analysing {n:,} rows with {n_outputs:,} outputs",
            "Lower n_components, or analyse a sample of the rows.",
        )
        if self.whole is not None:
            self.whole.require_memory(self.validation)

    def dimension_search(self, device: torch.device) -> DimensionSearch:
        """Return a search for the relevant dimension that counts each observation once."""
        task, clusters = self.validation.task, self.validation.clusters
        options = {"centred": bool(self.kpca.center), "balanced": self.is_automatic}
        if not self.has_copies and self.validation.targets_belong_to_clusters:
            return GroupDimensionSearch(task, to_tensor(clusters, device), self.method, **options)
        copies = np.bincount(clusters)[clusters] if self.has_copies else np.ones_like(clusters)
        return DimensionSearch(task, to_tensor(copies, device), self.method, **options)


def dims_to_try(n_components: Any, validation: Validation) -> list[int]:
    """Return the d of the curves."""
    if isinstance(n_components, list | tuple | range | np.ndarray):
        check_each(check_count, "n_components", n_components)
        return sorted({int(d) for d in n_components})
    check_count("n_components, unless it is a sequence,", n_components, also=["auto", None])
    if isinstance(n_components, Integral):
        return log_grid(int(n_components))
    n_classes = 0 if validation.strata is None else validation.task.n_outputs
    return log_grid(max(1, min(max(50, 2 * n_classes), 200, len(validation.clusters) // 4)))


class LayerAnalysis(NamedTuple):
    """What is found of one layer."""

    curve: list[CurvePoint]
    sigmas: list[float]
    spectra: list[Spectrum]
    """One for each width, without its eigenvectors."""
    statistics: KernelStatistics
    relevance: Relevance
    standardized: bool
    choice: KernelChoice | None
    whole: WholeKernel | None


@default_modes()
def analyse_layer(rows: Any, device: torch.device, setup: AnalysisSetup) -> LayerAnalysis:
    """Decompose the layer's kernel at each width, and fit the task on the leading components."""
    layer, params, k = LayerKernels(rows, device), setup.kpca, setup.n_components
    choice, whole = None, None
    if setup.whole is not None:
        choice, whole = fit_whole_kernel(layer, setup.validation, setup.whole)
        params = replace(params, standardize=choice.scaling != "none")

    decomposition = Decomposition(layer.rows, device, params)
    sigmas = sorted(set(decomposition.sigmas(setup.sigma, setup.quantiles)))
    spectra = decomposition.spectra(sigmas, k, _centred_labels(setup, device))
    statistics = spectra[len(sigmas) // 2].statistics or KernelStatistics()
    bases = Bases([spectrum.vectors[:, :k] for spectrum in spectra], setup)
    if setup.is_automatic and choice is not None and whole is not None:
        relevance = _whole_relevance(Term(layer, choice), whole, params, setup)
    else:
        relevance = bases.relevance()
    curve = bases.curve()
    spectra = [spectrum._replace(vectors=spectrum.values.new_empty(0)) for spectrum in spectra]
    if whole is not None:  # Only the best layer's model is kept, and it needs neither.
        whole = whole._replace(basis=None, fit=whole.fit._replace(scores=torch.empty(0)))
    standardized = bool(params.standardize)
    return LayerAnalysis(curve, sigmas, spectra, statistics, relevance, standardized, choice, whole)


@default_modes()
def judge_layer(rows: Any, device: torch.device, setup: AnalysisSetup) -> Judgement:
    """Return how the whole kernel does on held-out rows, with no curve."""
    assert setup.whole is not None
    return fit_whole_kernel(LayerKernels(rows, device), setup.validation, setup.whole)[1].judgement


def for_each_layer(
    function: Callable[[Any, torch.device, AnalysisSetup], T],
    reading: Reading,
    setup: AnalysisSetup,
) -> dict[str, T]:
    """Apply `analyse_layer` or `judge_layer` to every layer."""
    layers = reading.activations
    matrices = progress(layers.values(), len(layers), "Analysing layers", setup.verbose)
    if effective_n_jobs(setup.n_jobs) > 1:  # joblib memory-maps large arrays, but no tensors.
        matrices = (as_array(as_rows(rows)) for rows in matrices)
    jobs = (delayed(function)(rows, reading.device, setup) for rows in matrices)
    return dict(zip(layers, Parallel(setup.n_jobs)(jobs), strict=True))


def fit_whole_kernel(
    layer: LayerKernels, validation: Validation, params: WholeKernelParams
) -> tuple[KernelChoice, WholeKernel]:
    """Tune the layer's kernel, and fit it with every component."""
    search = Search(validation, params)
    choice, trial = search.tune(layer)
    whole = search.on_all_rows([Term(layer, choice)], trial)
    layer.forget()
    return choice, whole


class Bases:
    """A layer's leading components, as unit columns, under each width."""

    def __init__(self, bases: Sequence[Tensor], setup: AnalysisSetup) -> None:
        self._bases, self._setup = bases, setup
        self._search = setup.dimension_search(bases[0].device)

    @cached_property
    def _best(self) -> int:
        """The width that the relevant dimension's criterion prefers."""
        return int(np.argmin([self._search.criterion(_orthonormal(U)) for U in self._bases]))

    def relevance(self) -> Relevance:
        return _relevance(self._search, self._bases[self._best])

    def curve(self) -> list[CurvePoint]:
        """Return e(d), with the best width at each d."""
        setup, task, chosen = self._setup, self._setup.validation.task, range(len(self._bases))
        if setup.is_automatic and isinstance(task, Classification):
            # The criterion is one of least squares, and costs nothing beside a softmax.
            chosen = range(self._best, self._best + 1)
        leading = [self._bases[index][:, : setup.dims[-1]] for index in chosen]
        model = task.linear_model(bool(setup.kpca.center), setup.C)
        curve = error_curve(leading, setup.dims, model, setup.curve_validation)
        return [point._replace(basis=chosen[point.basis]) for point in curve]


def _relevance(search: DimensionSearch, basis: Tensor) -> Relevance:
    U = _orthonormal(basis)
    return search.relevance(U, is_whole=U.shape[1] < basis.shape[1])


def _orthonormal(basis: Tensor) -> Tensor:
    """Orthonormalise unit columns, leaving out the zero ones past the numerical rank."""
    return orthonormalize(basis[:, : int(basis.any(dim=0).sum())], basis.dtype)


def _whole_relevance(
    term: Term, whole: WholeKernel, params: KernelPCAParams, setup: AnalysisSetup
) -> Relevance:
    """Seek the dimension of the tuned kernel up to half the rows, or the landmarks' rank."""
    n, device, basis = len(term.rows), term.layer.device, whole.basis
    search = setup.dimension_search(device)
    if basis is None and (n <= EXACT_ROWS or params.solver == "exact"):
        k = max(n // 2, 1)
        exact = Decomposition(term.rows, device, replace(params, solver="exact", cache=False))
        return _relevance(search, exact.spectra([term.choice.sigma], k)[0].vectors[:, :k])
    if basis is None or not params.center or np.ptp(setup.validation.task.weights) > 0:
        basis, _ = nystrom_basis([term], landmark_count(n), np.ones(n), params.seed, params.center)
    return search.relevance(basis.vectors, is_whole=basis.vectors.shape[1] < basis.n_landmarks - 1)


def _centred_labels(setup: AnalysisSetup, device: torch.device) -> Tensor:
    Y = setup.validation.task.label_matrix().to(device)
    Y = Y - Y.mean(dim=0)
    return Y.div_(Y.abs().max().clamp(min=1e-300))  # Alignment has no scale, but float32 has.
