"""The deep kernel in closed form."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.utils import check_array
from torch import Tensor

from ._deep.activations import ACTIVATIONS
from ._deep.closed_form import build_deep_kernel, resolve_tempering
from ._deep.scaling import resolve_sigma
from ._utils import memory
from ._utils.arrays import to_numpy, to_tensor
from ._utils.checks import check_choice, check_count, check_each, check_fraction, check_positive
from ._utils.modes import default_modes


@default_modes()
def deep_kernel(
    X: Any,
    Y: Any = None,
    *,
    landmarks: Any,
    depth: int = 2,
    sigma: Any = "auto",
    activation: str = "rbf",
    tempering: float | str = "auto",
) -> np.ndarray:
    """Compute the kernel of an infinitely wide deep network (Mitrovic et al., 2017).

    It is the limit of the inner products of :class:`DeepRBFFeatures` on the same landmarks.
    It depends on the landmarks and the parameters alone, so the matrices of separate calls, for
    training and for prediction, belong to one kernel.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples_X, n_features)
        The rows.
    Y : array-like or sparse matrix of shape (n_samples_Y, n_features), default=None
        None stands for X.
    landmarks : array-like or sparse matrix of shape (n_landmarks, n_features)
        The points ξ that each level averages over: a few hundred training rows, or the
        ``landmarks_`` of a fitted :class:`DeepRBFFeatures`.
    depth : int, default=2
        The number of levels. With one level of ``"rbf"`` this is the RBF kernel.
    sigma : float, array-like of shape (n_features,) or "auto", default="auto"
        The width of the first level, in the units of X. ``"auto"`` is chosen from the landmarks,
        as :class:`DeepRBFFeatures` chooses it from its rows.
    activation : {"rbf", "relu", "erf"}, default="rbf"
        As in :class:`DeepRBFFeatures`.
    tempering : float from 0 to 1 or "auto", default="auto"
        See :class:`DeepRBFFeatures`. 0 is the paper's construction.

    Returns
    -------
    kernel : ndarray of shape (n_samples_X, n_samples_Y)
        float32 if X and Y are, and otherwise float64. The arithmetic is float64. Two single
        rows, as ``pairwise_kernels`` passes them, give a number.

    Examples
    --------
    >>> from functools import partial
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.svm import SVC
    >>> from sklearn_deepkernel import deep_kernel
    >>> X, y = load_digits(return_X_y=True)
    >>> kernel = partial(deep_kernel, landmarks=X[:200], depth=3)
    >>> SVC(kernel=kernel, C=10).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.97
    True
    """
    check_kernel_parameters(depth, sigma, activation, tempering)
    if np.isscalar(landmarks):
        raise ValueError(f"landmarks must be rows, such as X[:200]; got {landmarks!r}.")
    if np.ndim(X) == np.ndim(Y) == 1:
        options = {"depth": depth, "sigma": sigma, "activation": activation, "tempering": tempering}
        pair = np.reshape(X, (1, -1)), np.reshape(Y, (1, -1))
        return deep_kernel(*pair, landmarks=landmarks, **options)[0, 0]
    if len({tuple(t.columns) for t in (X, Y, landmarks) if hasattr(t, "columns")}) > 1:
        raise ValueError("X, Y and landmarks must have the same column names, in the same order.")
    landmarks = _checked(landmarks, "landmarks")
    X = _checked(X, "X", landmarks.shape[1])
    Y = X if Y is None else _checked(Y, "Y", landmarks.shape[1])
    if depth > 1 and landmarks.shape[0] < 2:
        raise ValueError("A kernel with depth > 1 needs at least 2 landmarks; got 1.")

    dtype = torch.float32 if X.dtype == Y.dtype == np.float32 else torch.float64
    n_landmarks, width = landmarks.shape
    embedded_width = n_landmarks if depth > 1 else width
    in_levels = n_landmarks * (3 * width + (2 * depth + 4) * n_landmarks)
    memory.require(
        X.shape[0] * Y.shape[0] * dtype.itemsize + 8 * (Y.shape[0] * embedded_width + in_levels),
        f"A {X.shape[0]:,} × {Y.shape[0]:,} kernel matrix with {n_landmarks:,} landmarks",
        "Pass fewer rows or landmarks, or use DeepRBFFeatures, which is linear in the rows.",
    )
    landmarks, function = _dense(landmarks), ACTIVATIONS[activation]
    sigma, tempering = resolve_sigma(sigma, landmarks, depth), resolve_tempering(tempering, depth)
    kernel = build_deep_kernel(landmarks, function, depth, sigma, tempering)

    step = memory.block_rows(8 * max(width, n_landmarks, Y.shape[0]))
    right = memory.empty((Y.shape[0], embedded_width), torch.float64)
    for block in memory.blocks(Y.shape[0], step):
        right[block] = kernel.embed(_dense(Y[block]).double(), function)
    matrix = memory.empty((X.shape[0], Y.shape[0]), dtype)
    for block in memory.blocks(X.shape[0], step):
        left = right[block] if X is Y else kernel.embed(_dense(X[block]).double(), function)
        matrix[block] = function.kernel(left, right).add_(function.constant)
    return to_numpy(matrix)


deep_kernel.__module__ = "sklearn_deepkernel"


def check_kernel_parameters(depth: Any, sigma: Any, activation: Any, tempering: Any) -> None:
    """Check the parameters that the kernel and its features share."""
    check_count("depth", depth)
    if np.ndim(sigma) == 0:
        check_positive("sigma", sigma, also=["auto"])
    else:
        check_each(check_positive, "sigma", np.asarray(sigma))
    check_choice("activation", activation, list(ACTIVATIONS))
    check_fraction("tempering", tempering, also=["auto"])


def _checked(rows: Any, name: str, width: int | None = None) -> Any:
    rows = to_numpy(rows) if isinstance(rows, Tensor) else rows
    rows = check_array(rows, accept_sparse="csr", dtype=[np.float64, np.float32], input_name=name)
    if width not in (None, rows.shape[1]):
        raise ValueError(f"{name} has {rows.shape[1]} features, but the landmarks have {width}.")
    return rows


def _dense(rows: Any) -> Tensor:
    return to_tensor(rows.toarray() if scipy.sparse.issparse(rows) else rows)
