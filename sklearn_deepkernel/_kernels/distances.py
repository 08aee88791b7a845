"""Squared distances by matrix products, accurate for any offset, scale and kernel width."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from sklearn.utils.extmath import safe_sparse_dot
from torch import Tensor

from .._utils import memory
from .._utils.arrays import to_numpy, to_tensor
from .._utils.products import inner
from .rows import Rows, SparseRows, as_array, as_dense, sample_rows, stored_width

# The error allowed in a kernel's exponent before distances are taken more carefully.
_EXPONENT_ERROR = {torch.float32: 2e-5, torch.float64: 1e-10}
# A pair is close where its squared distance is below this share of the squared norms.
_CLOSE = {torch.float32: 3e-4, torch.float64: 1e-6}


@dataclass(frozen=True, eq=False)
class Points:
    """Rows that a `DistanceScaler` has centred and scaled."""

    coordinates: Rows
    squared_norms: Tensor

    @classmethod
    def at(cls, coordinates: Rows) -> "Points":
        """Make points of coordinates that are centred and scaled already."""
        if isinstance(coordinates, SparseRows):
            return cls(coordinates, to_tensor(coordinates.matrix.power(2).sum(axis=1)))
        return cls(coordinates, torch.linalg.vector_norm(coordinates, dim=1).square_())

    def __len__(self) -> int:
        return len(self.coordinates)

    def __getitem__(self, rows: slice | Tensor) -> "Points":
        return Points(self.coordinates[rows], self.squared_norms[rows])

    def double(self) -> "Points":
        rows = self.coordinates
        dense = isinstance(rows, Tensor)
        return Points.at(rows.double() if dense else SparseRows(as_array(rows).astype(float)))  # type: ignore[union-attr]

    def inner(self, other: "Points", bias: Tensor | None = None) -> Tensor:
        """Return the inner product of each point with each of the others, plus their bias."""
        a, b = self.coordinates, other.coordinates
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return inner(a, b, bias)
        dense = safe_sparse_dot(as_array(a), as_array(b).T.tocsr(), dense_output=True)
        products = to_tensor(dense, self.squared_norms.device)
        return products if bias is None else products.add_(bias)

    def paired_squared_distances(self, other: "Points") -> Tensor:
        """Subtract each point from the other in its position, which loses no digits."""
        a, b = self.coordinates, other.coordinates
        dense = isinstance(a, Tensor) and isinstance(b, Tensor)
        return Points.at(a - b if dense else SparseRows(as_array(a) - as_array(b))).squared_norms  # type: ignore[operator]


class DistanceScaler(NamedTuple):
    """Centres and scales rows so that |x|² - 2 x·y + |y|² neither cancels nor overflows."""

    origin: Tensor
    """A point amid the rows, or a scalar zero. Its dtype and device are the arithmetic's."""
    unit: float
    refine: bool = False
    """Whether close pairs are subtracted directly, because products are too coarse for them."""
    column_scales: Tensor | None = None
    sparse: bool = False

    @classmethod
    def fit(
        cls, sample: Rows, column_scales: Tensor | None = None, *, center: bool = True
    ) -> "DistanceScaler":
        """Return a scaler whose unit is the largest deviation of any entry from the origin."""
        if isinstance(sample, SparseRows):  # Any other origin would fill it in.
            origin, matrix = torch.zeros((), dtype=sample.dtype), sample.matrix
            scales = 1 if column_scales is None else to_numpy(column_scales)[matrix.indices]
            reach = float(np.abs(matrix.data * scales).max(initial=0))
        else:  # A median ignores outliers, and takes a constant column to exactly zero.
            few = sample[:: max(1, len(sample) // 8)]
            origin = few.sort(dim=0).values[len(few) // 2] * center
            reaches = torch.maximum(sample.amax(dim=0) - origin, origin - sample.amin(dim=0))
            column_scales = None if column_scales is None else column_scales.to(origin)
            reach = float((reaches if column_scales is None else reaches * column_scales).max())
        limits = torch.finfo(sample.dtype)
        unit = min(max(reach, limits.tiny), limits.max) if reach else 1.0
        return cls(origin, unit, False, column_scales, isinstance(sample, SparseRows))

    def resolving(self, sample: Rows, sigma: float) -> "DistanceScaler":
        """Return the cheapest such scaler that resolves a kernel this narrow on such rows."""
        radius = math.sqrt(float(self.center_and_scale(sample).squared_norms.max())) * self.unit
        widths_out = min(radius / sigma, 1e100)

        def resolves(dtype: torch.dtype) -> bool:
            return torch.finfo(dtype).eps * widths_out**2 <= _EXPONENT_ERROR[sample.dtype]

        if resolves(sample.dtype):
            return self
        # Distances of the kernel's own size must stay representable when stored in float32.
        unit = min(self.unit, max(1e12 * sigma, 1e-100 * self.unit))
        return self.double()._replace(unit=unit, refine=not resolves(torch.float64))

    def double(self) -> "DistanceScaler":
        return self._replace(origin=self.origin.double())

    def center_and_scale(self, rows: Rows) -> Points:
        """Return a copy of the rows, dense or sparse as those of `fit` were."""
        origin, scales = self.origin, self.column_scales
        # A row this far out is far from everything, and its square is still finite.
        far = math.sqrt(torch.finfo(origin.dtype).max) / 2**16
        if self.sparse:
            matrix = scipy.sparse.csr_array(as_array(rows), dtype=to_numpy(origin).dtype, copy=True)
            matrix.sum_duplicates()
            matrix.data *= 1 if scales is None else to_numpy(scales)[matrix.indices]
            matrix.data = np.clip(matrix.data / self.unit, -far, far)
            return Points.at(SparseRows(matrix))
        dense = as_dense(rows)
        coordinates = memory.empty(dense.shape, origin.dtype, origin.device)
        torch.sub(dense.to(origin), origin, out=coordinates)
        if scales is not None:
            coordinates *= scales
        return Points.at(coordinates.div_(self.unit).clamp_(-far, far))

    def squared_distances(self, a: Points, b: Points, out: Tensor | None = None) -> Tensor:
        """Return the squared distance, in units, from each of a to each of b."""
        products = a.inner(b, b.squared_norms / -2)
        if out is not None and not self.refine:
            return torch.sub(a.squared_norms[:, None], products, alpha=2, out=out)
        squared = torch.sub(a.squared_norms[:, None], products, alpha=2, out=products)
        if self.refine:
            close = (squared <= _CLOSE[squared.dtype] * a.squared_norms[:, None]).nonzero()
            for pairs in memory.blocks(
                len(close), memory.block_rows(8 * stored_width(a.coordinates))
            ):
                i, j = close[pairs].T
                squared[i, j] = a[i].paired_squared_distances(b[j])
        return squared if out is None else out.copy_(squared)


Pairwise = Callable[[Points, Points, Tensor | None], Tensor]
"""A symmetric function of each of a and each of b, written to `out` if that is given."""


def tile_edge() -> int:
    """Return the side of the square tiles that a kernel matrix is worked through."""
    # Beyond 1,024 a tile leaves the processor's cache.
    return min(1024, math.isqrt(memory.block_rows(8)))


def pairwise_tiles(
    function: Pairwise, a: Points, b: Points, out: Tensor | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the matrix between a and b by tiles: only its lower triangle if a is b."""
    edge = tile_edge() * (8 if a.squared_norms.is_cuda else 1)
    if a is b and isinstance(a.coordinates, Tensor):
        edge = min(edge, max(256, len(a) // 512 * 128))  # Those on the diagonal are half waste.
    for rows in memory.blocks(len(a), edge):
        # Few rows get long tiles, or the loop would cost more than the arithmetic.
        for columns in memory.blocks(
            rows.stop if a is b else len(b), edge * max(1, edge // len(a))
        ):
            place = None if out is None else out[rows, columns]
            if a is b and rows == columns:  # An eigensolver needs it symmetric to the last bit.
                tile = function(a[rows], a[rows], None)
                torch.minimum(tile, tile.T.contiguous(), out=tile)
                yield rows, columns, tile if place is None else place.copy_(tile)
            else:
                yield rows, columns, function(a[rows], b[columns], place)


def pairwise_matrix(
    function: Pairwise, a: Points, b: Points, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """Return the whole matrix between a and b, mirroring one triangle if a is b."""
    matrix = memory.empty((len(a), len(b)), dtype, a.squared_norms.device) if out is None else out
    for rows, columns, tile in pairwise_tiles(function, a, b, matrix):
        if a is b and rows != columns:
            matrix[columns, rows] = tile.T
    return matrix


def distance_quantiles(
    rows: Rows,
    quantiles: Sequence[float],
    device: torch.device | None = None,
    column_scales: Tensor | None = None,
) -> list[float]:
    """Return quantiles of the non-zero distances between pairs of a sample of the rows."""
    sample = sample_rows(rows, device or getattr(rows, "device", memory.CPU))
    scaler = DistanceScaler.fit(sample, column_scales)
    distances = _nonzero_distances(scaler, sample)
    if len(distances) == 0:  # All rows are equal, or the few others were not sampled.
        return [DistanceScaler.fit(rows, column_scales).unit] * len(quantiles)
    largest = torch.finfo(torch.float64).max
    return [min(_quantile(distances, q) * scaler.unit, largest) for q in quantiles]


def _quantile(values: np.ndarray, q: float) -> float:
    """Return ``np.quantile(values, q)``, by a partition at one place, which NumPy vectorises.

    On the pairs of 1,000 rows that takes 0.3 ms in place of 5, in a kernel PCA of about 10 ms.
    """
    index, share = divmod(q * (len(values) - 1), 1)
    rest = np.partition(values, int(index))[int(index) :]
    return float(rest[0] + share * (rest[1:].min() - rest[0]) if share else rest[0])


def _nonzero_distances(scaler: DistanceScaler, sample: Rows) -> np.ndarray:
    n, eps = len(sample), torch.finfo(sample.dtype).eps
    if scaler.sparse or n * n * sample.shape[1] > 2**21:
        scaler = scaler._replace(refine=scaler.sparse)
        points = scaler.center_and_scale(sample)
        squared = pairwise_matrix(scaler.squared_distances, points, points, sample.dtype)
        noise = 16 * eps**2 if scaler.refine else 1e4 * eps
        resolved = (squared > noise * points.squared_norms[:, None]).triu_(1)
        distances = np.sqrt(to_numpy(squared)[to_numpy(resolved)])
        # Products cannot tell a close pair from an equal one, which matters if there are many.
        if scaler.refine or len(distances) >= 0.9999 * math.comb(n, 2):
            return distances
    coordinates = torch.as_tensor(scaler.double().center_and_scale(sample).coordinates)
    distances = to_numpy(torch.pdist(coordinates))
    # Rows that differ only in their last bits are equal: batches do not round alike.
    uncentred = scaler._replace(origin=coordinates.new_zeros(())).center_and_scale(sample)
    size = torch.as_tensor(uncentred.coordinates)[:, coordinates.any(dim=0)].norm(dim=1).median()
    return distances[distances > 4 * eps * float(size)]
