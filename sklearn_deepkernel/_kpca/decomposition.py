"""Kernel PCA of one matrix of activations: the choice of solver, and the reuse of its work.

A search refits on the same rows for every σ and d. Results are therefore kept under a hash of
the activations themselves, which cannot go stale whatever network made them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _cache
from .._kernels.distances import (
    Points,
    Ruler,
    distance_matrix,
    distance_quantiles,
    ruler_for,
    sample_rows,
)
from .._utils import memory
from .._utils.checks import check_choice, check_flag
from .._utils.randomness import seed_of
from . import exact, nystrom
from .spectrum import Spectrum, Width

_EXACT_ROWS = 20_000
# Past this, a kernel that defeats the landmarks is refused rather than solved for hours.
_FALLBACK_ROWS = 200_000
# Below this, a decomposition costs about what remembering it would.
_CACHED_ROWS = 256
# Covers the usual grid of d, and is the most that 1,024 landmarks are used for.
_CHEAP_COMPONENTS = 51


class Settings(NamedTuple):
    """The parameters that decide a decomposition, besides its widths and size."""

    center: bool
    solver: str
    seed: int
    cache: bool
    searching: bool = False

    @classmethod
    def of(cls, estimator: Any) -> "Settings":
        """Read and check an estimator's parameters."""
        check_flag("center", estimator.center)
        check_choice("solver", estimator.solver, ("auto", "exact", "nystrom"))
        seed = seed_of(estimator.random_state)
        return cls(bool(estimator.center), estimator.solver, seed, bool(estimator.cache))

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
        what = f"Kernel PCA of {n:,} rows with {k:,} components"
        memory.require(needed, what, remedy, device)


class Decomposition:
    """The kernel PCAs of these rows."""

    def __init__(self, rows: Tensor, device: torch.device, settings: Settings) -> None:
        self.rows, self.device, self.settings = rows, device, settings
        # Rows too many for even a few components to be kept are not worth reading for a hash.
        cached = settings.cache and len(rows) >= _CACHED_ROWS and _cache.fits(512 * len(rows))
        self.key = _cache.fingerprint(rows, device) if cached else None
        self._placed: dict[Any, Points] = {}

    def sigmas(self, sigma: Any, quantiles: Sequence[float]) -> list[float]:
        """Return the widths given or, for "auto", those quantiles of the distances between rows."""
        if not isinstance(sigma, str):
            return np.atleast_1d(sigma).astype(float).tolist()
        return _cache.remember(
            self._key("quantiles", list(quantiles)),
            lambda: distance_quantiles(self.rows, quantiles, self.device),
        )

    def spectra(self, widths: Sequence[Width], k: int) -> list[Spectrum]:
        """Return a spectrum for each width, with at least k components or one for each row."""
        n, width = self.rows.shape
        self.settings.require_memory(n, k, width, self.rows.itemsize, self.device)
        k = min(k, n)
        found = {} if self.settings.is_exact(n, k) else self._approximate(widths, k)
        if pending := [width for width in widths if width.sigma not in found]:
            if self.settings.solver != "exact" and n > _FALLBACK_ROWS:
                raise ValueError(
                    f"At sigma={pending[0].sigma:.3g} the kernel is too narrow for landmarks to "
                    f"approximate {k} components of {n:,} rows. Raise sigma or its quantile, lower "
                    "n_components, or set solver='exact' and wait for time quadratic in the rows."
                )
            found |= zip((w.sigma for w in pending), self._exact(pending, k), strict=True)
        return [found[width.sigma] for width in widths]

    def anchors(self, spectrum: Spectrum) -> tuple[Points, bytes | None]:
        """Return the points that the spectrum measures new rows against, and a key for them."""
        if spectrum.landmarks is not None:
            return spectrum.landmarks, self._key(spectrum.landmarks.coordinates)
        ruler = spectrum.projection.ruler
        return self._points(ruler), self._key(_frame(ruler))

    def _exact(self, widths: Sequence[Width], k: int) -> list[Spectrum]:
        key, n = self._key("exact", self.settings.center, widths), len(self.rows)
        if (earlier := _cache.get(key)) and len(earlier[0].values) >= k:
            return earlier
        # A search asks for other widths and a larger d next. A single fit must not pay for that.
        searching = self.key and (_cache.get(self._key("seen")) or self.settings.searching)
        if searching:
            k = min(n, max(2 * k if earlier and k <= 256 else k, _CHEAP_COMPONENTS))
        _cache.put(self._key("seen"), True)
        self.settings._replace(solver="exact").require_memory(
            n, k, self.rows.shape[1], self.rows.itemsize, self.device
        )
        ruler, dtype = self._ruler(widths), self.rows.dtype
        points, distances = self._points(ruler), None
        if searching and _cache.fits_each_fold(n * n * dtype.itemsize, self.device):
            distances = _cache.remember(
                self._key("distances", _frame(ruler)),
                lambda: distance_matrix(ruler, points, points, dtype),
            )
        center = self.settings.center
        spectra = exact.exact_spectra(
            ruler, points, widths, k, center=center, dtype=dtype, distances=distances
        )
        return _cache.put(key, list(spectra))

    def _approximate(self, widths: Sequence[Width], k: int) -> dict[float, Spectrum]:
        """Add landmarks or precision until each width is approximated well, or give it up."""
        accepted: dict[float, Spectrum] = {}
        counts, in_float64 = nystrom.landmark_counts(len(self.rows), k), False
        while counts and (pending := [width for width in widths if width.sigma not in accepted]):
            spectra = self._nystrom(pending, max(k, _CHEAP_COMPONENTS), counts[0], in_float64)
            coarse = [nystrom.needs_float64(spectrum, k) for spectrum in spectra]
            for width, spectrum, too_coarse in zip(pending, spectra, coarse, strict=True):
                if spectrum.error(k) <= nystrom.TOLERANCE and not too_coarse:
                    accepted[width.sigma] = spectrum
            if any(coarse):
                in_float64 = True
            else:
                counts.pop(0)
        return accepted

    def _nystrom(self, widths: Sequence[Width], k: int, m: int, in_float64: bool) -> list[Spectrum]:
        def compute() -> list[Spectrum]:
            needed = nystrom.memory_needed(len(self.rows), self.rows.shape[1], k, 4, m)
            what = f"Nyström's method with {m:,} landmarks"
            memory.require(len(widths) * needed, what, "Lower n_components.", self.device)
            ruler = self._ruler(widths).in_float64() if in_float64 else self._ruler(widths)
            return nystrom.nystrom_spectra(self.rows, ruler, widths, k, m, center=center, seed=seed)

        center, seed = self.settings.center, self.settings.seed
        return _cache.remember(
            self._key("nystrom", center, seed, k, m, in_float64, widths), compute
        )

    def _ruler(self, widths: Sequence[Width]) -> Ruler:
        return ruler_for(sample_rows(self.rows, self.device), min(w.sigma for w in widths))

    def _points(self, ruler: Ruler) -> Points:
        frame = _frame(ruler)
        if frame not in self._placed:
            key = (
                self._key("points", frame)
                if _cache.fits_each_fold(self.rows.nbytes, self.device)
                else None
            )
            self._placed[frame] = _cache.remember(key, lambda: ruler.place(self.rows))
        return self._placed[frame]

    def _key(self, *parts: Any) -> bytes | None:
        return self.key and _cache.fingerprint(self.key, *parts)


def _frame(ruler: Ruler) -> tuple[float, torch.dtype, bool]:
    """Tell apart the rulers of the same rows."""
    return ruler.unit, ruler.origin.dtype, ruler.refine
