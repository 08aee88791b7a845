"""The figures' numbers, as Markdown tables."""

from itertools import product

import numpy as np

from examples.montavon.experiments import ARCHITECTURES, DATA_SETS, TASKS, VARIATIONS


def all_tables(study):
    networks = {
        f"{DATA_SETS[data]} {architecture}, {TASKS[task]}": study.network(data, architecture, task)
        for task, data, architecture in product(TASKS, DATA_SETS, ARCHITECTURES)
    }
    variations = {
        f"{title}: {label}": result
        for title in VARIATIONS
        for label, result in study.variation(title).items()
    }
    on_target = {name: result for name, result in networks.items() if TASKS["target"] in name}
    return "\n\n".join([profiles(networks), profiles(variations), steps_up(on_target)])


def profiles(results):
    """Tabulate each network's training, and its layers' cross-validated errors at d = 10."""
    rows = []
    for name, result in results.items():
        errors = [
            result.train_error,
            result.test_error,
            *result.curves.cv_errors_[:, result.curves.dims_ == 10].flat,
        ]
        minutes = f"{result.cpu_seconds / 60:.1f}"
        rows.append([name, result.epochs, minutes, *(f"{100 * error:.1f}" for error in errors)])
    header = ["Network", "Epochs", "Core-minutes", "Train", "Test", "input", "f1", "f2", "f3"]
    return markdown(header, rows)


def steps_up(results):
    """List each d at which a layer is worse than the one before, by over two standard errors."""
    rows = []
    for name, result in results.items():
        errors, spread = result.curves.cv_errors_, result.curves.cv_errors_se_
        worse = np.diff(errors, axis=0) > 2 * np.hypot(spread[1:], spread[:-1])
        rows.append([name, *(", ".join(map(str, result.curves.dims_[d])) or "none" for d in worse)])
    return markdown(["Network", "f1 worse at d", "f2 worse at d", "f3 worse at d"], rows)


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
