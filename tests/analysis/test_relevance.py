"""The relevant dimension. rde_reference.json holds outputs of the R package rdetools 1.0."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA
from sklearn_deepkernel._analysis.relevance import leave_one_out_error, two_component_model

REFERENCE = json.loads((Path(__file__).parent / "rde_reference.json").read_text())
PROBLEMS = pytest.mark.parametrize("problem", REFERENCE.values(), ids=REFERENCE.keys())


def unit_components(X, k, **parameters):
    kpca = LayerKernelPCA(n_components=k, whiten=True, **parameters)
    return torch.tensor(kpca.fit_transform(X) / np.sqrt(len(X)))


@PROBLEMS
@pytest.mark.parametrize("method", ["tcm", "loo"])
def test_dimension_and_noise_match_rdetools(problem, method):
    analysis = KernelRelevantDimension(
        n_components=None, sigma=problem["sigma"], center=False, method=method
    ).fit(problem["X"], problem["y"])
    assert analysis.task_ == problem["task"]
    assert analysis.relevant_dimensions_[0] == problem[method]["relevant_dimension"]
    assert analysis.noise_levels_[0] == pytest.approx(problem[method]["noise"], rel=1e-6)
    assert analysis.dimension_reached_[0]


@PROBLEMS
def test_criteria_match_rdetools(problem):
    U = unit_components(problem["X"], 20, sigma=problem["sigma"], center=False)
    Y = torch.tensor(problem["y"], dtype=torch.float64)[:, None]
    z = U.T @ Y
    tcm = two_component_model(z[:, 0] ** 2, Y.square().sum(), len(Y))
    assert_allclose(tcm, problem["tcm"]["criterion_d1_to_d20"], atol=1e-7)
    # At d = 1 the reference holds the error of predicting zero.
    loo = leave_one_out_error(U, z, Y, centred=False)
    assert_allclose(loo[1:], problem["loo"]["criterion_d1_to_d20"][1:], atol=1e-7)


def test_centred_leave_one_out_is_that_of_refitting_without_each_row():
    X, y = (np.array(REFERENCE["noisy_sinc"][name][:60]) for name in "Xy")
    U, Y = unit_components(X, 6), torch.tensor(y - y.mean())[:, None]
    left_out = cross_val_predict(LinearRegression(), U.numpy(), y, cv=LeaveOneOut())
    ours = leave_one_out_error(U, U.T @ Y, Y, centred=True)[-1]
    assert float(ours) == pytest.approx(np.mean((left_out - y) ** 2))


def test_a_search_that_was_cut_short_is_a_lower_bound():
    problem = REFERENCE["noisy_sinc"]
    analysis = KernelRelevantDimension(n_components=8, sigma=0.5).fit(problem["X"], problem["y"])
    assert not analysis.dimension_reached_[0]
    assert f"≥ {analysis.relevant_dimensions_[0]}" in analysis.summary()


def test_denoising_restores_flipped_labels_in_the_users_own_terms():
    X, clean = make_blobs(600, centers=[(0, 0), (8, 0), (0, 8)], random_state=0)
    noisy, names = clean.copy(), np.array(["cat", "dog", "eel"])
    noisy[:60] = (noisy[:60] + 1) % 3
    analysis = KernelRelevantDimension().fit(X, names[noisy])
    assert (analysis.denoised_targets_[0] == names[clean]).mean() > 0.99
    assert analysis.noise_levels_[0] == pytest.approx(0.1, abs=0.01)


def test_the_spectrum_and_the_noise_bed_share_out_all_of_the_labels():
    problem = REFERENCE["noisy_sinc"]
    analysis = KernelRelevantDimension(sigma=0.5).fit(problem["X"], problem["y"])
    d, y = analysis.relevant_dimensions_[0], np.array(problem["y"]) - np.mean(problem["y"])
    z = unit_components(problem["X"], d, sigma=0.5).numpy().T @ y
    assert_allclose(analysis.spectra_[0, :d], z**2 / (y @ y), atol=1e-9)
    assert analysis.noise_beds_[0] * (200 - d) == pytest.approx(analysis.noise_levels_[0])
