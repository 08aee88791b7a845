"""Figures 3, 4 and 8: toy problems. The paper does not define its own, so these are ours."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_blobs, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from sklearn_deepkernel import (
    ErrorCurveDisplay,
    KernelRelevantDimension,
    LayerKernelPCA,
    SpectrumDisplay,
)

COLOURS = ("#0072B2", "#D55E00")


def figure_3():
    """The decision boundary as leading components are added."""
    X, y = make_moons(100, noise=0.08, random_state=0)
    grid = np.stack(np.meshgrid(np.linspace(-1.5, 2.5, 100), np.linspace(-1, 1.5, 100)), axis=-1)
    figure, axes = plt.subplots(1, 4, figsize=(12, 2.4), layout="constrained")
    for d, ax in zip((1, 2, 4, 8), axes, strict=True):
        kpca = LayerKernelPCA(n_components=d, sigma=0.5, whiten=True)
        model = make_pipeline(kpca, LogisticRegression(C=100)).fit(X, y)
        scores = model.decision_function(grid.reshape(-1, 2)).reshape(grid.shape[:2])
        ax.contourf(*grid.T, scores.T, levels=[-np.inf, 0, np.inf], colors=COLOURS, alpha=0.15)
        scatter(ax, X, y, f"d = {d}: {1 - model.score(X, y):.0%} training error")
    return figure


def figure_4():
    """One problem, twisted more and more, needs more and more components."""
    X, y = make_blobs(400, centers=[(-1, 0), (1, 0)], cluster_std=0.4, random_state=0)
    X[:, 0] = np.abs(X[:, 0]) * (2 * y - 1)
    figure, axes = plt.subplots(2, 3, figsize=(11, 6.4), sharey="row", layout="constrained")
    for twist, (above, below) in zip((0, 3, 7), axes.T, strict=True):
        points = X @ [1, 1j]
        points = points * np.exp(1j * twist * np.abs(points))
        twisted = np.column_stack([points.real, points.imag])
        scatter(above, twisted, y, f"Twist {twist}" if twist else "Undistorted")
        above.set(xlim=(-2.3, 2.3), ylim=(-2.3, 2.3))
        analysis = KernelRelevantDimension(n_components=100, cv=2).fit(twisted, y)
        ErrorCurveDisplay.from_estimator(analysis, ax=below)
    return figure


def figure_8():
    """A few leading components stand out of the noise bed."""
    X, y = make_moons(300, noise=0.15, random_state=0)
    y = np.where(np.random.default_rng(0).random(len(y)) < 0.1, 1 - y, y)
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(10, 3), width_ratios=(2, 3), layout="constrained"
    )
    scatter(left, X, y, "Two moons, a tenth of the labels flipped")
    analysis = KernelRelevantDimension(n_components=60, sigma=0.5).fit(X, y)
    SpectrumDisplay.from_estimator(analysis, ax=right, log=False)
    right.set_title("")
    return figure


def scatter(ax, X, y, title):
    for label, marker in enumerate("o^"):
        ax.scatter(*X[y == label].T, s=14, color=COLOURS[label], marker=marker, linewidths=0)
    ax.set(title=title, xlabel="$x_1$", ylabel="$x_2$", xticks=[], yticks=[], aspect="equal")
