"""Estimators that a released version pickled must open, whole, in every later one."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from stored_outputs import outputs

import sklearn_deepkernel as dk


def stored(*patterns):
    paths = sorted(path for pattern in patterns for path in Path(__file__).parent.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


def load(path, suffix=".pickle"):
    return pickle.loads(path.with_suffix(suffix).read_bytes())


@stored("*/*.expected")
@pytest.mark.parametrize("stored_again", [False, True])
def test_its_answers_and_attributes_are_the_same(path, stored_again):
    fitted, expected = load(path), load(path, ".expected")
    if stored_again:
        fitted = pickle.loads(pickle.dumps(fitted))
    found = outputs(fitted, *expected["data"])
    assert not expected["outputs"].keys() - found.keys()
    for name, value in expected["outputs"].items():
        assert found[name].shape == value.shape, name
        if value.dtype.kind == "f":
            assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            assert_array_equal(found[name], value, err_msg=name)


@stored("*/*.expected")
def test_a_clone_of_it_can_be_fitted(path):
    expected = load(path, ".expected")
    X, y, new = expected["data"]
    method = "transform" if "/transform" in expected["outputs"] else "predict"
    answers = getattr(clone(load(path)).fit(X, y), method)(new)
    assert len(answers) == len(expected["outputs"][f"/{method}"])


@stored("0.1.0/*.npz")
def test_the_kinds_stored_with_arrays_give_the_same_output(path):
    X, y = load_iris(return_X_y=True)
    X, new, y = X[::2], X[1::10], load_iris().target_names[y[::2]]
    fitted, expected = load(path), np.load(path)
    assert_allclose(fitted.transform(new), expected["transform"], atol=1e-3)
    assert set(expected["attributes"]) <= set(vars(fitted))
    if hasattr(fitted, "score"):
        assert fitted.score(X, y) == pytest.approx(expected["score"])
    assert clone(fitted).fit(X, y).transform(new).shape[0] == len(new)


@stored(
    "*/default_analysis.pickle",
    "*/padded_text.pickle",
    "*/regression_nystrom.pickle",
    "*/relevant_dimension.pickle",
)
def test_an_analysis_can_be_summarised_and_plotted(path):
    analysis = load(path)
    summary = analysis.summary()
    assert all(layer in summary and layer in summary._repr_html_() for layer in analysis.layers_)
    for display in (dk.ErrorCurveDisplay, dk.LayerProfileDisplay, dk.SpectrumDisplay):
        ax = Figure().subplots()
        display.from_estimator(analysis, ax=ax)
        assert ax.has_data()


@stored("*/net_with_callbacks.pickle")
def test_a_net_trains_on_with_its_monitor_and_is_not_started_again(path):
    net, (X, y, new) = load(path), load(path, ".expected")["data"]
    before, history = net.predict_proba(new), list(net.history)
    net.optimizer_.param_groups[0]["lr"] = 0  # Only a second start could now move the weights.
    net.partial_fit(X, y, epochs=1)
    assert_allclose(net.predict_proba(new), before)
    assert list(net.history)[:-1] == history
    assert net.history[-1].keys() >= history[-1].keys()
    assert 0 <= net.history[-1, "kernel_error/relu"] < 0.3

    net.optimizer_.param_groups[0]["lr"] = 0.02
    assert not np.allclose(net.partial_fit(X, y, epochs=1).predict_proba(new), before)


@stored("*/*.pickle")
def test_it_names_no_private_module_of_ours(path):
    texts = [text for _, text, _ in pickletools.genops(path.read_bytes()) if isinstance(text, str)]
    assert {text for text in texts if "deepkernel" in text} == {"sklearn_deepkernel"}
