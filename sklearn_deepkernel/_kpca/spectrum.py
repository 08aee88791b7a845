"""What a kernel PCA solver returns, and how it extends to new rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.distances import Points, Ruler
from .._kernels.gaussian import Gaussian, kernel_tiles
from .._utils.products import inner


class Width(NamedTuple):
    """A kernel to decompose. Given centred labels, its spectrum gets a `Summary`."""

    sigma: float
    labels: Tensor | None = None


class Projection(NamedTuple):
    """The map from rows to components: k(rows, anchors) · coefficients - offset.

    The anchors are the training rows, or Nyström's landmarks.
    """

    ruler: Ruler
    kernel: Gaussian
    coefficients: Tensor
    """Shape (components, anchors)."""
    offset: Tensor

    def __call__(self, rows: Tensor, anchors: Points) -> Tensor:
        points, dtype = self.ruler.place(rows), self.coefficients.dtype
        out = (-self.offset).repeat(len(rows), 1)
        for i, j, tile in kernel_tiles(self.kernel, self.ruler, points, anchors, dtype):
            out[i] += inner(tile, self.coefficients[:, j])
        return out

    def of_distances(self, squared_distances: Tensor) -> Tensor:
        """Project rows whose squared distances to the anchors are known."""
        parts = squared_distances.split(max(1, 2**20 // squared_distances.shape[1]))
        return torch.cat([inner(self.kernel(x), self.coefficients, -self.offset) for x in parts])


class Summary(NamedTuple):
    """Figures of the whole centred kernel matrix, rather than of its leading eigenvectors."""

    alignment: float
    effective_rank: float

    @classmethod
    def of(cls, trace: float, squared_norm: float, label_energy: float, Y: Tensor) -> "Summary":
        """Combine tr K, |K|² and tr YᵀKY, for centred K and Y."""
        if squared_norm <= 0 or trace <= 0:  # All rows are equal.
            return cls(0.0, 0.0)
        label_norm = float(torch.linalg.matrix_norm(inner(Y.T, Y.T).double()))
        return cls(label_energy / (math.sqrt(squared_norm) * label_norm), trace**2 / squared_norm)


class Spectrum(NamedTuple):
    """The leading eigenpairs of one kernel. Past the numerical rank they are zero."""

    values: Tensor
    vectors: Tensor
    """Shape (rows, components), with unit columns: the projection of the training rows."""
    projection: Projection
    landmarks: Points | None = None
    """Nyström's landmarks; None if the solver was exact."""
    errors: Tensor | None = None
    """Nyström's estimate of |Ku - λu| / λ for each component."""
    summary: Summary | None = None

    @property
    def solver(self) -> str:
        return "exact" if self.landmarks is None else "nystrom"

    def error(self, k: int) -> float:
        """Return the largest estimated error among the first k components."""
        return 0.0 if self.errors is None else float(self.errors[:k].max())


def within_rank(values: Tensor, noise: float, dtype: torch.dtype) -> Tensor:
    """Tell which eigenvalues are far enough above rounding for their vectors to mean anything."""
    return values > 4 * torch.finfo(dtype).eps * values[0].abs() + 64 * noise


def signs(vectors: Tensor) -> Tensor:
    """Return the sign for each column that makes its largest entry positive."""
    return torch.where(vectors.amax(dim=0) >= -vectors.amin(dim=0), 1, -1).to(vectors.dtype)
