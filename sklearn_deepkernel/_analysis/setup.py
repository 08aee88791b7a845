"""What an analysis asks of every layer: the targets, their weights, the folds and the d to try."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from .._utils.arrays import to_tensor
from .._utils.checks import check_choice, check_count, check_each, check_positive
from .._utils.randomness import seed_of
from .._utils.targets import Targets, encode
from .curves import Trial
from .folds import Fold, deal, encode_groups, make_folds
from .linear_models import LeastSquares
from .softmax import Softmax

_STEPS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70)
_GRID = sorted({step * 10**power for step in _STEPS[5:] for power in range(6)} | set(_STEPS))


def log_grid(top: int) -> list[int]:
    """Return 1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, ... up to and including `top`."""
    return [d for d in _GRID if d < top] + [top]


class Study(NamedTuple):
    """The plan of an analysis. All but `rows` and `training_rows` refer to the rows analysed."""

    targets: Targets
    weights: np.ndarray
    groups: np.ndarray | None
    folds: list[Fold]
    dims: list[int]
    n_components: int
    """How many components the relevant dimension is sought among."""
    rows: np.ndarray
    training_rows: np.ndarray
    """The other rows, which train a template."""
    center: bool
    C: float
    method: str

    @classmethod
    def plan(cls, estimator: Any, y: Any, groups: Any) -> "Study":
        """Check the targets and the parameters that concern them."""
        check_positive("C", estimator.C)
        check_choice("method", estimator.method, ("tcm", "loo"))
        _check_cv(estimator.cv)
        targets, rng = (
            encode(y, estimator.task),
            np.random.default_rng(seed_of(estimator.random_state)),
        )
        groups = None if groups is None else encode_groups(groups, len(targets.values))
        training_rows, rows = np.arange(0), np.arange(len(targets.values))
        if estimator.train_network:
            rows, training_rows = deal(2, targets, groups, rng)[0]
        folds = make_folds(estimator.cv, targets, groups, rows, rng)
        targets = targets._replace(values=targets.values[rows])
        dims = _dims(estimator.n_components, targets)
        return cls(
            targets,
            _weights(estimator.class_weight, targets),
            None if groups is None else groups[rows],
            folds,
            dims,
            max(dims[-1], len(rows) // 2 if estimator.n_components is None else 0),
            rows,
            training_rows,
            bool(estimator.center),
            float(estimator.C),
            estimator.method,
        )

    def baseline_losses(self) -> np.ndarray:
        """Return each row's loss under the best constant answer, which is e(0)."""
        values = self.targets.values
        if self.targets.classes is None:
            return np.square(values - values.mean(axis=0)).sum(axis=1)
        return (values != np.bincount(values, self.weights).argmax()).astype(float)

    def class_weights(self) -> dict[Any, float]:
        """Return the weight of each class, under the user's label for it."""
        _, values, classes = self.targets
        if classes is None:
            return {}
        present, first = np.unique(values, return_index=True)
        return dict(zip(classes[present].tolist(), self.weights[first].tolist(), strict=True))

    def label_matrix(self, device: torch.device) -> Tensor:
        """Return Y: the targets, ±1 for two classes, or one-hot for more."""
        _, values, classes = self.targets
        Y = to_tensor(values, device)
        if classes is None:
            return Y
        if len(classes) == 2:
            return (2 * Y[:, None] - 1).double()
        return Y.new_zeros((len(Y), len(classes)), dtype=torch.float64).scatter_(1, Y[:, None], 1)

    def target_offset(self) -> np.ndarray | float:
        """Return what is taken from real targets before a model is fitted to them."""
        regression = self.targets.classes is None
        return self.targets.values.mean(axis=0) if regression and self.center else 0.0

    def trial(self, device: torch.device) -> Trial:
        _, values, classes = self.targets
        regression = classes is None
        return Trial(
            LeastSquares(values.shape[1], self.center)
            if classes is None
            else Softmax(len(classes), self.center, self.C),
            to_tensor(values - self.target_offset() if regression else values, device),
            to_tensor(self.weights, device),
            [(to_tensor(train, device), to_tensor(test, device)) for train, test in self.folds],
            None if self.groups is None else to_tensor(self.groups, device),
            self.dims,
            to_tensor(self.baseline_losses(), device),
        )


def _check_cv(cv: Any) -> None:
    if isinstance(cv, str | Integral):
        valid = cv == "auto" or (isinstance(cv, Integral) and int(cv) >= 2)
    else:
        valid = hasattr(cv, "split") or np.iterable(cv)
    if not valid:
        raise ValueError(
            f"cv must be 'auto', an integer of at least 2, a splitter or its splits; got {cv!r}."
        )


def _dims(n_components: Any, targets: Targets) -> list[int]:
    if isinstance(n_components, list | tuple | range | np.ndarray):
        check_each(check_count, "n_components", n_components)
        return sorted({int(d) for d in n_components})
    check_count("n_components, unless it is a sequence,", n_components, also=["auto", None])
    if isinstance(n_components, Integral):
        return log_grid(int(n_components))
    n_classes = 0 if targets.classes is None else len(targets.classes)
    return log_grid(max(1, min(max(50, 2 * n_classes), 200, len(targets.values) // 4)))


def _weights(class_weight: Any, targets: Targets) -> np.ndarray:
    if class_weight is None:
        return np.ones(len(targets.values))
    if not isinstance(class_weight, Mapping):
        check_choice("class_weight, unless it is a dict,", class_weight, ("balanced", None))
    if targets.classes is None:
        raise ValueError("class_weight needs classes, but the task is regression. See `task`.")
    present, indices = np.unique(targets.values, return_inverse=True)
    classes = targets.classes[present]
    weights = compute_class_weight(class_weight, classes=classes, y=classes[indices])
    if not (np.isfinite(weights).all() and (weights > 0).all()):
        raise ValueError(f"class_weight must hold positive finite numbers; got {class_weight!r}.")
    return weights[indices]
