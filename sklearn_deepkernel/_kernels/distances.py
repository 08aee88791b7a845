"""Squared distances by matrix products, accurate for any offset, scale and kernel width."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils import memory
from .._utils.products import inner

SAMPLE_ROWS = 1024
# The error allowed in a kernel's exponent before distances are taken more carefully.
_EXPONENT_ERROR = {torch.float32: 2e-5, torch.float64: 1e-10}


@dataclass(frozen=True, eq=False)
class Points:
    """Rows as a `Ruler` has placed them."""

    coordinates: Tensor
    squared_norms: Tensor

    @classmethod
    def at(cls, coordinates: Tensor) -> "Points":
        """Make points of coordinates that are in a ruler's frame already."""
        return cls(coordinates, torch.linalg.vector_norm(coordinates, dim=1).square_())

    @property
    def count(self) -> int:
        return len(self.coordinates)

    def take(self, rows: slice | Tensor) -> "Points":
        return Points(self.coordinates[rows], self.squared_norms[rows])


class Ruler(NamedTuple):
    """A frame in which |x|² - 2 x·y + |y|² neither cancels, overflows nor underflows."""

    origin: Tensor
    """A point amid the rows. Its dtype and device are those of the arithmetic."""
    unit: float
    refine: bool
    """Whether close pairs need subtracting directly, because float64 products are too coarse."""

    def place(self, rows: Tensor) -> Points:
        """Copy rows into this frame."""
        coordinates = memory.empty(rows.shape, self.origin.dtype, self.origin.device)
        # A row this far out is far from everything, and its square is still finite.
        far = math.sqrt(torch.finfo(self.origin.dtype).max) / 2**16
        torch.sub(rows.to(self.origin), self.origin, out=coordinates)
        return Points.at(coordinates.div_(self.unit).clamp_(-far, far))

    def squared_distances(self, a: Points, b: Points, out: Tensor | None = None) -> Tensor:
        """Return the squared distance, in units, from each of a to each of b."""
        products = inner(a.coordinates, b.coordinates, b.squared_norms / -2)
        if out is not None and not self.refine:
            return torch.sub(a.squared_norms[:, None], products, alpha=2, out=out)
        squared = torch.sub(a.squared_norms[:, None], products, alpha=2, out=products)
        if self.refine:
            close = squared <= 1e-6 * a.squared_norms[:, None]
            for pairs in close.nonzero().split(memory.block_rows(8 * len(self.origin))):
                i, j = pairs.T
                squared[i, j] = (a.coordinates[i] - b.coordinates[j]).square_().sum(dim=1)
        return squared if out is None else out.copy_(squared)

    def in_float64(self) -> "Ruler":
        return self._replace(origin=self.origin.double())


def sample_rows(rows: Tensor, device: torch.device, size: int = SAMPLE_ROWS) -> Tensor:
    """Return all the rows if they are few, and otherwise a fixed-seed sample of them."""
    if len(rows) > size:
        chosen = np.sort(np.random.default_rng(0).choice(len(rows), size, replace=False))
        like = (size, rows.shape[1]), rows.dtype, rows.device
        indices = torch.from_numpy(chosen).to(rows.device)
        rows = torch.index_select(rows, 0, indices, out=memory.empty(*like))
    return rows.to(device)


