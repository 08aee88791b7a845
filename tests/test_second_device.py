"""Everything runs on a simulated accelerator, which is as strict about devices as CUDA is.

Registering a torch backend cannot be undone, so the test runs this file as a script.
"""

import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import config_context
from sklearn.datasets import load_digits
from torch import nn
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

import sklearn_deepkernel as dk

aten, CPU_KERNEL = torch.ops.aten, torch._C.DispatchKey.CPU
transfers = []


@pytest.mark.skipif(
    not hasattr(backend_registration, "_DummyBackendModule"),
    reason="This torch cannot take a backend written in Python.",
)
def test_a_second_device_gives_the_same_results_with_few_transfers():
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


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
    given, hosts = tree_leaves((args, kwargs)), tree_map(on_host, (args, kwargs))
    indexes = op.overloadpacket in (aten.index, aten._index_put_impl_)
    operands = [args[0], *args[2:]] if indexes else given  # Indices may be on the CPU.
    if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in operands):
        raise RuntimeError(f"{op} got tensors on two devices.")
    originals = dict(zip(map(id, tree_leaves(hosts)), given, strict=True))
    return tree_map(partial(on_device, originals), op(*hosts[0], **hosts[1]))


def register():
    backend = backend_registration._DummyBackendModule()
    backend.get_amp_supported_dtype = lambda: [torch.float16]
    backend.get_rng_state = lambda device: torch.Generator().get_state()
    backend.set_rng_state = lambda state, device: None
    backend_registration._setup_privateuseone_for_python_backend("simulated", backend)
    general, special = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    general.fallback(simulate, "PrivateUse1")
    convolution = partial(simulate, aten.convolution.default)
    special.impl("convolution_overrideable", convolution, "PrivateUse1")
    # The backend has neither an allocator, which deepcopy would call, nor a generator.
    torch._C._has_storage = lambda tensor: tensor.is_cpu
    torch.Generator = lambda device=None: torch._C.Generator()
    return general, special


def results(device):
    X, y = load_digits(return_X_y=True)
    X, y, groups = X[:260].astype("float32").reshape(-1, 1, 8, 8) / 16, y[:260], np.arange(260) // 4
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 2, 5), nn.ReLU(), nn.Flatten(), nn.Linear(32, 10))
    for place in {"network": net, "device": device}, {"network": copy.deepcopy(net).to(device)}:
        yield dk.LayerKernelPCA(**place).fit(X).transform(X)
        for kernel in "rbf", "linear":
            yield dk.layer_cka(X=X, kernel=kernel, **place).cka
        for method, target in ("sampled", y), ("fitted", X.mean(axis=(1, 2, 3))):
            options = dict(method=method, random_state=0, **place)
            yield dk.DeepRBFFeatures(n_components=9, **options).fit(X, target).transform(X)
            yield dk.SupervisedKernelInit(**options).fit(X, y).transform(X)
    analysis = partial(dk.KernelRelevantDimension, n_components=[3], sigma=3.0, cv=2, device=device)
    runs = ("exact", 1024, y % 3), ("exact", 0.125, y + 0.5), ("nystrom", 1024, y + 0.5)
    for solver, megabytes, target in runs:
        with config_context(working_memory=megabytes):
            fitted = analysis(net, layers=1, solver=solver, cache=False).fit(X, target, groups)
        yield from (fitted.cv_errors_, fitted.transform(X), fitted.predict(X))
    for candidate in net, dk.LayerKernelPCA().fit(X):
        yield analysis(method="loo")(candidate, X, y + 0.5)


def count_transfers(X, y, dims):
    transfers.clear()
    analysis = dk.KernelRelevantDimension(n_components=dims, sigma=30.0, cv=2, cache=False)
    analysis.set_params(device="simulated").fit(X, y)
    return len(transfers)


if __name__ == "__main__":
    libraries = register()  # Their kernels last as long as they do.
    for found, expected in zip(results("simulated"), results("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    X, y = load_digits(n_class=3, return_X_y=True)
    # The larger problem has tiles, Krylov passes and more softmax fits. None may copy anything.
    with config_context(working_memory=0.5):
        few, many = count_transfers(X[:60], y[:60], [2]), count_transfers(X[:400], y[:400], [2, 4])
    assert 0 < few == many, (few, many)
