"""The error against depth, as in the paper's Figures 5 and 7."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._utils.checks import check_count
from . import drawing, fitted, wording

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LayerProfileDisplay:
    """Plot each layer's error against depth, for one network or several.

    It shows where in a network the task gets solved. By default the error is the summary's, and a
    star marks the best layer. At one number of components it is Figures 5 and 7 of Montavon, Braun
    and Müller (2011). The held-out error is solid, in a band of one standard error, and any
    training error is dotted.

    The horizontal axis names the layers if the networks agree on them, and numbers them if not.

    Use :meth:`from_estimator` to make one. All parameters are stored as attributes.

    Parameters
    ----------
    names : sequence of str
        Each network's name in the legend. An empty name is left out.
    layers : sequence of sequences of str
        Each network's layers, in execution order.
    cv_errors, cv_errors_se, train_errors : sequence of ndarray
        For each network, its layers' cross-validated errors, their standard errors, and the
        training errors. Those may be None.
    n_components : int or None
        The d at which the errors were measured, if it is one for all layers.
    best_layers : sequence of str, default=None
        Each network's layer to mark.
    baseline_error : float, default=None
        The error with no components. None draws no baseline.
    error_name : str, default="Error"
        What the vertical axis measures.

    Attributes
    ----------
    lines_ : list of matplotlib.lines.Line2D
        Each network's cross-validated curve.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from sklearn_deepkernel import KernelRelevantDimension, LayerProfileDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> analyses = {
    ...     name: KernelRelevantDimension(nn.Sequential(nn.Linear(4, 16), unit)).fit(X, y)
    ...     for name, unit in [("tanh", nn.Tanh()), ("sigmoid", nn.Sigmoid())]
    ... }
    >>> display = LayerProfileDisplay.from_estimator(analyses, n_components=2)
    >>> display.ax_.get_ylabel()
    'Error rate at d = 2'
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        *,
        names: Sequence[str],
        layers: Sequence[Sequence[str]],
        cv_errors: Sequence[np.ndarray],
        cv_errors_se: Sequence[np.ndarray],
        train_errors: Sequence[np.ndarray] | None,
        n_components: int | None,
        best_layers: Sequence[str] | None = None,
        baseline_error: float | None = None,
        error_name: str = "Error",
    ) -> None:
        self.names = names
        self.layers = layers
        self.cv_errors = cv_errors
        self.cv_errors_se = cv_errors_se
        self.train_errors = train_errors
        self.n_components = n_components
        self.best_layers = best_layers
        self.baseline_error = baseline_error
        self.error_name = error_name

    @classmethod
    def from_estimator(
        cls,
        analysis: Any,
        *,
        n_components: int | str = "auto",
        ax: "Axes | None" = None,
        **options: Any,
    ) -> Self:
        """Plot one fitted analysis or several.

        Parameters
        ----------
        analysis : KernelRelevantDimension, or a dict or list of them
            The fitted analyses. A dict's keys name them in the legend. A fitted
            :class:`LayerKernelClassifier` or :class:`LayerKernelRegressor` also serves, with
            ``n_components="auto"``.
        n_components : int or "auto", default="auto"
            A d that every analysis measured. "auto" shows ``errors_``, as the summary does. Where
            those are not comparable, because the analyses' `n_components` differ, it is the shared
            d nearest the paper's 10.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        **options
            Passed to :meth:`plot`.

        Returns
        -------
        LayerProfileDisplay
        """
        names, analyses = _named_analyses(analysis)
        check_count("n_components", n_components, also=["auto"])
        if n_components == "auto" and _measure_alike(analyses):
            figures = _as_summarised(analyses)
        else:
            for one in analyses:
                fitted.check_fitted(one)
            figures = _at_dimension(analyses, _shared_dimension(analyses, n_components))
        error_names = sorted({wording.error_name(one) for one in analyses})
        if len(error_names) > 1:
            raise ValueError(f"These analyses measure different things: {error_names}.")
        # The baseline belongs to the labels, so analyses of other rows have none in common.
        baselines = [one.baseline_error_ for one in analyses]
        return cls(
            names=names,
            layers=[list(one.layers_) for one in analyses],
            **figures,
            baseline_error=baselines[0] if np.allclose(baselines, baselines[0], 0.01, 0) else None,
            error_name=error_names[0],
        ).plot(ax, **options)

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        train: bool = True,
        baseline: bool = True,
        legend: bool = True,
        **style: Any,
    ) -> Self:
        """Draw the profiles.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        train : bool, default=True
            Whether to draw the training errors.
        baseline : bool, default=True
            Whether to draw the baseline error. Without it, small errors get more room.
        legend : bool, default=True
            Whether to name the networks and the kinds of line.
        **style
            Properties of the cross-validated lines, as for :func:`matplotlib.pyplot.plot`.

        Returns
        -------
        self
        """
        own_figure = ax is None
        deepest = max((list(layers) for layers in self.layers), key=len)
        if ax is None:
            across, along = drawing.room_for(deepest)
            ax = drawing.new_axes(max(7, along + 3.5), 4 + across)
        self.ax_, self.figure_ = ax, ax.figure

        self.lines_, stars = [], []
        train_errors = self.train_errors if train else None
        for index, errors in enumerate(self.cv_errors):
            line = drawing.draw_bounds(
                ax,
                np.arange(len(errors)),
                errors,
                self.cv_errors_se[index],
                None if train_errors is None else train_errors[index],
                drawing.line_style(drawing.network_style(index), style),
            )
            self.lines_.append(line)
            if self.best_layers is not None:
                best = list(self.layers[index]).index(self.best_layers[index])
                stars.append((drawing.mark_best(ax, best, errors[best]), "best layer"))

        agree = all(list(layers) == deepest[: len(layers)] for layers in self.layers)
        drawing.name_ticks(ax, "x", deepest if agree else [str(i) for i in range(len(deepest))])
        ax.set_xlabel("Layer" if agree else "Layer, by position")
        name = self.error_name + (f" at d = {self.n_components}" if self.n_components else "")
        keys = stars[:1] + drawing.finish_error_axis(
            ax, name, self.baseline_error if baseline else None, train_errors is not None
        )
        entries = [entry for entry in zip(self.lines_, self.names, strict=True) if entry[1]] + keys
        if legend and entries:
            drawing.add_legend(ax, entries, **drawing.legend_position(own_figure))
        return self


