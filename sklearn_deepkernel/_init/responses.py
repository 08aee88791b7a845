"""The scale and offset of a hidden layer's pre-activations, for a start that trains well."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .wiring import Wiring

Function = Callable[[Tensor], Tensor]

_SMOOTH_RECTIFIERS: dict[str, Function] = {"gelu": nn.functional.gelu, "silu": nn.functional.silu}
# An odd function has no curvature at zero, so its units are moved to where it bends.
_SQUASHING: dict[str, tuple[Function, float]] = {
    "sigmoid": (torch.sigmoid, 2.0),
    "tanh": (torch.tanh, 1.0),
}
_BOUNDED_RECTIFIERS = ("relu6", "hardtanh")
_ADAM_RATE = 1e-3
_TOLERATED_SHIFT = 0.1
_GAINS = (0.5, 4.0)
_NORMALIZED_GAIN = 3.0
_BRANCH_GAIN = 0.2


class Response(NamedTuple):
    """How standardised pre-activations u become a layer's features."""

    function: Function
    gain: float
    shift: float = 0.0
    normalized: bool = False
    normalized_gain: float = 1.0
    """The weight of a batch normalisation that follows."""

    def features(self, u: Tensor) -> Tensor:
        return self.function(u.clone() if self.normalized else u.mul(self.gain).add_(self.shift))


def response_for(
    wiring: Wiring, inputs: Tensor, has_bias: bool, *, crowded: bool, pooled: bool
) -> Response:
    """Choose for a layer with these inputs.

    In a `crowded` layer the changes of very many activations add up, so rectifiers get a
    threshold that leaves fewer of them active. A `pooled` one acts on patches or tokens.
    """
    name = wiring.activation or ""
    rectifier = _SMOOTH_RECTIFIERS.get(name, torch.relu_)
    function, fixed_gain = _SQUASHING.get(name, (rectifier, None))
    # Adam's first step changes every weight by its rate, and so a unit by the rate times the
    # inputs' L1 norm. The unit's spread must dwarf that.
    shift_by_adam = _ADAM_RATE * float(inputs[:1000].abs().sum(1).mean())
    gain = min(max(shift_by_adam / _TOLERATED_SHIFT, _GAINS[0]), _GAINS[1])
    branch = pooled and wiring.bypassed  # It should amend what it is added to, and not drown it.
    if wiring.normalized:
        # The gain no longer shows in the output. It only sets how fast training turns the unit.
        gain = _NORMALIZED_GAIN if pooled else max(gain, 2.0)
        return Response(function, gain, 0.0, True, _BRANCH_GAIN if branch else 1.0)
    if branch or (wiring.added and not pooled):
        return Response(function, _BRANCH_GAIN if branch else _GAINS[0])
    if fixed_gain is not None:
        return Response(function, fixed_gain, -fixed_gain * has_bias)
    if name in _SMOOTH_RECTIFIERS or name in _BOUNDED_RECTIFIERS:
        gain = 1.0
    return Response(function, gain, -gain / 2 if crowded and has_bias and name else 0.0)
