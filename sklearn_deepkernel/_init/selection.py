"""Which modules are set, and why the others are not."""

import collections
from typing import Any

from torch import nn

from .._layers.names import select_modules
from .._layers.probe import ShapeProbe
from .._layers.tracing import Site
from .modules import weight_name
from .wiring import SETTABLE, Wiring

UNSELECTED = "not in layers"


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
            return kept.get(weight_name(name), "frozen")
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
