"""The error e(d) of each layer, as in the paper's Figure 6."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import drawing, fitted, wording

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MOST_LAYERS_IN_A_LEGEND = 10


class ErrorCurveDisplay:
    """Plot each layer's error against the number of kernel principal components.

    This is Figure 6 of Montavon, Braun and Müller (2011). A curve that falls sooner is a
    simpler representation, and one that falls lower is a more accurate one. The cross-validated
    error is solid, in a band of one standard error, and the training error is dotted. A dot marks
    the relevant dimension; an arrowhead means that it lies further that way.

    Each curve ends at "all", in the error of the whole kernel. A star marks the best layer there.

    Colours follow depth. Past ten layers a colour bar names them, and only the best one has its
    band, its training error and its dot.

    Use :meth:`from_estimator` to make one. All parameters are stored as attributes.

    Parameters
    ----------
    layers : sequence of str
        The layers' names, in execution order.
    dims : ndarray of shape (n_dims,)
        The numbers of components, in increasing order.
    cv_errors, cv_errors_se, train_errors : ndarray of shape (n_layers, n_dims)
        The cross-validated error, its standard error, and the training error.
    baseline_error : float
        The error with no components.
    relevant_dimensions : ndarray of shape (n_layers,)
        Each layer's relevant dimension.
    dimension_reached : ndarray of shape (n_layers,)
        False where that dimension is only a lower bound.
    best_layer : str, default=None
        The layer to emphasise.
    whole_errors, whole_errors_se : ndarray of shape (n_layers,), default=None
        The whole kernel's held-out error and its standard error. None draws no end points.
    error_name : str, default="Error"
        The label of the vertical axis.

    Attributes
    ----------
    lines_ : list of matplotlib.lines.Line2D
        Each layer's cross-validated curve.
    end_points_ : list of matplotlib.lines.Line2D
        Each layer's whole-kernel error, if there is one.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn_deepkernel import ErrorCurveDisplay, KernelRelevantDimension
    >>> analysis = KernelRelevantDimension().fit(*load_iris(return_X_y=True))
    >>> display = ErrorCurveDisplay.from_estimator(analysis)
    >>> display.ax_.get_ylabel()
    'Error rate'
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        *,
        layers: Sequence[str],
        dims: np.ndarray,
        cv_errors: np.ndarray,
        cv_errors_se: np.ndarray,
        train_errors: np.ndarray,
        baseline_error: float,
        relevant_dimensions: np.ndarray,
        dimension_reached: np.ndarray,
        best_layer: str | None = None,
        whole_errors: np.ndarray | None = None,
        whole_errors_se: np.ndarray | None = None,
        error_name: str = "Error",
    ) -> None:
        self.layers = layers
        self.dims = dims
        self.cv_errors = cv_errors
        self.cv_errors_se = cv_errors_se
        self.train_errors = train_errors
        self.baseline_error = baseline_error
        self.relevant_dimensions = relevant_dimensions
        self.dimension_reached = dimension_reached
        self.best_layer = best_layer
        self.whole_errors = whole_errors
        self.whole_errors_se = whole_errors_se
        self.error_name = error_name

    @classmethod
    def from_estimator(
        cls,
        analysis: Any,
        *,
        layers: str | Sequence[str] | None = None,
        ax: "Axes | None" = None,
        **options: Any,
    ) -> Self:
        """Plot a fitted analysis.

        Parameters
        ----------
        analysis : KernelRelevantDimension
            The fitted analysis.
        layers : str or sequence of str, default=None
            Names from ``analysis.layers_``. None means all.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        **options
            Passed to :meth:`plot`.

        Returns
        -------
        ErrorCurveDisplay
        """
        rows = fitted.layer_rows(analysis, layers)
        whole = getattr(analysis, "whole_kernel_", False)  # Stored curves need not say.
        return cls(
            layers=[analysis.layers_[row] for row in rows],
            dims=analysis.dims_,
            cv_errors=analysis.cv_errors_[rows],
            cv_errors_se=analysis.cv_errors_se_[rows],
            train_errors=analysis.train_errors_[rows],
            baseline_error=analysis.baseline_error_,
            relevant_dimensions=analysis.relevant_dimensions_[rows],
            dimension_reached=analysis.dimension_reached_[rows],
            best_layer=analysis.best_layer_,
            whole_errors=analysis.errors_[rows] if whole else None,
            whole_errors_se=analysis.errors_se_[rows] if whole else None,
            error_name=wording.error_name(analysis),
        ).plot(ax, **options)

    def plot(
        self, ax: "Axes | None" = None, *, train: bool = True, legend: bool = True, **style: Any
    ) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        train : bool, default=True
            Whether to draw the training errors.
        legend : bool, default=True
            Whether to name the layers and the kinds of line.
        **style
            Properties of the cross-validated lines, as for :func:`matplotlib.pyplot.plot`.

        Returns
        -------
        self
        """
        own_figure = ax is None
        many = len(self.layers) > _MOST_LAYERS_IN_A_LEGEND
        if ax is None:
            across, along = drawing.room_for(self.layers)
            ax = drawing.new_axes(8 + across, max(4.4, along + 1 + 0.6 * many))
        self.ax_, self.figure_ = ax, ax.figure

        colours = drawing.depth_colours(len(self.layers))
        self.lines_: list[Any] = []
        markers = []
        for row, layer in enumerate(self.layers):
            look = {"color": colours[row], "linewidth": 1.8}
            if many and layer != self.best_layer:
                faint = drawing.line_style(look | {"linewidth": 1}, style)
                self.lines_ += ax.plot(self.dims, self.cv_errors[row], **faint)
                continue
            look |= _emphasis() if many else {}
            self.lines_.append(self._draw_layer(row, train, drawing.line_style(look, style)))
            markers.append(self._marker(row))

        self._label_dimensions()
        keys = self._draw_end_points(many)
        keys += drawing.finish_error_axis(ax, self.error_name, self.baseline_error, train)
        keys += drawing.dimension_keys(markers)
        if legend:
            above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 3}
            position = above if own_figure and many else drawing.legend_position(own_figure)
            drawing.add_legend(ax, self._name_layers(many) + keys, **position)
        return self

    def _draw_layer(self, row: int, train: bool, style: dict[str, Any]) -> Any:
        dims, errors = self.dims, self.cv_errors[row]
        train_errors = self.train_errors[row] if train else None
        line = drawing.draw_bounds(
            self.ax_, dims, errors, self.cv_errors_se[row], train_errors, style
        )
        x = np.clip(self.relevant_dimensions[row], dims[0], dims[-1])
        y = np.interp(np.log(x), np.log(dims), errors)
        drawing.mark_dimensions(self.ax_, x, y, self._marker(row), style["color"])
        return line

    def _draw_end_points(self, many: bool) -> list[tuple["Artist", str]]:
        """Draw the whole kernels' errors past the curves, side by side in order of depth."""
        self.end_points_: list[Any] = []
        if self.whole_errors is None:
            return []
        ax, last, errors = self.ax_, self.dims[-1], self.whole_errors
        span = max(last / self.dims[0], 2)
        start, end = last * span**0.08, last * span ** (0.5 if many else 0.26)
        x = np.geomspace(start, end, len(errors) + 2)[1:-1]
        ax.axvspan(start, end, color="0.95", zorder=0).sticky_edges.x.append(end)
        ax.set_xticks([(start * end) ** 0.5], ["all"], minor=True)
        ax.tick_params(axis="x", which="minor", length=3.5, color="none", pad=3.5)
        for row, line in enumerate(self.lines_):
            look = {"color": line.get_color(), "linewidth": 1}
            se = None if self.whole_errors_se is None else self.whole_errors_se[row]
            point, *_ = ax.errorbar(x[row], errors[row], se, fmt="s", ms=3 if many else 5, **look)
            self.end_points_.append(point)
            if not many or self.layers[row] == self.best_layer:
                ax.plot([last, x[row]], [self.cv_errors[row, -1], errors[row]], alpha=0.5, **look)
        keys = [drawing.key("whole kernel", linestyle="", marker="s", markersize=5)]
        if self.best_layer is not None and self.best_layer in self.layers:
            best = list(self.layers).index(self.best_layer)
            keys.append((drawing.mark_best(ax, x[best], errors[best]), "best layer"))
        return keys

    def _marker(self, row: int) -> str:
        dimension = self.relevant_dimensions[row]
        if dimension > self.dims[-1] or not self.dimension_reached[row]:
            return ">"
        return "<" if dimension < self.dims[0] else "o"

    def _label_dimensions(self) -> None:
        from matplotlib.ticker import NullFormatter

        self.ax_.set_xscale("log")
        low, high = self.dims[0], self.dims[-1]
        round_numbers = np.outer(10 ** np.arange(7), (1, 2, 5)).ravel()
        ticks = round_numbers[(low <= round_numbers) & (round_numbers <= high)]
        ticks = ticks if len(ticks) > 2 else self.dims
        self.ax_.set_xticks(ticks, [str(tick) for tick in ticks])
        self.ax_.xaxis.set_minor_formatter(NullFormatter())
        self.ax_.set_xlabel("Kernel principal components, d")

    def _name_layers(self, many: bool) -> list[tuple["Artist", str]]:
        """Return the layers' legend entries. Many layers go on a colour bar instead."""
        dimensions = map(wording.dimension_label, self.relevant_dimensions, self.dimension_reached)
        labels = [f"{layer} ({d})" for layer, d in zip(self.layers, dimensions, strict=True)]
        entries = list(zip(self.lines_, labels, strict=True))
        if not many:
            return entries

        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import ListedColormap, Normalize

        colours = ListedColormap([line.get_color() for line in self.lines_])
        scale = ScalarMappable(Normalize(-0.5, len(labels) - 0.5), colours)
        bar = self.figure_.colorbar(scale, ax=self.ax_, aspect=40, pad=0.02)
        drawing.name_ticks(bar.ax, "y", labels)
        bar.ax.invert_yaxis()
        best = [row for row, layer in enumerate(self.layers) if layer == self.best_layer]
        return [(self.lines_[row], f"best: {self.layers[row]}") for row in best]


def _emphasis() -> dict[str, Any]:
    """Set a line off by an outline, so that its colour can stay the one of its depth."""
    from matplotlib.patheffects import withStroke

    outline = withStroke(linewidth=4.4, foreground="black")
    return {"linewidth": 2.6, "zorder": 3, "path_effects": [outline]}
