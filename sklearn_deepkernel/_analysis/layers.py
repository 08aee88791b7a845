"""Montavon's Algorithm 1 over layers and widths, spread through joblib."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from joblib import effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed
from torch import Tensor

from .._kpca.decomposition import Decomposition, Settings
from .._kpca.spectrum import Spectrum, Summary, Width
from .._utils import memory
from .._utils.arrays import to_numpy, to_tensor
from .._utils.modes import default_modes
from .._utils.progress import progress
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
    summary: Summary | None
    solvers: frozenset[str]
    approximation_error: float

    @classmethod
    def merge(cls, parts: Sequence["LayerAnalysis"]) -> "LayerAnalysis":
        """Keep the best width for each d, and for the relevant dimension."""
        by_d = zip(*(part.curve for part in parts), strict=True)
        return cls(
            [min(choices, key=lambda choice: choice.point.cv_error) for choices in by_d],
            min((part.relevance for part in parts), key=lambda relevance: relevance.criterion),
            next((part.summary for part in parts if part.summary is not None), None),
            frozenset().union(*(part.solvers for part in parts)),
            max(part.approximation_error for part in parts),
        )


def analyse_layers(
    activations: Mapping[str, Tensor],
    device: torch.device,
    study: Study,
    estimator: Any,
    verbose: bool | str = False,
) -> dict[str, LayerAnalysis]:
    """Analyse each layer at the widths that the estimator's parameters give."""
    settings, workers = Settings.of(estimator), effective_n_jobs(estimator.n_jobs)
    n, n_outputs = len(study.rows), study.trial(memory.CPU).probe.n_outputs
    memory.require(
        8 * n * (6 * n_outputs + 3 * study.n_components + 9 * len(study.dims)),
        f"Analysing {n:,} rows with {n_outputs:,} outputs",
        "Lower n_components, or analyse a sample of the rows.",
        device,
    )
    jobs = []
    for layer, rows in activations.items():
        with default_modes():
            unkeyed = Decomposition(rows, device, settings._replace(cache=False))
            sigmas = sorted(set(unkeyed.sigmas(estimator.sigma, estimator.quantiles)))
        middle = sigmas[len(sigmas) // 2]
        # Widths share a layer's distances, so they part only to keep workers from idling.
        n_parts = min(len(sigmas), max(1, workers // len(activations)))
        shipped = to_numpy(rows) if workers > 1 else rows  # joblib memory-maps large arrays.
        for part in np.array_split(sigmas, n_parts):
            arguments = shipped, part.tolist(), middle, device, study, settings
            jobs.append((layer, delayed(_analyse_widths)(*arguments)))

    results = Parallel(estimator.n_jobs, return_as="generator")(job for _, job in jobs)
    results = progress(results, len(jobs), "Analysing layers", verbose)
    by_layer = itertools.groupby(zip(jobs, results, strict=True), key=lambda pair: pair[0][0])
    return {layer: LayerAnalysis.merge([part for _, part in parts]) for layer, parts in by_layer}


def _analyse_widths(
    rows: Tensor | np.ndarray,
    sigmas: list[float],
    summarised: float,
    device: torch.device,
    study: Study,
    settings: Settings,
) -> LayerAnalysis:
    rows = rows if isinstance(rows, Tensor) else to_tensor(rows)
    Y, k = study.label_matrix(device), study.n_components
    labels = Y - Y.mean(dim=0)
    labels /= labels.abs().max().clamp(min=1e-300)  # Alignment has no scale, but float32 has.
    widths = [Width(sigma, labels if sigma == summarised else None) for sigma in sigmas]
    with default_modes():
        spectra = Decomposition(rows, device, settings).spectra(widths, k)
        curve, relevance = probe_bases([spectrum.vectors[:, :k] for spectrum in spectra], study)
    kernels = [spectrum._replace(vectors=spectrum.values.new_empty(0)) for spectrum in spectra]
    return LayerAnalysis(
        [Choice(point, sigmas[point.basis], kernels[point.basis]) for point in curve],
        relevance,
        next((spectrum.summary for spectrum in spectra if spectrum.summary is not None), None),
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
