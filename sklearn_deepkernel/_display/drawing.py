"""What the displays share: axes, colours, legends, and names that stay text."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

GREY = "0.35"
# Okabe and Ito's colours, which colour-blind readers can tell apart, without their pale yellow.
DISTINCT_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Users' names are not formulas, whatever `$` or `_` they hold.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

_MARKERS = "os^Dv"
_MOST_NAMES_ON_AN_AXIS = 40


def new_axes(width: float, height: float) -> "Axes":
    """Open a figure of that size in inches."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need the package matplotlib. Install it.") from error
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def room_for(names: Sequence[str]) -> tuple[float, float]:
    """Return the inches that a list of names takes: across its text, and along the list."""
    longest = max(map(len, names))
    return 0.07 * longest, 0.16 * min(len(names), _MOST_NAMES_ON_AN_AXIS)


def depth_colours(n_layers: int) -> np.ndarray:
    """Return a colour for each layer, from dark purple at the input to light green."""
    from matplotlib import colormaps

    # The end of viridis is too pale on white.
    return colormaps["viridis"](np.linspace(0, 0.83, n_layers))


def network_style(index: int) -> dict[str, Any]:
    """Return the colour and the marker of one of several networks."""
    colour = DISTINCT_COLOURS[index % len(DISTINCT_COLOURS)]
    return {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5}


def name_ticks(ax: "Axes", axis: str, names: Sequence[str]) -> None:
    """Write names at 0, 1, 2, ... of the "x" or "y" axis, skipping some if there are too many."""
    positions = range(0, len(names), math.ceil(len(names) / _MOST_NAMES_ON_AN_AXIS))
    style: dict[str, Any] = PLAIN_TEXT | ({"fontsize": "small"} if len(names) > 10 else {})
    if axis == "x" and len(names) * max(map(len, names)) > 40:
        style.update(rotation=60, horizontalalignment="right", rotation_mode="anchor")
    labels = [names[position] for position in positions]
    (ax.xaxis if axis == "x" else ax.yaxis).set_ticks(positions, labels, **style)


def add_legend(ax: "Axes", entries: Sequence[tuple["Artist", str]], **options: Any) -> None:
    """Draw a legend of (artist, label) pairs."""
    # matplotlib drops a label that starts with an underscore, so the labels go in afterwards.
    handles = [handle for handle, _ in entries]
    legend = ax.legend(handles, ["-"] * len(entries), fontsize="small", frameon=False, **options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **PLAIN_TEXT)


def legend_position(own_figure: bool) -> dict[str, Any]:
    """Put a legend beside the curves, unless the room there belongs to the user's layout."""
    return {"loc": "upper left", "bbox_to_anchor": (1, 1)} if own_figure else {"loc": "best"}


def mark_dimensions(ax: "Axes", x: Any, y: Any, marker: str, colour: Any) -> "Artist":
    """Mark relevant dimensions: "o" where one is, "<" or ">" for the side on which it lies."""
    size = 8 if marker == "o" else 10
    (marks,) = ax.plot(x, y, marker, color=colour, markersize=size, clip_on=False, zorder=4)
    marks.set(markeredgecolor="white", markeredgewidth=0.7)
    return marks


def mark_best(ax: "Axes", x: Any, y: Any) -> "Artist":
    """Mark the best layer with a star, in a colour that is on no scale."""
    (star,) = ax.plot(x, y, "k*", markersize=13, markeredgecolor="white", zorder=5)
    star.set_markeredgewidth(0.6)
    return star


def dimension_keys(markers: Collection[str], colour: str = GREY) -> list[tuple["Artist", str]]:
    """Return the legend entries for those marks that were used."""
    meanings = {
        "o": "relevant dimension",
        ">": "relevant dimension: further out",
        "<": "relevant dimension: lower",
    }
    used = [marker for marker in meanings if marker in markers]
    return [key(meanings[marker], color=colour, linestyle="", marker=marker) for marker in used]


def key(label: str, **style: Any) -> tuple["Artist", str]:
    """Return a legend entry that explains a line style."""
    from matplotlib.lines import Line2D

    return Line2D([], [], **{"color": GREY, **style}), label


def line_style(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge line properties, of which the user's may be aliases such as ``lw``."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    return defaults | normalize_kwargs(overrides, Line2D)


def draw_bounds(
    ax: "Axes",
    x: np.ndarray,
    cv_errors: np.ndarray,
    standard_errors: np.ndarray | None,
    train_errors: np.ndarray | None,
    style: dict[str, Any],
) -> "Artist":
    """Draw the paper's two bounds, the upper solid and the lower dotted; return the upper."""
    (line,) = ax.plot(x, cv_errors, **style)
    colour = line.get_color()
    if standard_errors is not None:
        low, high = cv_errors - standard_errors, cv_errors + standard_errors
        ax.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    if train_errors is not None:
        # A single point has no line to be dotted.
        marker = "_" if len(x) == 1 else ""
        width = min(line.get_linewidth(), 1.5)
        ax.plot(x, train_errors, color=colour, linestyle=":", linewidth=width, marker=marker)
    return line


def finish_error_axis(
    ax: "Axes", name: str, baseline: float | None, train: bool
) -> list[tuple["Artist", str]]:
    """Draw the baseline, label the error axis, and return the legend's keys to the lines."""
    keys = [key("held out"), key("training", linestyle=":")] if train else []
    if baseline is not None:
        keys.append((ax.axhline(baseline, color=GREY, linestyle="--", linewidth=1), "baseline"))
    ax.set_ylabel(name, **PLAIN_TEXT)
    # The top stays free, for whatever else is drawn on these axes or on those that share them.
    ax.update_datalim([(1, 0)], updatex=False)
    ax.autoscale_view()
    ax.grid(alpha=0.25)
    return keys
