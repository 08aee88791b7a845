"""Trying a network on a few rows, to learn what its layers are and how they are laid out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._inputs.tables import Batch
from .._models.feeding import Feeder, device_of, is_feature, possible_casts
from .._utils.randomness import Draws, OwnRandomness
from .padding import cropped, real_tokens
from .tracing import Site, Trace, Value, capture, trace

# The sample's two rows as a batch of three. A sorted sample stays sorted, as packing needs.
_THREE_ROWS = [0, 0, 1]


class RowAxis(NamedTuple):
    """Where a tensor has its rows."""

    axis: int
    merged: str = ""
    """Whether that axis also runs over tokens, with the rows "outer" or "inner"."""


def rows_first(tensor: Tensor, where: tuple[int, str], n_rows: int) -> Tensor:
    """Return the tensor with one entry of its first axis for each row."""
    axis, merged = where
    tensor = tensor.movedim(axis, 0)
    if merged == "outer":
        return tensor.unflatten(0, (n_rows, -1))
    return tensor.unflatten(0, (-1, n_rows)).transpose(0, 1) if merged else tensor


def agree(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    """Tell whether two results of a network of this dtype differ by no more than rounding."""
    # By default cuDNN rounds float32 convolutions to the precision of float16.
    tolerance = 0.05 if a.is_cuda or min(dtype.itemsize, a.dtype.itemsize) < 4 else 2e-3
    a, b = a.float(), b.float()
    return a.shape == b.shape and not (a - b).norm() > tolerance * b.norm() + 1e-6


def failure(error: Exception, batch: Batch) -> ValueError:
    """Explain an exception that the network raised."""
    shapes = ", ".join(f"{name} {tuple(t.shape[1:])}".strip() for name, t in batch.items())
    return ValueError(
        f"The network failed on X, whose rows have shape {shapes}. {type(error).__name__}: {error}"
    )


class ShapeProbe:
    """Traces of a module on two rows, on three rows, and on fewer tokens.

    The axis that grows with the batch holds the rows, and the one that shrinks with the text
    holds the tokens, whatever their sizes happen to be.
    """

    def __init__(self, module: nn.Module, sample: Batch) -> None:
        self.module, self.sample = module, sample
        self.modules = dict(module.named_modules())
        self._larger_sample = {name: tensor[_THREE_ROWS] for name, tensor in sample.items()}
        self.mask = real_tokens(sample)
        draws = Draws(device_of(module))
        self.feeder, self.trace = self._find_casts()
        self.generators = draws.found(self._last_values)
        with OwnRandomness(self.feeder.device, names=self.generators).active():
            self._larger = trace(self.feeder, self.feeder.cast(self._larger_sample))
            self._shorter = Trace()
            if self.mask is not None and self.mask.shape[1] > 1:
                shorter = cropped(sample, self.mask, (self.mask.shape[1] + 1) // 2)
                self._shorter = trace(self.feeder, self.feeder.cast(shorter))

    def _find_casts(self) -> tuple[Feeder, Trace]:
        attempts = []
        for casts in possible_casts(self.sample):
            feeder = Feeder(self.module, casts)
            attempt = feeder, trace(feeder, feeder.cast(self.sample))
            if attempt[1].error is None:
                return attempt
            attempts.append(attempt)
        # Of equally short attempts, the one that did not fail on a dtype has the real cause.
        return max(attempts, key=lambda a: (len(a[1].seen), "type" not in str(a[1].error)))

    def _last_values(self) -> list[Tensor]:
        last = list(self.trace.seen)[-1:]
        inputs = self.feeder.cast(self.sample)
        return list(capture(self.feeder, inputs, last, lambda _, value: value.tensor).values())

    def require_full_pass(self) -> None:
        """Raise the network's own error, if it did not run to its end."""
        if error := self.trace.error or self._larger.error:
            raise failure(error, self.sample) from error

    def takes_ids(self) -> bool:
        """Tell whether X holds indices into an embedding, which are no measurements."""
        inputs = self.feeder.cast(self.sample)
        integers = any(is_feature(n) and not t.is_floating_point() for n, t in inputs.items())
        tables = (nn.Embedding, nn.EmbeddingBag)
        return integers and any(
            isinstance(self.modules[site.module], tables) and self.row_axis(site)
            for site in self.trace.calls
        )

    def row_axis(self, site: Site) -> RowAxis | None:
        """Return the one axis that grows in step with the batch, if there is one."""
        if site not in self.trace.seen or site not in self._larger.seen:
            return None
        two, three = self.trace.seen[site].shape, self._larger.seen[site].shape
        grown = _changed_axes(two, three)
        if len(grown) != 1 or 3 * two[grown[0]] != 2 * three[grown[0]] or 0 in two:
            return None
        return RowAxis(grown[0], "" if two[grown[0]] == 2 else "outer")

    def row_shape(self, site: Site, source: Trace | None = None) -> tuple[int, ...]:
        """Return the shape of one row at a site that has a row axis."""
        where = self.row_axis(site)
        assert where is not None
        shape = list((source or self.trace).seen[site].shape)
        size = shape.pop(where.axis)
        return (size // 2, *shape) if where.merged else tuple(shape)

    def token_axes(self, site: Site) -> list[int] | None:
        """Return the axes of a row that follow the text's length, or None if that is unknown."""
        shorter = self._shorter.seen.get(site)
        if shorter is None or len(shorter.shape) != len(self.trace.seen[site].shape):
            return None
        return _changed_axes(self.row_shape(site), self.row_shape(site, self._shorter))

    def largest_row_bytes(self) -> int:
        """Return what one row takes at the network's widest point."""
        return max(
            math.prod(seen.shape) // 2 * seen.dtype.itemsize
            for site, seen in self.trace.seen.items()
            if (site.side == "input" and not site.module) or self.row_axis(site)
        )

    def confirm_rows(self, sites: dict[str, Site], dtype: torch.dtype) -> dict[str, RowAxis]:
        """Check that each row's values are its own, the same in one batch as in another."""

        def values(sample: Batch) -> dict[Site, Tensor]:
            def keep(site: Site, value: Value) -> Tensor:
                return value.tensor.clone()

            return capture(self.feeder, self.feeder.cast(sample), set(sites.values()), keep)

        axes = {name: axis for name, site in sites.items() if (axis := self.row_axis(site))}
        if self.generators and not any(axis.merged for axis in axes.values()):
            return axes
        with OwnRandomness(self.feeder.device, names=self.generators).active():
            two, three = values(self.sample), values(self._larger_sample)
            alone = [values({n: t[[row, row]] for n, t in self.sample.items()}) for row in (0, 1)]
        for name, site in sites.items():
            axes[name] = _matching_axis(name, axes[name], two[site], three[site], dtype)
            # A statistic such as the batch's maximum shows only when a row has other company.
            for row, twice in enumerate(alone):
                a, b = (rows_first(found[site], axes[name], 2)[row] for found in (twice, two))
                if a.shape == b.shape and not agree(a, b, dtype):
                    raise _mixes_rows(name)
        return axes


def _changed_axes(before: tuple[int, ...], after: tuple[int, ...]) -> list[int]:
    if len(before) != len(after):
        return []
    return [axis for axis, size in enumerate(before) if size != after[axis]]


def _mixes_rows(name: str) -> ValueError:
    return ValueError(
        f"At layer {name!r}, a row's activations change with the other rows of its batch, or "
        "from call to call. X must have its samples along the first axis. The usual causes "
        "are an RNN or attention layer that lacks batch_first=True, BatchNorm without running "
        "statistics, scaling by the batch's maximum, and state that is carried between calls."
    )


def _matching_axis(
    name: str, where: RowAxis, two: Tensor, three: Tensor, dtype: torch.dtype
) -> RowAxis:
    options = [where, RowAxis(where.axis, "inner")] if where.merged else [where]
    matching = [
        option
        for option in options
        if agree(rows_first(two, option, 2)[_THREE_ROWS], rows_first(three, option, 3), dtype)
    ]
    if not matching:
        raise _mixes_rows(name)
    if len(matching) > 1 and two.isfinite().all():
        raise ValueError(
            f"Layer {name!r} merges rows and tokens into one axis, and their order could not be "
            "told from the values. Choose a layer before or after it."
        )
    return matching[0]
