"""How a network's outputs stand for classes or real targets."""

import numpy as np
import torch
from torch import Tensor

from .._utils.targets import Targets
from .sampling import count_outputs

_EDGE = 1e-3
_INVERSES = {
    "sigmoid": lambda y: y.logit(_EDGE),
    "tanh": lambda y: y.clamp(_EDGE - 1, 1 - _EDGE).atanh(),
    "softmax": lambda y: y.clamp(min=_EDGE).log(),
}


def output_columns(targets: Targets, n_outputs: int) -> np.ndarray | None:
    """Return the output of each class or target, or None if the outputs do not suit them.

    Two classes may share one logit. Where there are outputs to spare, whole-number labels are
    their indices, as in training: a fold may lack a class.
    """
    classes, count = targets.classes, count_outputs(targets)
    if count == n_outputs or (classes is not None and (count, n_outputs) == (2, 1)):
        return np.arange(count)
    if classes is not None and classes.dtype.kind in "iuf":
        return classes.astype(np.int64) if np.isin(classes, range(n_outputs)).all() else None
    return None


def before_activation(targets: Targets, activation: str | None) -> Targets:
    """Return the real targets that a last layer needs, if a squashing function follows it."""
    if targets.classes is not None or activation not in _INVERSES:
        return targets
    return targets._replace(values=_INVERSES[activation](torch.from_numpy(targets.values)).numpy())


def spread_over_outputs(
    weight: Tensor, bias: Tensor, columns: np.ndarray, n_outputs: int, n_rows: int
) -> tuple[Tensor, Tensor]:
    """Arrange a readout as the last layer's weights. A class that was not seen is unlikely."""
    if n_outputs < len(columns):
        return weight.diff(dim=0), bias.diff()
    all_weights = weight.mean(0).repeat(n_outputs, 1)
    all_biases = (bias.mean() - np.log(n_rows)).repeat(n_outputs)
    all_weights[columns], all_biases[columns] = weight, bias
    return all_weights, all_biases


def predicted_classes(
    outputs: np.ndarray, classes: np.ndarray, columns: np.ndarray, activation: str | None
) -> np.ndarray:
    """Return the class that each row of outputs votes for."""
    if outputs.shape[1] == 1:
        return classes[(outputs[:, 0] > (0.5 if activation == "sigmoid" else 0)).astype(int)]
    return classes[outputs[:, columns].argmax(1)]
