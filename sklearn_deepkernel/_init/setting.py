"""Giving each layer its weights, in execution order."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from .._deep.fitted_weights import fitted_weights, require_fitting_memory, sample_size
from .._deep.landmark_weights import sampled_weights
from .._deep.objectives import count_outputs, objective_for
from .._deep.readout import centroid_readout, ridge_readout
from .._layers.probe import ShapeProbe
from .._layers.tracing import Site
from .._utils.arrays import to_numpy, to_tensor
from .._utils.targets import Targets
from .head import before_activation, find_head, output_columns, slope_after, spread_over_outputs
from .reading import LayerInputReader, mean_vector, random_vectors
from .responses import response_for
from .sample import Sample
from .selection import BATCH_NORMS, choose_layers, with_batch_norms
from .wiring import trace_wiring

READOUTS = {"ridge": ridge_readout, "centroid": centroid_readout}
_ROWS_FOR_PATCHES = 2000
_PATCHES = 32_000
_WIDE = 400


class InitParams(NamedTuple):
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
        params: InitParams,
        generator: Generator,
    ) -> None:
        probe.require_full_pass()
        self.probe, self._sample, self._targets = probe, sample, targets
        self._params, self._generator = params, generator
        self.wirings, _ = trace_wiring(probe)
        self.chosen, self.skipped = choose_layers(probe, self.wirings, params.layers)
        self.steps = with_batch_norms(probe, self.chosen, self.skipped)
        self.head = find_head(probe, self.wirings, self.skipped, targets)
        for name in self.chosen:
            layer = self._layer(name)
            sizes = math.prod(self._extent(name)), _fan_in(layer), len(layer.weight)
            n_features = sizes[2] if params.method == "fitted" else 0
            itemsize, device = max(layer.weight.itemsize, 4), layer.weight.device
            require_fitting_memory(*sizes[:2], n_features, count_outputs(targets), itemsize, device)
        read = self.steps if self.head is None else [*self.steps, self.head]
        self.reader = LayerInputReader(probe, read, sample)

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

    def _layer(self, name: str) -> Any:
        return self.probe.module.get_submodule(name)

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
        n_vectors = sample_size(self._params.max_samples, _fan_in(layer) + len(layer.weight))
        n_rows = min(len(self._sample.positions), n_vectors)
        n_positions = math.prod(self.probe.row_shape(Site(name))) // len(layer.weight)
        if name == self.head or n_positions == 1:
            return n_rows, 1
        if isinstance(layer, torch.nn.Linear):  # The number must not depend on the padding.
            n_positions = _PATCHES // _ROWS_FOR_PATCHES
        n_rows = min(n_rows, _ROWS_FOR_PATCHES)
        automatic = min(_PATCHES, sample_size("auto", _fan_in(layer) + len(layer.weight)))
        return n_rows, min(n_positions, max(automatic // n_rows, 1))

    def _set_hidden(self, name: str) -> None:
        layer, wiring, (n_rows, each) = self._layer(name), self.wirings[name], self._extent(name)
        pooling = partial(random_vectors, layer, each, self._generator)
        vectors = self.reader.read(name, n_rows, pooling).view(-1, _fan_in(layer))
        objective = objective_for(
            self._targets, self._sample.positions[:n_rows].repeat(each), vectors
        )
        feeds_hidden = any(
            later != self.head for later in self.chosen[self.chosen.index(name) + 1 :]
        )
        crowded = self._extent(name)[1] > 1 or (feeds_hidden and len(layer.weight) >= _WIDE)
        response = response_for(wiring, vectors, _has_bias(layer), crowded=crowded)
        n_groups = getattr(layer, "groups", 1)
        n_units = len(layer.weight) // n_groups
        center = _has_bias(layer) or wiring.normalized

        def make(group: Tensor) -> tuple[Tensor, Tensor]:
            if self._params.method == "sampled":
                count = self._params.n_landmarks
                return sampled_weights(
                    group, objective, n_units, count, self._generator, center=center
                )
            options = {
                "center": center,
                "thresholds": not wiring.normalized,
                "any_units": name == self.chosen[0],
            }
            return fitted_weights(
                group, objective, n_units, response.features, self._generator, **options
            )

        weights, biases = zip(*map(make, vectors.chunk(n_groups, dim=1)), strict=True)
        _assign(
            layer,
            torch.cat(weights) * response.gain,
            torch.cat(biases) * response.gain + response.shift,
        )

    def _set_head(self, name: str) -> None:
        layer, targets, n_rows = self._layer(name), self._targets, self._extent(name)[0]
        rows, activation = self._sample.positions[:n_rows], self.wirings[name].activation
        vectors = self.reader.read(name, n_rows, partial(mean_vector, layer))
        slope, offset = torch.ones(1), torch.zeros(1)
        if targets.classes is not None or activation in (None, "sigmoid", "tanh", "softmax"):
            slope, offset = slope_after(self.probe, name, is_classes=targets.classes is not None)
        if targets.classes is None:
            values = before_activation(to_tensor(targets.values), activation).clone()
            if self.wirings[name].added:  # A skip connection gives each row its own offset.
                _assign(layer, *[vectors.new_zeros(1)] * 2)
                given = self.reader.read(None, n_rows, lambda output: output).cpu().double()
                values[rows] -= before_activation(given, activation)
                offset = 0 * offset
            targets = targets._replace(values=to_numpy(values))
        objective = objective_for(targets, rows, vectors)
        readout = READOUTS[self._params.readout](
            vectors, objective, center=_has_bias(layer), any_units=name == self.chosen[0]
        )
        columns = output_columns(targets, len(layer.weight))
        assert columns is not None
        weight, bias = spread_over_outputs(*readout, columns, len(layer.weight), n_rows)
        _assign(layer, weight / slope.to(bias)[:, None], (bias - offset.to(bias)) / slope.to(bias))

    def _update_statistics(self, name: str) -> None:
        layer, shape = self._layer(name), self.probe.trace.seen[Site(name)].shape
        n_positions = math.prod(self.probe.row_shape(Site(name))) // layer.num_features

        def moments(inputs: Tensor) -> Tensor:
            channels = inputs.movedim(1 - len(shape), 1).reshape(len(inputs), shape[1], -1)
            return torch.cat(torch.var_mean(channels, 2, correction=0), 1)

        n_rows = min(len(self._sample.positions), max(_PATCHES // n_positions, 256))
        variances, means = self.reader.read(name, n_rows, moments).chunk(2, 1)
        layer.running_mean.copy_(means.mean(0))
        layer.running_var.copy_(variances.mean(0) + means.var(0, correction=0))


def _fan_in(layer: Any) -> int:
    return int(layer.weight[0].numel() * getattr(layer, "groups", 1))


def _has_bias(layer: Any) -> bool:
    return layer.bias is not None and layer.bias.requires_grad


@torch.no_grad()
def _assign(layer: Any, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight.expand(layer.weight.flatten(1).shape).reshape(layer.weight.shape))
    if _has_bias(layer):
        layer.bias.copy_(bias)
