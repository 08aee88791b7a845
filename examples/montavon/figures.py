"""Figures 5, 6 and 7: the trained networks."""

import matplotlib.pyplot as plt
import numpy as np

from examples.montavon.experiments import ARCHITECTURES, DATA_SETS, TASKS, VARIATIONS
from sklearn_deepkernel import ErrorCurveDisplay, LayerProfileDisplay


def figure_5(study):
    """How four settings of training move the work between the MNIST MLP's layers."""
    figure, axes = plt.subplots(1, 4, figsize=(12, 3.6), sharey=True, layout="constrained")
    for title, ax in zip(VARIATIONS, axes, strict=True):
        curves = {label: result.curves for label, result in study.variation(title).items()}
        LayerProfileDisplay.from_estimator(curves, n_components=10, baseline=False, ax=ax)
        ax.set_title(title)
        ax.label_outer()
    return figure


def figure_6(study):
    """Each layer's e(d), for the networks trained on the target task."""
    figure, axes = plt.subplots(2, 3, figsize=(13, 7.5), sharey=True, layout="constrained")
    for (data, title), row in zip(DATA_SETS.items(), axes, strict=True):
        for architecture, ax in zip(ARCHITECTURES, row, strict=True):
            curves = study.network(data, architecture, "target").curves
            ErrorCurveDisplay.from_estimator(curves, ax=ax, legend=ax is axes[0, 0])
            ax.set_title(f"{title}, {architecture}")
            ax.label_outer()
    return figure


def figure_7(study):
    """The target task's error at d = 10, after training on that task or on the other."""
    figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
    for (task, task_title), row in zip(TASKS.items(), axes, strict=True):
        for (data, title), ax in zip(DATA_SETS.items(), row, strict=True):
            curves = {name: study.network(data, name, task).curves for name in ARCHITECTURES}
            LayerProfileDisplay.from_estimator(curves, n_components=10, baseline=False, ax=ax)
            ax.set_title(f"{title}, trained on the {task_title}")
            if task == "flip":
                # The output only says "flipped or not". Let it leave the plot, to show the rest.
                errors = np.array([one.cv_errors_[:-1, one.dims_ == 10] for one in curves.values()])
                ax.set_ylim(errors.min() - 0.04, errors.max() + 0.02)
                ax.get_legend().remove()
    return figure
