"""Exact kernel PCA, with the kernel matrix in memory or recomputed tile by tile."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._kernels.distances import Points, Ruler, distance_matrix
from .._kernels.gaussian import Gaussian, kernel_tiles
from .._utils import memory
from .._utils.products import inner, product, symmetric_matmul
from . import eigen
from .spectrum import Projection, Spectrum, Summary, Width, signs, within_rank


class _StoredMatrix:
    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    def multiply(self, vectors: Tensor) -> Tensor:
        return symmetric_matmul(self.entries, vectors)

    def squared_norm(self) -> float:
        return _squared_norm(self.entries)


class _RecomputedMatrix:
    def __init__(self, kernel: Gaussian, ruler: Ruler, points: Points, dtype: torch.dtype) -> None:
        self.triangle = lambda: kernel_tiles(kernel, ruler, points, points, dtype)

    def multiply(self, vectors: Tensor) -> Tensor:
        out = torch.zeros_like(vectors)
        for rows, columns, tile in self.triangle():
            out[:, rows] += inner(tile, vectors[:, columns]).T
            if rows != columns:
                out[:, columns] += product(vectors[:, rows], tile)
        return out

    def squared_norm(self) -> float:
        return sum(_squared_norm(tile) * (1 if i == j else 2) for i, j, tile in self.triangle())


_Matrix = _StoredMatrix | _RecomputedMatrix


def _squared_norm(entries: Tensor) -> float:
    return float(torch.linalg.vector_norm(entries, dim=1).double().square().sum())


def memory_needed(n: int, width: int, k: int, itemsize: int) -> int:
    """Return the bytes that the solver cannot do without."""
    return (n * width + eigen.workspace(n, k)) * itemsize


def exact_spectra(
    ruler: Ruler,
    points: Points,
    widths: Sequence[Width],
    k: int,
    *,
    center: bool,
    dtype: torch.dtype,
    distances: Tensor | None = None,
) -> Iterator[Spectrum]:
    """Yield the k leading eigenpairs at each width.

    `distances` are the points' squared distances, if the caller has them. They are not changed.
    """
    n, spread = points.count, float(points.squared_norms.mean())
    kernels = [Gaussian.of_width(width.sigma, ruler) for width in widths]
    kernels = [g._replace(minus_one=center and g.gamma * spread < 0.02) for g in kernels]
    matrices = _matrices(kernels, ruler, points, dtype, distances, eigen.prefers_dense(n, k))
    guess = None
    for (_, labels), kernel, matrix in zip(widths, kernels, matrices, strict=True):
        noise = _rounding_noise(kernel, ruler, spread, n, dtype)
        if isinstance(matrix, _StoredMatrix) and eigen.prefers_dense(n, k):
            pairs = eigen.dense_eigenpairs(matrix.entries, k, center=center)
        else:
            like, stored = ruler.origin.to(dtype), isinstance(matrix, _StoredMatrix)
            operator = eigen.Operator(matrix.multiply, n, like, center, noise, stored)
            pairs = eigen.krylov_eigenpairs(operator, k, guess)
        guess = pairs.vectors

        # Ku / λ rather than u, so that the training rows get just what new rows would.
        offset = pairs.images.mean(dim=1) if center else torch.zeros_like(pairs.values)
        vectors = pairs.images.T - offset
        kept = within_rank(pairs.values, noise, dtype)
        scale = torch.where(kept, signs(vectors) / pairs.values, 0)
        projection = Projection(ruler, kernel, guess * scale[:, None], offset * scale)
        summary = None
        if labels is not None:
            summary = _summary(matrix, kernel, labels.to(dtype)) if kept.any() else Summary(0, 0)
        values = torch.where(kept, pairs.values, 0)
        yield Spectrum(values, (vectors * scale).contiguous(), projection, summary=summary)


def _rounding_noise(
    kernel: Gaussian, ruler: Ruler, spread: float, n: int, dtype: torch.dtype
) -> float:
    """Return the spectral norm of the matrix's rounding errors. `spread` is the mean |x|²."""
    limits, exponent = torch.finfo(dtype), kernel.gamma * spread
    of_entries = limits.eps * (2 * exponent if kernel.minus_one else 1)
    of_distances = 0 if ruler.refine else torch.finfo(ruler.origin.dtype).eps * exponent
    return n**0.5 * max(of_entries, of_distances, limits.tiny**0.5)


def _matrices(
    kernels: Sequence[Gaussian],
    ruler: Ruler,
    points: Points,
    dtype: torch.dtype,
    distances: Tensor | None,
    must_store: bool,
) -> Iterator[_Matrix]:
    """Yield each kernel's matrix, valid until the next. One buffer serves all, if it fits."""
    n, device = points.count, ruler.origin.device
    if not (must_store or distances is not None or memory.fits(n * n * dtype.itemsize, device)):
        yield from (_RecomputedMatrix(kernel, ruler, points, dtype) for kernel in kernels)
        return
    entries = memory.empty((n, n), dtype, device)
    for previous, kernel in zip([None, *kernels], kernels, strict=False):
        if distances is not None:
            kernel(distances, out=entries)
        elif not (previous and kernel.widen(previous, entries)):
            kernel(distance_matrix(ruler, points, points, dtype, out=entries), out=entries)
        yield _StoredMatrix(entries)


def _summary(matrix: _Matrix, kernel: Gaussian, labels: Tensor) -> Summary:
    n = len(labels)
    images = matrix.multiply(torch.cat([labels.new_ones((1, n)), labels.T])).double()
    row_sums, mean = images[0], float(images[0].sum()) / n**2
    trace = n * ((0 if kernel.minus_one else 1) - mean)
    squared_norm = matrix.squared_norm() - 2 * float(row_sums @ row_sums) / n + (n * mean) ** 2
    return Summary.of(trace, squared_norm, float((images[1:] * labels.T).sum()), labels)
