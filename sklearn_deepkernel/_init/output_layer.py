"""The weights of the output layer, solved through whatever follows it."""

import math
import warnings
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._deep.objectives import objective_for
from .._deep.readout import centroid_readout, ridge_readout
from .._layers.probe import ShapeProbe
from .._layers.tracing import OUTPUT, Site
from .._utils.arrays import to_numpy, to_tensor
from .._utils.products import inner
from .._utils.targets import Targets
from .head import class_probabilities, output_columns
from .modules import assign, has_bias, set_to_zero
from .patches import fan_in, mean_vector, vector_at
from .reading import LayerInputReader
from .wiring import Wiring, trace_wiring

READOUTS = {"ridge": ridge_readout, "centroid": centroid_readout}
_EDGE = 1e-3
_ROWS_TO_CHECK = 200
_ROUNDING = 1e-3
_TOLERATED_ERROR = 0.05


def _inverse_softplus(y: Tensor) -> Tensor:
    y = y.maximum(y.abs().mean(0) / 20 + 1e-30)  # A count of zero must not outweigh the others.
    return y + (-y).expm1().neg().log()


_INVERSES = {
    "sigmoid": lambda y: y.logit(_EDGE),
    "tanh": lambda y: y.clamp(_EDGE - 1, 1 - _EDGE).atanh(),
    "softmax": lambda y: y.clamp(min=_EDGE).log(),
    "softplus": _inverse_softplus,
}


class _Solution(NamedTuple):
    weight: Tensor
    bias: Tensor
    error: float
    """What the network's error would be, if all that follows the layer were as we take it."""


