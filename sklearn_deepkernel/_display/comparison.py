"""Error against cost, for every layer of several networks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._utils.checks import check_choice
from . import drawing, fitted, wording

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_COSTS = {
    "n_parameters": "Parameters up to the layer",
    "ms_per_row": "Milliseconds a row up to the layer",
}


class ComparisonDisplay:
    """Plot each layer's error against what it costs to reach, with a line for each network.

    A bar is the paired 95% interval of the layer's difference from the best, whose error is the
    dashed line. Filled points tie with the best. A star marks the best, and a ring the cheapest
    that ties with it.

    Use :meth:`from_estimator` to make one. All parameters are stored as attributes.

    Parameters
    ----------
    results : dict of ndarray
        As ``NetworkComparison.results_``.
    best_index, cheapest_index : int
        The lines to mark.
    error_name : str, default="Error"
        The label of the vertical axis.

    Attributes
    ----------
    lines_ : list of matplotlib.lines.Line2D
        Each network's errors, in the order of its layers.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from sklearn_deepkernel import ComparisonDisplay, NetworkComparison
    >>> networks = {"narrow": nn.Linear(4, 1), "wide": nn.Linear(4, 16)}
    >>> comparison = NetworkComparison(networks).fit(*load_iris(return_X_y=True))
    >>> len(ComparisonDisplay.from_estimator(comparison).lines_)
    2
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        *,
        results: Mapping[str, np.ndarray],
        best_index: int,
        cheapest_index: int,
        error_name: str = "Error",
    ) -> None:
        self.results = results
        self.best_index = best_index
        self.cheapest_index = cheapest_index
        self.error_name = error_name

    @classmethod
    def from_estimator(cls, comparison: Any, *, ax: "Axes | None" = None, **options: Any) -> Self:
        """Plot a fitted comparison.

        Parameters
        ----------
        comparison : NetworkComparison
            The fitted comparison.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        **options
            Passed to :meth:`plot`.

        Returns
        -------
        ComparisonDisplay
        """
        fitted.check_fitted(comparison, "NetworkComparison", "cheapest_index_")
        return cls(
            results=comparison.results_,
            best_index=comparison.best_index_,
            cheapest_index=comparison.cheapest_index_,
            error_name=wording.error_name(comparison),
        ).plot(ax, **options)

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        cost: str = "n_parameters",
        legend: bool = True,
        **style: Any,
    ) -> Self:
        """Draw the errors.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        cost : {"n_parameters", "ms_per_row"}, default="n_parameters"
            The column on the horizontal axis.
        legend : bool, default=True
            Whether to name the networks and the marks.
        **style
            Properties of the networks' lines, as for :func:`matplotlib.pyplot.plot`.

        Returns
        -------
        self
        """
        check_choice("cost", cost, _COSTS)
        results, own_figure = self.results, ax is None
        names = list(dict.fromkeys(results["network"]))
        if ax is None:
            ax = drawing.new_axes(7.5, 5.2 + 0.2 * len(names))
        self.ax_, self.figure_ = ax, ax.figure

        self.lines_ = []
        for index, name in enumerate(names):
            own = [line for line, network in enumerate(results["network"]) if network == name]
            defaults = drawing.network_style(index) | {"linewidth": 1.2}
            self.lines_.append(self._draw_network(own, cost, drawing.line_style(defaults, style)))

        entries = [*zip(self.lines_, map(str, names), strict=True), *self._mark_choices(cost)]
        self._label_costs(cost)
        ax.set_ylabel(self.error_name, **drawing.PLAIN_TEXT)
        ax.grid(alpha=0.25)
        if legend:  # Its names are too long to stand beside the plot.
            above = {"loc": "lower left", "bbox_to_anchor": (0, 1.03)} if own_figure else {}
            drawing.add_legend(ax, entries, **above)
        return self

    def _draw_network(self, lines: list[int], cost: str, style: dict[str, Any]) -> Any:
        own = {name: column[lines] for name, column in self.results.items()}
        x, y, tied = own[cost], own["error"], own["tied_with_best"]
        hollow = drawing.line_style({"markerfacecolor": "white"}, style)
        (line,) = self.ax_.plot(x, y, **hollow)
        colour, best = line.get_color(), self.results["error"][self.best_index]
        low, high = best + own["difference_low"], best + own["difference_high"]
        self.ax_.vlines(x, low, high, color=colour, alpha=0.45, linewidth=1, zorder=1)
        self.ax_.plot(x[tied], y[tied], **drawing.line_style(style, {"ls": "", "label": None}))
        return line

    def _mark_choices(self, cost: str) -> list[tuple["Artist", str]]:
        results, best, cheapest = self.results, self.best_index, self.cheapest_index
        x, y = results[cost], results["error"]
        self.ax_.axhline(y[best], color=drawing.GREY, linestyle="--", linewidth=1, zorder=0)
        star = drawing.mark_best(self.ax_, x[best], y[best])
        (ring,) = self.ax_.plot(x[cheapest], y[cheapest], "ko", fillstyle="none", markersize=15)
        return [
            (star, f"best: {wording.line_name(results, best)}"),
            (ring, f"cheapest that ties: {wording.line_name(results, cheapest)}"),
            drawing.key(
                "filled: ties with the best (bars: paired 95% intervals)", linestyle="", marker="o"
            ),
        ]

    def _label_costs(self, cost: str) -> None:
        from matplotlib.ticker import FixedLocator

        ax, costs = self.ax_, self.results[cost]
        paid = costs[costs > 0]
        if len(paid) and paid.max() > 30 * paid.min():
            # X itself costs nothing, which a plain logarithm has no place for.
            decades = 10 ** np.arange(np.floor(np.log10(paid.min())), np.log10(paid.max()) + 1)
            ax.set_xscale("symlog", linthresh=decades[0], linscale=0.3)
            ax.xaxis.set_major_locator(FixedLocator([0, *decades]))
        ax.xaxis.set_major_formatter(_cost_text)
        ax.set_xlabel(_COSTS[cost])


def _cost_text(cost: float, _position: float) -> str:
    return wording.count_text(cost)
