"""Following a plan: a batch of inputs in, each layer's pooled rows out."""

import math
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from .._inputs.sources import Source
from .._inputs.tables import PLAIN, Batch
from .._inputs.validation import Validated
from .._models.feeding import Feeder, all_finite, float_dtype
from .._utils import memory
from .._utils.arrays import to_tensor
from .._utils.randomness import OwnRandomness
from .padding import check_mask, cropped, padded_on_the_right, real_tokens
from .plans import Plan, input_tensor
from .pooling import pool
from .probe import agree, failure, rows_first
from .tracing import INPUT, Site, Value, capture

# Larger batches are no faster, and a network holds several tensors of its widest size.
_MOST_ROWS = 2048
_LIVE_TENSORS = 4


class _LayerError(ValueError):
    """A layer cannot be read. It passes through the network, but is not the network's fault."""


class Reader:
    """Reads the planned layers of a module, or of X itself where there is no module."""

    def __init__(self, module: nn.Module | None, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        if module is None:
            self._feeder = Feeder(nn.Identity(), plan["casts"], device, plan["dtype"])
        else:
            self._feeder = Feeder(module, plan["casts"], device)
        self._names = {Site(*layer["site"]): name for name, layer in plan["layers"].items()}
        self._randomness = OwnRandomness(device, names=plan["generators"])
        self._ignores_right_padding: bool | None = False if module is None else None

    def batch_size(self, request: int | str) -> int:
        """Resolve "auto" from the size of the network's widest tensor."""
        if request != "auto":
            return int(request)
        rows = memory.block_rows(_LIVE_TENSORS * self.plan["row_bytes"])
        return max(2, min(rows if self.device.type == "cpu" else 16 * rows, _MOST_ROWS))

    def read(self, batch: Batch) -> dict[str, Tensor]:
        """Return a (rows, width) matrix for each layer."""
        if len(next(iter(batch.values()))) == 1:
            # A network that calls squeeze() would lose the axis of a single row.
            twice = self.read({name: tensor[[0, 0]] for name, tensor in batch.items()})
            return {name: rows[:1] for name, rows in twice.items()}
        with self._randomness.active():
            try:
                found = self._read(batch)
            except _LayerError as error:
                raise ValueError(*error.args) from error.__cause__
        if missing := [name for site, name in self._names.items() if site not in found]:
            raise ValueError(f"The network does not reach layer {missing[0]!r} on every batch.")
        return {name: found[site] for site, name in self._names.items()}

    def _read(self, batch: Batch) -> dict[Site, Tensor]:
        mask = real_tokens(batch)
        if mask is not None:
            check_mask(batch, mask)
            self._check_padding_is_located(mask)
            if not mask[:, 0].all() and self._may_move_padding(batch, mask):
                batch = padded_on_the_right(batch, mask)
        inputs = self._feeder.cast(batch)
        mask = real_tokens(inputs)
        n_rows = len(next(iter(inputs.values())))

        def keep(site: Site, value: Value) -> Tensor:
            try:
                return self._to_rows(self._names[site], value, n_rows, mask)
            except Exception as error:
                raise _LayerError(f"Cannot read layer {self._names[site]!r}. {error}") from error

        found = {INPUT: keep(INPUT, Value(input_tensor(inputs)))} if INPUT in self._names else {}
        try:
            return found | capture(self._feeder, inputs, self._names.keys() - {INPUT}, keep)
        except (_LayerError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError) as error:
            raise failure(error, batch) from error

    def _to_rows(self, name: str, value: Value, n_rows: int, mask: Tensor | None) -> Tensor:
        layer = self.plan["layers"][name]
        pooling, fitted = layer["pooling"], layer["shape"]
        tensor = rows_first(value.tensor, layer["row_axis"], n_rows)
        shape = tuple(tensor.shape[1:])
        if value.lengths is not None:
            mask = torch.arange(shape[0], device=tensor.device) < value.lengths[:, None]
        elif not pooling["masked"]:
            mask = None
        flat = pooling["method"] == "flatten"
        # Rows of one size that come flat or as images are the same rows.
        reshaped = flat and len(shape) != len(fitted) and math.prod(shape) == math.prod(fitted)
        resized = flat and mask is None and shape != fitted
        if len(tensor) != n_rows or ((resized or len(shape) != len(fitted)) and not reshaped):
            raise ValueError(
                f"Its rows have shape {shape}, but had shape {fitted} in fit. Resize X, or use "
                "pooling='mean', whose width does not depend on the size of the input."
            )
        pooled = pool(tensor.to(self.plan["dtype"]), pooling, mask)
        if flat and mask is not None:
            pooled = _with_length(pooled, mask, fitted[pooling["tokens"] or 0])
        rows = pooled.to(self.plan["dtype"], copy=True, memory_format=torch.contiguous_format)
        return rows.view(n_rows, -1)

    def _check_padding_is_located(self, mask: Tensor) -> None:
        hiding = [name for name, layer in self.plan["layers"].items() if layer["hides_padding"]]
        if hiding and not mask.all():
            raise ValueError(
                f"Layer {hiding[0]!r} has shape {self.plan['layers'][hiding[0]]['shape']}, which "
                f"does not follow the mask's {mask.shape[1]} tokens one for one, so its padding "
                "cannot be left out. Choose another layer, or pass rows without padding, for "
                "instance from a DataLoader with batch_size=1."
            )

    def _may_move_padding(self, batch: Batch, mask: Tensor) -> bool:
        """Tell whether the network treats a row padded on the right like one with no padding.

        BERT and GPT-2 do, and count positions from the left edge, so padding there would shift
        every token. A network that reads its last position does not, and gets X as it is.
        """
        if self._ignores_right_padding is None:
            row = [int(mask[:, 0].byte().argmin())] * 2
            padded = padded_on_the_right({n: t[row] for n, t in batch.items()}, mask[row])
            unpadded = cropped(padded, mask[row], int(mask[row[0]].sum()))
            self._ignores_right_padding = self._end_agrees(padded, unpadded)
        return self._ignores_right_padding

    def _end_agrees(self, padded: Batch, unpadded: Batch) -> bool:
        end = Site(*self.plan["end"])
        try:
            long, short = (
                capture(self._feeder, self._feeder.cast(one), [end], lambda _, v: v.tensor)[end]
                for one in (padded, unpadded)
            )
        except Exception:
            return False  # The network takes one length only.
        dtype = float_dtype(self._feeder.module) or torch.float32
        same_tokens = long[tuple(slice(size) for size in short.shape[: long.ndim])]
        return agree(same_tokens, short, dtype)


def _with_length(tokens: Tensor, mask: Tensor, length: int) -> Tensor:
    """Add or drop trailing padding, so that flattened rows have the width that they had in fit."""
    if tokens.shape[1] > length and (longest := int(mask.sum(dim=1).max())) > length:
        raise ValueError(
            f"A row has {longest} tokens, and pooling='flatten' was fitted on {length}. "
            "Pad all rows to one length, or use pooling='mean'."
        )
    missing = max(0, length - tokens.shape[1])
    zeros = tokens.new_zeros((len(tokens), missing, *tokens.shape[2:]))
    return torch.cat([tokens[:, :length], zeros], dim=1)


def check_finite(activations: dict[str, Tensor]) -> None:
    """Refuse activations with NaN or infinity, naming the first layer that has any."""
    for name, rows in activations.items():
        if not all_finite(rows):
            cause = "X is too large" if name == "input" else "The network diverged, or overflows"
            raise ValueError(f"Layer {name!r} contains NaN or infinity. {cause} for its dtype.")


def as_matrix_without_copy(
    source: Source, plan: Plan, device: torch.device | None, keep_sparse: bool
) -> Any:
    """Return X as one matrix if that takes no pooling and little memory; otherwise None."""
    layer, dtype = plan["layers"]["input"], plan["dtype"]
    if not isinstance(source, Validated):
        return None
    X = source.columns[PLAIN]
    if layer["pooling"]["method"] != "flatten" or X.shape[1:] != layer["shape"]:
        return None
    if scipy.sparse.issparse(X):
        wanted = np.float64 if dtype == torch.float64 else np.float32
        return X.astype(wanted, copy=False) if keep_sparse else None
    clean = X.flags.c_contiguous and X.dtype.name == str(dtype).removeprefix("torch.")
    if not (clean or memory.fits(X.size * dtype.itemsize)):
        return None
    matrix = to_tensor(X).to(dtype).contiguous().view(len(X), -1)
    if X.dtype.itemsize > dtype.itemsize:
        check_finite({"input": matrix})
    moves = device is not None and device.type != "cpu" and memory.fits(matrix.nbytes, device)
    return matrix.to(device) if moves else matrix
