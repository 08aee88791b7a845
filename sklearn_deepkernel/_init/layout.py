"""Where in a row each layer acts, and how its responses are pooled before they are used."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._layers.probe import ShapeProbe
from .._layers.tracing import Site
from .patches import fan_in
from .wiring import Wiring

_TOKENS = 16
_INNER_CELLS = 2
_MOST_CELLS = 5


@dataclass
class Layout:
    """The Linear and Conv layers of a probed module."""

    probe: ShapeProbe
    wirings: dict[str, Wiring]
    head: str | None

    def layer(self, name: str) -> Any:
        return self.probe.module.get_submodule(name)

    def positions(self, name: str) -> list[int]:
        """Return the shape of the places in a row where a hidden layer acts, or [] for just one."""
        if name == self.head or not self.probe.row_axis(Site(name)):
            return []
        layer, shape = self.layer(name), self.probe.row_shape(Site(name))
        if math.prod(shape) == len(layer.weight):
            return []
        # The number of tokens must not depend on the padding.
        return [_TOKENS] if isinstance(layer, nn.Linear) else list(shape[-len(layer.kernel_size) :])

    def grid(self, name: str) -> list[int]:
        """Return the number of cells along each axis in which a layer's responses are averaged.

        Ahead of a layer that takes a whole row, they are as many as that layer tells apart.
        """
        layer, positions, readers = self.layer(name), self.positions(name), self._readers(name)
        side = 1 if isinstance(layer, nn.Linear) else _INNER_CELLS
        if not any(map(self.positions, readers)):
            width = max((fan_in(self.layer(other)) for other in readers), default=0)
            side = round((width / len(layer.weight)) ** (1 / len(positions)))
        return [min(max(side, 1), _MOST_CELLS, size) for size in positions]

    def is_bypassed(self, name: str) -> bool:
        """Tell a layer of a branch that starts near zero, beside the main path."""
        wiring, readers = self.wirings[name], self._readers(name)
        inside = bool(readers) and not wiring.reaches_output and not wiring.added
        return bool(self.positions(name)) and (
            wiring.bypassed or (inside and all(map(self.is_bypassed, readers)))
        )

    def fitted_to_pooled_responses(self, chosen: list[str]) -> list[str]:
        """Return the layers whose filters are worth fitting. The others only whiten.

        A first layer is left to whiten if others follow, which is as accurate and costs less.
        """
        found = [
            name
            for name in chosen
            if self.positions(name)
            and self.wirings[name].activation
            and getattr(self.layer(name), "groups", 1) == 1
            and not self.is_bypassed(name)
        ]
        return [name for name in found if self.wirings[name].sources or name == found[-1]]

    def _readers(self, name: str) -> list[str]:
        return [other for other, wiring in self.wirings.items() if name in wiring.sources]
