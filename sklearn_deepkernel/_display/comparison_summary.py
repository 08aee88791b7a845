"""The summary of a comparison of networks."""

from typing import Any

import numpy as np

from . import wording
from .table import BEST, TIED, SummaryTable, tabulate


def summarise_comparison(comparison: Any) -> SummaryTable:
    """Tabulate each network's best layer, best first, and the cheapest that ties with the best."""
    results, best = comparison.results_, comparison.best_index_
    ranked = np.argsort(results["loss"], kind="stable").tolist()
    firsts = {results["network"][line]: line for line in reversed(ranked)}
    lines = [line for line in ranked if line in {*firsts.values(), comparison.cheapest_index_}]
    shown = {name: column[lines] for name, column in results.items()}
    marks = [BEST, *(TIED if tied else " " for tied in shown["tied_with_best"][1:])]
    columns = {
        "network": list(map(str, shown["network"])),
        "layer": shown["layer"].tolist(),
        "held-out error": wording.errors_text(comparison, shown["error"], shown["error_se"]),
        "minus best (95%)": ["" if i == best else _difference(comparison, i) for i in lines],
        "parameters": list(map(wording.count_text, shown["n_parameters"])),
        "ms a row": [f"{float(f'{ms:.2g}'):g}" for ms in shown["ms_per_row"]],
    }
    unit = " are in points, and" if comparison.task_ == "classification" else ""
    notes = [
        *_verdict(comparison, TIED in marks),
        *(f"No results for {name}. {reason}" for name, reason in comparison.failures_.items()),
        wording.rows_note(comparison, comparison.losses_.shape[1]),
        f"Differences from the best{unit} have a paired 95% interval. Parameters and milliseconds "
        "are those needed to reach the layer.",
        wording.UNSEEN_ROWS,
    ]
    return tabulate(marks, columns, notes, n_names=2)


def _difference(comparison: Any, line: int) -> str:
    scale, form = (100, "+z.1f") if comparison.task_ == "classification" else (1, "+z.2g")
    difference, low, high = (
        format(scale * comparison.results_[f"difference{end}"][line], form)
        for end in ("", "_low", "_high")
    )
    return f"{difference} ({low} to {high})"


def _verdict(comparison: Any, has_ties: bool) -> list[str]:
    results, model = comparison.results_, comparison.best_estimator_
    best, cheapest = comparison.best_index_, comparison.cheapest_index_
    if not results["beats_baseline"].any():
        return wording.no_signal_notes(comparison, model.targets_)
    notes = [
        f"{BEST} Best: {wording.line_name(results, best)}, by the held-out "
        f"{wording.loss_name(comparison)} of {wording.counted(len(results['layer']), 'layer')}."
    ]
    if has_ties:
        notes.append(f"{TIED} Tied: a paired test of that loss cannot tell it from the best.")
    if cheapest == best:
        notes.append("No cheaper layer ties with it.")
    else:
        notes.append(f"Cheapest that ties with it: {wording.line_name(results, cheapest)}.")
    return [*notes, wording.model_note("best_estimator_", model.layer_weights_, comparison)]
