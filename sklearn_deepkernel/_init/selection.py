"""Which modules are set, and why the others are not."""

import collections
from typing import Any

from torch import nn

from .._layers.names import select_modules
from .._layers.probe import ShapeProbe
from .._layers.tracing import Site
from .wiring import SETTABLE, Wiring

UNSELECTED = "not in layers"
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def choose_layers(
    probe: ShapeProbe, wirings: dict[str, Wiring], layers: Any, kept: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the layers to set, in execution order, and the reason for leaving each other one."""
    module = probe.module
    everything = isinstance(layers, str) and layers == "auto"
    selected = [] if everything else select_modules(module, layers)
    uses = collections.Counter(
        id(parameter) for part in module.modules() for parameter in part.parameters(recurse=False)
    )

    def obstacle(name: str, layer: nn.Module) -> str | None:
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if not (everything or any(f"{name}.".startswith(f"{one}.") for one in selected)):
            return UNSELECTED
        if not isinstance(layer, SETTABLE):
            return f"{type(layer).__name__} is not a Linear or Conv layer"
        if weight is None:
            return "its weight is computed from other parameters"
        if not weight.requires_grad:
            return kept.get(f"{name}.weight".lstrip("."), "frozen")
        if uses[id(weight)] > 1:
            return "its weight is shared with another module"
        if name not in wirings:
            return "never called"
        return None if probe.row_axis(Site(name, side="input")) else "its input has no rows"

    obstacles = {
        name: obstacle(name, part)
        for name, part in module.named_modules()
        if isinstance(part, SETTABLE) or list(part.parameters(recurse=False))
    }
    skipped = {name: reason for name, reason in obstacles.items() if reason}
    chosen = [name for name in wirings if name not in skipped]
    if not chosen:
        reasons = "".join(f"\n- {name}: {why}" for name, why in list(skipped.items())[:10])
        raise ValueError(f"The network has no Linear or Conv layer that can be set.{reasons}")
    return chosen, skipped


def with_batch_norms(probe: ShapeProbe, chosen: list[str], skipped: dict[str, str]) -> list[str]:
    """Add the batch normalisations whose statistics must follow the new weights.

    Otherwise the network would compute one function in eval mode and another in training.
    Those of a backbone that is kept, ahead of the first layer to set, stay as they are.
    """
    order = list(dict.fromkeys(site.module for site in probe.trace.calls if site.module))
    parts = {name: probe.module.get_submodule(name) for name in order}
    ahead = order[: order.index(chosen[0])] if chosen[0] else []
    if any(name in skipped and not isinstance(parts[name], BATCH_NORMS) for name in ahead):
        order = order[len(ahead) :]

    def follows(name: str) -> bool:
        part = parts[name]
        tracks = isinstance(part, BATCH_NORMS) and part.track_running_stats
        return tracks and all(parameter.requires_grad for parameter in part.parameters())

    return [name for name in order if name in chosen or follows(name)] or chosen
