"""Everything runs on a simulated accelerator, which is as strict about devices as CUDA is.

Registering a torch backend cannot be undone, so that test runs this file as a script. Where there
is a GPU, the tests marked `needs_cuda` run on it.
"""

import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetClassifier
from torch import nn
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

import sklearn_deepkernel as dk
from sklearn_deepkernel._analysis.linear_models import Problems
from sklearn_deepkernel._analysis.ridge import search
from sklearn_deepkernel._analysis.softmax import Softmax, _Objective

aten, CPU_KERNEL = torch.ops.aten, torch._C.DispatchKey.CPU
transfers, waits = [], []
hardware = SimpleNamespace(float64=True, free=2**40)


@pytest.mark.skipif(
    not hasattr(backend_registration, "_DummyBackendModule"),
    reason="This torch cannot take a backend written in Python.",
)
def test_a_second_device_passes_every_check_and_its_pickles_open_without_it(tmp_path):
    command = [sys.executable, __file__, tmp_path / "fitted.pickle"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    for fitted, expected in pickle.loads(command[-1].read_bytes()):
        assert_allclose(fitted.transform(images()[0]), expected, atol=1e-3)


def on_host(x):
    """Return a CPU view of a simulated tensor's memory."""
    if isinstance(x, torch.Tensor) and not x.is_cpu:
        layout = x.storage_offset(), x.shape, x.stride()
        return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().memory, *layout)
    return torch.device("cpu") if isinstance(x, torch.device) else x


def on_device(originals, host):
    """Return the simulated tensor for a result, which may be one of the arguments."""
    if not isinstance(host, torch.Tensor):
        return host
    if host.dtype == torch.float64 and not hardware.float64:
        raise TypeError("This device has no float64.")
    x = originals.get(id(host), torch._C._acc.create_empty_tensor((0,), host.dtype))
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), x.device, memory.nbytes()
    )
    storage.memory = memory
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(CPU_KERNEL, x, storage, *layout)


def simulate(op, *args, **kwargs):
    if op.is_view:
        return op._op_dk(CPU_KERNEL, *args, **kwargs)
    if op is aten._copy_from.default:
        transfers.extend([op] * (args[0].is_cpu != args[1].is_cpu))
        on_host(args[1]).copy_(on_host(args[0]))
        return args[1]
    if op in (aten._local_scalar_dense.default, aten.nonzero.default):
        waits.append(op)
    given, hosts = tree_leaves((args, kwargs)), tree_map(on_host, (args, kwargs))
    indexes = op.overloadpacket in (aten.index, aten._index_put_impl_)
    operands = [args[0], *args[2:]] if indexes else given  # Indices may be on the CPU.
    if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in operands):
        raise RuntimeError(f"{op} got tensors on two devices.")
    originals = dict(zip(map(id, tree_leaves(hosts)), given, strict=True))
    return tree_map(partial(on_device, originals), op(*hosts[0], **hosts[1]))


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def register():
    backend = backend_registration._DummyBackendModule()
    backend.get_amp_supported_dtype = lambda: [torch.float16]
    backend.get_rng_state = lambda device: torch.Generator().get_state()
    backend.set_rng_state = lambda state, device: None
    backend.mem_get_info = lambda device: (hardware.free, 2**40)
    backend.memory_reserved = backend.memory_allocated = lambda device: 0
    backend_registration._setup_privateuseone_for_python_backend("simulated", backend)
    general, special = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    general.fallback(simulate, "PrivateUse1")
    convolution = partial(simulate, aten.convolution.default)
    special.impl("convolution_overrideable", convolution, "PrivateUse1")
    # The backend has neither an allocator, which deepcopy would call, nor a generator.
    torch._C._has_storage = lambda tensor: tensor.is_cpu
    torch.Generator = HostGenerator
    return general, special


def images():
    X, y = load_digits(return_X_y=True)
    return X[:260].astype("float32").reshape(-1, 1, 8, 8) / 16, y[:260]


def cnn(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 5), nn.ReLU(), nn.Flatten(), nn.Linear(32, 10)).to(device)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))


def assert_as_on_the_cpu(results, device="simulated"):
    for found, expected in zip(results(device), results("cpu"), strict=True):
        assert_allclose(found, expected, atol=1e-3)


