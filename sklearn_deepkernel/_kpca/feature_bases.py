"""Unit components of explicit features, which stand for a kernel and need no second one."""

import torch
from torch import Tensor

from .._utils.products import inner
from .eigen import matrix_eigenpairs
from .spectrum import within_rank


def ordered_basis(features: Tensor, k: int, *, center: bool) -> Tensor:
    """Orthonormalise the first k columns in order, so that the first d keep their span."""
    columns = features[:, :k].double()
    sizes = torch.linalg.vector_norm(columns, dim=0)
    columns = (columns - columns.mean(dim=0) * center)[:, sizes > 0] / sizes[sizes > 0]
    basis, triangle = torch.linalg.qr(columns)
    independent = triangle.diagonal().abs() > 16 * torch.finfo(features.dtype).eps
    rank = int(independent.cumprod(dim=0).sum())
    return torch.nn.functional.pad(basis[:, :rank], (0, k - rank)).to(features.dtype)


def principal_basis(features: Tensor, k: int, *, center: bool) -> Tensor:
    """Return the k leading unit principal components."""
    centred = features - features.mean(dim=0) * center
    columns = centred.T.contiguous()
    values, directions, _ = matrix_eigenpairs(inner(columns, columns), min(k, len(columns)))
    kept = within_rank(values, 0.0, features.dtype)
    return ordered_basis(inner(centred, directions[kept]), k, center=center)
