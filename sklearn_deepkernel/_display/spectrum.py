"""Each component's share of the labels, as in the paper's Figure 8."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import drawing, fitted, wording

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _VERMILION = drawing.DISTINCT_COLOURS[:2]
_SHARE = "Share of the labels"


class SpectrumDisplay:
    """Plot how much of the labels each kernel principal component holds.

    This is Figure 8 of Montavon, Braun and Müller (2011). Signal gathers in the leading
    components, while noise spreads evenly over all of them and forms a flat bed. The relevant
    dimension is where the shares sink into that bed.

    One layer is drawn as bars over its noise bed. Several are drawn as a heat map with a row for
    each, in which shares at or under the layer's noise bed are left pale.

    Use :meth:`from_estimator` to make one. All parameters are stored as attributes.

    Parameters
    ----------
    layers : sequence of str
        The layers' names, in execution order.
    spectra : ndarray of shape (n_layers, n_components)
        Each component's share of the labels; NaN past the numerical rank.
    noise_beds : ndarray of shape (n_layers,)
        The mean share of a component past the relevant dimension.
    relevant_dimensions : ndarray of shape (n_layers,)
        Each layer's relevant dimension.
    dimension_reached : ndarray of shape (n_layers,)
        False where that dimension is only a lower bound.

    Attributes
    ----------
    bars_ : matplotlib.container.BarContainer or None
        The bars of a single layer.
    image_ : matplotlib.image.AxesImage or None
        The heat map of several.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn_deepkernel import KernelRelevantDimension, SpectrumDisplay
    >>> analysis = KernelRelevantDimension().fit(*load_iris(return_X_y=True))
    >>> display = SpectrumDisplay.from_estimator(analysis, layers="input")
    >>> display.ax_.get_ylabel()
    'Share of the labels'
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        *,
        layers: Sequence[str],
        spectra: np.ndarray,
        noise_beds: np.ndarray,
        relevant_dimensions: np.ndarray,
        dimension_reached: np.ndarray,
    ) -> None:
        self.layers = layers
        self.spectra = spectra
        self.noise_beds = noise_beds
        self.relevant_dimensions = relevant_dimensions
        self.dimension_reached = dimension_reached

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
        SpectrumDisplay
        """
        rows = fitted.layer_rows(analysis, layers)
        return cls(
            layers=[analysis.layers_[row] for row in rows],
            spectra=analysis.spectra_[rows],
            noise_beds=analysis.noise_beds_[rows],
            relevant_dimensions=analysis.relevant_dimensions_[rows],
            dimension_reached=analysis.dimension_reached_[rows],
        ).plot(ax, **options)

    def plot(self, ax: "Axes | None" = None, *, log: bool = True) -> Self:
        """Draw the spectra.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        log : bool, default=True
            Whether shares are on a logarithmic scale. On a linear one, the bed is often too low
            to see.

        Returns
        -------
        self
        """
        single = len(self.layers) == 1
        if ax is None:
            across, along = drawing.room_for(self.layers)
            ax = drawing.new_axes(*((6.4, 4) if single else (7.5 + across, max(3, along + 1.2))))
        self.ax_, self.figure_ = ax, ax.figure
        self.bars_ = self._draw_bars(log) if single else None
        self.image_ = None if single else self._draw_heat_map(log)
        ax.set_xlim(0.5, max(self.spectra.shape[1], 1) + 0.5)
        ax.locator_params(axis="x", integer=True)
        ax.set_xlabel("Kernel principal component")
        return self

    def _lowest_share(self) -> float:
        """Return where a logarithmic scale starts. Labels without noise have a bed of zero."""
        return float(np.clip(np.min(self.noise_beds), 1e-7, 0.1))

    def _draw_bars(self, log: bool) -> Any:
        ax, shares, dimension = self.ax_, self.spectra[0], self.relevant_dimensions[0]
        components = np.arange(1, len(shares) + 1)
        colours = [_BLUE if component <= dimension else "0.7" for component in components]
        # Gaps between hundreds of bars would only make a moiré.
        width = 0.8 if len(shares) <= 100 else 1
        bars = ax.bar(components, np.nan_to_num(shares), width, color=colours, linewidth=0)
        bed = ax.axhline(self.noise_beds[0], color=_VERMILION, linestyle="--")
        if log:
            ax.set_ylim(self._lowest_share() / 10, 1)
            ax.set_yscale("log")
        ax.set_ylabel(_SHARE)
        ax.set_title(self.layers[0], **drawing.PLAIN_TEXT)
        label = wording.dimension_label(dimension, self.dimension_reached[0])
        relevant = drawing.key(f"relevant components ({label})", color=_BLUE, linewidth=5)
        drawing.add_legend(ax, [relevant, (bed, "noise bed")], loc="upper right")
        return bars

    def _draw_heat_map(self, log: bool) -> Any:
        from matplotlib import colormaps
        from matplotlib.colors import LogNorm, Normalize

        ax, (n_layers, n_components) = self.ax_, self.spectra.shape
        excess = self.spectra - self.noise_beds[:, None]
        lowest = self._lowest_share() if log else 0
        image = ax.imshow(
            np.maximum(excess, lowest),
            cmap=colormaps["Blues"].with_extremes(bad="0.85"),
            norm=(LogNorm if log else Normalize)(lowest, np.nanmax(excess, initial=2 * lowest)),
            extent=(0.5, n_components + 0.5, n_layers - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        self.figure_.colorbar(image, ax=ax, label=f"{_SHARE}\nabove the noise bed", pad=0.02)
        drawing.name_ticks(ax, "y", self.layers)
        ax.set_ylabel("Layer")

        markers = ["o" if reached else ">" for reached in self.dimension_reached]
        for row, (d, marker) in enumerate(zip(self.relevant_dimensions, markers, strict=True)):
            drawing.mark_dimensions(ax, max(d, 0.5), row, marker, _VERMILION)
        keys = drawing.dimension_keys(markers, _VERMILION)
        drawing.add_legend(ax, keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderpad=0)
        return image
