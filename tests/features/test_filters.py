"""Convolutions and layers of tokens: whitening, pooled responses, and residual branches."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from sklearn_deepkernel import SupervisedKernelInit


def normalized(n_inputs, n_outputs, size, stride=1):
    convolution = nn.Conv2d(n_inputs, n_outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(n_outputs))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch = normalized(1, 12, 3), normalized(12, 12, 3)
        self.shortcut = normalized(12, 48, 1, 2)
        self.main = nn.Sequential(normalized(12, 24, 3, 2), nn.ReLU(), normalized(24, 48, 3))
        self.head = nn.Linear(48, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        x = F.relu(self.branch(x) + x)
        x = F.relu(self.shortcut(x) + self.main(x))
        return self.head(x.view(len(x) * 48, -1).mean(1).view(-1, 48))  # Needs torch's own layout.


@pytest.fixture(scope="module")
def images(digits):
    return torch.tensor(digits[0], dtype=torch.float32).view(-1, 1, 8, 8), digits[1]


@pytest.fixture(scope="module")
def residual(images):
    return SupervisedKernelInit(Residual()).fit(images[0][:1000], images[1][:1000])


def test_a_residual_network_with_global_pooling_starts_accurate(images, residual):
    assert residual.score(images[0][1000:], images[1][1000:]) > 0.94


def test_the_first_layer_whitens_its_patches(images, residual):
    responses = residual.module_.stem(images[0]).detach().transpose(0, 1).flatten(1)
    expected = np.kron([[1, -1], [-1, 1]], np.eye(6))
    np.testing.assert_allclose(np.cov(responses), expected, atol=0.12)


def test_only_bypassed_branches_start_near_zero(residual):
    module = residual.module_
    assert module.branch[1].weight.max() < 0.3 > module.shortcut[1].weight.max()
    assert module.main[0][1].weight.min() == module.main[2][1].weight.min() == 1
    assert "main.2.1" in residual.initialized_layers_
    assert not residual.skipped_layers_


def test_training_mode_computes_the_same_function(images):
    X, module = images[0][:1000], SupervisedKernelInit(Residual()).fit(*images).module_
    in_eval_mode = module(X)
    assert torch.dist(module.train()(X), in_eval_mode) < 0.1 * in_eval_mode.norm()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_filters_find_what_shows_only_in_pooled_responses(task):
    """The target is the energy along one weak direction, which no single patch gives away."""
    rng = np.random.default_rng(0)
    energy = rng.uniform(0.2, 1, 1500)
    X = rng.normal(size=(1500, 12, 40)) * np.linspace(2, 1, 12)[:, None]
    X[:, -1] *= energy[:, None]
    y = energy > 0.6 if task == "classification" else energy
    pooling = nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    network = nn.Sequential(nn.Conv1d(12, 4, 1), *pooling, nn.Linear(4, 1))
    assert SupervisedKernelInit(network).fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.7


def test_a_loader_may_pad_each_batch_to_its_own_length():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix, self.head = nn.Embedding(9, 8), nn.Linear(8, 16), nn.Linear(16, 2)

        def forward(self, input_ids, attention_mask):
            hidden = self.mix(self.embed(input_ids)).relu() * attention_mask[..., None]
            return self.head(hidden.sum(1) / attention_mask.sum(1, keepdim=True))

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}, (ids == 3).any(1)

    torch.manual_seed(0)
    rows = [torch.randint(1, 9, (2 + index // 60,)) for index in range(300)]
    loader = DataLoader(rows, 20, collate_fn=collate)
    assert SupervisedKernelInit(Text()).fit(loader).score(loader) > 0.95
