"""Rows on disk, many classes, and a cluster."""

from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import (
    KernelRelevantDimension,
    LayerKernelPCA,
)


@pytest.mark.parametrize("solver", ["exact", "nystrom"])
def test_rows_on_disk_and_in_loaders_go_through_in_blocks(digits, digits_net, tmp_path, solver):
    X = digits[0].astype(np.float32)
    np.save(tmp_path / "X.npy", X)
    kpca = LayerKernelPCA(digits_net, layer="1", n_components=4, solver=solver, cache=False)
    expected = kpca.fit_transform(X)
    loader = DataLoader(TensorDataset(torch.from_numpy(X)), batch_size=100)
    for rows in (np.load(tmp_path / "X.npy", mmap_mode="r"), loader):
        with config_context(working_memory=0.15 if solver == "nystrom" else 2):
            assert_allclose(kpca.fit(rows).transform(rows), expected, atol=2e-3)


def test_a_dask_cluster_gives_the_results_of_a_local_run(digits, digits_net):
    X, y = digits[0][900:1400], digits[1][900:1400]

    def run(n_jobs):
        analysis = KernelRelevantDimension(
            digits_net, n_components=5, dtype="float64", n_jobs=n_jobs
        )
        pipeline = make_pipeline(LayerKernelPCA(digits_net, layer="3"), RidgeClassifier())
        search = GridSearchCV(pipeline, {"layerkernelpca__sigma": [5, 10]}, cv=2, n_jobs=n_jobs)
        return pd.DataFrame(analysis.fit(X, y).results_), search.fit(X, y).cv_results_[
            "mean_test_score"
        ]

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        table, scores = run(-1)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    expected_table, expected_scores = run(None)
    pd.testing.assert_frame_equal(table, expected_table)
    assert_allclose(scores, expected_scores)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_classes_of_few_rows_match_logistic_regression_and_the_alignment(dtype):
    X, y = make_blobs(350, n_features=80, centers=70, cluster_std=14, random_state=0)
    folds = list(StratifiedKFold(2).split(X, y))
    analysis = KernelRelevantDimension(n_components=[60], sigma=200, cv=folds)
    analysis.fit(X.astype(dtype), y)

    K = KernelCenterer().fit_transform(rbf_kernel(X, gamma=1 / (2 * 200**2)))
    Z = np.linalg.eigh(K)[1][:, -60:] * np.sqrt(len(X))
    accuracy = (
        cross_val_predict(LogisticRegression(C=100, solver="newton-cg", tol=1e-9), Z, y, cv=folds)
        == y
    )
    assert 0.1 < accuracy.mean() < 0.9
    assert analysis.cv_errors_[0, 0] == pytest.approx(1 - accuracy.mean(), abs=0.004)
    L = KernelCenterer().fit_transform(1.0 * (y[:, None] == y))
    alignment = (K * L).sum() / np.linalg.norm(K) / np.linalg.norm(L)
    assert_allclose(analysis.alignments_, alignment, rtol=1e-4)


@pytest.mark.parametrize("megabytes", [1024, 2], ids=["all folds at once", "fold by fold"])
def test_widths_that_start_from_each_other_end_as_they_would_alone(megabytes):
    X, y = make_blobs(600, n_features=8, centers=60, cluster_std=3, random_state=0)
    analysis = partial(KernelRelevantDimension, n_components=[3, 9], cv=2, random_state=0)
    alone = [analysis(sigma=sigma).fit(X, y).cv_errors_ for sigma in (6, 30)]
    with config_context(working_memory=megabytes):
        together = analysis(sigma=[6, 30]).fit(X, y)
    assert 30 in together.sigmas_
    assert_allclose(together.cv_errors_, np.min(alone, axis=0))
