"""Kernel PCA by Nyström's method, in time linear in the rows, with its error measured."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .. import _memory
from . import eigen
from .covering import covering_landmarks
from .distances import Points, Ruler, tile_edge
from .gaussian import Gaussian
from .products import inner, product
from .spectrum import Projection, Spectrum, Summary, Width, signs, within_rank

TOLERANCE = 0.05
"""The largest |Ku - λu| / λ accepted. It bounds the relative error of each eigenvalue."""

_LANDMARKS_PER_COMPONENT = 20
_CHECKED_ROWS = 256
# Added to the landmarks' own kernel matrix, to stay above the rounding of its entries.
_JITTER = {torch.float32: 1e-5, torch.float64: 1e-11}
# Float32 cannot resolve an eigenvalue below this share of the rows.
_FLOAT32_RESOLUTION = 1e-5


def landmark_counts(n: int, k: int) -> list[int]:
    """Return the numbers of landmarks to try for k components, in order."""
    first = 1024 * -(-k * _LANDMARKS_PER_COMPONENT // 1024)
    counts = {first, 2 * first, 4 * first} if first <= 2048 else {first}
    return sorted({min(n, count) for count in counts})


def memory_needed(n: int, width: int, k: int, itemsize: int, m: int) -> int:
    """Return the bytes that one kernel with m landmarks cannot do without."""
    return (2 * n * k + 2 * min(n, 8 * m) * width) * itemsize + 4 * m * m * 8


def needs_float64(spectrum: Spectrum, k: int) -> bool:
    """Tell whether the k-th eigenvalue is too small for the arithmetic that found it."""
    smallest = _FLOAT32_RESOLUTION * len(spectrum.vectors)
    in_float32 = spectrum.projection.coefficients.dtype == torch.float32
    return in_float32 and float(spectrum.values[k - 1]) < smallest


def nystrom_spectra(
    rows: Tensor, ruler: Ruler, widths: Sequence[Width], k: int, m: int, *, center: bool, seed: int
) -> list[Spectrum]:
    """Return k eigenpairs at each width, from one set of at most m landmarks."""
    rng, like = np.random.default_rng(seed), ruler.origin
    kernels = [Gaussian.of_width(width.sigma, ruler) for width in widths]
    stream = _Stream(rows, ruler, covering_landmarks(rows, m, ruler, max(kernels), rng), rng)
    moments = [
        _Moments.start(kernel, stream, center, width.labels)
        for kernel, width in zip(kernels, widths, strict=True)
    ]
    for block, distances in stream.first_pass():
        for sums in moments:
            sums.add(block, distances)

    spectra = [_decompose(sums, stream, k, center) for sums in moments]
    images = like.new_zeros((len(kernels), len(stream.checked), k))
    for block, distances, from_checked in stream.second_pass():
        for spectrum, image in zip(spectra, images, strict=True):
            spectrum.vectors[block] = vectors = spectrum.projection.of_distances(distances)
            image += product(spectrum.projection.kernel(from_checked).T, vectors)
    checked = stream.checked.to(like.device)
    return [_checked(*pair, checked, center) for pair in zip(spectra, images, strict=True)]


class _Stream:
    """Blocks of squared distances to the landmarks, shared by all widths."""

    def __init__(
        self, rows: Tensor, ruler: Ruler, landmarks: Points, rng: np.random.Generator
    ) -> None:
        self.rows, self.ruler, self.landmarks = rows, ruler, landmarks
        n, origin = len(rows), ruler.origin
        self.checked = torch.from_numpy(rng.choice(n, min(n, _CHECKED_ROWS), replace=False))
        widest = max(landmarks.count, rows.shape[1]) * origin.itemsize
        self.size = min(2 * tile_edge() * (8 if origin.is_cuda else 1), _memory.block_rows(widest))
        keep = _memory.fits(2 * n * landmarks.count * origin.itemsize, origin.device)
        self.kept = (
            _memory.empty((n, landmarks.count), origin.dtype, origin.device) if keep else None
        )

    def first_pass(self) -> Iterator[tuple[slice, Tensor]]:
        for block in _memory.blocks(len(self.rows), self.size):
            points, out = self.ruler.place(self.rows[block]), None
            if self.kept is not None:
                out = self.kept[block]
            yield block, self.ruler.squared_distances(points, self.landmarks, out)

    def second_pass(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Also yield the squared distances to the rows on which the result is checked."""
        ruler, checked = self.ruler, self.ruler.place(self.rows[self.checked])
        for block in _memory.blocks(len(self.rows), self.size):
            points = ruler.place(self.rows[block])
            if self.kept is None:
                to_landmarks = ruler.squared_distances(points, self.landmarks)
            else:
                to_landmarks = self.kept[block]
            yield block, to_landmarks, ruler.squared_distances(points, checked)


