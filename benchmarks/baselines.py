"""What a skilled scikit-learn user would write in place of each estimator."""

import numpy as np
import torch
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import euclidean_distances
from sklearn.pipeline import make_pipeline

DIMS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50)


def solvers(n_rows):
    """Return the solvers that may be the quickest at that size, the most exact first."""
    if n_rows > 20_000:
        return ["nystroem"]
    return ["arpack", "randomized"] + ["dense"] * (n_rows <= 500)


def forward(module, X):
    with torch.no_grad():
        batches = torch.from_numpy(X).split(1024)
        return torch.cat([module(batch) for batch in batches]).flatten(1).numpy()


def stages(module, X, pool=lambda layer: layer):
    """Return the input and the output of each child of a Sequential."""
    found = [torch.from_numpy(X)]
    with torch.no_grad():
        for child in module.eval():
            found.append(torch.cat([child(batch) for batch in found[-1].split(1024)]))
    return [pool(activations).flatten(1).numpy() for activations in found]


def widths(X, quantiles):
    """Return quantiles of the distances within a sample: the one that we take, for equal curves."""
    if X.shape[0] > 1024:
        X = X[np.random.default_rng(0).choice(X.shape[0], 1024, replace=False)]
    distances = euclidean_distances(X)[np.triu_indices(X.shape[0], 1)]
    return np.quantile(distances[distances > 0], quantiles)


def kernel_pca(k, sigma, solver):
    if solver == "nystroem":
        return nystroem_pca(k, sigma)
    gamma = 1 / (2 * float(sigma) ** 2)
    return KernelPCA(k, kernel="rbf", gamma=gamma, eigen_solver=solver, random_state=0)


def nystroem_pca(k, sigma):
    features = Nystroem(gamma=1 / (2 * float(sigma) ** 2), n_components=2000, random_state=0)
    return make_pipeline(features, PCA(k, random_state=0, copy=False))


def analysis(layers, y, folds, solver, dims=DIMS, tol=1e-4):
    """Return training and cross-validated errors, with shape (2, layers, dims)."""
    return np.stack([_curves(X, y, folds, solver, dims, tol) for X in layers], axis=1)


def _curves(X, y, folds, solver, dims, tol):
    by_width = []
    for sigma in widths(X, [0.1, 0.5, 0.9]):
        Z = kernel_pca(max(dims), sigma, solver).fit_transform(X)
        by_width.append(Z / np.maximum(Z.std(axis=0), 1e-30))
    everything, points = np.arange(len(y)), []
    for d in dims:
        held_out = [
            np.concatenate([_losses(Z[:, :d], y, *fold, tol) for fold in folds]).mean()
            for Z in by_width
        ]
        best = by_width[np.argmin(held_out)]  # Only this width needs a fit on all rows.
        points.append((_losses(best[:, :d], y, everything, everything, tol).mean(), min(held_out)))
    return np.transpose(points)


def _losses(Z, y, train, test, tol):
    if y.dtype.kind == "f":
        return (LinearRegression().fit(Z[train], y[train]).predict(Z[test]) - y[test]) ** 2
    model = LogisticRegression(C=100, tol=tol, max_iter=1000).fit(Z[train], y[train])
    return model.predict(Z[test]) != y[test]
