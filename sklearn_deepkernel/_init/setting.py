"""Giving each layer its weights, in execution order."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

from .._deep.fitted_weights import require_fitting_memory, sample_size
from .._deep.objectives import count_outputs, objective_for
from .._deep.readout import centroid_readout, ridge_readout
from .._layers.probe import ShapeProbe
from .._layers.tracing import OUTPUT, Site
from .._utils.arrays import to_numpy, to_tensor
from .._utils.products import inner
from .._utils.targets import Targets
from .head import (
    INVERSES,
    before_activation,
    class_probabilities,
    find_head,
    output_columns,
    slope_after,
    spread_over_outputs,
)
from .hidden import HiddenLayer
from .layout import Layout
from .reading import LayerInputReader, fan_in, mean_vector
from .responses import Response, response_for
from .sample import Sample
from .selection import BATCH_NORMS, UNSELECTED, choose_layers, with_batch_norms
from .wiring import trace_wiring

READOUTS = {"ridge": ridge_readout, "centroid": centroid_readout}
_PATCHES = 8192
_ROWS_FOR_PATCHES = 256
_WIDE = 400
# Each layer costs a pass over its rows. These shares keep all passes well within one epoch.
_LAST_FILTERS_SHARE = 0.5
_SHARE_DECAY = 0.6
_FEWEST_ROWS_FOR_FILTERS = 1000
_ROWS_PER_HEAD_INPUT = 64


class InitParams(NamedTuple):
    """The estimator's parameters that say how weights are made."""

    layers: Any
    method: str
    readout: str
    n_landmarks: int
    max_samples: int | str


