"""Trying a network on a few rows, to learn what its layers are and how they are laid out."""

import functools
import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._inputs.signatures import is_feature
from .._inputs.tables import ITEMS, N_WORDS, WORDS, Batch, n_rows_of, pick, without
from .._models.feeding import Feeder, device_of, float_dtype, possible_casts
from .._utils.randomness import Draws, OwnRandomness
from .tracing import Site, Trace, Value, capture, trace

THREE_ROWS = [0, 0, 1]
"""The sample's two rows as a batch of three. A sorted sample stays sorted, as packing needs."""


class RowAxis(NamedTuple):
    """Where a tensor has its rows."""

    axis: int
    merged: str = ""
    """Whether that axis also runs over tokens or frames, with the rows "outer" or "inner"."""


def rows_first(tensor: Tensor, where: Any, n_rows: int) -> Tensor:
    """Return the tensor with one entry of its first axis for each row."""
    axis, merged = where
    tensor = tensor.movedim(axis, 0)
    if merged == "outer":
        return tensor.unflatten(0, (n_rows, -1))
    return tensor.unflatten(0, (-1, n_rows)).transpose(0, 1) if merged else tensor


def without_words(batch: Batch) -> Batch:
    """Leave out the entries that say where words are, which no network is given."""
    return without(batch, WORDS, N_WORDS)


def forward_error(error: Exception, batch: Batch, row: int = 0) -> ValueError:
    """Explain an exception that the network raised on a batch, which starts with this row of X."""
    shapes = ", ".join(f"{name} {tuple(t.shape[1:])}".strip() for name, t in batch.items())
    return ValueError(
        f"The network failed on X, in a batch of {n_rows_of(batch)} that starts at row {row}, "
        f"whose rows have shape {shapes}. {type(error).__name__}: {error}"
    )


class ShapeProbe:
    """Traces of a module on two rows and on three. The axis that grows holds the rows."""

    def __init__(self, module: nn.Module, sample: Batch) -> None:
        self.module, self.sample = module, without_words(sample)
        draws = Draws(device_of(module))
        self.feeder, self.trace = self._find_casts()
        self.modules = self.feeder.modules
        self.generators: list[str] = []  # None is seeded while they are being found.
        self.generators = draws.found(lambda: self.last_value(self.sample))
        self._larger = self.trace_of(pick(self.sample, THREE_ROWS))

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

    def trace_of(self, batch: Batch) -> Trace:
        """Trace the module on other rows."""
        with OwnRandomness(self.feeder.device, 0, self.generators).active():
            return trace(self.feeder, self.feeder.cast(batch))

    def values(self, batch: Batch, sites: Collection[Site], seed: int = 0) -> dict[Site, Tensor]:
        """Return the values at those of the sites that the module reaches before any failure."""
        found = {}

        def keep(site: Site, value: Value) -> None:
            found[site] = value.tensor.clone()

        with OwnRandomness(self.feeder.device, seed, self.generators).active(), suppress(Exception):
            capture(self.feeder, self.feeder.cast(batch), set(sites), keep)
        return found

    def last_value(self, batch: Batch) -> Tensor | None:
        """Return the module's output, or the last value that it got to on X."""
        sites = [site for site in self.trace.seen if not site.entry][-1:]
        return next(iter(self.values(batch, sites).values()), None)

    def require_full_pass(self) -> None:
        """Raise the network's own error, if it did not run to its end."""
        if error := self.trace.error or self._larger.error:
            raise forward_error(error, self.sample) from error

    @functools.cached_property
    def same_size_rounding(self) -> float:
        """The share by which a row may differ in two batches of one size, with the same kernels."""
        # Dynamic quantisation takes its scale from the whole batch.
        names = [type(part).__module__ for part in self.modules.values()]
        scripts = (p for p in self.modules.values() if isinstance(p, torch.jit.ScriptModule))
        names += [str(part.inlined_graph) for part in scripts if hasattr(part, "forward")]
        names += [type(weight).__module__ for weight in self.module.parameters()]
        return 0.2 if any("quantiz" in name for name in names) else 2e-3

    @functools.cached_property
    def rounding(self) -> float:
        """The share by which a row may differ in batches of different shapes."""
        dtypes = {seen.dtype for seen in self.trace.seen.values() if seen.dtype.is_floating_point}
        half = any(dtype.itemsize < 4 for dtype in {*dtypes, float_dtype(self.module)} if dtype)
        # By default cuDNN rounds float32 convolutions to the precision of float16.
        return max(self.same_size_rounding, 0.05 * (half or self.feeder.device.type == "cuda"))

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
        grown = [axis for axis, size in enumerate(two[: len(three)]) if size != three[axis]]
        if len(two) != len(three) or len(grown) != 1 or 0 in two:
            return None
        (axis,) = grown
        # Graphs may have equally many nodes in the sample, and other numbers later.
        if 3 * two[axis] != 2 * three[axis] or (ITEMS in self.sample and two[axis] != 2):
            return None
        return RowAxis(axis, "" if two[axis] == 2 else "outer")

    def row_shape(self, site: Site, source: Trace | None = None) -> tuple[int, ...]:
        """Return the shape of one row at a site that has a row axis."""
        where = self.row_axis(site)
        assert where is not None
        shape = list((source or self.trace).seen[site].shape)
        size = shape.pop(where.axis)
        return (size // 2, *shape) if where.merged else tuple(shape)

    def largest_row_bytes(self) -> int:
        """Return what one row takes at the network's widest point."""
        return max(
            math.prod(seen.shape) // 2 * seen.dtype.itemsize
            for site, seen in self.trace.seen.items()
            if (site.side == "input" and not site.module) or self.row_axis(site)
        )
