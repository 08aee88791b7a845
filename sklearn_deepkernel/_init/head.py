"""The output layer: which one it is, what follows it, and how its outputs stand for y."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit, softmax
from torch import Tensor

from .._deep.objectives import count_outputs
from .._layers.probe import ShapeProbe
from .._layers.tracing import INPUT, Site
from .._utils.targets import Targets
from .wiring import Wiring, trace_wiring

_EDGE = 1e-3
INVERSES = {
    "sigmoid": lambda y: y.logit(_EDGE),
    "tanh": lambda y: y.clamp(_EDGE - 1, 1 - _EDGE).atanh(),
    "softmax": lambda y: y.clamp(min=_EDGE).log(),
}


def output_columns(targets: Targets, n_outputs: int) -> np.ndarray | None:
    """Return the output of each class or target, or None if the outputs do not suit them.

    Two classes may share one logit. Where there are outputs to spare, whole-number labels are
    their indices, as in training: a fold may lack a class.
    """
    if targets.classes is not None:
        return _class_columns(targets.classes, n_outputs)
    return np.arange(n_outputs) if count_outputs(targets) == n_outputs else None


def _class_columns(classes: np.ndarray, n_outputs: int) -> np.ndarray | None:
    if len(classes) == n_outputs or (len(classes), n_outputs) == (2, 1):
        return np.arange(len(classes))
    are_indices = classes.dtype.kind in "iuf" and np.isin(classes, range(n_outputs)).all()
    return classes.astype(np.int64) if are_indices else None


def find_head(
    probe: ShapeProbe, wirings: dict[str, Wiring], skipped: dict[str, str], targets: Targets
) -> str | None:
    """Return the last layer, unless the network ends in hidden units."""

    def is_shortcut(name: str) -> bool:
        entering, given = (probe.trace.seen.get(s) for s in (Site(name, side="input"), INPUT))
        return wirings[name].added and bool(entering and given and entering.origin == given.origin)

    if not (ends := [name for name, wiring in wirings.items() if wiring.reaches_output]):
        return None
    # Of a wide and a deep path that are added, the deep one can say more.
    last = ([name for name in ends if not is_shortcut(name)] or ends)[-1]
    layer: Any = probe.module.get_submodule(last)
    n_outputs, wiring = len(layer.weight), wirings[last]
    is_activated = wiring.activation not in (None, "softmax", "log_softmax")
    if is_activated and n_outputs not in (1, count_outputs(targets)):
        return None
    if output_columns(targets, n_outputs) is not None:
        return last
    if last in skipped or wiring.added:
        return None
    kind = "targets" if targets.classes is None else "classes"
    raise ValueError(
        f"The last layer, {last!r}, has {n_outputs} outputs, but y has {count_outputs(targets)} "
        f"{kind} (task={targets.task!r}). Change its size, set task, or leave it out of layers. "
        "Several heads side by side are not set."
    )


def before_activation(values: Tensor, activation: str | None) -> Tensor:
    """Return the real targets that a last layer needs, if a squashing function follows it."""
    return INVERSES[activation](values) if activation in INVERSES else values


def slope_after(probe: ShapeProbe, head: str, *, is_classes: bool) -> tuple[Tensor, Tensor]:
    """Return the slope and offset that take the head's outputs to the logits, or to the targets.

    They are measured with the head held at constants. That shows a change of units, a
    temperature or a sign, whichever way it is written.
    """
    layer: Any = probe.module.get_submodule(head)
    n_outputs = len(layer.weight)

    def answer(values: Tensor) -> Tensor:
        def hold(_: object, __: object, output: Tensor) -> Tensor:
            trailing = [1] * (layer.weight.ndim - 2)
            return values.to(output).view(-1, *trailing).expand_as(output).clone()

        with layer.register_forward_hook(hold):
            wirings, output = trace_wiring(probe)
        if is_classes and wirings[head].link:
            output = wirings[head].logits
        output = output.cpu().double().reshape(2, -1)
        return output if is_classes else before_activation(output, wirings[head].activation)

    ramp = torch.linspace(0.5, 1, n_outputs, dtype=torch.float64, device="cpu")
    other = 2 * ramp.flip(0)
    at_0, at_ramp, at_other = map(answer, (0 * ramp, ramp, other))
    if at_0.shape[1] == n_outputs:
        slope = (at_ramp - at_0).mean(0) / ramp
        errors = at_other - at_0 - other * slope
        if slope.all() and (errors.abs() <= 0.05 * slope.abs() + 1e-5 * at_0.abs()).all():
            return slope, at_0[0] * torch.allclose(*at_0)
    elif is_classes:
        return torch.ones_like(ramp), 0 * ramp
    if is_classes:  # Any monotone function keeps the classes' order, or reverses it.
        steps = other - ramp
        steps -= steps.mean() * (n_outputs > 1)
        slope = (at_other - at_ramp).mean(0) @ steps / (steps @ steps)
        if slope.isfinite() and slope != 0:
            return slope.expand(n_outputs), 0 * ramp
    raise ValueError(
        f"What follows the last layer, {head!r}, is not linear, so it cannot be solved for y. "
        "Move that function to the loss, or leave the layer out of layers."
    )


def spread_over_outputs(
    weight: Tensor, bias: Tensor, targets: Targets, n_outputs: int, n_rows: int
) -> tuple[Tensor, Tensor]:
    """Arrange a readout as the last layer's weights. A class that was not seen is unlikely."""
    if n_outputs < len(weight):  # Two classes share one logit.
        return weight.diff(dim=0), bias.diff()
    columns = output_columns(targets, n_outputs)
    all_weights = weight.mean(0).repeat(n_outputs, 1)
    all_biases = (bias.mean() - np.log(n_rows)).repeat(n_outputs)
    all_weights[columns], all_biases[columns] = weight, bias
    return all_weights, all_biases


def class_probabilities(outputs: np.ndarray, classes: np.ndarray, link: str | None) -> np.ndarray:
    """Return each class's probability, from outputs that have been through the link."""
    if (columns := _class_columns(classes, outputs.shape[1])) is None:
        raise ValueError(
            f"The network has {outputs.shape[1]} outputs, which cannot stand for "
            f"{len(classes)} classes. Fit a model on the output of transform instead."
        )
    outputs = outputs.astype(np.float64)
    if outputs.shape[1] == 1:
        positive = outputs if link == "sigmoid" else expit(outputs)
        return np.hstack([1 - positive, positive])
    if link in ("sigmoid", "softmax"):
        outputs = outputs.clip(1e-300, 1 - 1e-16)
        outputs = logit(outputs) if link == "sigmoid" else np.log(outputs)
    return softmax(outputs[:, columns], axis=1)
