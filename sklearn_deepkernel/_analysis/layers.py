"""Montavon's Algorithm 1 over layers and widths, spread through joblib."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from joblib import effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed
from torch import Tensor

from .._kernels.rows import as_array, as_rows
from .._kpca.decomposition import Decomposition, KernelPCAParams
from .._kpca.spectrum import KernelStatistics, Spectrum
from .._utils import memory
from .._utils.modes import default_modes
from .._utils.progress import progress
from .._utils.randomness import seed_of
from .curves import CurvePoint, error_curve
from .relevance import Relevance, relevant_dimension
from .setup import Study


class Choice(NamedTuple):
    """One point of a curve, and the kernel that gave it (without its eigenvectors)."""

    point: CurvePoint
    sigma: float
    spectrum: Spectrum


class LayerAnalysis(NamedTuple):
    """What some or all of the widths tell of one layer."""

    curve: list[Choice]
    relevance: Relevance
    summary: KernelStatistics | None
    solvers: frozenset[str]
    approximation_error: float


def analyse_layers(
    activations: Mapping[str, Tensor],
    device: torch.device,
    study: Study,
    estimator: Any,
    verbose: bool | str = False,
) -> dict[str, LayerAnalysis]:
    """Analyse each layer at the widths that the estimator's parameters give."""
    settings, workers = params_of(estimator), effective_n_jobs(estimator.n_jobs)
    n, n_outputs = len(study.rows), study.trial(memory.CPU).probe.n_outputs
    memory.require(
        8 * n * (6 * n_outputs + 3 * study.n_components + 9 * len(study.dims)),
        f"Analysing {n:,} rows with {n_outputs:,} outputs",
        "Lower n_components, or analyse a sample of the rows.",
        device,
    )
    layers = progress(activations.values(), len(activations), "Analysing layers", verbose)
    analyses = Parallel(estimator.n_jobs)(
        delayed(_analyse_layer)(
            as_array(as_rows(rows)) if workers > 1 else rows,
            estimator.sigma,
            estimator.quantiles,
            device,
            study,
            settings,
        )
        for rows in layers
    )
    return dict(zip(activations, analyses, strict=True))


def params_of(estimator: Any) -> KernelPCAParams:
    seed = seed_of(estimator.random_state)
    return KernelPCAParams(
        estimator.kernel, False, estimator.center, estimator.solver, seed, estimator.cache
    )


@default_modes()
def _analyse_layer(
    rows: Any,
    sigma: Any,
    quantiles: Any,
    device: torch.device,
    study: Study,
    params: KernelPCAParams,
) -> LayerAnalysis:
    decomposition = Decomposition(as_rows(rows), device, params)
    Y, k = study.label_matrix(device), study.n_components
    labels = Y - Y.mean(dim=0)
    labels /= labels.abs().max().clamp(min=1e-300)  # Alignment has no scale, but float32 has.
    sigmas = sorted(set(decomposition.sigmas(sigma, quantiles)))
    spectra = decomposition.spectra(sigmas, k, labels)
    curve, relevance = probe_bases([spectrum.vectors[:, :k] for spectrum in spectra], study)
    kernels = [spectrum._replace(vectors=spectrum.values.new_empty(0)) for spectrum in spectra]
    return LayerAnalysis(
        [Choice(point, sigmas[point.basis], kernels[point.basis]) for point in curve],
        relevance,
        spectra[len(sigmas) // 2].statistics,
        frozenset(spectrum.solver for spectrum in spectra),
        max(spectrum.error(k) for spectrum in spectra),
    )


def probe_bases(bases: Sequence[Tensor], study: Study) -> tuple[list[CurvePoint], Relevance]:
    """Return the error curve and the relevant dimension, with its targets denoised and decoded."""
    device = bases[0].device
    curve = error_curve([basis[:, : study.dims[-1]] for basis in bases], study.trial(device))
    Y = study.label_matrix(device)
    mean = Y.mean(dim=0) * study.center
    relevance = min(
        (relevant_dimension(b, Y - mean, method=study.method, centred=study.center) for b in bases),
        key=lambda relevance: relevance.criterion,
    )
    denoised = relevance.denoised + mean
    if study.targets.classes is not None:
        denoised = (denoised[:, 0] > 0).long() if Y.shape[1] == 1 else denoised.argmax(dim=1)
    return curve, relevance._replace(denoised=denoised)


def best_choice(curves: Sequence[Sequence[CurvePoint]]) -> tuple[int, int]:
    """Return the layer and d, as indices, by the one-standard-error rule."""
    points = [(j, p.cv_error, i, p) for i, curve in enumerate(curves) for j, p in enumerate(curve)]
    lowest = min((point for *_, point in points), key=lambda point: point.cv_error)
    limit = lowest.cv_error + lowest.standard_error
    j, _, i = min((j, error, i) for j, error, i, _ in points if error <= limit)
    return i, j
