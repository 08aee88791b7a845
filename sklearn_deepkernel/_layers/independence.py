"""Checking that a row's activations are its own, whatever else is in its batch."""

import math

from torch import Tensor

from .._inputs.tables import Batch, pick
from .probe import THREE_ROWS, RowAxis, ShapeProbe, rows_first
from .tracing import Site


def relative_difference(a: Tensor, b: Tensor) -> float:
    """Return the share of its size by which one result differs from another."""
    if a.shape != b.shape:
        return math.inf
    a, b = a.float(), b.float()
    return (((a - b).norm() - 1e-6) / b.norm().clamp(min=1e-30)).nan_to_num(0).item()


class IndependenceCheck:
    """Runs the two rows together, each beside itself, and in batches of three and of one.

    `uneven` are two rows of different lengths, where X has any.

    Attributes
    ----------
    axes : where each layer has its rows.
    random : the layers that change with the seed.
    sorts_rows : whether a layer has the rows in an order of the network's own, as by length.
    takes_one_row : false for a network that loses the rows' axis then, as ``squeeze()`` does.
    """

    def __init__(self, probe: ShapeProbe, sites: dict[str, Site], uneven: Batch) -> None:
        self._probe, self._sites = probe, sites
        two, three = self._values([0, 1]), self._values(THREE_ROWS)
        twice = [self._values([row, row]) for row in (0, 1)]
        if missing := [n for n in sites if any(n not in one for one in (two, three, *twice))]:
            raise ValueError(f"The network does not reach layer {missing[0]!r} on every batch.")
        reseeded = self._values([0, 1], seed=1) if probe.generators else two
        self.random = [
            name for name in sites if relative_difference(reseeded[name], two[name]) > 1e-6
        ]
        sorted_layers = self._sorted(uneven, two)
        self.sorts_rows = bool(sorted_layers)
        axes = {n: self._row_axis(n, two[n], three[n]) for n in sites if n not in sorted_layers}
        self.axes = axes | sorted_layers
        one, self.takes_one_row = self._values([0]), not self.sorts_rows
        for name, axis in axes.items():
            noise = math.inf
            if name in one and one[name].ndim == two[name].ndim:
                first = rows_first(twice[0][name], axis, 2)[:1]
                noise = relative_difference(rows_first(one[name], axis, 1), first)
            if noise == math.inf or (noise > probe.rounding and name not in self.random):
                self.takes_one_row, noise = False, 0
            # Batches of one size round alike, unless the network routes rows, as to experts.
            tolerance = max(probe.same_size_rounding, min(3 * noise, probe.rounding))
            # A statistic such as the batch's maximum shows only when a row is beside another.
            for row, alone in enumerate(twice):
                a, b = (rows_first(found[name], axis, 2)[row] for found in (alone, two))
                if tolerance < relative_difference(a, b) < math.inf:
                    raise _mixes_rows(name)

    def _sorted(self, pair: Batch, two: dict[str, Tensor]) -> dict[str, RowAxis]:
        """Find the layers that give two different rows in one order, whichever came first."""
        given = two if pair is self._probe.sample else self._values([0, 1], pair=pair)
        swapped, found = self._values([1, 0], pair=pair), {}
        for name in given.keys() & swapped.keys() - {*self.random}:
            where = self._probe.row_axis(self._sites[name])
            if (
                where
                and not where.merged
                and relative_difference(swapped[name], given[name]) <= 1e-5
            ):
                first, second = given[name].unbind(where.axis)
                if relative_difference(first, second) > self._probe.rounding:
                    found[name] = where
        return found

    def _values(
        self, rows: list[int], seed: int = 0, pair: Batch | None = None
    ) -> dict[str, Tensor]:
        batch = pick(pair or self._probe.sample, rows)
        found = self._probe.values(batch, self._sites.values(), seed)
        return {name: found[site] for name, site in self._sites.items() if site in found}

    def _row_axis(self, name: str, two: Tensor, three: Tensor) -> RowAxis:
        where = self._probe.row_axis(self._sites[name])
        assert where is not None
        if name in self.random and not where.merged:
            return where
        matching = [
            option
            for option in ([where, RowAxis(where.axis, "inner")] if where.merged else [where])
            if relative_difference(
                rows_first(two, option, 2)[THREE_ROWS], rows_first(three, option, 3)
            )
            <= self._probe.rounding
        ]
        if not matching:
            raise _mixes_rows(name)
        if len(matching) > 1 and two.isfinite().all():
            raise ValueError(
                f"Layer {name!r} merges rows and tokens into one axis, and their order could not "
                "be used from the values. Choose a layer before or after it."
            )
        return matching[0]


def _mixes_rows(name: str) -> ValueError:
    return ValueError(
        f"At layer {name!r}, a row's activations change with the other rows of its batch, or "
        "from call to call. X must have its samples along the first axis. The usual causes "
        "are an RNN or attention layer that lacks batch_first=True, BatchNorm without running "
        "statistics, scaling by the batch's maximum, and state that is carried between calls."
    )
