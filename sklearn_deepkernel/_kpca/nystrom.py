"""Kernel PCA by Nyström's method, in time linear in the rows, with its error measured."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._kernels.distances import Points, Ruler, distance_matrix, tile_edge
from .._kernels.gaussian import Gaussian
from .._utils import memory
from .._utils.products import inner, product
from . import eigen
from .landmarks import covering_landmarks
from .spectrum import Projection, Spectrum, Summary, Width, signs, within_rank

TOLERANCE = 0.05
"""The largest |Ku - λu| / λ accepted. It bounds the relative error of each eigenvalue."""

_LANDMARKS_PER_COMPONENT = 20
_CHECKED_ROWS = 256
# Added to W's diagonal, for each landmark. Less would let W⁻¹ magnify the rounding of CᵀC.
_JITTER = {torch.float32: 1e-6, torch.float64: 2e-10}
# Float32 cannot resolve an eigenvalue below this share of the rows.
_FLOAT32_RESOLUTION = 1e-4


def landmark_counts(n: int, k: int) -> list[int]:
    """Return the numbers of landmarks to try for k components, in order."""
    first = 1024 * -(-k * _LANDMARKS_PER_COMPONENT // 1024)
    counts = {first, 2 * first, 4 * first} if first <= 2048 else {first}
    return sorted({min(n, count) for count in counts})


def memory_needed(n: int, width: int, k: int, itemsize: int, m: int) -> int:
    """Return the bytes that one kernel with m landmarks cannot do without."""
    return (2 * n * k + 2 * min(n, 8 * m) * width) * itemsize + 4 * m * m * 8


def needs_float64(spectrum: Spectrum, k: int) -> bool:
    """Tell whether the first k eigenpairs are too fine for the arithmetic that found them."""
    if spectrum.projection.coefficients.dtype == torch.float64:
        return False
    too_small = spectrum.values[k - 1] < _FLOAT32_RESOLUTION * len(spectrum.vectors)
    return bool(too_small or _length_errors(spectrum)[:k].max() > 1e-3)


def _length_errors(spectrum: Spectrum) -> Tensor:
    """Return how far each vector is from unit length. One made of rounding error is far."""
    squared = sum(block.square().sum(dim=0) for block in spectrum.vectors.split(2**14))
    return torch.where(spectrum.values > 0, squared - 1, 0).abs()


def nystrom_spectra(
    rows: Tensor, ruler: Ruler, widths: Sequence[Width], k: int, m: int, *, center: bool, seed: int
) -> list[Spectrum]:
    """Return k eigenpairs at each width, from one set of at most m landmarks."""
    rng, like = np.random.default_rng(seed), ruler.origin
    kernels = [Gaussian.of_width(width.sigma, ruler) for width in widths]
    stream = _Stream(rows, ruler, covering_landmarks(rows, m, ruler, max(kernels), rng), rng)
    moments = [
        _Moments(kernel, stream, width.labels)
        for kernel, width in zip(kernels, widths, strict=True)
    ]
    for block, distances in stream.first_pass():
        for sums in moments:
            sums.add(block, distances)

    spectra = [_decompose(sums, stream, k, center) for sums in moments]
    images = like.new_zeros((len(kernels), stream.checked.count, k))
    for block, distances, from_checked in stream.second_pass():
        for spectrum, image in zip(spectra, images, strict=True):
            spectrum.vectors[block] = vectors = spectrum.projection.of_distances(distances)
            image += product(spectrum.projection.kernel(from_checked).T, vectors)
    checked = stream.checked_rows.to(like.device)
    return [_checked(*pair, checked, center) for pair in zip(spectra, images, strict=True)]


class _Stream:
    """Blocks of squared distances to the landmarks, shared by all widths."""

    def __init__(
        self, rows: Tensor, ruler: Ruler, landmarks: Points, rng: np.random.Generator
    ) -> None:
        self.rows, self.ruler, self.landmarks = rows, ruler, landmarks
        n, origin = len(rows), ruler.origin
        self.checked_rows = torch.from_numpy(rng.choice(n, min(n, _CHECKED_ROWS), replace=False))
        self.checked = ruler.place(rows[self.checked_rows])
        widest = max(landmarks.count, rows.shape[1]) * origin.itemsize
        self.size = min(2 * tile_edge() * (8 if origin.is_cuda else 1), memory.block_rows(widest))
        keep = memory.fits(2 * n * landmarks.count * origin.itemsize, origin.device)
        self.kept = (
            memory.empty((n, landmarks.count), origin.dtype, origin.device) if keep else None
        )

    def first_pass(self) -> Iterator[tuple[slice, Tensor]]:
        for block in memory.blocks(len(self.rows), self.size):
            points, out = self.ruler.place(self.rows[block]), None
            if self.kept is not None:
                out = self.kept[block]
            yield block, self.ruler.squared_distances(points, self.landmarks, out)

    def second_pass(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Also yield the squared distances to the rows on which the result is checked."""
        ruler = self.ruler
        for block in memory.blocks(len(self.rows), self.size):
            points = ruler.place(self.rows[block])
            if self.kept is None:
                to_landmarks = ruler.squared_distances(points, self.landmarks)
            else:
                to_landmarks = self.kept[block]
            yield block, to_landmarks, ruler.squared_distances(points, self.checked)


