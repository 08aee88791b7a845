"""Products with dense or sparse rows, safe division, and principal axes."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from .._utils.products import inner
from .draws import gaussian

_EXACT_WIDTH = 300


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``rows @ weight.T + bias`` for dense or sparse rows."""
    if not rows.is_sparse:
        return inner(rows, weight, bias)
    product = torch.sparse.mm(rows, weight.T)
    return product if bias is None else product.add_(bias)


def reciprocal(scale: Tensor) -> Tensor:
    """Return 1 / scale, and 0 where there is nothing to scale."""
    return torch.where(scale > torch.finfo(scale.dtype).tiny, 1 / scale, 0)


def squared_norms(rows: Tensor) -> Tensor:
    """Return the squared length of each row."""
    return torch.linalg.vector_norm(rows, dim=1).square_()


def principal_axes(
    multiply: Callable[[Tensor], Tensor], count: int, like: Tensor, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Return a covariance's largest eigenvalues and their axes, by subspace iteration if wide.

    `multiply` takes rows, as long as `like` and of its dtype, to their product with the covariance.
    """
    if len(like) <= max(_EXACT_WIDTH, 2 * count):
        basis = torch.eye(len(like), dtype=like.dtype, device=like.device)
    else:
        basis = gaussian(count + 32, len(like), like=like, generator=generator)
        for _ in range(2):
            basis = torch.linalg.qr(multiply(basis).T).Q.T.contiguous()
    variances, axes = torch.linalg.eigh(inner(multiply(basis), basis).double())
    return variances.flip(0)[:count].clamp(min=0).to(like), axes.T.flip(0)[:count].to(like) @ basis