def transformers(device):
    X, y = images()
    for place in {"network": cnn(), "device": device}, {"network": cnn(device)}:
        yield dk.LayerKernelPCA(**place).fit(X).transform(X)
        for kernel in "rbf", "linear":
            yield dk.layer_cka(X=X, kernel=kernel, **place).cka
        for method, target in ("sampled", y), ("fitted", X.mean(axis=(1, 2, 3))):
            options = dict(method=method, random_state=0, **place)
            yield dk.DeepRBFFeatures(n_components=9, **options).fit(X, target).transform(X)
            yield dk.SupervisedKernelInit(**options).fit(X, y).transform(X)


def curves(device):
    (X, y), net, groups = images(), cnn(), np.arange(260) // 4
    analysis = partial(dk.KernelRelevantDimension, n_components=[3], sigma=3.0, cv=2, device=device)
    runs = ("exact", 1024, y % 3), ("exact", 0.125, y + 0.5), ("nystrom", 1024, y + 0.5)
    for solver, megabytes, target in runs:
        with config_context(working_memory=megabytes):
            fitted = analysis(net, layers=1, solver=solver, cache=False).fit(X, target, groups)
        yield from (fitted.cv_errors_, fitted.transform(X), fitted.predict(X))
    for candidate in net, dk.LayerKernelPCA().fit(X):
        yield analysis(method="loo")(candidate, X, y + 0.5)


def whole_kernels(device):
    X, y = (part[:120] for part in images())
    options = {"network": cnn(), "layers": 1, "device": device, "cache": False}
    analysis = dk.KernelRelevantDimension(**options).fit(X, y % 3)
    yield from (analysis.errors_, analysis.relevant_dimensions_)
    yield dk.LayerKernelClassifier(**options).fit(X, y % 3).predict_proba(X)
    yield dk.LayerKernelRegressor(**options | {"layers": [1, 3]}).fit(X, y + 0.5).predict(X)
    with mock.patch.multiple(search, EXACT_ROWS=100, landmark_count=lambda n: 64):
        yield dk.LayerKernelClassifier(**options).fit(X, y % 3).predict_proba(X)


def without_float64(device):
    X, y = images()
    net = partial(NeuralNetClassifier, mlp, criterion=nn.CrossEntropyLoss, device=device, verbose=0)
    started = net(max_epochs=0, callbacks=[dk.SupervisedKernelInit(random_state=0)]).fit(X, y)
    assert next(started.module_.parameters()).device.type == device
    yield started.predict_proba(X)
    yield dk.LayerKernelPCA(net(max_epochs=1), train_network=True).fit_transform(X, y)
    for place in {"network": cnn(), "device": device}, {"network": cnn(device)}:
        yield dk.LayerKernelPCA(**place).fit_transform(X.astype(float))
        yield dk.SupervisedKernelInit(random_state=0, **place).fit(X, y).transform(X)


class Spread(nn.Module):
    """Its layers may be on two devices, and it moves its tensors between them."""

    def __init__(self, first, second):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Embedding(9, 4).to(first), nn.Linear(4, 4).to(second)

    def forward(self, input_ids, attention_mask):
        return self.second(self.first(input_ids).to(self.second.weight.device))


def spread_models(device):
    rng = np.random.default_rng(0)
    mask = np.arange(7) < rng.integers(2, 8, size=(20, 1))
    X = {"input_ids": rng.integers(1, 9, size=mask.shape) * mask, "attention_mask": mask * 1}
    for places in (device, "cpu"), ("cpu", device):
        for pooling in "mean", "last":
            reader = dk.LayerActivations(Spread(*places), layer="second", pooling=pooling)
            yield reader.fit_transform(X)
            assert reader.module_.second.weight.device.type == places[1]


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_cuda
@pytest.mark.parametrize("results", [transformers, curves, whole_kernels, spread_models])
def test_cuda_gives_the_results_of_the_cpu(results):
    assert_as_on_the_cpu(results, "cuda")


@needs_cuda
@pytest.mark.filterwarnings("error")
def test_a_cudnn_rnn_is_read_with_its_weights_flattened():
    X, rnn = images()[0][:, 0], nn.LSTM(8, 3, batch_first=True)
    expected = dk.LayerActivations(rnn).fit_transform(X)
    assert_allclose(dk.LayerActivations(rnn.cuda()).fit_transform(X), expected, atol=1e-3)


