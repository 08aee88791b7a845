"""Memory limits, rows on disk, a GPU, and a cluster."""

import subprocess
import sys
import textwrap

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import (
    DeepRBFFeatures,
    KernelRelevantDimension,
    LayerKernelPCA,
    SupervisedKernelInit,
)
from sklearn_deepkernel._utils import memory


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


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_job_beyond_a_memory_cap_is_refused_with_its_size_and_a_remedy():
    script = """
        import resource, numpy as np, psutil
        from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA
        cap = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        X = np.random.default_rng(0).normal(size=(15_000, 3))
        for model in LayerKernelPCA(n_components=5000), KernelRelevantDimension(n_components=None):
            try:
                model.fit(X, X[:, 0])
            except MemoryError as error:
                print(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 2
    assert all("GiB" in line and "n_components" in line for line in lines)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon 300\nshmem 100\nfile 500"),
        ("4:memory:/docker/1", "memory", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 500"),
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, line, folder, limit, stat):
    group = tmp_path / "sys/fs/cgroup" / folder
    for path, text in [
        (tmp_path / "proc/self/cgroup", f"3:cpu:/\n{line}"),
        (group / limit, "1000\n"),
        (group / "memory.stat", stat),
        (group / "box/memory.max", "max\n"),
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(memory._left_in_cgroups(tmp_path)) == [600]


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["highest", "high"])
class TestOnGpu:
    @pytest.fixture(autouse=True)
    def _products(self, precision):
        torch.set_float32_matmul_precision(precision)
        yield
        torch.set_float32_matmul_precision("highest")

    @pytest.mark.parametrize("solver", ["exact", "nystrom"])
    def test_components_and_curves_are_those_of_the_cpu(self, digits, digits_net, solver):
        (X, y), results = digits, []
        for device in ("cpu", "cuda"):
            kpca = LayerKernelPCA(
                digits_net, layer="1", n_components=4, solver=solver, device=device
            )
            analysis = KernelRelevantDimension(
                digits_net, n_components=7, solver=solver, device=device
            )
            results.append((kpca.fit(X).transform(X), analysis.fit(X, y).cv_errors_))
        for on_cpu, on_gpu in zip(*results, strict=True):
            assert_allclose(on_gpu, on_cpu, atol=0.01)

    @pytest.mark.parametrize("estimator", [DeepRBFFeatures, SupervisedKernelInit])
    def test_features_classify(self, digits, estimator):
        X, y = digits[0].astype(np.float32), digits[1]
        pipeline = make_pipeline(estimator(device="cuda", random_state=0), RidgeClassifier())
        assert pipeline.fit(X[:1200], y[:1200]).score(X[1200:], y[1200:]) > 0.95