def _named_analyses(given: Any) -> tuple[list[str], list[Any]]:
    if isinstance(given, list | tuple):
        given = {f"network {number}": one for number, one in enumerate(given, start=1)}
    elif not isinstance(given, Mapping):
        given = {"": given}
    if not given:
        raise ValueError("There is no analysis to plot.")
    return [str(name) for name in given], list(given.values())


def _measure_alike(analyses: list[Any]) -> bool:
    """Tell whether all have the whole kernel's error, or all the lowest of the same d."""
    if not all(hasattr(one, "errors_") for one in analyses):
        return False
    return len({() if one.whole_kernel_ else tuple(one.dims_) for one in analyses}) == 1


def _as_summarised(analyses: list[Any]) -> dict[str, Any]:
    lowest = (fitted.lowest_points(one)[1] for one in analyses)
    return {
        "cv_errors": [one.errors_ for one in analyses],
        "cv_errors_se": [one.errors_se_ for one in analyses],
        "train_errors": None if analyses[0].whole_kernel_ else list(lowest),
        "n_components": None,
        "best_layers": [one.best_layer_ for one in analyses],
    }


def _at_dimension(analyses: list[Any], d: int) -> dict[str, Any]:
    return {"n_components": d} | {
        name: [getattr(one, f"{name}_")[:, one.dims_ == d].ravel() for one in analyses]
        for name in ("cv_errors", "cv_errors_se", "train_errors")
    }


def _shared_dimension(analyses: list[Any], n_components: int | str) -> int:
    shared = sorted(set.intersection(*(set(one.dims_.tolist()) for one in analyses)))
    if n_components == "auto" and shared:
        return min(shared, key=lambda d: abs(d - fitted.PAPERS_DIMENSION))
    if n_components not in shared:
        raise ValueError(
            f"n_components={n_components!r} needs a d that every analysis measured; they share "
            f"{shared or 'none'}. To choose them, fit with n_components=[...]."
        )
    return int(n_components)