@needs_cuda
def test_pickles_from_cuda_open_where_it_is_hidden(tmp_path):
    (tmp_path / "fitted").write_bytes(pickle.dumps((list(fitted_there("cuda")), images()[0])))
    script = (
        "import pickle, numpy; fitted, X = pickle.load(open('fitted', 'rb'))\n"
        "for one, expected in fitted: assert numpy.allclose(one.transform(X), expected, atol=0.01)"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | hidden, check=True
    )


@needs_cuda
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
            kpca = dk.LayerKernelPCA(
                digits_net, layer="1", n_components=4, solver=solver, device=device
            )
            analysis = dk.KernelRelevantDimension(
                digits_net, n_components=7, solver=solver, device=device
            )
            results.append((kpca.fit(X).transform(X), analysis.fit(X, y).cv_errors_))
        for on_cpu, on_gpu in zip(*results, strict=True):
            assert_allclose(on_gpu, on_cpu, atol=0.01)

    @pytest.mark.parametrize("estimator", [dk.DeepRBFFeatures, dk.SupervisedKernelInit])
    def test_features_classify(self, digits, estimator):
        X, y = digits[0].astype(np.float32), digits[1]
        pipeline = make_pipeline(estimator(device="cuda", random_state=0), RidgeClassifier())
        assert pipeline.fit(X[:1200], y[:1200]).score(X[1200:], y[1200:]) > 0.95


def check_a_full_device_gets_no_second_copy():
    (X, y), net = images(), cnn("simulated")
    for estimator in dk.LayerKernelPCA(net), dk.SupervisedKernelInit(net):
        with mock.patch.object(hardware, "free", 1000), pytest.warns(UserWarning, match="no room"):
            estimator.fit(X, y)
        assert all(weight.is_cpu for weight in estimator.module_.parameters())
    assert not any(weight.is_cpu for weight in net.parameters())


def check_an_rnns_copy_is_flattened():
    rnn = nn.RNN(8, 3, batch_first=True)
    with mock.patch.object(nn.RNN, "flatten_parameters", autospec=True) as flatten:
        fitted = dk.LayerKernelPCA(rnn, n_components=2).fit(images()[0][:, 0])
    assert mock.call(fitted.module_) in flatten.call_args_list


def check_transfers_do_not_grow():
    def count(n_rows, dims):
        transfers.clear()
        analysis = dk.KernelRelevantDimension(n_components=dims, sigma=30.0, cv=2, cache=False)
        analysis.set_params(device="simulated").fit(X[:n_rows], y[:n_rows])
        return len(transfers)

    X, y = load_digits(n_class=3, return_X_y=True)
    # The larger problem has tiles, Krylov passes and more softmax steps. None may copy anything.
    with config_context(working_memory=0.5):
        few, many = count(60, [1, 2]), count(400, [2, 4])
    assert 0 < few == many, (few, many)


def check_softmax_fits_seldom_wait():
    X, y = images()
    features = torch.tensor(np.c_[np.ones(260), X.reshape(260, 64)[:, 18:30]].T[None] * 3).float()
    fields = features, torch.tensor(y[None]), torch.ones(1, 260)
    problems = Problems(*(field.to("simulated") for field in fields))
    waits.clear()
    with mock.patch.object(_Objective, "at", autospec=True, side_effect=_Objective.at) as steps:
        Softmax(10, True, 100.0).fit(problems, None)
    assert 0 < 5 * len(waits) <= steps.call_count, (len(waits), steps.call_count)


def fitted_there(device):
    X, y = images()
    for estimator in (
        dk.LayerKernelPCA(cnn(device)),
        dk.LayerKernelPCA(device=device),
        dk.KernelRelevantDimension(cnn(), layers=1, n_components=[3], device=device),
        dk.DeepRBFFeatures(cnn(device), n_components=9),
        dk.SupervisedKernelInit(cnn(device)),
    ):
        twin = pickle.loads(pickle.dumps(estimator.fit(X, y)))
        assert twin.module_ is None or not next(twin.module_.parameters()).is_cpu
        yield estimator, twin.transform(X)


if __name__ == "__main__":
    libraries = register()  # Their kernels last as long as they do.
    for results in transformers, curves, whole_kernels, spread_models:
        assert_as_on_the_cpu(results)
    with mock.patch.object(hardware, "float64", False):
        assert_as_on_the_cpu(without_float64)
    check_a_full_device_gets_no_second_copy()
    check_an_rnns_copy_is_flattened()
    check_transfers_do_not_grow()
    check_softmax_fits_seldom_wait()
    Path(sys.argv[1]).write_bytes(pickle.dumps(list(fitted_there("simulated"))))
