"""Unit components of explicit features, which stand for a kernel and need no second one."""

import torch
from torch import Tensor

from .._utils.products import inner
from .eigen import matrix_eigenpairs
from .spectrum import within_rank


def orthonormalize(columns: Tensor, precision: torch.dtype) -> Tensor:
    """Orthonormalise columns in order, so that the first d keep their span, in float64.

    It stops at the first column that the earlier ones explain to within this precision.
    """
    columns = columns.double()
    gram = columns.T @ columns
    factor, failed_at = torch.linalg.cholesky_ex(gram, upper=True)
    pivots = factor.diagonal()[: int(failed_at) - 1 if failed_at else None]
    noise = max(16 * torch.finfo(precision).eps, 1e-7) * gram.diagonal()[: len(pivots)].sqrt()
    rank = int((pivots > noise).cumprod(dim=0).sum())
    return torch.linalg.solve_triangular(
        factor[:rank, :rank], columns[:, :rank], upper=True, left=False
    )


def ordered_basis(features: Tensor, k: int, *, center: bool) -> Tensor:
    """Return k unit columns, of which the first d span the first d features."""
    columns = features[:, :k].double()
    varies = (columns != columns[0] * center).any(dim=0)
    basis = orthonormalize((columns - columns.mean(dim=0) * center)[:, varies], features.dtype)
    return torch.nn.functional.pad(basis, (0, k - basis.shape[1])).to(features.dtype)


def principal_basis(features: Tensor, k: int, *, center: bool) -> Tensor:
    """Return the k leading unit principal components."""
    centred = features - features.mean(dim=0) * center
    columns = centred.T.contiguous()
    values, directions, _ = matrix_eigenpairs(inner(columns, columns), min(k, len(columns)))
    kept = within_rank(values, 0.0, features.dtype)
    return ordered_basis(inner(centred, directions[kept]), k, center=center)
