"""Kernel PCA of one matrix of activations: the choice of solver, and the reuse of its work.

A search refits on the same rows for every σ and d. Results are therefore kept under a hash of
the activations themselves, which cannot go stale whatever network made them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _cache
from .._kernels.distances import Points, distance_quantiles, pairwise_matrix
from .._kernels.kernels import KERNELS, Kernel
from .._kernels.rows import Rows, as_array, sample_rows, standardizing_scales, stored_width
from .._utils import memory
from .._utils.checks import check_choice, check_flag
from . import exact, nystrom
from .spectrum import Spectrum

SOLVERS = ("auto", "exact", "nystrom")

_EXACT_ROWS = 20_000
# Past this, a kernel that defeats the landmarks is refused rather than solved for hours.
_FALLBACK_ROWS = 200_000
# Below this, a decomposition costs about what remembering it would.
_CACHED_ROWS = 256
# Covers the usual grid of d, and is the most that 1,024 landmarks are used for.
_CHEAP_COMPONENTS = 51


@dataclass(frozen=True)
class KernelPCAParams:
    """The parameters that decide a decomposition, besides its widths and size."""

    kernel: str = "rbf"
    standardize: bool = False
    center: bool = True
    solver: str = "auto"
    seed: int = 0
    cache: bool = True
    searching: bool = False
    """Whether other widths and a larger d are likely to be asked for next."""

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        check_flag("standardize", self.standardize)
        check_flag("center", self.center)
        check_choice("solver", self.solver, SOLVERS)

    def is_exact(self, n: int, k: int) -> bool:
        if self.solver != "auto":
            return self.solver == "exact"
        return n <= max(_EXACT_ROWS, 4 * nystrom.landmark_counts(n, k)[0])

    def require_memory(
        self, n: int, k: int, width: int = 0, itemsize: int = 4, device: torch.device = memory.CPU
    ) -> None:
        """Refuse a decomposition that cannot fit. The defaults are the least that it can need."""
        if self.is_exact(n, min(k, n)):
            needed = exact.memory_needed(n, width, min(k, n), itemsize)
            remedy = "Lower n_components, set solver='nystrom', or pool the layer."
        else:
            m = nystrom.landmark_counts(n, k)[0]
            needed = nystrom.memory_needed(n, width, k, itemsize, m)
            remedy = "Lower n_components, or fit on fewer rows."
        memory.require(needed, f"Kernel PCA of {n:,} rows with {k:,} components", remedy, device)


class Decomposition:
    """The kernel PCAs of these rows."""

    def __init__(self, rows: Rows, device: torch.device, params: KernelPCAParams) -> None:
        self.rows, self.params = rows, params
        self.device = device if isinstance(rows, Tensor) else memory.CPU
        self._key: _cache.Key = None
        # Rows too many for even a few components to be kept are not worth reading for a hash.
        if params.cache and len(rows) >= _CACHED_ROWS and _cache.fits(512 * len(rows)):
            content = rows if isinstance(rows, Tensor) else as_array(rows)
            choices = params.kernel, bool(params.standardize), bool(params.center)
            self._key = _cache.fingerprint(content, device, choices)
        self._scales = standardizing_scales(rows) if params.standardize else None
        self._scaled: dict[Any, Points] = {}

    def sigmas(self, sigma: Any, quantiles: Sequence[float]) -> list[float]:
        """Return the widths given or, for "auto", those quantiles of the distances between rows."""
        if not KERNELS[self.params.kernel].has_width:
            return [math.inf]
        if not isinstance(sigma, str):
            return np.atleast_1d(sigma).astype(float).tolist()
        return _cache.remember(
            _cache.subkey(self._key, "quantiles", list(quantiles)),
            lambda: distance_quantiles(self.rows, quantiles, self.device, self._scales),
        )

    def kernels(self, sigmas: Sequence[float]) -> list[Kernel]:
        """Return the kernel of each width, all on one scaler."""
        sample, kind = sample_rows(self.rows, self.device), KERNELS[self.params.kernel]
        return kind.fit(sample, sigmas, self._scales, center=bool(self.params.center))

    def spectra(
        self, sigmas: Sequence[float], k: int, labels: Tensor | None = None
    ) -> list[Spectrum]:
        """Return a spectrum for each width, with at least k components or one for each row.

        Given centred labels, that of the middle width has the kernel's statistics too.
        """
        n, k = len(self.rows), min(k, len(self.rows))
        self._require_memory(self.params, k)
        pending = {
            sigma: labels if i == len(sigmas) // 2 else None for i, sigma in enumerate(sigmas)
        }
        found = {} if self.params.is_exact(n, k) else self._approximate(pending, k)
        if pending := {sigma: pending[sigma] for sigma in sigmas if sigma not in found}:
            if self.params.solver != "exact" and n > _FALLBACK_ROWS:
                raise ValueError(
                    f"At sigma={min(pending):.3g} the kernel is too narrow for landmarks to "
                    f"approximate {k} components of {n:,} rows. Raise sigma or its quantile, lower "
                    "n_components, or set solver='exact' and wait for time quadratic in the rows."
                )
            found |= zip(pending, self._exact(pending, k), strict=True)
        return [found[sigma] for sigma in sigmas]

    def anchors(self, spectrum: Spectrum) -> tuple[Points, _cache.Key]:
        """Return the points that the spectrum measures new rows against, and a key for them."""
        if (landmarks := spectrum.landmarks) is not None:
            return landmarks, _cache.subkey(self._key, as_array(landmarks.coordinates))
        kernel = spectrum.projection.kernel
        return self.points(kernel), _cache.subkey(self._key, _scaling(kernel))

    def points(self, kernel: Kernel) -> Points:
        """Return the rows as the kernel takes them."""
        scaling = _scaling(kernel)
        if scaling not in self._scaled:
            kept = _cache.fits_each_fold(self.rows.nbytes, self.device)
            self._scaled[scaling] = _cache.remember(
                _cache.subkey(self._key if kept else None, "points", scaling),
                lambda: kernel.scaler.center_and_scale(self.rows),
            )
        return self._scaled[scaling]

    def _require_memory(self, params: KernelPCAParams, k: int) -> None:
        rows = self.rows
        params.require_memory(len(rows), k, stored_width(rows), rows.dtype.itemsize, self.device)

    def _exact(self, widths: dict[float, Tensor | None], k: int) -> list[Spectrum]:
        key, n, dtype = _cache.subkey(self._key, "exact", widths), len(self.rows), self.rows.dtype
        if (earlier := _cache.get(key)) and len(earlier[0].values) >= k:
            return earlier
        # A search asks for other widths and a larger d next. A single fit must not pay for that.
        seen = _cache.subkey(self._key, "seen")
        searching = self._key and (self.params.searching or _cache.get(seen))
        if searching:
            k = min(n, max(2 * k if earlier and k <= 256 else k, _CHEAP_COMPONENTS))
        _cache.put(seen, True)
        self._require_memory(replace(self.params, solver="exact"), k)
        kernels = self.kernels(list(widths))
        points, pairwise = self.points(kernels[0]), None
        if searching and _cache.fits_each_fold(n * n * dtype.itemsize, self.device):
            pairwise = _cache.remember(
                _cache.subkey(self._key, "pairwise", _scaling(kernels[0])),
                lambda: pairwise_matrix(kernels[0].pairwise, points, points, dtype),
            )
        spectra = exact.exact_spectra(
            kernels, points, list(widths.values()), k, self.params.center, dtype, pairwise
        )
        return _cache.put(key, list(spectra))

    def _approximate(self, widths: dict[float, Tensor | None], k: int) -> dict[float, Spectrum]:
        """Add landmarks or precision until each width is approximated well, or give it up."""
        accepted: dict[float, Spectrum] = {}
        counts, in_float64 = nystrom.landmark_counts(len(self.rows), k), False
        while counts and (pending := {s: Y for s, Y in widths.items() if s not in accepted}):
            spectra = self._nystrom(pending, max(k, _CHEAP_COMPONENTS), counts[0], in_float64)
            coarse = [nystrom.needs_float64(spectrum, k) for spectrum in spectra]
            for sigma, spectrum, too_coarse in zip(pending, spectra, coarse, strict=True):
                if spectrum.error(k) <= nystrom.TOLERANCE and not too_coarse:
                    accepted[sigma] = spectrum
            if any(coarse):
                in_float64 = True
            else:
                counts.pop(0)
        return accepted

    def _nystrom(
        self, widths: dict[float, Tensor | None], k: int, m: int, in_float64: bool
    ) -> list[Spectrum]:
        rows, center, seed = self.rows, self.params.center, self.params.seed

        def compute() -> list[Spectrum]:
            needed = len(widths) * nystrom.memory_needed(len(rows), stored_width(rows), k, 4, m)
            what = f"Nyström's method with {m:,} landmarks"
            memory.require(needed, what, "Lower n_components.", self.device)
            kernels = self.kernels(list(widths))
            if in_float64:
                kernels = [replace(kernel, scaler=kernel.scaler.double()) for kernel in kernels]
            return nystrom.nystrom_spectra(kernels, rows, list(widths.values()), k, m, center, seed)

        key = _cache.subkey(self._key, "nystrom", seed, k, m, in_float64, widths)
        return _cache.remember(key, compute)


def _scaling(kernel: Kernel) -> tuple[float, torch.dtype, bool]:
    """Tell apart the scalers of the same rows."""
    return kernel.scaler.unit, kernel.scaler.origin.dtype, kernel.scaler.refine
