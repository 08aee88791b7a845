"""What becomes of each layer's output, found by following it through one forward pass.

Watching torch's functions rather than its modules also sees ``F.relu(x)`` and ``x + y``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._layers.probe import ShapeProbe
from .._layers.tracing import entries, main_tensor

SETTABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SUMS = ("add", "iadd")
_LINKS = ("sigmoid", "softmax", "log_softmax")
_NON_LINEARITIES = {
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "hardtanh", "softplus"),
    *("gelu", "silu", "mish", "hardswish", "elu", "selu", "celu"),
    *("tanh", *_LINKS),
}


@dataclass
class Wiring:
    """What happens to a layer's output before it meets other weights."""

    activation: str | None = None
    """The name of the first non-linearity."""
    normalized: bool = False
    """Whether a normalisation comes before that."""
    added: bool = False
    """Whether it joins a skip connection before that."""
    bypassed: bool = False
    """Whether that connection is the main path: an identity, or a deeper branch."""
    running_mean: Tensor | None = None
    """That of the batch normalisation which takes the output as it is."""
    sources: set[str] = field(default_factory=set)
    """The layers that its input comes from with no weights in between."""
    ancestors: set[str] = field(default_factory=set)
    reaches_output: bool = False
    link: str | None = None
    """The last softmax, log-softmax or sigmoid that it goes through."""
    logits: Tensor | None = None
    """What that function was given."""


def trace_wiring(probe: ShapeProbe) -> tuple[dict[str, Wiring], Any]:
    """Return the wiring of each Linear or Conv layer in execution order, and the output."""
    tracer = _WiringTracer()
    handles = [
        layer.register_forward_hook(partial(tracer.start, name))
        for name, layer in probe.module.named_modules()
        if isinstance(layer, SETTABLE)
    ]
    inputs = probe.feeder.cast(probe.sample)
    try:
        with tracer:
            output = probe.feeder.call(inputs)
    finally:
        for handle in handles:
            handle.remove()
    for name, _ in tracer.sources(main_tensor(output)):
        tracer.wirings[name].reaches_output = True
    return tracer.wirings, main_tensor(output)


class _WiringTracer(TorchFunctionMode):
    """Marks each tensor with the layers that it comes from, and whether it was activated since."""

    def __init__(self) -> None:
        super().__init__()
        self.wirings: dict[str, Wiring] = {}
        # The tensors are kept, so that their ids are not reused.
        self._marks: dict[int, tuple[Tensor, set[tuple[str, bool]]]] = {}
        self._outputs: dict[int, str] = {}

    def start(self, name: str, layer: nn.Module, args: Any, output: Any) -> None:
        sources = {source for source, _ in self.sources(args[0] if args else None)}
        ancestors = sources.union(*(self.wirings[source].ancestors for source in sources))
        self.wirings.setdefault(name, Wiring(sources=sources, ancestors=ancestors))
        self._outputs[id(output)] = name
        self._marks[id(output)] = output, {(name, False)}

    def sources(self, tensor: Any) -> set[tuple[str, bool]]:
        return self._marks.get(id(tensor), (tensor, set()))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "").strip("_")
        operands = list(_tensors((args, kwargs)))
        has_weights = any(isinstance(t, nn.Parameter) and t.ndim > 1 for t in operands)
        if operation.startswith(("linear", "conv")) or (has_weights and "norm" not in operation):
            return result
        marks = set().union(*map(self.sources, operands))
        if operation == "batch_norm" and (name := self._outputs.get(id(operands[0]))):
            self.wirings[name].running_mean = args[1]
        for name in {name for name, activated in marks if not activated}:
            if operation in _SUMS and not (
                self.wirings[name].activation or self.wirings[name].added
            ):
                self.wirings[name].bypassed = any(self._bypasses(other, name) for other, _ in marks)
            gated = operation == "mul" and (name, True) in marks
            self._note(self.wirings[name], operation, len(operands), gated)
        for wiring in (self.wirings[name] for name, _ in marks):
            if operation in _LINKS:
                wiring.link, wiring.logits = operation, operands[0]
            elif (wiring.link, operation) == ("softmax", "log"):
                wiring.link = "log_softmax"
        if operation in _NON_LINEARITIES:
            marks = {(name, True) for name, _ in marks}
        for tensor in _tensors(result):
            self._marks[id(tensor)] = tensor, marks
            self._outputs.pop(id(tensor), None)  # It was changed in place.
        return result

    def _bypasses(self, other: str, name: str) -> bool:
        own, theirs = self.wirings[name].ancestors, self.wirings[other].ancestors
        return other in own or (name not in theirs and len(theirs) > len(own))

    def _note(self, wiring: Wiring, operation: str, n_operands: int, gated: bool) -> None:
        if gated and wiring.activation in ("sigmoid", "tanh"):
            wiring.activation = "gelu"  # x times a squashed x: a rectifier that is written out.
        elif wiring.activation is None:
            if operation in _NON_LINEARITIES:
                wiring.activation = operation
            elif operation.endswith("_norm"):
                wiring.normalized |= not wiring.added
            elif operation in _SUMS and n_operands > 1:
                wiring.added = True


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for part in entries(value).values():
            yield from _tensors(part)
