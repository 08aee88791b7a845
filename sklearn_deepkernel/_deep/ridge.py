"""Ridge regression through the principal axes of the rows, for any number of targets."""

import torch
from torch import Tensor

from .._utils.memory import blocks, empty
from .._utils.products import inner
from .goals import Goal

_MAX_DIMENSIONS = 2048
_MAX_BASIS_ENTRIES = 2**26
_CACHED_ROWS = 256


class Ridge:
    """One factorisation of the rows, which serves every penalty and every set of targets.

    The rows are scaled to unit mean variance, so a penalty means the same at any scale.
    `equalize` first gives all columns one range.
    """

    def __init__(self, rows: Tensor, *, center: bool, equalize: bool = False) -> None:
        self.center = center
        self.mean = rows.mean(0) * center
        extent = rows.amax(0) - rows.amin(0) if center else rows.abs().amax(0)
        varies = extent > 8 * torch.finfo(rows.dtype).eps * self.mean.abs()
        factors = varies * reciprocal(extent if equalize else extent.amax())
        self._columns = empty(rows.shape[::-1], rows.dtype, rows.device)
        for block in blocks(len(rows), _CACHED_ROWS):
            self._columns[:, block] = (rows[block] - self.mean).mul_(factors).T

        covariance = rows.new_empty(len(factors), len(factors), dtype=torch.float64)
        for block in blocks(len(factors), 128):
            extend_moments(covariance, self._columns, block)
        variances, axes = torch.linalg.eigh(covariance)
        scale = reciprocal(variances.mean()).sqrt()
        self._axes = axes.T.flip(0) * scale
        self.variances = variances.flip(0).clamp_(min=0) * scale**2
        self.axes = self._axes * factors  # As weights on the rows that were given.

    def loadings(self, targets: Tensor) -> Tensor:
        """Return the covariance of each row of targets with each principal component."""
        centred = targets - targets.mean(1, keepdim=True) * self.center
        return inner(self._columns, centred).T.double() @ self._axes.T / targets.shape[1]

    def solve(self, targets: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and biases that fit targets of shape (outputs, n)."""
        weight = (self.loadings(targets) / (self.variances + penalty) @ self.axes).to(targets.dtype)
        return weight, targets.mean(1) * self.center - weight @ self.mean

    def best_penalty(self, targets: Tensor, new_rows: Tensor, new_targets: Tensor) -> Tensor:
        """Return the penalty with which a fit to the targets has the least error on new rows."""
        loadings = self.loadings(targets).to(targets.dtype)
        components = inner(new_rows - self.mean, self.axes.to(targets.dtype))
        wanted = new_targets.T.double() - targets.mean(1) * self.center
        penalties = torch.logspace(-5, 2, 15, dtype=torch.float64, device=targets.device)
        errors = [
            torch.dist(inner(components, loadings / shrunk.to(targets.dtype)).double(), wanted)
            for shrunk in self.variances + penalties[:, None]
        ]
        return penalties[torch.stack(errors).argmin()]


def extend_moments(moments: Tensor, columns: Tensor, new: slice) -> None:
    """Enter the mean products of the new columns with themselves and with all earlier ones."""
    products = inner(columns[: new.stop], columns[new]) / columns.shape[1]
    moments[: new.stop, new] = products
    moments[new, : new.stop] = products.T


def narrowed(rows: Tensor, goal: Goal, *, center: bool) -> tuple[Tensor, Tensor | None]:
    """Return dense rows that are narrow enough to factorise, and their basis if they need one.

    The basis spans landmark rows and the targets' mean directions. It loses nothing when all the
    rows are landmarks.
    """
    n_rows, width = rows.shape
    dimensions = min(n_rows, _MAX_DIMENSIONS, max(_MAX_BASIS_ENTRIES // width, 128))
    if width <= max(dimensions, 128):
        return rows.to_dense(), None
    chosen = torch.arange(n_rows - dimensions, n_rows, device=rows.device)
    spanning = rows.index_select(0, chosen).to_dense()
    mean = spanning.mean(0) * center
    spanning -= mean
    if dimensions < n_rows:
        weights = goal.values - goal.values[:, goal.fitted].mean(1, keepdim=True)
        weights[:, : goal.n_held_out] = 0
        spanning = torch.cat([(rows.t() @ weights.T).T, spanning])[:dimensions]
    spanning *= reciprocal(spanning.abs().amax(1, keepdim=True))
    basis = torch.linalg.qr(spanning.T).Q.T.contiguous()
    return affine(rows, basis), basis


def without_outliers(rows: Tensor, goal: Goal) -> tuple[Tensor, Goal]:
    """Drop the few rows that lie ten times further out than the rest, such as those with -999.

    Second moments would be theirs alone. A class that mostly lies out there is kept.
    """
    mean = rows[:4096].mean(0)
    radii = torch.cat([(part - mean).abs_().amax(1) for part in rows.split(_CACHED_ROWS)])
    bulk = radii.sort().values[int(0.98 * (len(rows) - 1))]
    far = (radii > 10 * bulk) & (bulk > 0)
    if goal.is_classes:
        distant_classes = 2 * goal.values[:, far].sum(1) > goal.values.sum(1)
        far &= ~goal.values[distant_classes].any(0)
    return (rows[~far], goal.where(~far)) if far.any() else (rows, goal)


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``rows @ weight.T + bias`` for dense or sparse rows."""
    if not rows.is_sparse:
        return inner(rows, weight, bias)
    product = torch.sparse.mm(rows, weight.T)
    return product if bias is None else product.add_(bias)


def reciprocal(scale: Tensor) -> Tensor:
    """Return 1 / scale, and 0 where there is nothing to scale."""
    return torch.where(scale > torch.finfo(scale.dtype).tiny, 1 / scale, 0)
