"""Giving each layer its weights, in execution order."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Generator, Tensor, nn

from .._deep.fitted_weights import require_fitting_memory, sample_size
from .._deep.objectives import count_outputs
from .._layers.probe import ShapeProbe
from .._utils.arrays import to_numpy
from .._utils.products import inner
from .._utils.targets import Targets
from .batch_norms import BATCH_NORMS, set_with_filters, update_statistics, with_batch_norms
from .head import class_probabilities, find_head, output_columns
from .hidden import HiddenLayer
from .layout import Layout
from .modules import assign, has_bias, set_to_zero
from .output_layer import OutputLayer
from .patches import fan_in
from .reading import LayerInputReader
from .responses import response_for
from .sample import Sample
from .selection import UNSELECTED, choose_layers
from .wiring import trace_wiring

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
        self._fitted_filters = self._layout.fitted_to_pooled_responses(self.chosen)
        for name in self.chosen:
            self._require_memory(name)
        read = self.steps if self.head is None else [*self.steps, self.head]
        self.reader = LayerInputReader(probe, read, sample)

    def set_layers(self) -> list[str]:
        """Set the layers, and return the names of those whose parameters were set."""
        side_paths = list(filter(self._is_added_to_head, self.chosen))
        for name in side_paths:
            set_to_zero(self._layer(name))
        head = None
        for name in self.steps:
            if name in self._norms.values():
                del self.skipped[name]
            elif isinstance(self._layer(name), BATCH_NORMS):
                update_statistics(self.probe, self.reader, name)
            elif name == self.head:
                head = self._set_head(name)
            elif name not in side_paths:
                self._set_hidden(name)
        if head is not None:  # Only now, since a batch normalisation may follow it.
            head.warn_if_undone()
        return [name for name in self.steps if name in (*self.chosen, *self._norms.values())]

    def predicts_already(self) -> bool:
        """Tell whether the module, as it is, has a third less loss than a constant answer."""
        n_rows = min(len(self._sample.positions), _FEWEST_ROWS_FOR_FILTERS)
        outputs = to_numpy(self.reader.read_output(n_rows))
        values = self._targets.values[self._sample.positions[:n_rows]]
        if not self.head or output_columns(self._targets, outputs.shape[1]) is None:
            return False
        if (classes := self._targets.classes) is not None:
            outputs = class_probabilities(outputs, classes, self.wirings[self.head].link)
            values = np.eye(len(classes))[values]
        return bool(((values - outputs) ** 2).mean() < 2 / 3 * values.var(0).mean())

    def _require_memory(self, name: str) -> None:
        layer = self._layer(name)
        require_fitting_memory(
            n_rows=math.prod(self._sample_shape(name)),
            width=fan_in(layer),
            n_features=len(layer.weight) if self._params.method == "fitted" else 0,
            n_outputs=count_outputs(self._targets),
            itemsize=max(layer.weight.itemsize, 4),
            device=layer.weight.device,
        )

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

    def _sample_shape(self, name: str) -> tuple[int, int]:
        """Return how many rows are read for a layer, and how many vectors are taken from each."""
        layer, n_positions = self._layer(name), math.prod(self._layout.positions(name))
        most = sample_size(self._params.max_samples, fan_in(layer) + len(layer.weight))
        n_rows = min(len(self._sample.positions), most)
        if name == self.head and self._fitted_filters:
            return min(n_rows, max(n_rows // 2, _ROWS_PER_HEAD_INPUT * fan_in(layer))), 1
        if not self._layout.positions(name):
            return n_rows, 1
        n_rows = min(n_rows, max(_ROWS_FOR_PATCHES, _PATCHES // n_positions))
        return n_rows, min(n_positions, _PATCHES // n_rows)

    def _rows_for_filters(self, name: str) -> int:
        """Return how many rows a layer's filters are fitted to. The last layers get the most."""
        if name not in self._fitted_filters:
            return 0
        n_rows = len(self._sample.positions)
        share = _LAST_FILTERS_SHARE * _SHARE_DECAY ** self._fitted_filters[::-1].index(name)
        # A row is kept as up to 100 patches, each wider than the layer.
        most = sample_size("auto", 400 * len(self._layer(name).weight))
        most = min(most, sample_size(self._params.max_samples, 1))
        return min(max(int(share * n_rows), _FEWEST_ROWS_FOR_FILTERS), n_rows, most)

    def _set_hidden(self, name: str) -> None:
        layer, wiring = self._layer(name), self.wirings[name]
        n_rows, each = self._sample_shape(name)
        positions, biased = self._layout.positions(name), has_bias(layer)
        thresholds = name in self._norms or (biased and not wiring.normalized)
        center = biased or wiring.normalized
        hidden = HiddenLayer(
            name, layer, self.reader, self._targets, self._generator, center, thresholds
        )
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
        assign(layer, *scaled)
        if name in self._norms:
            set_with_filters(self._layer(self._norms[name]), layer, vectors, weight, bias, response)
        elif isinstance(layer, nn.Linear) and not (positions or wiring.normalized or wiring.added):
            self.reader.last_features = response.function(inner(vectors, *scaled))

    def _set_head(self, name: str) -> OutputLayer:
        layer, wiring, n_rows = self._layer(name), self.wirings[name], self._sample_shape(name)[0]
        head = OutputLayer(name, layer, self.reader, self._targets, self.probe, wiring, n_rows)
        vectors = head.vectors()
        self._note_scale(name, vectors)
        head.set(vectors, self._params.readout, first=name == self.chosen[0])
        return head

    def _note_scale(self, name: str, vectors: Tensor) -> None:
        if name == self.chosen[0]:
            self.input_rms = float(vectors[:1000].square().mean().sqrt())
