"""Matrices of rows, dense or sparse, behind the few operations that kernels need."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.utils.sparsefuncs import mean_variance_axis
from torch import Tensor

from .._utils import memory
from .._utils.arrays import to_numpy, to_tensor

# Beyond this share of non-zero entries, dense products are the quicker.
_DENSEST = 0.1
_SAMPLE_ROWS = 1024
_KNOTS = 101
# Standard deviations beyond which a value is extreme.
_EXTREME = 5.0


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix that is measured and indexed as a tensor is."""

    matrix: scipy.sparse.csr_array

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "SparseRows":
        return SparseRows(self.matrix[rows if isinstance(rows, slice) else to_numpy(rows)])

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.matrix.dtype.name)

    @property
    def nbytes(self) -> int:
        return self.matrix.data.nbytes + self.matrix.indices.nbytes


Rows = Tensor | SparseRows


def as_rows(matrix: Any) -> Rows:
    """Return a tensor, array or sparse matrix in the form that kernels are quickest on."""
    if not scipy.sparse.issparse(matrix):
        return matrix if isinstance(matrix, SparseRows) else to_tensor(matrix)
    n_entries = matrix.shape[0] * matrix.shape[1]
    if matrix.nnz > _DENSEST * n_entries and memory.fits(n_entries * matrix.dtype.itemsize):
        return to_tensor(matrix.toarray())
    return SparseRows(scipy.sparse.csr_array(matrix))


def as_array(rows: Rows) -> Any:
    """Return the rows as an array or a CSR matrix."""
    return rows.matrix if isinstance(rows, SparseRows) else to_numpy(rows)


def stored_width(rows: Rows) -> int:
    """Return how many numbers a row takes."""
    return max(1, rows.nbytes // (len(rows) * rows.dtype.itemsize))


def sample_rows(rows: Rows, device: torch.device) -> Rows:
    """Return all the rows if they are few, and otherwise a fixed-seed sample of them."""
    if len(rows) > _SAMPLE_ROWS:
        chosen = np.sort(np.random.default_rng(0).choice(len(rows), _SAMPLE_ROWS, replace=False))
        rows = rows[torch.from_numpy(chosen)]
    return rows.to(device) if isinstance(rows, Tensor) else rows


def standardizing_scales(rows: Rows) -> Tensor:
    """Return the factors that give each column unit variance. A constant column gets zero.

    Rows that are extreme in most columns, such as one of 99999s, do not count.
    """
    if isinstance(rows, SparseRows):
        means, variances = map(to_tensor, mean_variance_axis(rows.matrix.astype(float), axis=0))
    else:
        parts = list(rows.split(1 + 2**18 // rows.shape[1]))
        means, variances = _moments(parts)
        center, limit = means.to(rows.dtype), _EXTREME * variances.sqrt().to(rows.dtype)
        most = max(rows.shape[1] // 2, 2)
        usual = [((part - center).abs_() > limit).sum(dim=1) <= most for part in parts]
        if not torch.cat(usual).all():
            means, variances = _moments(
                [p[kept] for p, kept in zip(parts, usual, strict=True) if kept.any()]
            )
    deviations, limits = variances.sqrt(), torch.finfo(rows.dtype)
    varies = deviations > 4 * limits.eps * means.abs() + limits.tiny
    return torch.where(varies, 1 / deviations, 0).to(rows.dtype)


def _moments(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each column's mean and variance in float64."""
    first = parts[0][0].double()  # Taking it off keeps the squares from cancelling.
    shifted = (part.double() - first for part in parts)
    sums = sum(torch.stack([part.sum(0), part.square_().sum(0)]) for part in shifted)
    shifts, squares = torch.as_tensor(sums) / sum(map(len, parts))
    return first + shifts, (squares - shifts**2).clamp(min=0)


def group_means(rows: Rows, groups: Tensor) -> Rows:
    """Return the mean of the rows of each group, where groups are numbered from 0 without gaps."""
    shares = (1 / groups.bincount().double())[groups].to(rows.dtype)
    if isinstance(rows, SparseRows):
        weights = scipy.sparse.csr_array((to_numpy(shares), (to_numpy(groups), range(len(rows)))))
        return SparseRows(weights @ rows.matrix)
    sums = rows.new_zeros((int(groups.max()) + 1, rows.shape[1]))
    return sums.index_add_(0, groups, rows * shares[:, None])


def quantile_knots(sample: Rows) -> Tensor:
    """Return each column's percentiles, with a row for each column."""
    columns = as_dense(sample).T.sort().values
    return columns[:, torch.linspace(0, len(sample) - 1, _KNOTS).round().long()].contiguous()


def with_ranks(rows: Rows, knots: Tensor) -> Tensor:
    """Return the columns beside their ranks among the knots. A tie gets the middle of its ranks."""
    values = as_dense(rows).T.to(knots).contiguous()
    below, through = (torch.searchsorted(knots, values, right=side) for side in (False, True))
    upper = below.clamp(1, _KNOTS - 1)
    low, high = knots.gather(1, upper - 1), knots.gather(1, upper)
    between = upper - 1 + ((values - low) / (high - low)).nan_to_num_().clamp_(0, 1)
    ranks = torch.where(through > below, (below + through - 1) / 2, between)
    return torch.cat([values, ranks.to(values)]).T.contiguous()


def as_dense(rows: Rows) -> Tensor:
    return rows if isinstance(rows, Tensor) else to_tensor(rows.matrix.toarray())
