"""The output layer: which one it is, and how its outputs stand for y."""

from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from .._deep.objectives import count_outputs
from .._layers.probe import ShapeProbe
from .._layers.tracing import INPUT, Site
from .._utils.targets import Targets
from .wiring import Wiring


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
