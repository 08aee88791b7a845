"""Checks of X and y, with scikit-learn's messages where it has any."""

import math
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data
from torch import Tensor

from .containers import count_rows, is_array_like
from .conversion import as_array, as_list, is_ragged, is_text, to_table
from .tables import PLAIN, Table

_NEEDS_NUMBERS = (
    "With network=None, X must be numbers. For text, images or audio, pass a Hugging Face name as "
    "the network. Encode categories first."
)
_NAN_AS_PADDING = "If NaN pads sequences to one length, pass a list of the rows without it."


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
        return _validated(estimator, X, reset=reset)
    # A network may well take longer texts or larger images than those of fit.
    if reset or hasattr(X, "columns") or hasattr(estimator, "feature_names_in_"):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    return X


def _validated(estimator: Any, X: Any, *, reset: bool) -> Table:
    """Check X as scikit-learn does, with its messages."""
    X = as_list(X)
    first = X[0] if isinstance(X, list) and X else X
    if isinstance(first, Tensor | np.ma.MaskedArray):
        X = as_array(to_table(X).columns[PLAIN])
    n_fitted = getattr(estimator, "n_features_in_", None)
    if not reset and getattr(X, "ndim", 2) > 2 and X.shape[1] != n_fitted:
        return to_table(X)  # Whether another length or size will do depends on the pooling.
    try:
        X = validate_data(estimator, X, reset=reset, accept_sparse="csr", allow_nd=True)
    except ValueError as error:
        if is_text(X) or "string" in str(error):
            error.add_note(_NEEDS_NUMBERS)
        elif "NaN" in str(error) and np.ndim(X) > 2:
            error.add_note(_NAN_AS_PADDING)
        raise
    if 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}, so its rows have 0 features.")
    return Validated(to_table(X).columns)


def check_one_target_each(n_rows: int | None, y: Any) -> None:
    """Refuse a y of another length than X, where both are known."""
    n_targets = count_rows(y)
    if None not in (n_rows, n_targets) and n_rows != n_targets:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows "
            f"and y has {n_targets}."
        )


def check_not_shuffled(y: Any, carried: np.ndarray) -> None:
    """Catch a dataset that shuffles by itself, where its own labels give it away."""
    given = as_array(y)
    numbers = given.dtype.kind in "iuf" and carried.dtype.kind in "iuf"
    differ = numbers and given.shape == carried.shape and (given != carried).any()
    if differ and (np.sort(given) == np.sort(carried)).all():
        raise ValueError(
            "X yields the labels of y in another order, so it seems to shuffle its rows. Leave y "
            "out to use the labels that X yields; to test permuted labels, let X yield none."
        )


def all_finite(tensor: Tensor) -> bool:
    """Tell whether there is no NaN or infinity. A finite sum settles it in one quick pass."""
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def check_finite_input(name: str, tensor: Tensor) -> None:
    """Refuse NaN and infinity in an entry of X. Nothing says whether NaN is padding or a gap."""
    if not all_finite(tensor):
        raise ValueError(
            f"Input X{f'[{name!r}]' if name else ''} contains NaN or infinity. Impute missing "
            f"values, or drop their rows. {_NAN_AS_PADDING}"
        )
