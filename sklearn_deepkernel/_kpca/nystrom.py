"""Kernel PCA by Nyström's method, in time linear in the rows, with its error measured."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._kernels.distances import Points, tile_edge
from .._kernels.kernels import Kernel
from .._kernels.rows import Rows, stored_width
from .._utils import memory
from .._utils.products import inner, product
from . import eigen
from .landmarks import covering_clusters, landmark_matrix
from .spectrum import KernelStatistics, Projection, Spectrum, signs, within_rank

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
    kernels: Sequence[Kernel],
    rows: Rows,
    labels: Sequence[Tensor | None],
    k: int,
    m: int,
    center: bool,
    seed: int,
) -> list[Spectrum]:
    """Return k eigenpairs of each kernel, from one set of at most m landmarks."""
    rng, narrowest = np.random.default_rng(seed), max(kernels, key=lambda kernel: kernel.gamma)
    landmarks = covering_clusters(rows, m, narrowest, rng).landmarks(rows, narrowest)
    blocks, like = _PairwiseBlocks(rows, narrowest, landmarks, rng), narrowest.scaler.origin
    moments = [_Moments(kernel, blocks, Y) for kernel, Y in zip(kernels, labels, strict=True)]
    for block, points, pairwise in blocks.first_pass():
        for sums in moments:
            sums.add(block, points, pairwise)

    spectra = [_decompose(sums, blocks, k, center) for sums in moments]
    images = like.new_zeros((len(kernels), len(blocks.checked), k))
    for block, to_landmarks, to_checked in blocks.second_pass():
        for spectrum, image in zip(spectra, images, strict=True):
            spectrum.vectors[block] = vectors = spectrum.projection.of_pairwise(to_landmarks)
            image += product(spectrum.projection.kernel(to_checked).T, vectors)
    checked = blocks.checked_rows.to(like.device)
    return [_corrected(*pair, checked, center) for pair in zip(spectra, images, strict=True)]


class _PairwiseBlocks:
    """Blocks of `Kernel.pairwise` between rows and landmarks, shared by all widths."""

    def __init__(
        self, rows: Rows, kernel: Kernel, landmarks: Points, rng: np.random.Generator
    ) -> None:
        self.rows, self.kernel, self.landmarks = rows, kernel, landmarks
        n, m, like = len(rows), len(landmarks), kernel.scaler.origin
        self.checked_rows = torch.from_numpy(rng.choice(n, min(n, _CHECKED_ROWS), replace=False))
        self.checked = kernel.scaler.center_and_scale(rows[self.checked_rows])
        widest = max(m, stored_width(rows)) * like.itemsize
        self._size = min(2 * tile_edge() * (8 if like.is_cuda else 1), memory.block_rows(widest))
        keep = memory.fits(2 * n * m * like.itemsize, like.device)
        self._kept = memory.empty((n, m), like.dtype, like.device) if keep else None

    def _points(self) -> Iterator[tuple[slice, Points, Tensor | None]]:
        for block in memory.blocks(len(self.rows), self._size):
            points = self.kernel.scaler.center_and_scale(self.rows[block])
            yield block, points, None if self._kept is None else self._kept[block]

    def first_pass(self) -> Iterator[tuple[slice, Points, Tensor]]:
        for block, points, out in self._points():
            yield block, points, self.kernel.pairwise(points, self.landmarks, out)

    def second_pass(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Also yield the blocks with the rows on which the result is checked."""
        for block, points, kept in self._points():
            to_landmarks = self.kernel.pairwise(points, self.landmarks) if kept is None else kept
            yield block, to_landmarks, self.kernel.pairwise(points, self.checked)


class _Moments:
    """Sums over the rows of c = k(landmarks, x), in float64."""

    def __init__(self, kernel: Kernel, blocks: _PairwiseBlocks, labels: Tensor | None) -> None:
        self.kernel, self.labels, self.trace, m = kernel, labels, 0.0, len(blocks.landmarks)
        # Nearly the mean of c. Taking it off first keeps the products from cancelling.
        self.shift = kernel(kernel.pairwise(blocks.landmarks, blocks.checked)).mean(dim=1)
        self.total = self.shift.new_zeros(m, dtype=torch.float64)
        self.gram = memory.empty((m, m), torch.float64, self.total.device).zero_()
        self.with_labels = self.total.new_zeros((m, 0 if labels is None else labels.shape[1]))

    def add(self, block: slice, points: Points, pairwise: Tensor) -> None:
        c = self.kernel(pairwise).sub_(self.shift).T.contiguous()
        self.trace += self.kernel.trace(points)
        self.total += c.sum(dim=1)
        add_lower_gram(self.gram, c)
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


def add_lower_gram(gram: Tensor, columns: Tensor) -> None:
    """Add the columns' inner products to the lower triangle, which takes half the work."""
    for part in memory.blocks(len(columns), 256):
        gram[part.start :, part] += inner(columns[part.start :], columns[part])


def _decompose(sums: _Moments, blocks: _PairwiseBlocks, k: int, center: bool) -> Spectrum:
    """Return the spectrum of K ≈ C W⁻¹ Cᵀ, with its vectors still to be filled in."""
    n, m, like = len(blocks.rows), len(blocks.landmarks), sums.shift
    W = landmark_matrix(sums.kernel, blocks.landmarks)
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
    projection = Projection(sums.kernel, coefficients.to(like).contiguous(), offset.to(like))

    # A cluster that no landmark fell in has an eigenvalue that no residual shows. Its size is
    # about the variance left unexplained for each landmark, and it counts as an error at the
    # tolerance when it reaches half of λ.
    trace = sums.trace - n * float(mean @ mean)
    unexplained = max(0.0, trace - float(centred.trace()))
    overlooked = torch.where(kept, unexplained / m / values / 10, float(unexplained > 1e-3 * n))
    statistics = None
    if sums.labels is not None:
        squared_norm = float(torch.linalg.matrix_norm(centred)) ** 2 * bool(kept.any())
        statistics = KernelStatistics.of(
            trace, squared_norm, float(with_labels.square().sum()), sums.labels
        )
    vectors = memory.empty((n, k), blocks.rows.dtype, like.device)
    return Spectrum(
        values.to(vectors.dtype), vectors, projection, blocks.landmarks, overlooked, statistics
    )


def _corrected(spectrum: Spectrum, images: Tensor, rows: Tensor, center: bool) -> Spectrum:
    """Correct the eigenpairs by `images`, which are some rows of the exact Ku, and fix signs."""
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

    # The corrections can change the order, and each vector must follow its eigenvalue.
    values, order = (values + shortfall).to(values.dtype).sort(descending=True, stable=True)
    flips, (kernel, coefficients, offset) = signs(spectrum.vectors), spectrum.projection
    for block in spectrum.vectors.split(2**14):
        block.copy_((block * flips)[:, order])
    projection = Projection(kernel, (coefficients * flips[:, None])[order], (offset * flips)[order])
    return spectrum._replace(values=values, projection=projection, errors=errors[order])