def rough_ruler(sample: Tensor) -> Ruler:
    """Return a ruler whose unit is the largest deviation of any entry from the origin."""
    # A median ignores outliers, and takes a constant column to exactly zero.
    few = sample[:: max(1, len(sample) // 8)]
    origin = few.sort(dim=0).values[len(few) // 2].clone()
    limits = torch.finfo(sample.dtype)
    reach = float(torch.maximum(sample.amax(dim=0) - origin, origin - sample.amin(dim=0)).max())
    return Ruler(origin, min(max(reach, limits.tiny), limits.max) if reach else 1.0, False)


def ruler_for(sample: Tensor, narrowest: float) -> Ruler:
    """Return the cheapest ruler that resolves a kernel of width `narrowest` on such rows."""
    ruler = rough_ruler(sample)
    radius = math.sqrt(float(ruler.place(sample).squared_norms.max())) * ruler.unit
    widths_out = min(radius / narrowest, 1e100)

    def resolves(dtype: torch.dtype) -> bool:
        return torch.finfo(dtype).eps * widths_out**2 <= _EXPONENT_ERROR[sample.dtype]

    if resolves(sample.dtype):
        return ruler
    # Distances of the kernel's own size must stay representable when stored in float32.
    unit = min(ruler.unit, max(1e12 * narrowest, 1e-100 * ruler.unit))
    return Ruler(ruler.origin.double(), unit, not resolves(torch.float64))


def tile_edge() -> int:
    """Return the side of the square tiles that a kernel matrix is worked through."""
    # Beyond 1,024 a tile leaves the processor's cache.
    return min(1024, math.isqrt(memory.block_rows(8)))


def tiles(a: Points, b: Points) -> Iterator[tuple[slice, slice]]:
    """Cut the matrix between a and b into tiles: only its lower triangle if a is b."""
    edge = tile_edge() * (8 if a.coordinates.is_cuda else 1)
    if a is b:  # Tiles on the diagonal are half waste, so they must be a small share.
        edge = min(edge, max(256, a.count // 512 * 128))
    for rows in memory.blocks(a.count, edge):
        stop = rows.stop if a is b else b.count
        # Few rows get long tiles, or the loop would cost more than the arithmetic.
        for columns in memory.blocks(stop, edge * max(1, edge // a.count)):
            yield rows, columns


def distance_tile(
    ruler: Ruler, a: Points, b: Points, rows: slice, columns: slice, out: Tensor | None = None
) -> Tensor:
    """Return one tile of squared distances."""
    if a is b and rows == columns:  # An eigensolver needs it symmetric to the last bit.
        tile = ruler.squared_distances(a.take(rows), a.take(rows))
        tile = torch.minimum(tile, tile.T.contiguous(), out=tile)
        return tile if out is None else out.copy_(tile)
    return ruler.squared_distances(a.take(rows), b.take(columns), out)


def distance_matrix(
    ruler: Ruler, a: Points, b: Points, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """Return all the squared distances between a and b, mirroring one triangle if a is b."""
    matrix = memory.empty((a.count, b.count), dtype, ruler.origin.device) if out is None else out
    for rows, columns in tiles(a, b):
        tile = distance_tile(ruler, a, b, rows, columns, out=matrix[rows, columns])
        if a is b and rows != columns:
            matrix[columns, rows] = tile.T
    return matrix


def distance_quantiles(
    rows: Tensor, quantiles: Sequence[float], device: torch.device | None = None
) -> list[float]:
    """Return quantiles of the non-zero distances between pairs of a sample of the rows."""
    sample = sample_rows(rows, device or rows.device)
    ruler = rough_ruler(sample)
    distances = _nonzero_distances(ruler, sample)
    if len(distances) == 0:  # All rows are equal, or the few others were not sampled.
        reach = float((rows.amax(dim=0).double() - rows.amin(dim=0)).max())
        return [reach if reach and len(rows) > len(sample) else 1.0] * len(quantiles)
    largest = torch.finfo(torch.float64).max
    return [min(_quantile(distances, q) * ruler.unit, largest) for q in quantiles]


def _quantile(values: np.ndarray, q: float) -> float:
    """Return ``np.quantile(values, q)``, by a partition at one place, which NumPy vectorises."""
    index, share = divmod(q * (len(values) - 1), 1)
    rest = np.partition(values, int(index))[int(index) :]
    return float(rest[0] + share * (rest[1:].min() - rest[0]) if share else rest[0])


def _nonzero_distances(ruler: Ruler, sample: Tensor) -> np.ndarray:
    n, eps = len(sample), torch.finfo(sample.dtype).eps
    if n * sample.numel() > 2**21:
        points = ruler.place(sample)
        squared = distance_matrix(ruler, points, points, sample.dtype)
        resolved = (squared > 1e4 * eps * points.squared_norms[:, None]).triu_(1)
        distances = np.sqrt(squared.numpy(force=True)[resolved.numpy(force=True)])
        # Products cannot tell a close pair from an equal one, which matters if there are many.
        if len(distances) >= 0.9999 * math.comb(n, 2):
            return distances
    coordinates = ruler.in_float64().place(sample).coordinates
    distances = torch.pdist(coordinates).numpy(force=True)
    # Rows that differ only in their last bits are equal: batches do not round alike.
    varying = coordinates.any(dim=0)
    size = (sample[:, varying].double() / ruler.unit).norm(dim=1).median()
    return distances[distances > 4 * eps * float(size)]
