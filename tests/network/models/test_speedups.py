"""Layers that a reading computes in its own way give the network's own values."""

import pytest
import torch
from reading import assert_close, read
from torch import nn

from sklearn_deepkernel import LayerActivations


@pytest.mark.parametrize("n_rows", [1, 20, 100])
def test_large_linear_layers_give_the_networks_own_values(n_rows):
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    network = nn.Sequential(nn.Linear(300, 256, bias=False), nn.Linear(256, 256), Doubled(256, 256))
    X = torch.randn(n_rows, 3, 300)
    assert_close(read(network, X, pooling="flatten"), network(X).flatten(1))
    assert "forward" not in vars(LayerActivations(network).fit(X).module_[0])


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize(
    "options", [{}, {"padding": 1, "ceil_mode": True}, {"return_indices": True}]
)
def test_max_pooling_keeps_its_values_and_their_order_in_memory(channels, options):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = nn.MaxPool2d(3, 2, **options)

        def forward(self, x):
            maps = self.pool(x)[0] if self.pool.return_indices else self.pool(x)
            return maps.view(len(x), -1)

    network, X = Pooled(), torch.randn(5, channels, 8, 7)
    assert torch.equal(read(network, X), network(X))
