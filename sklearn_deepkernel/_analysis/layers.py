"""Montavon's Algorithm 1 for one layer, and the end point that its curve gets."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kpca.decomposition import Decomposition, KernelPCAParams
from .._kpca.feature_bases import orthonormalize
from .._kpca.spectrum import KernelStatistics, Spectrum
from .._utils import memory
from .._utils.arrays import to_tensor
from .._utils.checks import check_count, check_each
from .._utils.modes import default_modes
from .curves import CurvePoint, error_curve, log_grid
from .relevance import DimensionSearch, Relevance
from .ridge.layer_kernels import KernelChoice, LayerKernels, Term, nystrom_basis
from .ridge.search import Search, WholeKernel, WholeKernelParams, landmark_count
from .tasks import Classification
from .validation import Judgement, Validation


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
    curve, relevance = fit_bases([spectrum.vectors[:, :k] for spectrum in spectra], setup)
    if setup.is_automatic and choice is not None and whole is not None:
        relevance = _whole_relevance(decomposition, Term(layer, choice), whole, setup)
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


def fit_whole_kernel(
    layer: LayerKernels, validation: Validation, params: WholeKernelParams
) -> tuple[KernelChoice, WholeKernel]:
    """Tune the layer's kernel, and fit it with every component."""
    search = Search(validation, params)
    choice, trial = search.tune(layer)
    whole = search.on_all_rows([Term(layer, choice)], trial)
    layer.forget()
    return choice, whole


def fit_bases(bases: Sequence[Tensor], setup: AnalysisSetup) -> tuple[list[CurvePoint], Relevance]:
    """Return the error curve and the relevant dimension, each at its best among the bases."""
    task = setup.validation.task
    search, orthonormal = _dimension_search(setup, bases[0].device), list(map(_orthonormal, bases))
    best = int(np.argmin([search.criterion(U) for U in orthonormal]))
    U = orthonormal[best]
    relevance = search.relevance(U, is_whole=U.shape[1] < bases[best].shape[1])
    # The criterion is one of least squares, and costs nothing beside a softmax at each width.
    chosen = (
        [best] if setup.is_automatic and isinstance(task, Classification) else range(len(bases))
    )
    leading = [bases[index][:, : setup.dims[-1]] for index in chosen]
    model = task.linear_model(bool(setup.kpca.center), setup.C)
    curve = error_curve(leading, setup.dims, model, setup.curve_validation)
    return [point._replace(basis=chosen[point.basis]) for point in curve], relevance


def _orthonormal(basis: Tensor) -> Tensor:
    """Orthonormalise unit columns, leaving out the zero ones past the numerical rank."""
    return orthonormalize(basis[:, : int(basis.any(dim=0).sum())], basis.dtype)


def _dimension_search(setup: AnalysisSetup, device: torch.device) -> DimensionSearch:
    task, clusters = setup.validation.task, setup.validation.clusters
    copies = np.bincount(clusters)[clusters] if setup.has_copies else np.ones_like(clusters)
    options = {"centred": bool(setup.kpca.center), "balanced": setup.is_automatic}
    return DimensionSearch(task, to_tensor(copies, device), setup.method, **options)


def _whole_relevance(
    decomposition: Decomposition, term: Term, whole: WholeKernel, setup: AnalysisSetup
) -> Relevance:
    """Seek the dimension of the tuned kernel up to half the rows, or the landmarks' rank."""
    n, params, basis = len(term.rows), decomposition.params, whole.basis
    search = _dimension_search(setup, term.layer.device)
    if basis is None:
        exact = Decomposition(
            term.rows, term.layer.device, replace(params, solver="exact", cache=False)
        )
        k = max(n // 2, 1)
        U = _orthonormal(exact.spectra([term.choice.sigma], k)[0].vectors[:, :k])
        return search.relevance(U, is_whole=U.shape[1] < k)
    if not params.center or np.ptp(setup.validation.task.weights) > 0:
        basis, _ = nystrom_basis([term], landmark_count(n), np.ones(n), params.seed, params.center)
    return search.relevance(basis.vectors, is_whole=basis.vectors.shape[1] < basis.n_landmarks - 1)


def _centred_labels(setup: AnalysisSetup, device: torch.device) -> Tensor:
    Y = setup.validation.task.label_matrix().to(device)
    Y = Y - Y.mean(dim=0)
    return Y.div_(Y.abs().max().clamp(min=1e-300))  # Alignment has no scale, but float32 has.
