"""Checking that a row's activations are its own, whatever else is in its batch."""

import torch
from torch import Tensor

from .._inputs.tables import Batch
from .probe import THREE_ROWS, RowAxis, ShapeProbe, rows_first
from .tracing import Site


def agree(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Tell whether two results differ by no more than this share of their size."""
    a, b = a.float(), b.float()
    return a.shape == b.shape and not (a - b).norm() > tolerance * b.norm() + 1e-6


class RowCheck:
    """Runs the two rows together, each beside itself, and in batches of three and of one.

    Attributes
    ----------
    axes : where each layer has its rows.
    random : the layers that change with the seed.
    takes_one_row : false for a network that loses the rows' axis then, as ``squeeze()`` does.
    """

    def __init__(self, probe: ShapeProbe, sites: dict[str, Site]) -> None:
        self._probe, self._sites = probe, sites
        two, three = self._values([0, 1]), self._values(THREE_ROWS)
        twice = [self._values([row, row]) for row in (0, 1)]
        if missing := [n for n in sites if any(n not in one for one in (two, three, *twice))]:
            raise ValueError(f"The network does not reach layer {missing[0]!r} on every batch.")
        reseeded = self._values([0, 1], seed=1) if probe.generators else two
        self.random = [name for name in sites if not agree(reseeded[name], two[name], 1e-6)]
        self.axes = {name: self._row_axis(name, two[name], three[name]) for name in sites}
        for name, axis in self.axes.items():
            # A statistic such as the batch's maximum shows only when a row has other company.
            for row, alone in enumerate(twice):
                a, b = (rows_first(found[name], axis, 2)[row] for found in (alone, two))
                if a.shape == b.shape and not agree(a, b, probe.same_size_rounding):
                    raise _mixes_rows(name)
        one = self._values([0])
        self.takes_one_row = all(self._is_half(one.get(n), twice[0][n], n) for n in sites)

    def _values(self, rows: list[int], seed: int = 0) -> dict[str, Tensor]:
        batch: Batch = {name: tensor[rows] for name, tensor in self._probe.sample.items()}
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
            if agree(
                rows_first(two, option, 2)[THREE_ROWS],
                rows_first(three, option, 3),
                self._probe.rounding,
            )
        ]
        if not matching:
            raise _mixes_rows(name)
        if len(matching) > 1 and two.isfinite().all():
            raise ValueError(
                f"Layer {name!r} merges rows and tokens into one axis, and their order could not "
                "be told from the values. Choose a layer before or after it."
            )
        return matching[0]

    def _is_half(self, one: Tensor | None, twice: Tensor, name: str) -> bool:
        if one is None or one.ndim != twice.ndim:
            return False
        a, b = rows_first(one, self.axes[name], 1), rows_first(twice, self.axes[name], 2)[:1]
        return agree(a, b, torch.inf if name in self.random else self._probe.rounding)


def _mixes_rows(name: str) -> ValueError:
    return ValueError(
        f"At layer {name!r}, a row's activations change with the other rows of its batch, or "
        "from call to call. X must have its samples along the first axis. The usual causes "
        "are an RNN or attention layer that lacks batch_first=True, BatchNorm without running "
        "statistics, scaling by the batch's maximum, and state that is carried between calls."
    )
