"""Exact kernel PCA, with the kernel matrix in memory or recomputed tile by tile."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._kernels.distances import Points
from .._kernels.kernels import Kernel
from .._utils import memory
from .._utils.products import inner, product, symmetric_matmul
from . import eigen
from .spectrum import KernelStatistics, Projection, Spectrum, signs, within_rank

# Up to here a dense product with the labels costs about what reading K does.
_MANY_CLASSES = 64


class _StoredMatrix:
    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    def multiply(self, vectors: Tensor) -> Tensor:
        return symmetric_matmul(self.entries, vectors)

    def squared_norm(self) -> float:
        return _squared_norm(self.entries)


class _RecomputedMatrix:
    def __init__(self, kernel: Kernel, points: Points, dtype: torch.dtype) -> None:
        self.triangle = lambda: kernel.tiles(points, points, dtype)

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
    kernels: Sequence[Kernel],
    points: Points,
    labels: Sequence[Tensor | None],
    k: int,
    center: bool,
    dtype: torch.dtype,
    pairwise: Tensor | None = None,
) -> Iterator[Spectrum]:
    """Yield the k leading eigenpairs of each kernel, and its statistics if it has labels.

    `pairwise` is what the kernels share, if the caller has it. It is not changed.
    """
    n, guess = len(points), None
    kernels = [kernel.for_centring(points) if center else kernel for kernel in kernels]
    matrices = _matrices(kernels, points, dtype, pairwise, eigen.prefers_dense(n, k))
    for kernel, matrix, Y in zip(kernels, matrices, labels, strict=True):
        # The spectral norm of the matrix's rounding errors.
        noise = n**0.5 * max(kernel.rounding_error(points, dtype), torch.finfo(dtype).tiny ** 0.5)
        if isinstance(matrix, _StoredMatrix) and eigen.prefers_dense(n, k):
            pairs = eigen.dense_eigenpairs(matrix.entries, k, center=center)
        else:
            like, stored = kernel.scaler.origin.to(dtype), isinstance(matrix, _StoredMatrix)
            operator = eigen.Operator(matrix.multiply, n, like, center, noise, stored)
            pairs = eigen.krylov_eigenpairs(operator, k, guess)
        guess = pairs.vectors

        # Ku / λ rather than u, so that the training rows get just what new rows would.
        offset = pairs.images.mean(dim=1) if center else torch.zeros_like(pairs.values)
        vectors = pairs.images.T - offset
        kept = within_rank(pairs.values, noise, dtype)
        scale = torch.where(kept, signs(vectors) / pairs.values, 0)
        projection = Projection(kernel, guess * scale[:, None], offset * scale)
        statistics = None if Y is None else KernelStatistics()
        if Y is not None and kept.any():
            statistics = _statistics(matrix, kernel.trace(points), Y.to(vectors))
        values = torch.where(kept, pairs.values, 0)
        yield Spectrum(values, (vectors * scale).contiguous(), projection, statistics=statistics)


def _matrices(
    kernels: Sequence[Kernel],
    points: Points,
    dtype: torch.dtype,
    pairwise: Tensor | None,
    must_store: bool,
) -> Iterator[_Matrix]:
    """Yield each kernel's matrix, valid until the next. One buffer serves all, if it fits."""
    n, device = len(points), points.squared_norms.device
    if not (must_store or pairwise is not None or memory.fits(n * n * dtype.itemsize, device)):
        yield from (_RecomputedMatrix(kernel, points, dtype) for kernel in kernels)
        return
    entries = memory.empty((n, n), dtype, device)
    for previous, kernel in zip([None, *kernels], kernels, strict=False):
        if pairwise is not None:
            kernel(pairwise, out=entries)
        elif not (previous and kernel.derive(previous, entries)):
            kernel.matrix(points, points, dtype, out=entries)
        yield _StoredMatrix(entries)


def _statistics(matrix: _Matrix, trace: float, Y: Tensor) -> KernelStatistics:
    n = len(Y)
    row_sums, energy = _label_products(matrix, Y)
    mean = float(row_sums.sum()) / n**2
    squared_norm = matrix.squared_norm() - 2 * float(row_sums @ row_sums) / n + (n * mean) ** 2
    return KernelStatistics.of(trace - n * mean, squared_norm, energy, Y)


def _label_products(matrix: _Matrix, Y: Tensor) -> tuple[Tensor, float]:
    """Return K's row sums and tr YᵀKY, for centred Y."""
    if isinstance(matrix, _StoredMatrix) and Y.shape[1] > _MANY_CLASSES:
        floor = Y.amin(dim=0)
        columns, rows = (floor != Y).T.nonzero().T
        if len(rows) <= len(Y):  # They mark classes, so the product only adds up rows of K.
            starts = torch.searchsorted(columns.contiguous(), torch.arange(len(floor)).to(rows))
            marks = Y[rows, columns] - floor[columns]
            images = embedding_bag(
                rows, matrix.entries, starts, mode="sum", per_sample_weights=marks
            )
            row_sums = matrix.entries.sum(dim=1)
            return row_sums.double(), _energy(images.addr_(floor, row_sums), Y)
    images = matrix.multiply(torch.cat([Y.new_ones((1, len(Y))), Y.T]))
    return images[0].double(), _energy(images[1:], Y)


def _energy(images: Tensor, Y: Tensor) -> float:
    return float((images * Y.T).sum(dtype=torch.float64))
