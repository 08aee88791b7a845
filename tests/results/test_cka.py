import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist, squareform
from sklearn import config_context
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import layer_cka

KERNELS = pytest.mark.parametrize("kernel", ["rbf", "linear"])


def mlp(seed, width=7):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3)).double()


def rows(n=90, width=5, seed=0):
    return np.random.default_rng(seed).normal(size=(n, width))


@torch.no_grad()
def activations(network, X):
    return [network[:depth](torch.from_numpy(X)).numpy() for depth in range(len(network) + 1)]


def naive_kernel(A, kernel, quantile):
    if kernel == "linear":
        return A @ A.T
    distances = pdist(A)
    return np.exp(-(squareform(distances) ** 2) / (2 * np.quantile(distances, quantile) ** 2))


def naive_centre(K, debiased):
    n = len(K)
    if not debiased:
        H = np.eye(n) - 1 / n
        return H @ K @ H
    # Székely and Rizzo's U-centring, whose inner product is the unbiased HSIC.
    K = K - np.diag(np.diag(K))
    K = K - (K.sum(0) + K.sum(1)[:, None]) / (n - 2) + K.sum() / ((n - 1) * (n - 2))
    return K - np.diag(np.diag(K))


def naive_cka(first, second, kernel, debiased=True, quantile=0.5):
    def unit_vectors(layers):
        flat = [naive_centre(naive_kernel(A, kernel, quantile), debiased).ravel() for A in layers]
        return flat / np.linalg.norm(flat, axis=1, keepdims=True)

    return unit_vectors(first) @ unit_vectors(second).T


@KERNELS
@pytest.mark.parametrize("debiased", [True, False])
@pytest.mark.parametrize("n", [30, 200], ids=["few rows", "more rows than columns"])
@pytest.mark.parametrize("working_memory", [1024, 0.2], ids=["one tile", "many tiles"])
def test_one_network_matches_the_naive_formula(kernel, debiased, n, working_memory):
    network, X = mlp(0), rows(n)
    with config_context(working_memory=working_memory):
        result = layer_cka(
            network, X, layers=["input", 0, 1, 2], kernel=kernel, debiased=debiased, quantile=0.2
        )
    layers = activations(network, X)
    assert_allclose(result.cka, naive_cka(layers, layers, kernel, debiased, 0.2), atol=1e-9)
    assert result.layers == result.other_layers == ["input", "0", "1", "2"]


@KERNELS
def test_two_networks_match_the_naive_formula(kernel):
    first, second, X = mlp(0), mlp(1, width=11), rows()
    result = layer_cka(
        first, X, layers=[0, 1, 2], other_network=second, other_layers=[1, 2], kernel=kernel
    )
    expected = naive_cka(activations(first, X)[1:], activations(second, X)[2:], kernel)
    assert_allclose(result.cka, expected, atol=1e-9)
    assert (result.layers, result.other_layers) == (["0", "1", "2"], ["1", "2"])


@KERNELS
@pytest.mark.parametrize("n", [20, 200])
@pytest.mark.parametrize(("scale", "shift"), [(1e12, 0), (1e-12, 0), (1, 100)])
def test_rotation_scale_and_shift_change_nothing_in_float32(kernel, n, scale, shift):
    A, B = rows(n), np.tanh(rows(n)[:, :3])
    rotated = A @ np.linalg.qr(rows(5, seed=1))[0] * scale + shift
    result = layer_cka(None, rotated.astype("f4"), other_X=B.astype("f4"), kernel=kernel)
    assert_allclose(result.cka, naive_cka([A], [B], kernel), atol=1e-4)


@KERNELS
def test_only_the_biased_estimate_finds_wide_noise_alike(kernel):
    A, B = rows(60, 2000, seed=0), rows(60, 2000, seed=1)
    assert abs(layer_cka(None, A, other_X=B, kernel=kernel).cka.item()) < 0.1
    assert layer_cka(None, A, other_X=B, kernel=kernel, debiased=False).cka.item() > 0.9


@KERNELS
def test_a_dead_layer_is_nan_and_spoils_no_other(kernel):
    network, X = mlp(0), rows()
    nn.init.zeros_(network[2].weight)
    result = layer_cka(network, X, layers=[0, 1, 2], kernel=kernel).cka
    alive = activations(network, X)[1:3]
    assert np.isnan(result[2]).all()
    assert np.isnan(result[:, 2]).all()
    assert_allclose(result[:2, :2], naive_cka(alive, alive, kernel), atol=1e-9)


class LargestTensor(TorchFunctionMode):
    n_bytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.n_bytes = max(self.n_bytes, result.untyped_storage().nbytes())
        return result


@KERNELS
def test_no_tensor_comes_near_the_size_of_a_kernel_matrix(kernel):
    X = rows(4000).astype("f4")
    with config_context(working_memory=32), LargestTensor() as largest:
        layer_cka(None, X, kernel=kernel)
    assert X.nbytes <= largest.n_bytes < 4 * len(X) ** 2 / 4


def test_a_shuffling_loader_serves_one_pass_and_is_refused_for_two():
    network, X = mlp(0), rows()
    loader = DataLoader(TensorDataset(torch.from_numpy(X)), batch_size=16, shuffle=True)
    assert_allclose(layer_cka(network, loader).cka, layer_cka(network, X).cka, atol=1e-9)
    with pytest.raises(ValueError, match="shuffl"):
        layer_cka(network, loader, other_network=mlp(1))
    with pytest.raises(ValueError, match="shuffl"):
        layer_cka(network, X, other_X=loader)


class Counting(nn.Tanh):
    rows_seen = 0

    def forward(self, X):
        Counting.rows_seen += len(X)
        return super().forward(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "cosine"}, "kernel must be"),
        ({"quantile": 2}, "quantile must be"),
        ({"debiased": "yes"}, "debiased must be"),
        ({"other_X": rows(80)}, "read 90 and the other 80"),
        ({"X": rows(3)}, "needs 4 samples"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        layer_cka(None, **{"X": rows(), **options})
