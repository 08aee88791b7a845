"""The limits and settings of users' machines."""

import shutil
import subprocess
import sys
import tempfile
import textwrap
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn import config_context
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelClassifier, LayerKernelPCA
from sklearn_deepkernel._utils import memory
from sklearn_deepkernel._utils.products import inner, product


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


V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("files", "left"),
    [
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                V2 + "pod/box/memory.max": "max\n",
                V2 + "pod/memory.max": "1000\n",
                V2 + "pod/memory.stat": "anon 300\nshmem 100\nfile 500",
            },
            [600],
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/\n4:memory:/docker/1",
                V1 + "memory.limit_in_bytes": "1000\n",
                V1 + "memory.stat": "total_rss 400\ntotal_cache 500",
            },
            [600],
        ),
        ({"proc/self/cgroup": "4:memory:/", V1 + "memory.limit_in_bytes": "1000"}, [950]),
        ({V2 + "memory.max": "1000", V2 + "memory.stat": "anon 300"}, [700]),
        ({"proc/self/cgroup": "0::/", V2 + "memory.max/unreadable": ""}, []),
        ({}, []),
    ],
    ids=["cgroup2", "cgroup1", "no usage", "no list of groups", "unreadable", "no files"],
)
def test_a_containers_limit_counts_whichever_of_its_files_exist(tmp_path, files, left):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory._left_in_cgroups(tmp_path, resident=50)) == left


def test_a_dask_workers_limit_sets_the_budget_and_refuses_a_larger_job():
    limit, X = psutil.Process().memory_info().rss + 2**30, np.arange(13_000.0)[:, None]
    local = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1"}
    unserved = {"dashboard_address": None, "worker_dashboard_address": None}
    with (
        LocalCluster(n_workers=1, memory_limit=limit, **local, **unserved) as cluster,
        Client(cluster) as client,
    ):
        assert 0 < client.submit(memory.budget).result() < 2**30 / 3 < memory.budget()
        with pytest.raises(MemoryError, match="n_components"):
            client.submit(LayerKernelPCA(n_components=2000).fit, X).result()


def test_a_full_temporary_folder_is_named(digits, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with config_context(working_memory=0.01), pytest.raises(MemoryError, match="TMPDIR") as refusal:
        LayerKernelPCA(nn.Linear(64, 32)).fit(digits[0])
    assert tempfile.gettempdir() in str(refusal.value)


def test_no_memory_to_copy_the_network_is_named(monkeypatch):
    network = nn.Linear(4096, 4096)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    with pytest.raises(MemoryError, match="copy of the network"):
        LayerKernelPCA(network).fit(np.eye(3, 4096))


@pytest.fixture
def set_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_leave_to_round_products_changes_no_result(digits, set_precision, precision):
    X, y = digits[0][:600].astype("float32"), digits[1][:600]

    def results():
        curves = KernelRelevantDimension(n_components=[2, 8], cv=2, cache=False).fit(X, y)
        classifier = LayerKernelClassifier(cache=False).fit(
            X[:300], y[:300], groups=np.arange(300) // 3
        )
        components = LayerKernelPCA(cache=False).fit(X).transform(X)
        return components, curves.cv_errors_, classifier.predict_proba(X)

    expected = results()
    set_precision(precision)
    for found, exact, atol in zip(results(), expected, (1e-4, 2e-3, 1e-3), strict=True):
        assert_allclose(found, exact, atol=atol)


class Dtypes(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.seen |= {result.dtype}
        return result


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_leave_to_round_costs_large_products_no_float64_copy(set_precision, precision):
    A = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    exact = A.double() @ A.double().T
    set_precision(precision)
    with Dtypes() as dtypes:
        found = inner(A, A), product(A, A.T)
    assert dtypes.seen == {torch.float32}
    assert_allclose(found, [exact, exact], atol=2e-3)
