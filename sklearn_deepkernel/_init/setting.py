"""Giving each layer its weights, in execution order."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from .._deep.draws import uniform
from .._deep.fitted_weights import fitted_weights
from .._deep.goals import Goal
from .._deep.landmark_weights import sampled_weights
from .._deep.readout import centroid_readout, ridge_readout
from .._layers.probe import ShapeProbe
from .._layers.tracing import INPUT, OUTPUT, Site
from .._utils import memory
from .._utils.arrays import to_numpy
from .._utils.targets import Targets
from .outputs import before_activation, output_columns, spread_over_outputs
from .responses import response_for
from .rows import Sample
from .sampling import count_outputs, goal_of, require_fitting_memory, sample_size
from .selection import BATCH_NORMS, choose_layers, with_batch_norms
from .taps import Tap, own_feeder
from .wiring import trace_wiring

READOUTS = {"ridge": ridge_readout, "centroid": centroid_readout}
_ROWS_FOR_PATCHES = 2000
_PATCHES = 32_000
_WIDE = 400
_MOST_BATCH_ROWS = 2048


class Recipe(NamedTuple):
    """The estimator's parameters that say how weights are made."""

    layers: Any
    method: str
    readout: str
    n_landmarks: int
    max_samples: int | str


class Initialization:
    """One run over a module of our own. Everything that can be refused is refused on creation."""

    def __init__(
        self,
        probe: ShapeProbe,
        sample: Sample,
        targets: Targets,
        recipe: Recipe,
        generator: Generator,
    ) -> None:
        probe.require_full_pass()
        self.probe, self._sample, self._targets = probe, sample, targets
        self._recipe, self._generator = recipe, generator
        self.batch_rows = min(memory.block_rows(probe.largest_row_bytes()), _MOST_BATCH_ROWS)
        self.wirings = trace_wiring(probe)
        self.chosen, self.skipped = choose_layers(probe, self.wirings, recipe.layers)
        self.steps = with_batch_norms(probe, self.chosen, self.skipped)
        self.head = self._find_head()
        for name in self.chosen:
            layer = self._layer(name)
            sizes = math.prod(self._extent(name)), _fan_in(layer), len(layer.weight)
            n_features = sizes[2] if recipe.method == "fitted" else 0
            itemsize, device = max(layer.weight.itemsize, 4), layer.weight.device
            require_fitting_memory(*sizes[:2], n_features, count_outputs(targets), itemsize, device)

    def run(self) -> None:
        """Set the layers."""
        silent = [
            name for name in self.chosen if name != self.head and self._is_added_to_head(name)
        ]
        for name in silent:
            _assign(self._layer(name), *[self._layer(name).weight.new_zeros(1)] * 2)
        for name in self.steps:
            if isinstance(self._layer(name), BATCH_NORMS):
                self._update_statistics(name)
            elif name == self.head:
                self._set_head(name)
            elif name not in silent:
                self._set_hidden(name)

    def tap(self, name: str | None) -> Tap:
        """Return the input of a layer, or for None the network's output."""
        site = OUTPUT if name is None else Site(name, side="input")
        axis = self.probe.row_axis(site)
        if axis is None:
            raise ValueError(
                f"The {site.side} of {site.module or 'the network'} has no axis of rows."
            )
        return Tap(site.module, site.side, (axis.axis, axis.merged))

    def _layer(self, name: str) -> Any:
        return self.probe.module.get_submodule(name)

    def _find_head(self) -> str | None:
        """Return the last layer, unless the network ends in hidden units."""
        ends = [name for name, wiring in self.wirings.items() if wiring.reaches_output]
        if not ends:
            return None
        # Of a wide and a deep path that are added, the deep one can say more.
        last = ([name for name in ends if not self._is_added_shortcut(name)] or ends)[-1]
        n_outputs, wiring = len(self._layer(last).weight), self.wirings[last]
        if output_columns(self._targets, n_outputs) is not None and not self._ends_hidden(last):
            return last
        if last in self.skipped or self._ends_hidden(last) or wiring.added:
            return None
        kind = "targets" if self._targets.classes is None else "classes"
        raise ValueError(
            f"The last layer, {last!r}, has {n_outputs} outputs, but y has "
            f"{count_outputs(self._targets)} {kind} (task={self._targets.task!r}). Change its "
            "size, set task, or leave it out of layers. Several heads side by side are not set."
        )

    def _is_added_shortcut(self, name: str) -> bool:
        seen = self.probe.trace.seen
        entering, given = seen.get(Site(name, side="input")), seen.get(INPUT)
        return self.wirings[name].added and bool(
            entering and given and entering.origin == given.origin
        )

    def _ends_hidden(self, last: str) -> bool:
        fits = len(self._layer(last).weight) in (1, count_outputs(self._targets))
        return not fits and self.wirings[last].activation not in (None, "softmax", "log_softmax")

    def _is_added_to_head(self, name: str) -> bool:
        """Tell a second path to the output, which starts at zero so as not to disturb the first."""
        return (
            self.head in self.chosen
            and self.wirings[name].reaches_output
            and self.wirings[name].added
        )

    def _extent(self, name: str) -> tuple[int, int]:
        """Return how many rows a layer is fitted to, and how many vectors are taken from each."""
        layer = self._layer(name)
        n_vectors = sample_size(self._recipe.max_samples, 2**62, _fan_in(layer) + len(layer.weight))
        n_rows = min(len(self._sample.positions), n_vectors)
        n_positions = math.prod(self.probe.row_shape(Site(name))) // len(layer.weight)
        if name == self.head or n_positions == 1:
            return n_rows, 1
        if self.probe.mask is not None:  # The number must not depend on the padding.
            n_positions = _PATCHES // _ROWS_FOR_PATCHES
        n_rows = min(n_rows, _ROWS_FOR_PATCHES)
        automatic = sample_size("auto", _PATCHES, _fan_in(layer) + len(layer.weight))
        return n_rows, min(n_positions, max(automatic // n_rows, 1))

    def _read(self, name: str, targets: Targets) -> tuple[Tensor, Goal]:
        """Return the vectors that enter a layer, each with the target of its row."""
        layer, tap, (n_rows, each) = self._layer(name), self.tap(name), self._extent(name)
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)
        vectors = memory.empty((n_rows, each, _fan_in(layer)), dtype, layer.weight.device)
        feeder = own_feeder(self.probe.module, self.probe.feeder.casts)
        draws = uniform(n_rows, each, like=vectors, generator=self._generator)
        for block, batch in self._sample.batches(n_rows, self.batch_rows):
            part = tap.vectors(feeder, batch, None if name == self.head else draws[block])
            vectors[block] = part.reshape(-1, *vectors.shape[1:])
        rows = self._sample.positions[:n_rows].repeat(each)
        return vectors.flatten(0, 1), goal_of(targets, rows, vectors)

    def _set_hidden(self, name: str) -> None:
        layer, wiring = self._layer(name), self.wirings[name]
        vectors, goal = self._read(name, self._targets)
        feeds_hidden = any(
            later != self.head for later in self.chosen[self.chosen.index(name) + 1 :]
        )
        crowded = self._extent(name)[1] > 1 or (feeds_hidden and len(layer.weight) >= _WIDE)
        response = response_for(wiring, vectors, _has_bias(layer), crowded=crowded)
        n_groups = getattr(layer, "groups", 1)
        n_units = len(layer.weight) // n_groups
        center = _has_bias(layer) or wiring.normalized

        def make(group: Tensor) -> tuple[Tensor, Tensor]:
            if self._recipe.method == "sampled":
                count = self._recipe.n_landmarks
                return sampled_weights(group, goal, n_units, count, self._generator, center=center)
            options = {"center": center, "thresholds": not wiring.normalized}
            return fitted_weights(
                group, goal, n_units, response.features, self._generator, **options
            )

        weights, biases = zip(*map(make, vectors.chunk(n_groups, dim=1)), strict=True)
        _assign(
            layer,
            torch.cat(weights) * response.gain,
            torch.cat(biases) * response.gain + response.shift,
        )

    def _set_head(self, name: str) -> None:
        layer = self._layer(name)
        vectors, goal = self._read(name, self._head_targets(name))
        readout = READOUTS[self._recipe.readout](vectors, goal, center=_has_bias(layer))
        columns = output_columns(self._targets, len(layer.weight))
        assert columns is not None
        _assign(layer, *spread_over_outputs(*readout, columns, len(layer.weight), len(vectors)))

    def _head_targets(self, name: str) -> Targets:
        """Return what the head must give for the network's output to be the real targets.

        The output is measured with the head held at constants. That shows a skip connection,
        another model's share or a change of units, whichever way they are written.
        """
        targets, activation = self._targets, self.wirings[name].activation
        wanted = before_activation(targets, activation)
        if targets.classes is not None:
            return wanted
        n_rows = self._extent(name)[0]
        rows = self._sample.positions[:n_rows]
        at_0, at_1, at_2 = (
            before_activation(
                targets._replace(values=self._output_with(name, value, n_rows)), activation
            ).values
            for value in (0.0, 1.0, 2.0)
        )
        if activation is not None and wanted is targets:  # A rectifier, which passes large values.
            return wanted
        slope = (at_1 - at_0).mean(0)
        rounding = 1e-5 * abs(at_0).max(0)
        bent = abs(at_2 - at_0 - 2 * slope) > 0.05 * abs(slope) + rounding
        if bent.any() or not slope.all():
            raise ValueError(
                f"What follows the last layer, {name!r}, is not linear, so it cannot be solved "
                "for y. Move that function to the loss, or leave the layer out of layers."
            )
        values = wanted.values.copy()
        values[rows] = (values[rows] - at_0) / slope
        return wanted._replace(values=values)

    def _output_with(self, name: str, value: float, n_rows: int) -> np.ndarray:
        """Return the network's output while all of a layer's outputs have one value."""
        feeder, tap = own_feeder(self.probe.module, self.probe.feeder.casts), self.tap(None)
        layer = feeder.module.get_submodule(name)
        with layer.register_forward_hook(lambda _, __, output: torch.full_like(output, value)):
            batches = self._sample.batches(n_rows, self.batch_rows)
            return to_numpy(
                torch.cat([tap.vectors(feeder, batch) for _, batch in batches]).double()
            )

    def _update_statistics(self, name: str) -> None:
        layer, tap = self._layer(name), self.tap(name)
        n_positions = math.prod(self.probe.row_shape(Site(name))) // layer.num_features
        n_rows = min(len(self._sample.positions), max(_PATCHES // n_positions, 256))
        shares, moments = [], []
        for block, batch in self._sample.batches(n_rows, self.batch_rows):
            values = tap.read(self.probe.feeder, batch)
            values = values.flatten(0, 1) if tap.row_axis[1] else values
            axes = [0, *range(2, values.ndim)]
            moments.append(torch.stack(torch.var_mean(values, axes, correction=0)))
            shares.append((block.stop - block.start) / n_rows)
        variances, means = torch.stack(moments).unbind(1)
        weights = means.new_tensor(shares)
        layer.running_mean.copy_(weights @ means)
        layer.running_var.copy_(weights @ (variances + (means - weights @ means) ** 2))


def _fan_in(layer: Any) -> int:
    return int(layer.weight[0].numel() * getattr(layer, "groups", 1))


def _has_bias(layer: Any) -> bool:
    return layer.bias is not None and layer.bias.requires_grad


@torch.no_grad()
def _assign(layer: Any, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight.expand(layer.weight.flatten(1).shape).reshape(layer.weight.shape))
    if _has_bias(layer):
        layer.bias.copy_(bias)
