"""R8: the predictors on six tables, beside gradient boosting and xRFM."""

import contextlib
import io

import numpy as np
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import sklearn_deepkernel as dk
from benchmarks.harness import race, untimed
from benchmarks.real.tasks import TABLES


def _is_real(y):
    return y.dtype.kind == "f"


def _ours(X, y, new):
    model = dk.LayerKernelRegressor() if _is_real(y) else dk.LayerKernelClassifier()
    return model.fit(X, y).predict(new)


def _boosting(X, y, new):
    model = HistGradientBoostingRegressor if _is_real(y) else HistGradientBoostingClassifier
    return model(random_state=0).fit(X, y).predict(new)


def _xrfm(X, y, new):
    """Its defaults, on scaled numerical columns and targets, with a fifth to validate on."""
    from xrfm import xRFM

    numerical = ~np.isin(X, [0, 1]).all(axis=0)
    scaler = make_column_transformer((StandardScaler(), numerical), remainder="passthrough").fit(X)
    X, new = (torch.from_numpy(scaler.transform(rows)).float() for rows in (X, new))
    if _is_real(y):
        targets = torch.from_numpy((y - y.mean()) / y.std()).float()[:, None]
    else:
        classes, codes = np.unique(y, return_inverse=True)
        targets = torch.from_numpy(codes)
    train, valid = train_test_split(np.arange(len(y)), test_size=0.2, random_state=0)
    model = xRFM(tuning_metric="mse" if _is_real(y) else "brier", random_state=0, verbose=False)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model.fit(X[train], targets[train], X[valid], targets[valid])
        answers = np.ravel(model.predict(new))
    return answers * y.std() + y.mean() if _is_real(y) else classes[answers]


def _score(model, table):
    """Return the accuracy or R², times 100."""
    X, y, new, new_y = table
    return 100 * (r2_score if _is_real(y) else accuracy_score)(new_y, model(X, y, new))


def _saved_score(data, model, name):
    key = f"{name}.{model.__name__.lstrip('_')}.{data.judged}"
    return data.saved(key, lambda: _score(model, data.table(name)))


def boosting(data, name):
    return _saved_score(data, _boosting, name)


def _names(data):
    return [name for name in TABLES if data.only in name]


def prepare(data):
    for name in _names(data):
        boosting(data, name)
        _saved_score(data, _xrfm, name)


def r8(data):
    results, scores = "{:.2f} (boosting {:.2f}, xRFM {:.2f})".format, []
    for name in _names(data):
        ours = _score(_ours, data.table(name))
        scores.append([ours, boosting(data, name), _saved_score(data, _xrfm, name)])
        yield untimed(f"R8 {name[4:]}", results(*scores[-1]))
    if scores:
        ours, boosted, xrfm = np.mean(scores, axis=0)
        target, met = "boosting + 1, ahead of xRFM", ours >= boosted + 1 and ours > xrfm
        yield untimed("R8 mean accuracy or 100 R²", results(ours, boosted, xrfm), target, met)


def r8_time(data):
    import xrfm  # noqa: F401  Its import is not part of its time.

    def job(model):
        return lambda: np.mean([_score(model, table) for table in tables])

    def compare(ours, theirs):
        return f"{ours:.2f} ({theirs:.2f})", ours >= theirs

    if tables := [data.table(name) for name in _names(data)]:
        name = f"R8 {len(tables)} tables against xRFM"
        yield race(name, job(_ours), job(_xrfm), compare=compare, target=1)
