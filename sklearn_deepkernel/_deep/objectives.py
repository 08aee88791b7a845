"""What weights are fitted to: real targets, or margins between classes.

Targets and scores have one row for each output, so that sums over classes run at vector speed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import to_tensor
from .._utils.targets import Targets

_MARGIN = 2.0  # The gap between targets of +1 and -1.
_MAX_HELD_OUT = 1000


class Objective(NamedTuple):
    """Squared error, or the multiclass squared hinge, on rows that are in random order."""

    values: Tensor
    """Class indicators or real targets, of shape (outputs, n)."""
    scales: Tensor | None
    """What each real target was divided by, so that all count alike. None for classes."""
    n_held_out: int = 0
    """So many leading rows are kept from fitting, to choose penalties and to calibrate."""

    @property
    def is_classes(self) -> bool:
        return self.scales is None

    @property
    def fitted(self) -> slice:
        """The rows to fit."""
        return slice(self.n_held_out, None)

    @property
    def held_out(self) -> slice:
        """The rows to validate on: all of them, if none could be spared."""
        return slice(self.n_held_out or None)

    def subset(self, rows: slice) -> "Objective":
        """Return the objective of these rows, with none held out."""
        return Objective(self.values[:, rows].contiguous(), self.scales)

    def masked(self, kept: Tensor) -> "Objective":
        """Return the objective of the rows that a mask keeps."""
        return Objective(self.values[:, kept], self.scales, int(kept[: self.n_held_out].sum()))

    def residuals(self, scores: Tensor) -> Tensor:
        """Return the least change to the scores that would have no loss.

        A row's class must lead every other by the margin. Leading by more costs nothing, so
        the fit goes to the rows that are still in doubt.
        """
        if not self.is_classes:
            return self.values - scores
        shifted = torch.sub(scores, self.values, alpha=_MARGIN)
        own = (shifted * self.values).sum(0)
        # The own score rises, and its rivals sink, to the level at which the changes cancel.
        # Newton's method reaches it from below.
        level = (own + shifted.amax(0)) / 2
        for _ in range(3):
            excess = (shifted - level).relu_()
            level += (excess.sum(0) + own - level) / (excess.sign_().sum(0) + 1)
        return self.values * (level - own) - shifted.sub_(level).relu_()

    def squared_hinge_targets(
        self, fit: Callable[[Tensor], Tensor], scores: Tensor, n_steps: int
    ) -> Tensor:
        """Return the targets whose ridge fit has the least loss. `fit` maps targets to scores.

        Each step fits the nearest scores that have no loss, with Nesterov's momentum. The limit
        is a multiclass support vector machine with squared slack.
        """
        if not self.is_classes:
            return self.values
        targets = scores + self.residuals(scores)
        for step in range(1, n_steps):
            previous, scores = scores, fit(targets)
            ahead = torch.lerp(scores, previous, -step / (step + 3))
            targets = ahead + self.residuals(ahead)
        return targets


def objective_for(targets: Targets, rows: np.ndarray, like: Tensor) -> Objective:
    """Return the objective of some rows, with the dtype and device of `like`."""
    values = to_tensor(targets.values[rows])
    n_held_out = min(len(rows) // 5, _MAX_HELD_OUT)
    if targets.classes is not None:
        indicators = values == torch.arange(len(targets.classes), device="cpu")[:, None]
        return Objective(indicators.to(like), None, n_held_out)
    scales = torch.where((deviations := values.std(0)) > 0, deviations, 1)
    return Objective((values / scales).T.contiguous().to(like), scales.to(like), n_held_out)


def count_outputs(targets: Targets) -> int:
    """Return the number of classes or of real targets."""
    return targets.values.shape[1] if targets.classes is None else len(targets.classes)
