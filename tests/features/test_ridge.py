"""The ridge solver behind fitted weights and readouts, against scikit-learn and L-BFGS."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize, minimize_scalar
from sklearn import linear_model

from sklearn_deepkernel._deep.fitted_weights import _weighted_moments
from sklearn_deepkernel._deep.objectives import Objective
from sklearn_deepkernel._deep.ridge import Ridge

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 6)) * [1, 2, 3, 1, 2, 3] + 2
Y = X[:, :3] @ rng.normal(size=(3, 3)) + 4 * rng.normal(size=(120, 3))
labels = (Y - Y.mean(0)).argmax(1)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("cuts", [(0, 6), (0, 1, 4, 6)])
def test_least_squares_equals_scikit_learns_however_the_columns_arrive(center, cuts):
    first, *later = (torch.tensor(X[:, a:b]) for a, b in itertools.pairwise(cuts))
    ridge = Ridge(first, center=center, max_width=6)
    for columns in later:
        ridge.add(columns)
    weight, bias, scores = ridge.solve(Objective(torch.tensor(Y.T), torch.ones(3)), 0.3, 1)
    alpha = 0.3 * len(X) * (X.var(0) if center else X**2).mean()
    expected = linear_model.Ridge(alpha, fit_intercept=center).fit(X, Y)
    assert_allclose(weight, expected.coef_)
    assert_allclose(bias, expected.intercept_, atol=1e-10)
    assert_allclose(scores.T, expected.predict(X))


def test_the_penalty_is_the_one_that_predicts_held_out_rows_best():
    def error(penalty):
        model = linear_model.Ridge(penalty * 20 * X[100:].var(0).mean()).fit(X[100:], Y[100:])
        return np.square(model.predict(X[:100]) - Y[:100]).sum()

    rows, objective = torch.tensor(X), Objective(torch.tensor(Y.T), torch.ones(3), 100)
    found = Ridge(rows[100:]).held_out_penalty(rows, objective)
    assert found == pytest.approx(min(np.logspace(-5, 2, 15), key=error))
    assert 1e-4 < found < 10


def slack(scores, label):
    """The least change with which the label leads every rival by 2, found by a line search."""

    def change(own):
        return np.where(np.arange(3) == label, own - scores, np.minimum(own - 2 - scores, 0))

    return change(minimize_scalar(lambda own: np.square(change(own)).sum(), tol=1e-10).x)


def test_margins_minimise_the_multiclass_squared_hinge():
    rows, y, strength = X[:40], labels[:40], 0.05 * X[:40].var(0).mean()

    def loss(flat):
        W, b = flat[:18].reshape(3, 6), flat[18:]
        S = np.array([slack(*row) for row in zip(rows @ W.T + b, y, strict=True)])
        gradient = np.r_[(strength * W - S.T @ rows / 40).ravel(), -S.mean(0)]
        return np.square(S).sum() / 40 + strength * np.square(W).sum(), 2 * gradient

    best = minimize(loss, np.zeros(21), jac=True, method="L-BFGS-B").x
    objective = Objective(torch.eye(3, dtype=torch.float64)[y].T, None)
    weight, bias, _ = Ridge(torch.tensor(rows)).solve(objective, 0.05, 200)
    assert_allclose(weight.ravel(), best[:18], atol=2e-3)
    assert_allclose(bias - bias.mean(), best[18:] - best[18:].mean(), atol=5e-3)


@pytest.mark.parametrize("share_in_doubt", [0.1, 1])
def test_weighted_moments_are_the_sums_of_their_definition(share_in_doubt):
    rng = np.random.default_rng(0)
    Z, residuals = rng.normal(size=(1500, 30)), rng.normal(size=(40, 1500))
    residuals *= rng.random(residuals.shape) < share_in_doubt
    found = _weighted_moments(torch.tensor(Z), torch.tensor(residuals))
    assert_allclose(found, [Z.T * r @ Z for r in residuals], atol=1e-9)