@dataclass
class OutputLayer:
    """The head, with what its weights are made from."""

    name: str
    layer: Any
    reader: LayerInputReader
    targets: Targets
    probe: ShapeProbe
    wiring: Wiring
    n_rows: int
    _solution: _Solution = field(init=False)

    def vectors(self, position: int | None = None) -> Tensor:
        """Return what enters the layer at one position of each row, or the mean over all."""
        pooling = mean_vector if position is None else partial(vector_at, position)
        return self.reader.read(self.name, self.n_rows, partial(pooling, self.layer))

    def set(self, vectors: Tensor, readout: str, *, first: bool) -> None:
        """Solve for the mean over positions, or for the first or last if the network keeps that."""
        solve = partial(self._solve, readout=readout, rescale=first)
        self._assign(solve(vectors))
        entering = self.probe.row_shape(Site(self.name, side="input"))
        if math.prod(entering) > fan_in(self.layer) and abs(self._shortfall()) > _ROUNDING:
            solutions = [self._solution, solve(self.vectors(0)), solve(self.vectors(-1))]
            self._assign(min(solutions, key=self._network_error))

    def warn_if_undone(self) -> None:
        """Warn if the network's own output is clearly worse than what was solved for."""
        if self._shortfall() > _TOLERATED_ERROR:
            warnings.warn(
                f"What follows the last layer, {self.name!r}, is not linear in its outputs or "
                "reorders them, so the start is less accurate than it could be. Put pooling and "
                "normalisation ahead of that layer, and other functions in the loss.",
                stacklevel=2,
            )

    def _solve(self, vectors: Tensor, readout: str, rescale: bool) -> _Solution:
        targets, slope, offset = self._problem
        objective = objective_for(targets, self.reader.positions[: self.n_rows], vectors)
        center = has_bias(self.layer)
        weight, bias = READOUTS[readout](vectors, objective, center=center, rescale=rescale)
        error = self._error(to_numpy(inner(vectors[:_ROWS_TO_CHECK], weight, bias)), targets.values)
        n_outputs = len(self.layer.weight)
        weight, bias = _spread_over_outputs(weight, bias, targets, n_outputs, self.n_rows)
        slope, offset = slope.to(bias), offset.to(bias)
        return _Solution(weight / slope[:, None], (bias - offset) / slope, error)

    def _assign(self, solution: _Solution) -> None:
        self._solution = solution
        assign(self.layer, solution.weight, solution.bias)

    @cached_property
    def _problem(self) -> tuple[Targets, Tensor, Tensor]:
        """What the layer is fitted to, and the slope and offset that lead from it to that."""
        slope, offset = self._slope_and_offset()
        if self.targets.classes is not None:
            return self.targets, slope, offset
        values = self._before_activation(self.targets.values).clone()
        if not self._is_output:  # A skip connection gives each row its own offset.
            set_to_zero(self.layer)
            offsets = self._before_activation(self.reader.read_output(self.n_rows))
            values[self.reader.positions[: self.n_rows]] -= offsets
            offset = 0 * offset
        return self.targets._replace(values=to_numpy(values)), slope, offset

    @property
    def _is_output(self) -> bool:
        seen = self.probe.trace.seen
        return seen[Site(self.name)].origin == seen[OUTPUT].origin

    def _before_activation(self, values: Any) -> Tensor:
        """Undo the function that real targets come out of, if it has an inverse."""
        inverse = _INVERSES.get(self.wiring.activation or "", lambda y: y)
        return inverse(to_tensor(values).cpu().double())

    def _slope_and_offset(self) -> tuple[Tensor, Tensor]:
        """Return those that take the layer's outputs to the logits, or to the targets.

        They are measured with the layer held at constants. That shows a change of units, a
        temperature or a sign, whichever way it is written.
        """
        n_outputs = len(self.layer.weight)
        ramp = torch.linspace(0.5, 1, n_outputs, dtype=torch.float64, device="cpu")
        zeros, other = 0 * ramp, 2 * ramp.flip(0)
        at_0, at_ramp, at_other = map(self._answer_to, (zeros, ramp, other))
        one_each = at_0.shape[1] == n_outputs
        if one_each:
            slope = (at_ramp - at_0).mean(0) / ramp
            errors = at_other - at_0 - other * slope
            if slope.all() and (errors.abs() <= 0.05 * slope.abs() + 1e-5 * at_0.abs()).all():
                return slope, at_0[0] * torch.allclose(*at_0)
        if self.targets.classes is None:
            # Any other activation is a rectifier, which passes large targets as they are.
            if self.wiring.activation not in (None, "sigmoid", "tanh", "softmax"):
                return zeros + 1, zeros
        elif not one_each:
            return zeros + 1, zeros
        else:  # Any monotone function keeps the classes' order, or reverses it.
            steps = other - ramp
            steps -= steps.mean() * (n_outputs > 1)
            slope = (at_other - at_ramp).mean(0) @ steps / (steps @ steps)
            if slope.isfinite() and slope != 0:
                return slope.expand(n_outputs), zeros
        raise ValueError(
            f"What follows the last layer, {self.name!r}, is not linear, so it cannot be solved "
            "for y. Move that function to the loss, or leave the layer out of layers."
        )

    def _answer_to(self, values: Tensor) -> Tensor:
        """Return the logits or targets of the probe's two rows, if the layer gives these values."""

        def hold(_: object, __: object, output: Tensor) -> Tensor:
            trailing = [1] * (self.layer.weight.ndim - 2)
            return values.to(output).view(-1, *trailing).expand_as(output).clone()

        with self.layer.register_forward_hook(hold):
            wirings, output = trace_wiring(self.probe)
        if self.targets.classes is None:
            return self._before_activation(output.reshape(2, -1))
        logits: Any = wirings[self.name].logits if self.wiring.link else output
        return logits.cpu().double().reshape(2, -1)

    def _shortfall(self) -> float:
        """Return by how much the network's error exceeds the one that was solved for."""
        n_outputs = math.prod(self.probe.row_shape(OUTPUT))
        if self._is_output or output_columns(self.targets, n_outputs) is None:
            return 0.0
        return self._network_error(self._solution) - self._solution.error

    def _network_error(self, solution: _Solution) -> float:
        assign(self.layer, solution.weight, solution.bias)
        n_rows, values = min(self.n_rows, _ROWS_TO_CHECK), self.targets.values
        # The logarithm of a probability may be infinite.
        outputs = self.reader.read(None, n_rows, lambda x: x.float().clamp(min=-1e30))
        if self.targets.classes is None:
            return self._error(*(to_numpy(self._before_activation(v)) for v in (outputs, values)))
        classes, link = self.targets.classes, self.wiring.link
        return self._error(class_probabilities(to_numpy(outputs), classes, link), values)

    def _error(self, scores: np.ndarray, values: np.ndarray) -> float:
        """Return the error rate on the sample's first rows, or 1 - R²."""
        values = values[self.reader.positions[: len(scores)]]
        if self.targets.classes is not None:
            return float(np.mean(scores.argmax(1) != values))
        return float(np.mean((scores - values) ** 2) / self._variance)

    @cached_property
    def _variance(self) -> float:
        return float(self._before_activation(self.targets.values).var(0).mean()) or 1.0


def _spread_over_outputs(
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
