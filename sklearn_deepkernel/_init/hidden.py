"""The weights of one hidden layer, whose pre-activations get a variance of one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from .._deep.fitted_weights import fitted_weights
from .._deep.landmark_weights import sampled_weights
from .._deep.objectives import Objective, objective_for
from .._deep.pooled_weights import fit_whitening, pooled_filters, principal_filters
from .._utils.targets import Targets
from .patches import fan_in, random_vectors, whitened_lattice
from .reading import LayerInputReader
from .responses import Response
from .wiring import Wiring

# Full whitening suits raw patches. Further up, it would let the noisy minor axes take over.
_INNER_WHITENING = 0.4
_FEWEST_AXES = 48
_MOST_POSITIONS = 100


@dataclass
class HiddenLayer:
    """A layer, with what its weights are made from."""

    name: str
    layer: Any
    reader: LayerInputReader
    targets: Targets
    generator: Generator
    center: bool
    """Whether a bias or a normalisation can take away the inputs' mean."""
    thresholds: bool
    """Whether a unit can have an offset beyond that."""

    def vectors(self, n_rows: int, each: int) -> Tensor:
        """Return some of the vectors that the weights multiply, from each of the first rows."""
        pooling = partial(random_vectors, self.layer, each, self.generator)
        return self.reader.read(self.name, n_rows, pooling).view(-1, fan_in(self.layer))

    def sampled(self, vectors: Tensor, each: int, n_landmarks: int) -> tuple[Tensor, Tensor]:
        """Draw the paper's weights. A patch or a token carries its row's target."""
        objective = self._objective(len(vectors) // each, vectors, each)
        draw = partial(sampled_weights, generator=self.generator, center=self.center)
        return self._by_group(vectors, lambda rows, n: draw(rows, objective, n, n_landmarks))

    def fitted(self, rows: Tensor, response: Response, *, first: bool) -> tuple[Tensor, Tensor]:
        """Solve for a layer that gets one vector from each row."""
        objective = self._objective(len(rows), rows)
        solve = partial(
            fitted_weights, rescale=first, center=self.center, thresholds=self.thresholds
        )
        return self._by_group(
            rows, lambda group, n: solve(group, objective, n, response.features, self.generator)
        )

    def filters(
        self, patches: Tensor, n_rows: int, wiring: Wiring, sizes: list[int], grid: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Whiten the patches. Then fit the responses on `n_rows` rows, as pooled to the grid."""
        # A layer with no activation, such as a patch embedding, only has to pass its input on.
        activated = bool(wiring.activation)
        power = activated * (_INNER_WHITENING if wiring.sources else 1.0)
        side = int(_MOST_POSITIONS ** (1 / len(grid)))
        counts = [max(min(size, side) // n, 1) * n for size, n in zip(sizes, grid, strict=True)]

        def make(group: Tensor, n_units: int) -> tuple[Tensor, Tensor]:
            n_axes = max(n_units, _FEWEST_AXES)
            whitening = fit_whitening(group, n_axes, power, self.generator, center=self.center)
            filters = principal_filters(whitening.variances, n_units, activated, self.generator)
            if n_rows:
                pooling = partial(whitened_lattice, self.layer, whitening, counts)
                cells = self.reader.read(self.name, n_rows, lambda x: _by_cell(pooling(x), grid))
                cells = cells.view(n_rows, math.prod(grid), -1, len(whitening.axes))
                objective = self._objective(n_rows, cells)
                filters = pooled_filters(
                    cells, objective, filters, whitening.variances, thresholds=self.thresholds
                )
            weight = filters[:, :-1] @ whitening.axes
            return weight, filters[:, -1] - weight @ whitening.mean

        return self._by_group(patches, make)

    def _objective(self, n_rows: int, like: Tensor, each: int = 1) -> Objective:
        return objective_for(self.targets, self.reader.positions[:n_rows].repeat(each), like)

    def _by_group(
        self, vectors: Tensor, make: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        n_groups = getattr(self.layer, "groups", 1)
        parts = [
            make(group, len(self.layer.weight) // n_groups) for group in vectors.chunk(n_groups, 1)
        ]
        weights, biases = zip(*parts, strict=True)
        return torch.cat(weights), torch.cat(biases)


def _by_cell(maps: Tensor, grid: list[int]) -> Tensor:
    """Reorder (rows, *positions, axes) so that the positions of each cell of the grid follow."""
    for axis, n_cells in enumerate(grid):
        maps = maps.unflatten(1 + 2 * axis, (n_cells, -1)).movedim(1 + 2 * axis, 1 + axis)
    return maps
