"""scikit-learn's checks of X."""

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data
from torch import Tensor

from .._utils.arrays import to_numpy
from .conversion import as_list, is_ragged, to_table
from .sources import is_array_like
from .tables import PLAIN, Table


class Validated(Table):
    """One array that is known to be finite."""


def validate(estimator: Any, X: Any, *, reset: bool, plain: bool, raw: bool = False) -> Any:
    """Check X, and note or compare its features.

    `plain` says that no network will take it. `raw` rows, such as strings, have no features but
    the columns of a data frame, and may come in a frame at one time and in a list at another.
    """
    X = list(X) if isinstance(X, tuple) and (plain or raw) else X
    sequences = plain and is_ragged(X) and np.ndim(as_list(X)[0]) > 1
    named = hasattr(X, "columns") and (reset or hasattr(estimator, "feature_names_in_"))
    if not is_array_like(X) or sequences or (raw and not named):
        if reset:
            vars(estimator).pop("n_features_in_", None)
            vars(estimator).pop("feature_names_in_", None)
        return X
    if plain:
        return validated(estimator, X, reset=reset)
    # A network may well take longer texts or larger images than those of fit.
    if reset or hasattr(X, "columns") or hasattr(estimator, "feature_names_in_"):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    return X


def validated(estimator: Any, X: Any, *, reset: bool) -> Table:
    """Check X as scikit-learn does, with its messages."""
    X = as_list(X)
    if isinstance(X, Tensor) or (isinstance(X, list | tuple) and X and isinstance(X[0], Tensor)):
        X = to_table(X).columns[PLAIN]
        X = to_numpy(X) if isinstance(X, Tensor) else X
    if not reset and getattr(X, "ndim", 2) > 2 and not _has_fitted_features(estimator, X):
        return to_table(X)  # Whether another length or size will do depends on the pooling.
    X = validate_data(estimator, X, reset=reset, accept_sparse="csr", allow_nd=True)
    if 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}, so its rows have 0 features.")
    return Validated(to_table(X).columns)


def _has_fitted_features(estimator: Any, X: Any) -> bool:
    return X.shape[1] == getattr(estimator, "n_features_in_", None)
