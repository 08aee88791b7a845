"""The table that a person reads, as text and as HTML."""

import html
import textwrap
from typing import Any

import numpy as np

_HEADER = ("layer", "cv error", "at d", "train error", "relevant dim", "noise", "alignment")


class SummaryTable(str):
    """Text that shows as itself at a prompt, and as an HTML table in a notebook."""

    markup: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def summarise(analysis: Any) -> SummaryTable:
    """Tabulate each layer at its lowest cross-validated error, with notes on how to read it."""
    lines = [_line(analysis, i) for i in range(len(analysis.layers_))]
    best, notes = analysis.layers_.index(analysis.best_layer_), _notes(analysis)
    table = SummaryTable(_as_text(lines, best, notes))
    table.markup = _as_html(lines, best, notes)
    return table


def _figure(analysis: Any, error: float) -> str:
    return f"{error:.1%}" if analysis.task_ == "classification" else f"{error:.3g}"


def _line(analysis: Any, i: int) -> tuple[str, ...]:
    j = analysis.cv_errors_[i].argmin()
    cv, se, train = (
        _figure(analysis, errors[i, j])
        for errors in (analysis.cv_errors_, analysis.cv_errors_se_, analysis.train_errors_)
    )
    bound = "" if analysis.dimension_reached_[i] else "≥ "
    return (
        analysis.layers_[i],
        f"{cv} ± {se}",
        str(analysis.dims_[j]),
        train,
        f"{bound}{analysis.relevant_dimensions_[i]}",
        f"{analysis.noise_levels_[i]:.1%}",
        f"{analysis.alignments_[i]:.2f}",
    )


def _notes(analysis: Any) -> list[str]:
    n, baseline = len(analysis.targets_), _figure(analysis, analysis.baseline_error_)
    notes = [f"{n:,} rows, {analysis.task_}. Baseline error (d = 0): {baseline}."]
    if analysis.beats_baseline_.any():
        i = analysis.layers_.index(analysis.best_layer_)
        error = analysis.cv_errors_[i, analysis.dims_ == analysis.best_n_components_][0]
        notes.append(
            f"Best: {analysis.best_layer_} with d = {analysis.best_n_components_} and "
            f"sigma = {analysis.best_sigma_:.3g} ({_figure(analysis, error)}), the simplest choice "
            "within one standard error of the lowest."
        )
    else:
        notes.append("No layer beats the baseline, so the best layer means little.")
        counts = analysis.class_counts_
        if counts is not None and analysis.class_weight is None and counts.max() > 2 * counts.min():
            notes.append(
                "The classes are unbalanced, so a good layer can tie with always guessing the "
                "largest. Set class_weight='balanced' to tell them apart."
            )
    if not analysis.dimension_reached_.all():
        notes.append("≥ marks a dimension that may lie further out; raise n_components to find it.")
    if pooled := {how for how in analysis.pooling_.values() if how != "flatten"}:
        notes.append(f"Pooling: {', '.join(sorted(map(str, pooled)))} (see pooling_).")
    if analysis.solver_ == "nystrom":
        error = np.max(analysis.approximation_errors_)
        notes.append(f"Approximated by Nyström's method, with residuals up to {error:.1%}.")
    if analysis.train_network:
        notes.append("The template was trained on the other rows, so these are held out.")
    elif analysis.module_ is not None:
        notes.append(
            "If the network never saw these rows, the errors tell which layer generalises. "
            "If it was trained on them, they tell only what it has fitted."
        )
    return notes


def _as_text(lines: list[tuple[str, ...]], best: int, notes: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(_HEADER, *lines, strict=True)]

    def aligned(cells: tuple[str, ...], mark: str = " ") -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return "  ".join([f"{mark} {cells[0].ljust(widths[0])}", *figures])

    body = [aligned(line, "*" if i == best else " ") for i, line in enumerate(lines)]
    rule = aligned(tuple("-" * width for width in widths))
    return "\n".join([aligned(_HEADER), rule, *body, "", *(textwrap.fill(n, 88) for n in notes)])


def _as_html(lines: list[tuple[str, ...]], best: int, notes: list[str]) -> str:
    def row(cells: tuple[str, ...], tag: str, bold: bool = False) -> str:
        style = ' style="font-weight: bold"' if bold else ""
        return f"<tr{style}>{''.join(f'<{tag}>{html.escape(c)}</{tag}>' for c in cells)}</tr>"

    body = "".join(row(line, "td", i == best) for i, line in enumerate(lines))
    # These classes stop MathJax from typesetting a name that has dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead>{row(_HEADER, 'th')}</thead><tbody>{body}</tbody></table>"
        f"<p>{'<br>'.join(map(html.escape, notes))}</p></div>"
    )
