"""Ridge regression for any number of targets, on columns that may come a few at a time."""

from functools import reduce

import torch
from torch import Tensor

from .._utils.memory import blocks, empty
from .._utils.products import inner
from .linalg import reciprocal
from .objectives import Objective


class Ridge:
    """The second moments of some rows, which serve every penalty and every set of targets.

    A penalty is relative to the columns' mean variance, so it means the same at any scale.
    `max_width` leaves room for `add`. The rows are held, and must not be changed meanwhile.
    """

    def __init__(self, rows: Tensor, *, center: bool = True, max_width: int = 0) -> None:
        width = max(max_width, rows.shape[1])
        self.center, self._width = center, 0
        extent = rows.amax(0) - rows.amin(0) if center else rows.abs().amax(0)
        self._unit = reciprocal(extent.amax())  # So that squares stay within float32.
        # Moments are quickest from centred columns, and scores from the rows as they came.
        self._columns = empty((width, len(rows)), rows.dtype, rows.device)
        self._parts: list[Tensor] = []
        self._moments = rows.new_empty(width, width, dtype=torch.float64)
        self.mean = rows.new_empty(0)
        self.add(rows)

    def add(self, rows: Tensor) -> None:
        """Take in further columns of the same rows."""
        mean = rows[0] + (rows[:4096] - rows[0]).mean(0) if self.center else rows[0] * 0
        start, self._width = self._width, self._width + rows.shape[1]
        columns = self._columns[start : self._width]
        for block in blocks(len(rows), 256):  # Each is transposed within the cache.
            columns[:, block] = (rows[block] - mean).T
        shift = columns.mean(1) * self.center  # In two steps, a constant column becomes zero.
        columns.sub_(shift[:, None]).mul_(self._unit)
        for block in blocks(rows.shape[1], 256):
            new = slice(start + block.start, start + block.stop)
            products = inner(self._columns[: new.stop], self._columns[new]) / len(rows)
            self._moments[: new.stop, new], self._moments[new, : new.stop] = products, products.T
        self._parts.append(rows)
        self.mean = torch.cat([self.mean, mean + shift])

    def solve(
        self, objective: Objective, penalty: float, n_steps: int, scores: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights, biases and scores of least loss. `scores` is a warm start."""
        moments = self._moments[: self._width, : self._width].clone()
        moments.diagonal().add_(penalty * moments.diagonal().mean() + 1e-30)
        factors = torch.linalg.lu_factor(moments)  # Rounding may leave it indefinite.

        def fit(targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean = targets.mean(1) * self.center
            weight = torch.linalg.lu_solve(*factors, self._covariances(targets)).T.to(targets)
            weight *= self._unit
            bias = mean - weight @ self.mean
            return weight, bias, linear_scores(self._parts, weight, bias)

        scores = torch.zeros_like(objective.values) if scores is None else scores
        return fit(objective.squared_hinge_targets(lambda t: fit(t)[2], scores, n_steps))

    def covariance(self) -> Tensor:
        """Return the columns' covariance, scaled to a mean variance of one, in float64."""
        moments = self._moments[: self._width, : self._width]
        return moments * reciprocal(moments.diagonal().mean())

    @property
    def scale(self) -> Tensor:
        """The factor that gives the centred columns a mean variance of one."""
        return self._unit * reciprocal(self._moments.diagonal()[: self._width].mean()).sqrt()

    def held_out_penalty(self, rows: Tensor, objective: Objective) -> float:
        """Return the penalty whose least-squares fit does best on the objective's held-out rows."""
        targets = objective.values[:, objective.fitted]
        variances, axes = torch.linalg.eigh(self.covariance())
        loadings = (axes.T @ self._covariances(targets)).T * self.scale / self._unit
        components = inner(rows[objective.held_out] - self.mean, (axes.T * self.scale).to(rows))
        wanted = objective.values[:, objective.held_out].T - targets.mean(1) * self.center
        penalties = torch.logspace(-5, 2, 15, dtype=torch.float64, device=rows.device)
        errors = [
            torch.dist(inner(components, (loadings / shrunk).to(rows)), wanted)
            for shrunk in variances.clamp(min=0) + penalties[:, None]
        ]
        return float(penalties[torch.stack(errors).argmin()])

    def _covariances(self, targets: Tensor) -> Tensor:
        centred = targets - targets.mean(1, keepdim=True) * self.center
        return inner(self._columns[: self._width], centred).double() / targets.shape[1]


def linear_scores(parts: list[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """Return the scores, of shape (outputs, n), of rows whose columns come in parts."""
    terms = map(inner, parts, weight.split([part.shape[1] for part in parts], 1))
    return reduce(Tensor.add_, terms).add_(bias).T.contiguous()
