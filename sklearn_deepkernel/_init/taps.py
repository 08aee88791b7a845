"""What enters a layer, as the vectors that its weights multiply: rows, tokens or patches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._inputs.tables import Batch
from .._layers.padding import real_tokens
from .._layers.probe import rows_first
from .._layers.tracing import Site, capture
from .._models.copies import replica
from .._models.feeding import Casts, Feeder, all_finite
from .._models.linear import speed_up_linear_layers


class Tap(NamedTuple):
    """A place to read. Its fields are plain values, so that they can be stored."""

    module: str
    side: str
    row_axis: tuple[int, str]

    def read(self, feeder: Feeder, batch: Batch) -> Tensor:
        """Run the network as far as this place. Return finite values with the rows first."""
        site, n_rows = Site(self.module, side=self.side), len(next(iter(batch.values())))
        inputs = feeder.cast(batch)
        if site == Site("", side="input"):  # The network is one layer.
            tensor = next(iter(inputs.values()))
        else:  # The pass stops here, so nothing can overwrite the value.
            tensor = capture(feeder, inputs, [site], lambda _, value: value.tensor)[site]
        tensor = rows_first(tensor, self.row_axis, n_rows)
        if not all_finite(tensor):
            place = f"The {self.side} of layer {self.module!r}" if self.module else "The output"
            raise ValueError(f"{place} has NaN or infinity. Has an earlier layer diverged?")
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    def vectors(self, feeder: Feeder, batch: Batch, draws: Tensor | None = None) -> Tensor:
        """Return the mean of each row's vectors, or those that `draws` in [0, 1) pick.

        Padded tokens never count.
        """
        tensor = self.read(feeder, batch)
        if self.side == "output":
            return tensor.reshape(len(tensor), -1)
        windows, positions = _windows(feeder.module.get_submodule(self.module), tensor)
        if not positions:
            return windows
        mask = real_tokens(batch)
        if mask is None or mask.shape[1:] != positions:
            mask = torch.ones(len(tensor), math.prod(positions), dtype=torch.bool)
        counts = mask.to(tensor.device).cumsum(1)
        if draws is None:
            shares = (mask.to(tensor) / counts[:, -1:].clamp(min=1)).view(-1, *positions)
            if len(positions) > 1:  # There is no mask, and a product would copy every patch.
                return windows.mean(list(range(1, 1 + len(positions)))).flatten(1)
            return torch.einsum("np,np...->n...", shares, windows).flatten(1)
        picks = torch.searchsorted(counts, (draws * counts[:, -1:]).long(), right=True)
        indices = torch.unravel_index(picks.clamp_(max=counts.shape[1] - 1), positions)
        rows = torch.arange(len(tensor), device=tensor.device)[:, None]
        return windows[rows, *indices].flatten(2).flatten(0, 1)


def own_feeder(module: nn.Module, casts: Casts) -> Feeder:
    """Return a feeder for one reading, whose hooks no other thread sees."""
    module = replica(module)
    speed_up_linear_layers(module)
    return Feeder(module, casts)


def _windows(layer: Any, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return a view of shape (rows, *positions, *one vector), and the shape of the positions."""
    if isinstance(layer, nn.Linear):
        return tensor, tuple(tensor.shape[1:-1])
    n_axes = len(layer.kernel_size)
    # Frames of a video that were folded into the batch are further positions.
    outer = tensor.shape[: -n_axes - 1]
    tensor = tensor.flatten(0, len(outer) - 1)
    spans = [
        (size - 1) * gap + 1 for size, gap in zip(layer.kernel_size, layer.dilation, strict=True)
    ]
    if layer.padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(p, p) for p in ((0,) * n_axes if layer.padding == "valid" else layer.padding)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    tensor = nn.functional.pad(tensor, [side for pair in margins[::-1] for side in pair], mode)
    for axis, (span, stride, gap) in enumerate(
        zip(spans, layer.stride, layer.dilation, strict=True)
    ):
        tensor = tensor.unfold(2 + axis, span, stride)[..., ::gap]
    tensor = tensor.movedim(1, 1 + n_axes).unflatten(0, outer)
    return tensor, tuple(tensor.shape[1 : -n_axes - 1])
