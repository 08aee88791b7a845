"""What weights are fitted to: real targets, or margins between classes.

Targets and scores have one row for each output, so that sums over classes run at vector speed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MARGIN = 2.0  # The gap between targets of +1 and -1.
_MAX_HELD_OUT = 1000


class Goal(NamedTuple):
    """The targets of rows that are in random order."""

    values: Tensor
    """Class indicators or real targets, of shape (outputs, n)."""
    units: Tensor | None
    """What each real target was divided by, so that all count alike. None for classes."""
    n_held_out: int = 0
    """So many leading rows are kept from fitting, to choose penalties and to calibrate."""

    @property
    def is_classes(self) -> bool:
        return self.units is None

    @property
    def fitted(self) -> slice:
        """The rows to fit."""
        return slice(self.n_held_out, None)

    @property
    def held_out(self) -> slice:
        """The rows to validate on: all of them, if none could be spared."""
        return slice(self.n_held_out or None)

    def of(self, rows: slice) -> "Goal":
        """Return the goal of these rows, with none held out."""
        return Goal(self.values[:, rows].contiguous(), self.units)

    def where(self, kept: Tensor) -> "Goal":
        """Return the goal of the rows that a mask keeps."""
        return Goal(self.values[:, kept], self.units, int(kept[: self.n_held_out].sum()))

    def residuals(self, scores: Tensor) -> Tensor:
        """Return the least change to the scores that would meet the goal.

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

    def approach(self, fit: Callable[[Tensor], Tensor], scores: Tensor, n_steps: int) -> Tensor:
        """Return the targets whose ridge fit best meets the goal. `fit` maps targets to scores.

        Each step fits the nearest scores that meet the goal, with Nesterov's momentum. The limit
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


def goal_for(targets: Tensor, n_classes: int | None, like: Tensor) -> Goal:
    """Make a goal of class indices or of real columns, with the dtype and device of `like`."""
    targets = targets.to(like.device)
    n_held_out = min(len(targets) // 5, _MAX_HELD_OUT)
    if n_classes is not None:
        indicators = targets == torch.arange(n_classes, device=like.device)[:, None]
        return Goal(indicators.to(like.dtype), None, n_held_out)
    deviations = targets.std(0)
    units = torch.where(deviations > 0, deviations, 1)
    return Goal((targets / units).T.to(like.dtype).contiguous(), units.to(like.dtype), n_held_out)