class Initialization:
    """One run over a module of our own. Everything that can be refused is refused on creation.

    `kept` has the reason why some parameters do not require gradients, by name.
    """

    def __init__(
        self,
        probe: ShapeProbe,
        sample: Sample,
        targets: Targets,
        params: InitParams,
        generator: Generator,
        kept: dict[str, str],
    ) -> None:
        probe.require_full_pass()
        self.probe, self._sample, self._targets = probe, sample, targets
        self._params, self._generator = params, generator
        self.wirings, _ = trace_wiring(probe)
        self.chosen, self.skipped = choose_layers(probe, self.wirings, params.layers, kept)
        self.steps = with_batch_norms(probe, self.chosen, self.skipped)
        self.head = find_head(probe, self.wirings, self.skipped, targets)
        self.input_rms = 0.0
        """The size of what enters the first layer that is set."""
        self._layout = Layout(probe, self.wirings, self.head)
        self._layer = self._layout.layer
        self._norms = self._norms_set_with_filters()
        self._supervised = self._layout.fitted_to_pooled_responses(self.chosen)
        for name in self.chosen:
            layer = self._layer(name)
            sizes = math.prod(self._extent(name)), fan_in(layer), len(layer.weight)
            n_features = sizes[2] if params.method == "fitted" else 0
            itemsize, device = max(layer.weight.itemsize, 4), layer.weight.device
            require_fitting_memory(*sizes[:2], n_features, count_outputs(targets), itemsize, device)
        read = self.steps if self.head is None else [*self.steps, self.head]
        self.reader = LayerInputReader(probe, read, sample)

    def run(self) -> list[str]:
        """Set the layers, and return the names of those whose parameters were set."""
        silent = list(filter(self._is_added_to_head, self.chosen))
        for name in silent:
            _assign(self._layer(name), *[self._layer(name).weight.new_zeros(1)] * 2)
        for name in self.steps:
            if name in self._norms.values():
                del self.skipped[name]
            elif isinstance(self._layer(name), BATCH_NORMS):
                self._update_statistics(name)
            elif name == self.head:
                self._set_head(name)
            elif name not in silent:
                self._set_hidden(name)
        return [name for name in self.steps if name in (*self.chosen, *self._norms.values())]

    def predicts_already(self) -> bool:
        """Tell whether the module, as it is, has a third less loss than a constant answer."""
        n_rows = min(len(self._sample.positions), _FEWEST_ROWS_FOR_FILTERS)
        outputs = to_numpy(self.reader.read(None, n_rows, lambda output: output))
        values = self._targets.values[self._sample.positions[:n_rows]]
        if (columns := output_columns(self._targets, outputs.shape[1])) is None or not self.head:
            return False
        if self._targets.classes is not None:
            outputs = class_probabilities(outputs, columns, self.wirings[self.head].link)
            values = values[:, None] == range(len(columns))
        return bool(((values - outputs) ** 2).mean() < 2 / 3 * values.var(0).mean())

    def _is_added_to_head(self, name: str) -> bool:
        """Tell a second path to the output, which starts at zero so as not to disturb the first."""
        wiring = self.wirings[name]
        return (
            name != self.head
            and self.head in self.chosen
            and wiring.reaches_output
            and wiring.added
        )

    def _norms_set_with_filters(self) -> dict[str, str]:
        """Return each convolution's batch normalisation, which takes its threshold and scale."""
        norms = {
            id(self._layer(name).running_mean): name
            for name in self.steps
            if isinstance(self._layer(name), BATCH_NORMS)
            and self.skipped.get(name) not in (None, UNSELECTED)
        }
        return {
            name: norm
            for name in self.chosen
            if (norm := norms.get(id(self.wirings[name].running_mean)))
            and self._layout.positions(name)
            and not (isinstance(self._layer(name), nn.Linear) or self._is_added_to_head(name))
        }

    def _extent(self, name: str) -> tuple[int, int]:
        """Return how many rows are read for a layer, and how many vectors are taken from each."""
        layer, n_positions = self._layer(name), math.prod(self._layout.positions(name))
        most = sample_size(self._params.max_samples, fan_in(layer) + len(layer.weight))
        n_rows = min(len(self._sample.positions), most)
        if name == self.head and self._supervised:
            return min(n_rows, max(n_rows // 2, _ROWS_PER_HEAD_INPUT * fan_in(layer))), 1
        if not self._layout.positions(name):
            return n_rows, 1
        n_rows = min(n_rows, max(_ROWS_FOR_PATCHES, _PATCHES // n_positions))
        return n_rows, min(n_positions, _PATCHES // n_rows)

    def _rows_for_filters(self, name: str) -> int:
        """Return how many rows a layer's filters are fitted to. The last layers get the most."""
        if name not in self._supervised:
            return 0
        n_rows = len(self._sample.positions)
        share = _LAST_FILTERS_SHARE * _SHARE_DECAY ** self._supervised[::-1].index(name)
        # A row is kept as up to 100 patches, each wider than the layer.
        most = sample_size("auto", 400 * len(self._layer(name).weight))
        most = min(most, sample_size(self._params.max_samples, 1))
        return min(max(int(share * n_rows), _FEWEST_ROWS_FOR_FILTERS), n_rows, most)

    def _set_hidden(self, name: str) -> None:
        layer, wiring, (n_rows, each) = self._layer(name), self.wirings[name], self._extent(name)
        positions, biased = self._layout.positions(name), _has_bias(layer)
        thresholds = name in self._norms or (biased and not wiring.normalized)
        offsets = biased or wiring.normalized, thresholds
        hidden = HiddenLayer(name, layer, self.reader, self._targets, self._generator, *offsets)
        vectors = hidden.vectors(n_rows, each)
        self._note_scale(name, vectors)
        feeds_hidden = bool(set(self.chosen[self.chosen.index(name) + 1 :]) - {self.head})
        crowded = feeds_hidden and len(layer.weight) >= _WIDE and not positions
        response = response_for(wiring, vectors, biased, crowded=crowded, pooled=bool(positions))
        if self._params.method == "sampled":
            weight, bias = hidden.sampled(vectors, each, self._params.n_landmarks)
        elif positions:
            n_rows, grid = self._rows_for_filters(name), self._layout.grid(name)
            weight, bias = hidden.filters(vectors, n_rows, wiring, positions, grid)
        else:
            weight, bias = hidden.fitted(vectors, response, first=name == self.chosen[0])
        scaled = weight * response.gain, bias * response.gain + response.shift
        _assign(layer, *scaled)
        if name in self._norms:
            _set_norm(self._layer(self._norms[name]), layer, vectors, weight, bias, response)
        elif isinstance(layer, nn.Linear) and not (positions or wiring.normalized or wiring.added):
            self.reader.last_features = response.function(inner(vectors, *scaled))

    def _set_head(self, name: str) -> None:
        layer, targets, n_rows = self._layer(name), self._targets, self._extent(name)[0]
        rows, activation = self._sample.positions[:n_rows], self.wirings[name].activation
        vectors = self.reader.read(name, n_rows, partial(mean_vector, layer))
        self._note_scale(name, vectors)
        slope, offset = torch.ones(1), torch.zeros(1)
        # A rectifier passes large real targets, and is left to do so.
        if solved := targets.classes is not None or activation in (None, *INVERSES):
            slope, offset = slope_after(self.probe, name, is_classes=targets.classes is not None)
        if targets.classes is None:
            values = before_activation(to_tensor(targets.values), activation).clone()
            seen = self.probe.trace.seen
            if solved and seen[Site(name)].origin != seen[OUTPUT].origin:
                # A skip connection gives each row its own offset.
                _assign(layer, *[vectors.new_zeros(1)] * 2)
                given = self.reader.read(None, n_rows, lambda output: output).cpu().double()
                values[rows] -= before_activation(given, activation)
                offset = 0 * offset
            targets = targets._replace(values=to_numpy(values))
        objective = objective_for(targets, rows, vectors)
        readout = READOUTS[self._params.readout](
            vectors, objective, center=_has_bias(layer), rescale=name == self.chosen[0]
        )
        columns = output_columns(targets, len(layer.weight))
        assert columns is not None
        weight, bias = spread_over_outputs(*readout, columns, len(layer.weight), n_rows)
        _assign(layer, weight / slope.to(bias)[:, None], (bias - offset.to(bias)) / slope.to(bias))

    def _note_scale(self, name: str, vectors: Tensor) -> None:
        if name == self.chosen[0]:
            self.input_rms = float(vectors[:1000].square().mean().sqrt())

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


def _set_norm(
    norm: Any, layer: Any, patches: Tensor, weight: Tensor, bias: Tensor, response: Response
) -> None:
    """Give a batch normalisation its convolution's statistics, and the filters' thresholds."""
    groups = zip(patches.chunk(layer.groups, 1), weight.chunk(layer.groups), strict=True)
    variance, mean = torch.var_mean(torch.cat([inner(*group) for group in groups], 1), 0)
    norm.running_mean.copy_(mean * response.gain + (0 if layer.bias is None else layer.bias))
    norm.running_var.copy_(variance * response.gain**2)
    norm.weight.fill_(response.normalized_gain)
    norm.bias.copy_((mean + bias) * response.normalized_gain)


def _has_bias(layer: Any) -> bool:
    return layer.bias is not None and layer.bias.requires_grad


@torch.no_grad()
def _assign(layer: Any, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight.expand(layer.weight.flatten(1).shape).reshape(layer.weight.shape))
    if _has_bias(layer):
        layer.bias.copy_(bias)
