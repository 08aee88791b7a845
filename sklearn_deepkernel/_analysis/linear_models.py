"""The linear models that are fitted on leading components, many problems at a time."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Problems(NamedTuple):
    """A batch of data sets with equally many rows. A row of weight zero is padding."""

    features: Tensor
    """Shape (problems, features, rows). The first feature is constant if there is an intercept."""
    targets: Tensor
    """Shape (problems, rows) for class indices, and (problems, rows, outputs) for real values."""
    weights: Tensor
    """Shape (problems, rows)."""

    def leading(self, n_features: int) -> "Problems":
        return self._replace(features=self.features[:, :n_features])


class Model(NamedTuple):
    """One linear model for each problem."""

    coefficients: Tensor
    """Shape (problems, outputs, features)."""
    offsets: Tensor
    """Shape (problems, outputs, 1). They rule out the classes that a problem lacks."""

    def scores(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.offsets, self.coefficients, features)


class LinearModel(Protocol):
    """A kind of linear model."""

    @property
    def n_outputs(self) -> int: ...

    @property
    def intercept(self) -> bool: ...

    def dtype_for(self, components: Tensor) -> torch.dtype:
        """Return the dtype to fit in."""

    def fit(self, problems: Problems, start: Tensor | None) -> Model:
        """Fit each problem. `start` may hold nearby coefficients for the leading features."""


class LeastSquares(NamedTuple):
    """Montavon's equation 1."""

    n_outputs: int
    intercept: bool

    def dtype_for(self, components: Tensor) -> torch.dtype:
        return torch.float64

    def fit(self, problems: Problems, start: Tensor | None) -> Model:
        Z, Y, weights = problems
        weighted = Z * weights[:, None]
        gram = weighted @ Z.mT
        # Features have unit variance. So little ridge only picks the shortest of tied solutions.
        gram.diagonal(dim1=1, dim2=2).add_(1e-12 * Z.shape[2])
        coefficients = torch.linalg.solve(gram, weighted @ Y).mT
        return Model(coefficients, Z.new_zeros((len(Z), self.n_outputs, 1)))
