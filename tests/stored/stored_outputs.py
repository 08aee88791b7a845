"""All that a user can see of a fitted estimator, as flat plain data."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from skorch import NeuralNet
from torch import Tensor, nn


def outputs(fitted, X, y, new):
    """Return {path: array} for the estimator's answers and public attributes."""
    seen = {"attributes": _attributes(fitted)}
    for method in ("transform", "predict", "predict_proba"):
        if hasattr(fitted, method):
            seen[method] = getattr(fitted, method)(new)
    if hasattr(fitted, "score"):
        seen["score"] = fitted.score(X, y)
    return dict(_flatten("", seen))


def _is_ours(value):
    return type(value).__module__.startswith("sklearn_deepkernel")


def _attributes(fitted):
    if isinstance(fitted, Pipeline):
        return {name: step for name, step in fitted.steps if _is_ours(step)}
    if isinstance(fitted, NeuralNet):
        ours = {name: callback for name, callback in fitted.callbacks_ if _is_ours(callback)}
        return ours | {"history": list(fitted.history), "module_": fitted.module_}
    return {name: value for name, value in vars(fitted).items() if not name.startswith("_")}


def _flatten(path, value):
    if _is_ours(value) and isinstance(value, BaseEstimator):
        value = _attributes(value)
    elif isinstance(value, nn.Module):
        value = value.state_dict()
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value))

    if isinstance(value, dict):
        for key, entry in value.items():
            yield from _flatten(f"{path}/{key}", entry)
    elif isinstance(value, Tensor | np.ndarray | np.generic | str | int | float):
        yield path, np.asarray(value)
    else:
        yield path, np.asarray(type(value).__name__)
