"""What a kernel PCA solver returns, and how it extends to new rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.distances import Points
from .._kernels.kernels import Kernel
from .._utils.products import inner


class Projection(NamedTuple):
    """The map from rows to components: k(rows, anchors) · coefficients - offset.

    The anchors are the training rows, or Nyström's landmarks.
    """

    kernel: Kernel
    coefficients: Tensor
    """Shape (components, anchors)."""
    offset: Tensor

    def of_pairwise(self, pairwise: Tensor) -> Tensor:
        """Project rows whose `Kernel.pairwise` with the anchors is known."""
        parts = pairwise.split(max(1, 2**20 // pairwise.shape[1]))
        return torch.cat([inner(self.kernel(x), self.coefficients, -self.offset) for x in parts])


class KernelStatistics(NamedTuple):
    """Figures of the whole centred kernel matrix, rather than of its leading eigenvectors."""

    alignment: float = 0.0
    effective_rank: float = 0.0

    @classmethod
    def of(cls, trace: float, squared_norm: float, energy: float, Y: Tensor) -> "KernelStatistics":
        """Combine tr K, |K|² and tr YᵀKY, for centred K and Y."""
        if squared_norm <= 0 or trace <= 0:  # All rows are equal.
            return cls()
        label_norm = float(torch.linalg.matrix_norm(inner(Y.T, Y.T).double()))
        return cls(energy / (math.sqrt(squared_norm) * label_norm), trace**2 / squared_norm)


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
    statistics: KernelStatistics | None = None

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