class _Moments(NamedTuple):
    """Sums over the rows of the features z = L⁻¹ k(landmarks, x), whose products estimate K."""

    kernel: Gaussian
    whitening: Tensor
    shift: Tensor
    """Taken from each z beforehand, so that centring the sums does not cancel."""
    total: Tensor
    gram: Tensor
    with_labels: Tensor
    labels: Tensor | None

    @classmethod
    def start(
        cls, kernel: Gaussian, stream: _Stream, center: bool, labels: Tensor | None
    ) -> "_Moments":
        like, m = stream.ruler.origin, stream.landmarks.count
        points = Points.at(stream.landmarks.coordinates.double())
        own = kernel(stream.ruler.squared_distances(points, points))
        own.diagonal().add_(_JITTER[like.dtype])
        identity = torch.eye(m, dtype=own.dtype, device=own.device)
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(own), identity, upper=False)
        shift = whitening @ own.mean(dim=0) * center
        n_labels = 0 if labels is None else labels.shape[1]
        sums = own.new_zeros(m), own.zero_(), own.new_zeros((m, n_labels))
        return cls(kernel, whitening.to(like).contiguous(), shift.to(like), *sums, labels)

    def add(self, block: slice, squared_distances: Tensor) -> None:
        z = inner(self.whitening, self.kernel(squared_distances)).sub_(self.shift[:, None])
        self.total.add_(z.sum(dim=1))
        for part in _memory.blocks(len(z), 256):  # The lower triangle is enough.
            self.gram[part.start :, part].add_(inner(z[part.start :], z[part]))
        if self.labels is not None:
            self.with_labels.add_(product(z, self.labels[block].to(z)))

    def covariance(self, n: int, center: bool) -> Tensor:
        gram = self.gram.tril().add_(self.gram.tril(-1).T)
        return gram.addr_(self.total, self.total, alpha=-1 / n) if center else gram


def _decompose(sums: _Moments, stream: _Stream, k: int, center: bool) -> Spectrum:
    """Return the spectrum of the features' covariance, with its vectors still to be filled in."""
    n, m, like = len(stream.rows), stream.landmarks.count, stream.ruler.origin
    covariance = sums.covariance(n, center)
    found = eigen.matrix_eigenpairs(covariance.to(like), min(k, m))
    values = torch.nn.functional.pad(found.values, (0, k - len(found.values)))
    directions = torch.nn.functional.pad(found.vectors, (0, 0, 0, k - len(found.values))).double()
    kept = within_rank(values, n * _JITTER[torch.float64], stream.rows.dtype)
    values = torch.where(kept, values, 0)
    directions *= torch.where(kept, values.rsqrt(), 0)[:, None]

    mean = sums.total / n + sums.shift
    coefficients, offset = directions @ sums.whitening.double(), directions @ mean * center
    projection = Projection(stream.ruler, sums.kernel, coefficients.to(like), offset.to(like))
    trace = n * (1 - float(mean @ mean))
    centred = covariance if center else sums.covariance(n, True)
    # A cluster that no landmark fell in has an eigenvalue that no residual shows. Its size is
    # about the variance left unexplained for each landmark, and it counts as an error
    # at the tolerance when it reaches half of λ.
    unexplained = max(0.0, trace - float(centred.trace()) - 4 * n * _JITTER[like.dtype])
    overlooked = torch.where(kept, unexplained / m / values / 10, float(unexplained > 1e-3 * n))
    summary = None
    if (labels := sums.labels) is not None:
        squared_norm, energy = centred.square().sum(), sums.with_labels.square().sum()
        summary = (
            Summary.of(trace, float(squared_norm), float(energy), labels)
            if kept.any()
            else Summary(0, 0)
        )
    vectors = _memory.empty((n, k), stream.rows.dtype, like.device)
    return Spectrum(
        values.to(vectors.dtype), vectors, projection, stream.landmarks, overlooked, summary
    )


def _checked(spectrum: Spectrum, images: Tensor, rows: Tensor, center: bool) -> Spectrum:
    """Hold the eigenpairs against `images`, which are some rows of the exact Ku, and fix signs."""
    values, n = spectrum.values, len(spectrum.vectors)
    vectors = spectrum.vectors[rows]
    residuals = images - values * vectors
    if center:
        residuals -= residuals.mean(dim=0)
    norms = (n * residuals.square().mean(dim=0)).sqrt()
    # Nyström's eigenvalues all fall short. The sample estimates by how much: uᵀKu - λ.
    shortfall = (n * (vectors * residuals).mean(dim=0)).clamp(min=0).minimum(norms)
    errors = torch.where(values > 0, norms / values, 0).maximum(cast(Tensor, spectrum.errors))

    flips = signs(spectrum.vectors)
    spectrum.vectors.mul_(flips)
    spectrum.projection.coefficients.mul_(flips[:, None])
    spectrum.projection.offset.mul_(flips)
    values = (values + shortfall).to(values.dtype).sort(descending=True).values
    return spectrum._replace(values=values, errors=errors)