class _Moments:
    """Sums over the rows of c = k(landmarks, x), in float64."""

    def __init__(self, kernel: Gaussian, stream: _Stream, labels: Tensor | None) -> None:
        self.kernel, self.labels = kernel, labels
        ruler, m = stream.ruler, stream.landmarks.count
        # Nearly the mean of c. Taking it off first keeps the products from cancelling.
        self.shift = kernel(ruler.squared_distances(stream.landmarks, stream.checked)).mean(dim=1)
        self.total = self.shift.new_zeros(m, dtype=torch.float64)
        self.gram = memory.empty((m, m), torch.float64, self.total.device).zero_()
        self.with_labels = self.total.new_zeros((m, 0 if labels is None else labels.shape[1]))

    def add(self, block: slice, squared_distances: Tensor) -> None:
        c = self.kernel(squared_distances).sub_(self.shift).T.contiguous()
        self.total += c.sum(dim=1)
        for part in memory.blocks(len(c), 256):  # The lower triangle is enough.
            self.gram[part.start :, part] += inner(c[part.start :], c[part])
        if self.labels is not None:
            self.with_labels += product(c, self.labels[block].to(c))

    def whitened(self, factor: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, centred Gram matrix and label products of the features L⁻¹c."""
        gram = self.gram.tril_()
        gram = gram.add_(gram.tril(-1).T).addr_(self.total, self.total, alpha=-1 / n)
        solve = partial(torch.linalg.solve_triangular, factor, upper=False)
        mean = solve((self.total / n + self.shift)[:, None])[:, 0]
        gram = solve(solve(gram).T)
        return mean, (gram + gram.T).div_(2), solve(self.with_labels)


def _decompose(sums: _Moments, stream: _Stream, k: int, center: bool) -> Spectrum:
    """Return the spectrum of K ≈ C W⁻¹ Cᵀ, with its vectors still to be filled in."""
    n, m, like = len(stream.rows), stream.landmarks.count, stream.ruler.origin
    landmarks = Points.at(stream.landmarks.coordinates.double())
    careful = stream.ruler.in_float64()._replace(refine=True)  # W must stay positive definite.
    W = sums.kernel(distance_matrix(careful, landmarks, landmarks, torch.float64))
    W.diagonal().add_(m * _JITTER[like.dtype])
    factor = torch.linalg.cholesky(W)
    mean, centred, with_labels = sums.whitened(factor, n)
    gram = centred if center else centred.addr(mean, mean, alpha=n)

    found = eigen.matrix_eigenpairs(gram.to(like).contiguous(), min(k, m))
    missing = k - len(found.values)
    values, directions = pad(found.values, (0, missing)), pad(found.vectors, (0, 0, 0, missing))
    # Forming CᵀC costs half the digits, so even float64 resolves only what exact float32 does.
    kept = within_rank(values, n * _JITTER[torch.float64] / 2, torch.float32)
    values = torch.where(kept, values, 0)
    directions = (directions * torch.where(kept, values.rsqrt(), 0)[:, None]).double()
    coefficients = torch.linalg.solve_triangular(factor, directions, upper=False, left=False)
    offset = directions @ mean * center
    projection = Projection(
        stream.ruler, sums.kernel, coefficients.to(like).contiguous(), offset.to(like)
    )

    # A cluster that no landmark fell in has an eigenvalue that no residual shows. Its size is
    # about the variance left unexplained for each landmark, and it counts as an error at the
    # tolerance when it reaches half of λ.
    trace = n * (1 - float(mean @ mean))
    unexplained = max(0.0, trace - float(centred.trace()))
    overlooked = torch.where(kept, unexplained / m / values / 10, float(unexplained > 1e-3 * n))
    summary = None
    if sums.labels is not None:
        squared_norm = float(torch.linalg.matrix_norm(centred)) ** 2 * bool(kept.any())
        summary = Summary.of(trace, squared_norm, float(with_labels.square().sum()), sums.labels)
    vectors = memory.empty((n, k), stream.rows.dtype, like.device)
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
    norms = (norms.square() - shortfall.square()).sqrt()  # What is left once that is made up.
    errors = torch.where(values > 0, norms / values, 0).maximum(cast(Tensor, spectrum.errors))
    errors = errors.maximum(_length_errors(spectrum))

    flips = signs(spectrum.vectors)
    spectrum.vectors.mul_(flips)
    spectrum.projection.coefficients.mul_(flips[:, None])
    spectrum.projection.offset.mul_(flips)
    values = (values + shortfall).to(values.dtype).sort(descending=True).values
    return spectrum._replace(values=values, errors=errors)
