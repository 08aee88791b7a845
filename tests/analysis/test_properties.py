"""Invariances, and what any array at all must give."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ortho_group
from torch import nn

from sklearn_deepkernel import (
    DeepRBFFeatures,
    KernelRelevantDimension,
    LayerKernelPCA,
    SupervisedKernelInit,
)

quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)
ESTIMATORS = pytest.mark.parametrize(
    "make",
    [
        lambda: LayerKernelPCA(n_components=4),
        lambda: LayerKernelPCA(n_components=4, solver="nystrom"),
        lambda: KernelRelevantDimension(n_components=[1, 3]),
        lambda: DeepRBFFeatures(n_components=16, random_state=0),
        lambda: SupervisedKernelInit(hidden_layer_sizes=(16,), random_state=0),
    ],
    ids=["kpca", "nystrom", "analysis", "features", "init"],
)


@st.composite
def problems(draw):
    """Return rows in general position, and three classes that overlap."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, width = draw(st.sampled_from([30, 90, 300])), draw(st.integers(2, 8))
    y = rng.permutation(n) % 3
    return rng.normal(size=(n, width)) + rng.normal(size=(3, width))[y], y


def findings(X, y, **parameters):
    analysis = KernelRelevantDimension(n_components=[1, 3], **parameters).fit(X, y)
    return np.r_[
        analysis.cv_errors_.ravel(),
        analysis.train_errors_.ravel(),
        analysis.relevant_dimensions_,
        analysis.alignments_,
    ]


def components(X, **parameters):
    return LayerKernelPCA(n_components=4, **parameters).fit_transform(X)


@quick
@given(problems(), st.floats(-1e4, 1e4), st.integers(-12, 12))
def test_shift_and_scale(problem, shift, power):
    X, y = problem
    moved = (X + shift) * 10.0**power
    assert_allclose(components(moved), components(X), atol=1e-6)
    assert_allclose(findings(moved, y), findings(X, y))


@quick
@given(problems(), st.lists(st.text("abc$<é", min_size=1), min_size=3, max_size=3, unique=True))
def test_label_names(problem, names):
    X, y = problem
    assert_allclose(findings(X, np.array(names)[y]), findings(X, y))


@quick
@given(problems(), st.integers(1, 100))
def test_batch_size(problem, batch_size):
    X, y = problem
    torch.manual_seed(0)
    fixed = {"network": nn.Sequential(nn.Linear(X.shape[1], 5), nn.Tanh()).double(), "cache": False}
    assert_allclose(
        components(X, batch_size=batch_size, **fixed), components(X, **fixed), atol=1e-7
    )
    assert_allclose(findings(X, y, batch_size=batch_size, **fixed), findings(X, y, **fixed))


@quick
@given(problems(), st.integers(0, 2**31))
def test_rotation_and_row_order(problem, seed):
    X, y = problem
    order = np.random.default_rng(seed).permutation(len(X))
    moved = X[order] @ ortho_group.rvs(X.shape[1], random_state=seed)
    assert_allclose(components(moved), components(X)[order], atol=1e-6)
    a, b = np.array_split(np.arange(len(X)), 2)
    folds, position = [(a, b), (b, a)], order.argsort()
    moved_folds = [(position[train], position[test]) for train, test in folds]
    assert_allclose(findings(moved, y[order], cv=moved_folds), findings(X, y, cv=folds))


@ESTIMATORS
@settings(quick, max_examples=6)
@given(problems())
def test_fit_transform_and_pickling_agree_with_transform(make, problem):
    X, y = problem
    fitted = make().fit(X, y)
    assert_allclose(make().fit_transform(X, y), fitted.transform(X), atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(X), fitted.transform(X))


@ESTIMATORS
@settings(quick, max_examples=60)
@given(
    hnp.arrays(
        st.sampled_from([np.float16, np.float32, np.float64, np.int64, np.uint8, bool]),
        hnp.array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=14),
    )
)
def test_any_array_gives_a_finite_result_or_a_clear_error(make, X):
    y, (n, width) = np.arange(len(X)) % 2, X.shape
    if n < 2 or width == 0 or not np.isfinite(X).all():
        with pytest.raises(ValueError, match=r"NaN|infinity|[01] sample|0 feature"):
            make().fit(X, y)
        return
    try:
        out = make().fit(X, y).transform(X)
    except ValueError as error:
        # Weights that suit the smallest entries can take the largest beyond the dtype.
        exponents = np.frexp(X[X != 0])[1]
        spans_the_dtype = np.ptp(exponents) > 0.9 * np.finfo(np.result_type(X, "f")).maxexp
        if (
            isinstance(make(), SupervisedKernelInit)
            and spans_the_dtype
            and "overflow" in str(error)
        ):
            return
        raise
    assert len(out) == len(X)
    assert np.isfinite(out).all()
