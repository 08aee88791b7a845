"""The heat map of layers' similarities."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LAYERS_WITH_NUMBERS = 10


class CKADisplay:
    """Plot the centred kernel alignment between layers as a heat map.

    Colours always run from 0 to 1, so that two maps can be compared. A layer that is the same
    for all rows has no similarity, and is grey.

    Use :meth:`from_result` to make one. All parameters are stored as attributes.

    Parameters
    ----------
    cka : ndarray of shape (n_layers, n_other_layers)
        The similarities.
    layers, other_layers : sequence of str
        The names of the rows and of the columns.
    kernel : {"rbf", "linear"}, default="rbf"
        The kernel that was used, for the colour bar's label.

    Attributes
    ----------
    image_ : matplotlib.image.AxesImage
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from sklearn_deepkernel import CKADisplay, layer_cka
    >>> network = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
    >>> display = CKADisplay.from_result(layer_cka(network, load_iris().data))
    >>> display.image_.get_array().shape
    (3, 3)
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        *,
        cka: np.ndarray,
        layers: Sequence[str],
        other_layers: Sequence[str],
        kernel: str = "rbf",
    ) -> None:
        self.cka = cka
        self.layers = layers
        self.other_layers = other_layers
        self.kernel = kernel

    @classmethod
    def from_result(
        cls, result: Mapping[str, Any], *, ax: "Axes | None" = None, **options: Any
    ) -> Self:
        """Plot what :func:`layer_cka` returned.

        Parameters
        ----------
        result : Bunch
            The result of :func:`layer_cka`.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        **options
            Passed to :meth:`plot`.

        Returns
        -------
        CKADisplay
        """
        return cls(**result).plot(ax, **options)

    def plot(
        self, ax: "Axes | None" = None, *, names: tuple[str, str] = ("Layer", "Layer")
    ) -> Self:
        """Draw the heat map.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None opens a new figure.
        names : pair of str, default=("Layer", "Layer")
            What to call the first network (the rows) and the other (the columns).

        Returns
        -------
        self
        """
        if ax is None:
            left, height = drawing.room_for(self.layers)
            below, width = drawing.room_for(self.other_layers)
            ax = drawing.new_axes(max(width, 3.6) + left + 1.6, max(height, 3.6) + below + 0.6)
        self.ax_, self.figure_ = ax, ax.figure

        from matplotlib import colormaps

        colours = colormaps["viridis"].with_extremes(bad="0.85")
        self.image_ = ax.imshow(
            self.cka, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest"
        )
        label = "RBF CKA" if self.kernel == "rbf" else "Linear CKA"
        self.figure_.colorbar(self.image_, ax=ax, label=label, pad=0.02)
        drawing.name_ticks(ax, "y", self.layers)
        drawing.name_ticks(ax, "x", self.other_layers)
        ax.set_ylabel(names[0], **drawing.PLAIN_TEXT)
        ax.set_xlabel(names[1], **drawing.PLAIN_TEXT)
        if max(self.cka.shape) <= _MOST_LAYERS_WITH_NUMBERS:
            for row, column in np.argwhere(np.isfinite(self.cka)):
                value = self.cka[row, column]
                ink = "white" if value < 0.6 else "black"
                ax.text(column, row, f"{value:z.2f}", color=ink, ha="center", va="center", size=8)
        return self
